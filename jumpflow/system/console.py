"""Progress and messages, on standard error. Outside the commands and `train`, only warnings are shown."""

import io
import logging
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.table import Table
from rich.text import Text

from .logs import OnceEach, as_line, handled_by, log, printable

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
SECONDS_BETWEEN_LINES = 15


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO if is_first_rank() else logging.ERROR)
        self.addFilter(OnceEach())

    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(as_line(record))


def enable() -> None:
    """Show messages, on the first rank only."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what the locale cannot write
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(_level())
    logging.raiseExceptions = False  # a full disk is reported once, by whoever cannot go on


def shown() -> AbstractContextManager[None]:
    """Show messages meanwhile, and then leave the logger as it was."""
    return handled_by(_Handler(), _level())


def _level() -> int:
    """Any rank may fill the cache, which keeps the warnings."""
    return logging.INFO if is_first_rank() else logging.WARNING


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class Bar(ProgressColumn):
    """A count with its rate or the time left: a bar in a terminal, and a line now and then in a file."""

    def __init__(self, title: str, total: int | None, unit: str, done: int, shown: bool) -> None:
        super().__init__()
        self.unit, self.note, self.shown, self.printed = unit, "", shown, time.monotonic()
        columns = TextColumn("{task.description}", markup=False), BarColumn(20), self
        self.display = Progress(
            *columns, console=stderr, transient=True, redirect_stdout=False, speed_estimate_period=math.inf
        )
        self.display.live.refresh_per_second = 4
        self.display.add_task(printable(title), total=total, completed=done)
        (self.task,) = self.display.tasks

    def render(self, task: Task) -> Text:
        if task.total is None:
            return Text(f"{task.completed:,} {self.unit}  {task.speed or 0:,.0f}/s")
        left = "" if task.time_remaining is None else f"{timedelta(seconds=min(task.time_remaining, 10**9))} left"
        return Text(f"{task.completed:,}/{task.total:,} {self.unit}  {self.note}{left}")

    def advance(self, count: int = 1) -> None:
        self.display.advance(self.task.id, count)
        if self.shown and not stderr.is_terminal and time.monotonic() - self.printed > SECONDS_BETWEEN_LINES:
            stderr.print(f"{self.task.description}  {self.render(self.task)}")
            self.printed = time.monotonic()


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
