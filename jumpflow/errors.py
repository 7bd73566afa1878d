"""The exceptions that are the user's to fix."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class UserError(ValueError):
    """Bad input or configuration. The message names the cause and the fix; commands print it without a traceback."""


class StepRejected(UserError):
    """Raised on every rank, before a step of training has changed a weight. The run is saved as it was."""


def brief(error: BaseException) -> str:
    """The first line of a library's message, to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]


def extra(name: str, module: str) -> Any:
    """The module that an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f"It comes with jumpflow's extra {name}. In a checkout, run: pip install -e '.[{name}]'"
        raise UserError(f"Cannot import {module}: {brief(error)}.\n{advice}") from None


@contextmanager
def blamed(where: str) -> Iterator[None]:
    """Start the message of an error within with the place in the user's input that caused it."""
    try:
        yield
    except (UserError, UnicodeError) as error:
        located = error if isinstance(error, UserError) else UserError()  # a subclass stays what it is
        located.args = (f"{where}: {error}",)
        raise located from None
