"""Hydra's part: composing config groups and overrides, and spanning a multirun. Hydra stops here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ..errors import UserError, brief
from .fields import CONFIGS, defaults_of, flatten

if TYPE_CHECKING:
    from .arguments import Arguments

Job = tuple[dict[str, Any], dict[str, Any]]  # its stated keys, dotted and not yet resolved, and Hydra's own settings
# Hydra would write its files and logs on every rank, and before a resume can be rejected.
QUIET = (
    "hydra.output_subdir=null",
    "hydra.run.dir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.sweep.dir='runs/${now:%Y%m%d-%H%M%S}-multirun'",
)
EMPTY = "_none_"  # a preset with no keys, in every group
# train.yaml has each of these groups twice. An experiment can choose only the one before it, as Hydra has it, and
# the command line chooses the one after it, so that its choice wins over the experiment's keys too.
AFTER_THE_EXPERIMENT = {"corpus": "corpus@chosen.data", "model": "model@chosen.model"}
CHOSEN = "chosen."


def compose(schema: Any, arguments: "Arguments") -> list[Job]:
    """The one job that the arguments describe, or each point of a multirun."""
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode
    from omegaconf import OmegaConf

    groups, jobs = getattr(schema, "GROUPS", ()), []
    name, overrides = "train" if groups else None, [*QUIET, *_group_overrides(arguments), *arguments.overrides]

    def add(composed: Any, settings: Any) -> None:
        values: Any = OmegaConf.to_container(composed)
        own: Any = OmegaConf.to_container(settings, enum_to_str=True)
        if arguments.multirun:
            own["sweep"] |= {"dir": str(settings.sweep.dir), "subdir": str(settings.sweep.subdir)}
        values.pop("hydra", None)
        jobs.append((_stated(schema, flatten(values), overrides), own))

    with _hydra(schema, arguments.config_dir) as hydra:
        if arguments.multirun:
            hydra.multirun(
                name, lambda composed: add(composed, HydraConfig.get()), overrides, with_log_configuration=False
            )
        else:
            composed = hydra.compose_config(name, overrides, RunMode.RUN)
            add(composed, composed.hydra)
    return jobs


@contextmanager
def _hydra(schema: Any, config_dir: str | None) -> Iterator[Any]:
    """An instance of our own. A program that calls us may have one too, and keeps its config."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.hydra import Hydra
    from hydra._internal.utils import create_config_search_path
    from hydra.core.config_search_path import SearchPathQuery
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from hydra.errors import HydraException
    from hydra.version import setbase
    from omegaconf.errors import OmegaConfBaseException

    setbase("1.3")
    search_path, store = create_config_search_path(str(CONFIGS)), ConfigStore.instance()
    if config_dir:
        if not Path(config_dir).is_dir():
            raise UserError(f"--config-dir {config_dir} is no folder.")
        search_path.prepend("command-line", f"file://{Path(config_dir).absolute()}", SearchPathQuery("schema"))
    # This preset empties the sections of train.yaml, so that all that is in them in the end has been stated.
    store.store("unstated", dict.fromkeys(_sections(schema)), package="_global_")
    for group in getattr(schema, "GROUPS", ()):
        store.store(EMPTY, {}, group=group, package="_global_")
    callers = HydraConfig.instance().cfg
    try:
        yield Hydra("jumpflow", ConfigLoaderImpl(search_path))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        listing = str(error).partition("Available options")[2].partition("Config search path")[0].split()[2:]
        choices = " ".join(choice for choice in listing if not choice.startswith("_"))
        raise UserError(brief(error) + (f". The choices are: {choices}" if choices else "")) from None
    finally:
        HydraConfig.instance().cfg = callers


def _sections(schema: Any) -> set[str]:
    return {key.partition(".")[0] for key in defaults_of(schema) if "." in key}


def _stated(schema: Any, composed: Mapping[str, Any], overrides: list[str]) -> dict[str, Any]:
    """What the user has edited in train.yaml, what Hydra has composed, and what the command line's presets say."""
    stated, sections = _edited_defaults(schema) if hasattr(schema, "GROUPS") else {}, _sections(schema)
    stated |= {key: value for key, value in composed.items() if key not in sections or value is not None}
    typed = {override.lstrip("+").partition("=")[0] for override in overrides}
    chosen = {key.removeprefix(CHOSEN): stated.pop(key) for key in list(stated) if key.startswith(CHOSEN)}
    return stated | {key: value for key, value in chosen.items() if key not in typed}


def _edited_defaults(schema: Any) -> dict[str, Any]:
    written, defaults = _parsed((CONFIGS / "train.yaml").read_text(encoding="utf-8")), defaults_of(schema)
    return {key: value for key, value in written.items() if key != "defaults" and defaults.get(key) != value}


@cache
def _parsed(text: str) -> dict[str, Any]:
    from omegaconf import OmegaConf

    values: Any = OmegaConf.to_container(OmegaConf.create(text))
    return flatten(values)


def _group_overrides(arguments: "Arguments") -> list[str]:
    overrides = []
    for group, value in arguments.groups.items():
        choices = value.split(",") if arguments.multirun else [value]
        chosen = ",".join(_stored(group, choice) for choice in choices)
        if group in AFTER_THE_EXPERIMENT:
            overrides += [f"{group}={EMPTY}", f"{AFTER_THE_EXPERIMENT[group]}={chosen}"]
        else:
            overrides.append(f"{group}={chosen}")
    return overrides


def _stored(group: str, choice: str) -> str:
    """The name under which Hydra knows a preset, which may be given as the path of a file."""
    from hydra.core.config_store import ConfigStore
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    file = Path(choice).expanduser()
    if file.suffix.lower() not in (".yaml", ".yml") or (not file.is_file() and file.name == choice):
        return EMPTY if choice in ("", "null") else choice
    try:
        preset = OmegaConf.load(file)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {group}={choice}: {' '.join(str(error).split())}") from None
    if not isinstance(preset, DictConfig):
        raise UserError(f"{group}={choice} must be a mapping of keys to values.")
    name = "_file_" + "".join(
        letter if letter.isascii() and letter.isalnum() else f"_{ord(letter):x}_" for letter in choice
    )
    package = {"experiment": "_global_", "corpus": "data"}.get(group, group)
    ConfigStore.instance().store(name, preset, group=group, package=package)
    return name
