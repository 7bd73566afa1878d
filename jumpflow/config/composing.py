"""Hydra's part: composing bundles and overrides, and spanning a multirun. Hydra stops here."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import yaml

from ..errors import UserError, brief
from .fields import CONFIGS, defaults_of, flatten

if TYPE_CHECKING:
    from .arguments import Arguments

# Hydra would write its files and logs on every rank, and before a resume can be refused.
QUIET = (
    "hydra.output_subdir=null",
    "hydra.run.dir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.sweep.dir='runs/${now:%Y%m%d-%H%M%S}-multirun'",
)
EMPTY = "_none_"  # a bundle with no keys, in every group
# train.yaml has each of these groups twice. An experiment can choose only the one before it, as Hydra has it, and
# the command line chooses the one after it, so that its choice wins over the experiment's keys too.
AFTER_THE_EXPERIMENT = {"corpus": "corpus@chosen.data", "model": "model@chosen.model"}
CHOSEN = "chosen."


def group_overrides(arguments: "Arguments") -> list[str]:
    has_our_slots = not {"--config-name", "-cn"} & set(arguments.flags)
    overrides = []
    for group, value in arguments.groups.items():
        choices = value.split(",") if arguments.multirun else [value]
        chosen = ",".join(_stored(group, choice) for choice in choices)
        if group in AFTER_THE_EXPERIMENT and has_our_slots:
            overrides += [f"{group}={EMPTY}", f"{AFTER_THE_EXPERIMENT[group]}={chosen}"]
        else:
            overrides.append(f"{group}={chosen}")
    return overrides


def _stored(group: str, choice: str) -> str:
    """The name under which Hydra knows a bundle, which may be given as the path of a file."""
    from hydra.core.config_store import ConfigStore
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    file = Path(choice).expanduser()
    if file.suffix.lower() not in (".yaml", ".yml") or (not file.is_file() and file.name == choice):
        return EMPTY if choice in ("", "null") else choice
    try:
        bundle = OmegaConf.load(file)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {group}={choice}: {' '.join(str(error).split())}") from None
    if not isinstance(bundle, DictConfig):
        raise UserError(f"{group}={choice} must be a mapping of keys to values.")
    name = "_file_" + "".join(
        letter if letter.isascii() and letter.isalnum() else f"_{ord(letter):x}_" for letter in choice
    )
    package = {"experiment": "_global_", "corpus": "data"}.get(group, group)
    ConfigStore.instance().store(name, bundle, group=group, package=package)
    return name


def compose(
    schema: Any, flags: list[str], overrides: list[str], use: Callable[[dict[str, Any], dict[str, Any]], None]
) -> None:
    """Have Hydra call `use` with each job's stated keys, dotted and not yet resolved, and with its own settings."""
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from hydra.errors import HydraException
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    groups = getattr(schema, "GROUPS", ())
    sections = {key.partition(".")[0] for key in defaults_of(schema) if "." in key}
    edited: dict[str, Any] = {}
    if groups:
        # This bundle empties the sections of train.yaml, so that all that is in them in the end has been stated.
        defaults, store = defaults_of(schema), ConfigStore.instance()
        store.store("unstated", dict.fromkeys(sections), package="_global_")
        for group in groups:
            store.store(EMPTY, {}, group=group, package="_global_")
        written = flatten(OmegaConf.to_container(OmegaConf.load(CONFIGS / "train.yaml")))  # type: ignore[arg-type]
        edited = {key: value for key, value in written.items() if key != "defaults" and defaults.get(key) != value}

    def job(composed: DictConfig) -> None:
        values: Any = OmegaConf.to_container(composed)
        own: Any = HydraConfig.get()
        settings: Any = OmegaConf.to_container(own, enum_to_str=True)
        if settings["mode"] == "MULTIRUN":
            settings["sweep"] |= {"dir": str(own.sweep.dir), "subdir": str(own.sweep.subdir)}
        stated = edited | {
            key: value for key, value in flatten(values).items() if key not in sections or value is not None
        }
        typed = {override.lstrip("+").partition("=")[0] for override in overrides}
        for key in [key for key in stated if key.startswith(CHOSEN)]:
            value = stated.pop(key)
            if key.removeprefix(CHOSEN) not in typed:
                stated[key.removeprefix(CHOSEN)] = value
        use(stated, settings)

    try:
        with _on_its_own([*flags, *QUIET, *overrides]):
            hydra.main(str(CONFIGS) if groups else None, "train" if groups else None, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        listing = str(error).partition("Available options")[2].partition("Config search path")[0].split()[2:]
        choices = " ".join(choice for choice in listing if not choice.startswith("_"))
        raise UserError(brief(error) + (f". The choices are: {choices}" if choices else "")) from None


@contextmanager
def _on_its_own(argv: list[str]) -> Iterator[None]:
    """Hydra reads the process's arguments and keeps global state, which may be that of a program that calls us."""
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.hydra_config import HydraConfig

    with (
        patch.object(sys, "argv", ["jumpflow", *argv]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # Hydra then raises errors, where it would print them
        patch.object(GlobalHydra.instance(), "hydra", None),
        patch.object(HydraConfig.instance(), "cfg", None),
    ):
        yield
