"""A sweep file, and the points that it stands for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from ..config.arguments import Request, for_each_job
from ..config.fields import Binds, build, declared, key
from ..config.train import TrainConfig
from ..errors import UserError, blamed
from ..system.cache import digest

VERSION = 1
MOST_POINTS = 10_000


@dataclass
class Resources:
    ranks: int = key(1, "Processes on each node.", at_least=1, at_most=4096)
    nodes: int = key(1, "Nodes, on Slurm.", at_least=1, at_most=10**5)
    slurm: dict[str, Any] = key({}, "Options for sbatch, as submitit names them.")

    def __post_init__(self) -> None:
        if not isinstance(self.slurm.get("time", 0), int):
            raise UserError(f"slurm.time must be a whole number of minutes, not {self.slurm['time']}.")
        for name, value in self.slurm.items():
            if name not in ("setup", "teardown") and "\n" in str(value):
                raise UserError(f"slurm.{name} has a line break, after which the rest would run as a command.")


@dataclass(frozen=True)
class Point:
    name: str
    overrides: Sequence[str]
    stated: dict[str, Any]
    group: str
    resources: Resources
    folder: Path


def read_points(file: Path, root: Path) -> list[Point]:
    """One point for each way to take one preset from every axis."""
    sweep = _read(file)
    groups = {"default": Resources()}
    for name, values in _mapping(sweep.get("resources") or {}, f"{file}: resources").items():
        with blamed(f"{file}, resources.{name}"):
            groups[name] = build(Resources, _mapping(values, "it"))
    axes = [
        [
            (name, _preset(preset, f"{file}: grid.{axis}.{name}"))
            for name, preset in _mapping(presets, f"{file}: grid.{axis}").items()
        ]
        for axis, presets in _mapping(sweep.get("grid"), f"{file}: grid").items()
    ]
    if (count := math.prod(map(len, axes))) > MOST_POINTS:
        raise UserError(f"{file} has {count:,} points, and a sweep has at most {MOST_POINTS:,}.")
    base = _preset(sweep.get("base"), f"{file}: base")
    points: dict[str, Point] = {}
    for choice in product(*axes):
        name = "-".join(name for name, _ in choice)
        with blamed(f"{file}, point {name}"):
            point = _point(name, [*base, *(item for _, preset in choice for item in preset)], groups, root)
        if (other := points.setdefault(point.folder.name[-8:], point)) is not point:
            raise UserError(f"{file}: the points {other.name} and {name} are the same experiment.")
    if not points:
        raise UserError(f"{file}: an axis of the grid has no presets.")
    return list(points.values())


class _Loader(yaml.SafeLoader):
    """YAML would read 2:00:00 as the number 7200, which Slurm would take for minutes."""

    def integer(self, node: Any) -> int | str:
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            tree = yaml.compose(stream)
            stream.seek(0)
            sweep = _mapping(yaml.load(stream, _Loader), str(file))
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if sweep.get("version") != VERSION:
        raise UserError(f"{file} must have `version: {VERSION}`, which is the one that this jumpflow reads.")
    if unknown := set(sweep) - {"version", "base", "grid", "resources"}:
        raise UserError(f"{file} has {', '.join(sorted(unknown))}. A sweep has version, base, grid and resources.")
    return sweep | {name: value for name, value in _as_typed(tree, file).items() if name in ("base", "grid")}


def _as_typed(node: Any, file: Path) -> Any:
    """YAML with every scalar as text: a preset may be called `on` or `1e-3`. A repeated name would lose a preset."""
    if isinstance(node, yaml.MappingNode):
        names = [str(name.value) for name, _ in node.value]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{file} has {repeated[0]} twice in one place.")
        return {name: _as_typed(value, file) for name, (_, value) in zip(names, node.value, strict=True)}
    return [_as_typed(item, file) for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value


def _mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where} must be a mapping of names to values.")
    return {str(name): item for name, item in value.items()}


def _preset(value: Any, where: str) -> list[str]:
    if value and not (isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value)):
        raise UserError(f"{where} must be a list of KEY=VALUE, as on the command line.")
    return value or []


def _point(name: str, items: Sequence[str], groups: dict[str, Resources], root: Path) -> Point:
    values = dict(item.split("=", 1) for item in items)  # a later preset wins
    if (group := values.pop("resources", "default")) not in groups:
        raise UserError(f"there are no resources named {group}.")
    if "work_dir" in values or any(name.startswith("-") for name in values):
        raise UserError("a point cannot set work_dir or flags. To move the whole sweep, give folder=.")
    overrides = [f"{name}={value}" for name, value in values.items()]
    requests: list[Request] = []
    for_each_job(TrainConfig, overrides, requests.append)
    stated = requests[0].stated
    incidental = [name for name in stated if declared(TrainConfig, name).binds in (Binds.NOTHING, Binds.COMMAND)]
    tag = digest({name: value for name, value in stated.items() if name not in incidental})[:8]
    folder = next(root.glob(f"*-{tag}"), root / f"{quote(name, safe='')[:100]}-{tag}")  # presets may have been renamed
    return Point(name, overrides, stated, group, groups[group], folder)
