"""The list of a command's keys, for `--help` and for the docs."""

import json
import shutil
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args, get_origin

from .fields import CONFIGS, UNLIMITED, alternatives, default_of, leaves


def entries(schema: Any) -> Iterator[tuple[str, str, str]]:
    """(key, default, meaning) for each group and each key."""
    for group in getattr(schema, "GROUPS", ()):
        names = sorted(file.stem for file in (CONFIGS / group).glob("*.yaml"))
        yield group, "", f"A preset of keys. One of: {', '.join(names)}."
    for name, kind, field in leaves(schema):
        choices = [word for option in alternatives(kind) if get_origin(option) is Literal for word in get_args(option)]
        if parts := field.metadata["parts"]:
            choices = [*parts, "FILE.py:NAME"]
        meaning = field.metadata["meaning"]
        if choices:
            meaning += f" One of: {', '.join(choices)}."
        most = field.metadata["limits"].get("at_most", UNLIMITED)
        if 2 < most < UNLIMITED:
            meaning += f" At most {most:,}."
        yield name, _as_typed(default_of(field)), meaning


def _as_typed(default: Any) -> str:
    if default in (None, {}):
        return ""
    return default if isinstance(default, str) else json.dumps(default).replace(" ", "")


def help_text(schema: Any, shown: Callable[[str], bool]) -> str:
    """A paragraph for each key that is to be `shown`."""
    width, indent = max(100, shutil.get_terminal_size().columns), " " * 34
    return "\n".join(
        textwrap.fill(f"  {name}={default}".ljust(len(indent) - 2) + f"  {meaning}", width, subsequent_indent=indent)
        for name, default, meaning in entries(schema)
        if shown(name)
    )
