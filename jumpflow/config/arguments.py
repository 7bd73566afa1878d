"""From a command line to the keys that the user stated. Hydra composes groups and sweeps, and stops here.

Only stated keys come out, not defaults, so a caller can lay them over a stored config. Values of text keys bypass
Hydra's grammar and arrive as typed, except under `--multirun`, where commas must keep their meaning.
"""

import csv
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any
from unittest.mock import patch

from ..errors import UserError, brief
from .fields import CONFIGS, alternatives, check, declared, flatten
from .parts import is_users

ALWAYS_TEXT = ("prompt", "label")  # for other keys, `null` and the empty string mean "unset"
FLAGS = ("--multirun", "-m", "--resolve", "--hydra-help")  # these and the next are Hydra's
FLAGS_WITH_VALUE = ("--config-dir", "-cd", "--config-name", "-cn", "--config-path", "-cp", "--cfg", "-c", "--info")
# Hydra would write its files and logs on every rank, and before a resume can be refused.
QUIET = (
    "hydra.output_subdir=null",
    "hydra.run.dir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.sweep.dir='runs/${now:%Y%m%d-%H%M%S}-multirun'",
)


@dataclass(frozen=True)
class Request:
    """One job, as it was asked for."""

    stated: dict[str, Any]
    """Dotted keys and their values, checked one by one."""
    overrides: Sequence[str] = ()
    hydra: dict[str, Any] = field(default_factory=dict)


def for_each_job(schema: Any, argv: Sequence[str], run: Callable[[Request], None], operand: str | None = None) -> None:
    """Call `run` once, or once for each point of a `--multirun`. Bare arguments are listed under the key `operand`."""
    multirun = bool({"-m", "--multirun"} & set(argv))
    bare = [argument for argument in argv if operand and ("=" not in argument or os.path.exists(argument))]
    flags, overrides, verbatim = _sort_arguments(schema, [word for word in argv if word not in bare], multirun)
    if operand and bare:
        verbatim[operand] = bare
    primary = "train" if hasattr(schema, "GROUPS") else None

    def request(values: dict[str, Any], settings: dict[str, Any]) -> Request:
        if missing := [name for name, value in values.items() if value == "???" and name not in verbatim]:
            raise UserError(f"This experiment needs {' and '.join(f'{name}=...' for name in missing)}")
        typed = settings["overrides"]["task"] if multirun else argv
        return Request(check(schema, values | verbatim), typed, {"hydra": settings})

    jobs: list[Any] = []  # a single job runs once Hydra has returned, so that its errors are not dressed as Hydra's

    def use(values: dict[str, Any], settings: dict[str, Any]) -> None:
        if multirun:
            run(request(values, settings))
        else:
            jobs.append((values, settings))

    _compose(primary, [*flags, *QUIET, *overrides], use)
    for job in jobs:
        run(request(*job))


def _compose(primary: str | None, argv: list[str], use: Callable[[dict[str, Any], dict[str, Any]], None]) -> None:
    """Have Hydra call `use` with each job's dotted keys and with its own settings."""
    import hydra
    from hydra.core.hydra_config import HydraConfig
    from hydra.errors import HydraException
    from hydra.types import RunMode
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    def job(composed: DictConfig) -> None:
        values: Any = OmegaConf.to_container(composed, resolve=True)
        settings: Any = HydraConfig.get()
        if primary and settings.mode == RunMode.MULTIRUN:  # each point gets a folder of its own
            values["work_dir"] = str(Path(values.get("work_dir") or settings.sweep.dir, settings.sweep.subdir))
        use(flatten(values), OmegaConf.to_container(settings, enum_to_str=True))  # type: ignore[arg-type]

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, where it would print them
    try:
        with patch.object(sys, "argv", ["jumpflow", *argv]):
            hydra.main(primary and str(CONFIGS), primary, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        choices = " ".join(str(error).partition("Available options")[2].partition("Config search path")[0].split()[2:])
        raise UserError(brief(error) + (f". The choices are: {choices}" if choices else "")) from None


def _sort_arguments(schema: Any, argv: Sequence[str], multirun: bool) -> tuple[list[str], list[str], dict[str, Any]]:
    """Hydra's flags, Hydra's overrides, and the text values that bypass it."""
    flags, overrides = [], []
    verbatim: dict[str, Any] = {}
    for before, argument in zip(["", *argv], argv, strict=False):
        name, equals, value = argument.lstrip("+").partition("=")
        verbatim.pop(name, None)  # the last value of a key wins
        if name in (*FLAGS, *FLAGS_WITH_VALUE) or before in FLAGS_WITH_VALUE:
            flags.append(argument)
        elif argument.startswith("-"):
            raise UserError(f"There is no flag {name}. Keys take no dashes: write KEY=VALUE. --help lists them.")
        elif not equals:
            raise UserError(
                f"Expected KEY=VALUE, not {argument!r}. --help lists the keys. A value with spaces needs quotes."
            )
        elif name == "hydra.run.dir":
            raise UserError("hydra.run.dir is not a key here: use work_dir.")
        elif name.startswith(("hydra.", "hydra/")):
            overrides.append(argument)
        elif name in getattr(schema, "GROUPS", ()):
            overrides.append(f"{name}={value}")
        elif _is_text(schema, name, value) and not multirun:
            verbatim[name] = _text(name, value, alternatives(declared(schema, name).kind))
        else:
            overrides.append(f"++{name}={value}")
    return flags, overrides, verbatim


def _is_text(schema: Any, name: str, value: str) -> bool:
    """The name of a built-in part is a choice, which other keys may interpolate. A path to a user's is text."""
    declaration = declared(schema, name)
    return is_users(value) if declaration.parts else str in alternatives(declaration.kind)


def _text(name: str, value: str, kinds: Sequence[Any]) -> str | list[str] | None:
    """`[a, b]` is a list, for a key that takes one. An item with a comma in it goes in double quotes."""
    if list[str] in kinds and value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        return [item.strip() for row in csv.reader([value[1:-1]], skipinitialspace=True) for item in row]
    return None if value in ("", "null") and NoneType in kinds and name not in ALWAYS_TEXT else value
