"""Progress and messages, on standard error. Outside the commands and `train`, only warnings are shown."""

import io
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from .logs import OnceEach, as_line, log, printable

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
SECONDS_BETWEEN_LINES = 15


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(as_line(record))


def enable() -> None:
    """Show messages, on the first rank only."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what the locale cannot write
    _show_messages()
    logging.raiseExceptions = False  # a full disk is reported once, by whoever cannot go on


@contextmanager
def shown() -> Iterator[None]:
    """Show messages meanwhile, and then leave the logger as it was."""
    handlers, propagate, level = log.handlers, log.propagate, log.level
    _show_messages()
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)


def _show_messages() -> None:
    is_first = os.environ.get("RANK", "0") == "0"
    handler = _Handler(logging.INFO if is_first else logging.ERROR)
    handler.addFilter(OnceEach())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if is_first else logging.WARNING)  # any rank may fill the cache, which keeps warnings


class Bar:
    """A count with its rate and the time left: a bar in a terminal, and a line now and then in a file."""

    def __init__(self, title: str, total: int | None, unit: str, done: int, shown: bool) -> None:
        self.title, self.total, self.unit, self.done, self.first = printable(title), total, unit, done, done
        self.note, self.shown = "", shown
        self.started = self.printed = time.monotonic()
        columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}")
        self.display = Progress(*columns, console=stderr, transient=True, refresh_per_second=4, redirect_stdout=False)
        self.task = self.display.add_task(self.title, total=total, completed=done, status="")

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        rate = max((self.done - self.first) / max(now - self.started, 1e-9), 1e-9)
        if self.total is None:
            status = f"{self.done:,} {self.unit}  {rate:,.0f}/s"
        else:
            left = timedelta(seconds=round(min((self.total - self.done) / rate, 1e9)))
            status = f"{self.done:,}/{self.total:,} {self.unit}  {self.note}{left} left"
        self.display.update(self.task, completed=self.done, status=status)
        if self.shown and not stderr.is_terminal and now - self.printed > SECONDS_BETWEEN_LINES:
            stderr.print(f"{self.title}  {status}")
            self.printed = now


@contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0, shown: bool = True) -> Iterator[Bar]:
    bar = Bar(title, total, unit, done, shown and log.isEnabledFor(logging.INFO))
    with bar.display if bar.shown and stderr.is_terminal else nullcontext():
        yield bar


def print_path(path: object) -> None:
    """A result, on standard output. A script gets it as it is."""
    print(printable(str(path)) if sys.stdout.isatty() else path)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A table on standard output. Cells are text, never markup, and are not cut to fit the terminal."""
    table = Table(*map(printable, header), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
