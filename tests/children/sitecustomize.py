"""The processes that tests start spend a fifth of their short lives collecting garbage among torch's modules."""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)
