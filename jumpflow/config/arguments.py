"""From a command line to the keys that the user stated.

Only stated keys come out, not defaults, so a caller can lay them over a stored config. Values of text keys bypass
Hydra's grammar and arrive as typed, except under `--multirun`, where commas must keep their meaning.
"""

import csv
import logging
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any

import yaml

from ..errors import UserError, brief
from ..system.atomic import is_stream
from .composing import compose
from .fields import ADDED, alternatives, check, declared, defaults_of, is_key, listed, nearest_key
from .interpolation import ALWAYS_TEXT, MAPPINGS_OF_TEXT, TEXT_IN_TRAINING, resolved
from .parts import is_users
from .showing import shown

log = logging.getLogger(__name__)
SHOWING = {"--cfg": "cfg", "-c": "cfg", "--package": "package", "-p": "package"}


@dataclass(frozen=True)
class Request:
    """One job, as it was asked for."""

    stated: dict[str, Any]
    """Dotted keys and their values, checked one by one."""
    overrides: Sequence[str] = ()
    hydra: dict[str, Any] = field(default_factory=dict)


@dataclass
class Arguments:
    """A command line, sorted by who reads each part of it."""

    multirun: bool = False
    config_dir: str | None = None
    groups: dict[str, str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    """For Hydra's grammar."""
    verbatim: dict[str, Any] = field(default_factory=dict)
    """Values that bypass it."""
    reset: list[str] = field(default_factory=list)
    """Keys that go back to their defaults."""
    showing: dict[str, str] = field(default_factory=dict)
    """`cfg`, `package` and `resolve`, if the config is only to be printed."""


def for_each_job(schema: Any, argv: Sequence[str], run: Callable[[Request], None], operand: str | None = None) -> None:
    """Call `run` once, or once for each point of a `--multirun`. Bare arguments are listed under the key `operand`."""
    arguments = _sorted(schema, argv, operand)
    outputs: set[str] = set()

    def job(values: dict[str, Any], settings: dict[str, Any]) -> None:
        stated = stated_keys(schema, values, arguments, settings)
        if arguments.showing:
            print(shown(schema, stated, {"hydra": settings}, arguments.showing), end="")
        elif arguments.multirun:
            request = Request(stated, settings["overrides"]["task"], {"hydra": settings})
            _check_overwrites_no_point(schema, request, outputs)
            run(request)
        else:
            run(Request(stated, argv, {"hydra": settings}))

    jobs = compose(schema, arguments)
    if arguments.multirun:
        _run_all([partial(job, *each) for each in jobs])
    else:
        job(*jobs[0])


def stated_keys(schema: Any, composed: dict[str, Any], arguments: Arguments, hydra: dict[str, Any]) -> dict[str, Any]:
    """The keys of the config files and of the arguments together: resolved, and checked one by one."""
    values = composed | arguments.verbatim
    for key in arguments.reset:
        values = {name: value for name, value in values.items() if not f"{name}.".startswith(f"{key}.")}
        if hasattr(schema, "GROUPS"):  # a resume would otherwise keep the stored value
            values |= {name: value for name, value in defaults_of(schema).items() if f"{name}.".startswith(f"{key}.")}
    if missing := [name for name, value in values.items() if value == "???" and name not in arguments.verbatim]:
        raise UserError(f"This experiment needs {' and '.join(f'{name}=...' for name in missing)}")
    values = resolved(schema, values, typed_as_text=arguments.verbatim)
    if hasattr(schema, "GROUPS") and arguments.multirun:  # each point gets a folder of its own
        values["work_dir"] = os.path.join(values.get("work_dir") or hydra["sweep"]["dir"], hydra["sweep"]["subdir"])
    return check(schema, values)


def _check_overwrites_no_point(schema: Any, request: Request, outputs: set[str]) -> None:
    """`outputs` has the files of this multirun's earlier points. A run's folder may hold a point of another one."""
    values, trains = defaults_of(schema) | request.stated, hasattr(schema, "GROUPS")
    for key in ("output", "scores", "replay"):
        for name in listed(values.get(key)):
            if name in outputs and not is_stream(Path(name)):
                raise UserError(
                    f"An earlier point has written {name}. Put what varies into {key}, as '${{seed}}.json' does."
                )
            outputs.add(name)
    earlier = Path(request.stated["work_dir"], ".hydra/overrides.yaml").expanduser() if trains else None
    if earlier and earlier.exists() and yaml.safe_load(earlier.read_bytes()) != list(request.overrides):
        raise UserError(f"{request.stated['work_dir']} holds a run with other keys. Choose a new work_dir.")


def _run_all(jobs: list[Callable[[], None]]) -> None:
    """A point that fails does not stop the others."""
    failures = []
    for number, job in enumerate(jobs):
        try:
            job()
        except Exception as error:
            if not isinstance(error, UserError):
                traceback.print_exc()
            log.error(f"Point {number} failed: {error}")
            failures.append(f"point {number} ({brief(error)})")
    if failures:
        raise UserError(f"{len(failures)} of {len(jobs)} points failed: {'; '.join(failures)}")


def _sorted(schema: Any, argv: Sequence[str], operand: str | None) -> Arguments:
    arguments, words = Arguments(), iter(argv)
    keys, bare = [], []
    for word in words:
        name, equals, value = word.partition("=")
        if name in ("--multirun", "-m"):
            arguments.multirun = True
        elif name in ("--config-dir", "-cd"):
            arguments.config_dir = value if equals else next(words, "")
        elif name in SHOWING:
            arguments.showing[SHOWING[name]] = value if equals else next(words, "")
        elif name == "--resolve":
            arguments.showing["resolve"] = "always"
        elif operand and not word.startswith("-") and (not equals or os.path.exists(word)):
            bare.append(word)
        else:
            keys.append(word)
    for word in keys:
        _sort_key(schema, word, arguments)
    if operand and bare:
        arguments.verbatim[operand] = bare
    return arguments


def _sort_key(schema: Any, word: str, arguments: Arguments) -> None:
    name, equals, value = word.lstrip("+~").partition("=")
    if word.startswith("-"):
        raise UserError(f"There is no flag {name}. Keys take no dashes: write KEY=VALUE. --help lists them.")
    if not equals and not word.startswith("~"):
        is_a_run = is_key(schema, "work_dir") and os.path.isdir(word)
        advice = "For a run's folder, write work_dir=FOLDER." if is_a_run else "A value with spaces needs quotes."
        raise UserError(f"Expected KEY=VALUE, not {word!r}. --help lists the keys. {advice}")
    if name == "hydra.run.dir":
        raise UserError("hydra.run.dir is not a key here: use work_dir.")
    if name == "hydra/launcher":
        raise UserError("A multirun's points run here, one after the other. For Slurm, use jumpflow sweep.")
    if name.startswith(("hydra.", "hydra/")):
        arguments.overrides.append(word)
        return
    if name in getattr(schema, "GROUPS", ()):
        arguments.groups[name] = "" if word.startswith("~") else value
        return
    if word.startswith("+") and is_key(schema, ADDED) and not is_key(schema, name):
        if near := nearest_key(schema, name, cutoff=0.9):
            log.warning(f"+{name} adds a key of your own, which nothing reads. To set {near}, write that.")
        name = f"{ADDED}.{name}"

    declaration = declared(schema, name)
    arguments.verbatim.pop(name, None)  # the last word on a key wins
    arguments.reset = [key for key in arguments.reset if key != name]
    # The name of a built-in part is a choice, not text. A path to a user's part is text.
    names_code = is_users(value) or any(map(is_users, value.strip("[]").split(",")))
    is_text = names_code if declaration.parts else str in alternatives(declaration.kind) or name in TEXT_IN_TRAINING
    is_text |= name.startswith(MAPPINGS_OF_TEXT)
    if name in ("stop", "training.sampling.stop") and value.startswith("[") and value.endswith("]"):
        is_text = False  # Hydra's grammar keeps the blanks and line breaks within an item's quotes
    if word.startswith("~"):
        arguments.reset.append(name)
    elif is_text and not arguments.multirun:
        arguments.verbatim[name] = _text(name, value, alternatives(declaration.kind))
    else:
        arguments.overrides.append(f"++{name}={value}")


def _text(name: str, value: str, kinds: Sequence[Any]) -> str | list[str] | None:
    """`[a, b]` is a list, for a key that takes one. An item with a comma in it goes in double quotes."""
    if list[str] in kinds and value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        return [item.strip() for row in csv.reader([value[1:-1]], skipinitialspace=True) for item in row]
    is_unset = value in ("", "null") and NoneType in kinds and name not in ALWAYS_TEXT
    return None if is_unset else value
