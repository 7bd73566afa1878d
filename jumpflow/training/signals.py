"""Stopping all ranks at the same step when any of them gets a signal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from ..system.ranks import Ranks

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def stop_requests(ranks: Ranks) -> Iterator[Callable[[], int]]:
    """A function that all ranks call after each step. It gives the number of a signal that any has had, or 0."""
    received = torch.zeros(len(SIGNALS))

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and received[0] and ranks.size == 1:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        received[SIGNALS.index(signal.Signals(number))] = 1

    def agreed() -> int:
        return next((number for number, seen in zip(SIGNALS, ranks.summed(received), strict=True) if seen), 0)

    caught = SIGNALS if threading.current_thread() is threading.main_thread() else ()  # no other may set a handler
    previous = [signal.signal(number, note) for number in caught]
    try:
        yield agreed
    finally:
        for number, handler in zip(caught, previous, strict=True):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
