"""Where messages go besides the terminal, and how users' text stays text in them. It needs no terminal library."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path

log = logging.getLogger("jumpflow")
# Control characters but tab and line feed, and the marks that reverse the direction of text.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever a terminal would obey written out as an escape."""
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does."""
    is_number = re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?|-", text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number else text


def as_line(record: logging.LogRecord) -> str:
    return ("Warning: " if record.levelno == logging.WARNING else "") + printable(record.getMessage())


class OnceEach(logging.Filter):
    """Data is read in several passes, each of which would give the same warning."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return is_new


@contextmanager
def recording() -> Iterator[list[logging.LogRecord]]:
    """The messages that are logged meanwhile. They are still shown."""
    handlers: list[logging.Handler] = [recorder := BufferingHandler(sys.maxsize)]
    if not log.hasHandlers() and logging.lastResort:  # Python uses that one only while there is no other
        handlers.append(logging.lastResort)
    log.handlers = [*log.handlers, *handlers]
    try:
        yield recorder.buffer
    finally:
        log.handlers = [handler for handler in log.handlers if handler not in handlers]


@contextmanager
def handled_by(handler: logging.Handler, level: int) -> Iterator[None]:
    """Send the messages to this handler alone, and then leave the logger as it was."""
    handlers, propagate, earlier_level = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(earlier_level)


def quiet() -> AbstractContextManager[None]:
    """Show no messages. A cache that is filled meanwhile still records its warnings, for its later uses."""
    return handled_by(logging.NullHandler(), logging.WARNING)


class _FileFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {as_line(record)}"


@contextmanager
def logging_to(file: Path, earlier: Iterable[logging.LogRecord]) -> Iterator[None]:
    """Append the `earlier` messages to a file, and then all that follow, down to an error that ends them."""
    handler = logging.FileHandler(file, encoding="utf-8")
    handler.setFormatter(_FileFormatter())
    handler.addFilter(OnceEach())
    for record in earlier:
        handler.handle(record)
    log.addHandler(handler)
    try:
        yield
    except Exception as error:
        handler.emit(logging.makeLogRecord({"msg": f"Error: {error}"}))
        raise
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()
