"""The machine and the process: files, the cache, the terminal, devices and ranks. Nothing here knows of flows."""
