"""Declaring config keys, and building checked dataclasses from plain values."""

import dataclasses
import difflib
import operator
import sys
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ..errors import UserError
from .parts import is_users

T = TypeVar("T")
CONFIGS = (Path(__file__).parents[1] / "configs").resolve()
LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
UNLIMITED = 10**18  # the limit of a count that costs nothing by being large. It fits in 64 bits.
ADDED = "added"  # the mapping that +KEY=VALUE adds to
MOST_SEED = 2**64 - 1
KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


class Binds(Enum):
    """What a training key is bound to, which says when it may change. A group's `BINDS` is its keys' default."""

    WEIGHTS = auto()
    """Neither a resume nor fine-tuning can change it."""
    MODEL = auto()
    """A resume cannot change it. Fine-tuning keeps it unless told otherwise."""
    RUN = auto()
    """A resume cannot change it."""
    RESULT = auto()
    """A resume can change it, and that changes what is learned or measured."""
    NOTHING = auto()
    """It only says how a job is run, so a sweep's point keeps its folder."""
    COMMAND = auto()
    """As NOTHING, and it holds for one command: a resume does not take it from the stored config."""


def key(
    default: Any,
    meaning: str,
    *,
    binds: Binds | None = None,
    parts: Mapping[str, str] | None = None,
    may_be_empty: bool = False,
    **limits: float,
) -> Any:
    """A config key. `meaning` is its line in `--help` and in the reference; `limits` are named in `LIMITS`.

    A key with `parts` takes one of those names, or names code of the user's.
    A list has an item, unless it `may_be_empty`.
    """
    metadata = {"meaning": meaning, "binds": binds, "parts": parts, "limits": limits, "may_be_empty": may_be_empty}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@cache
def hints(schema: Any) -> dict[str, Any]:
    """The type of each key."""
    types = get_type_hints(schema)
    return {field.name: types[field.name] for field in dataclasses.fields(schema)}


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def leaves(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """(dotted name, type, field) of every key."""
    for field in dataclasses.fields(schema):
        kind = hints(schema)[field.name]
        if dataclasses.is_dataclass(kind):
            yield from leaves(kind, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, kind, field


@dataclasses.dataclass(frozen=True)
class Declared:
    """What the schema says of a dotted key."""

    kind: Any
    binds: Binds = Binds.RUN
    parts: Mapping[str, str] | None = None
    limits: Mapping[str, float] = dataclasses.field(default_factory=dict)
    may_be_empty: bool = False


@lru_cache(maxsize=4096)
def declared(schema: Any, name: str) -> Declared:
    """An entry of a mapping is declared as the mapping is. An unknown key is an error that suggests the nearest one."""
    found = Declared(schema)
    for word in name.split("."):
        group = found.kind
        if mappings := [kind for kind in alternatives(group) if get_origin(kind) is dict]:
            found = dataclasses.replace(found, kind=get_args(mappings[0])[1])
        elif isinstance(group, type) and dataclasses.is_dataclass(group) and word in hints(group):
            metadata = group.__dataclass_fields__[word].metadata
            binds = metadata.get("binds") or getattr(group, "BINDS", Binds.RUN)
            limits, may_be_empty = metadata.get("limits", {}), metadata.get("may_be_empty", False)
            found = Declared(hints(group)[word], binds, metadata.get("parts"), limits, may_be_empty)
        elif group is not Any:
            raise _unknown(schema, name)
    return found


def _unknown(schema: Any, name: str) -> UserError:
    for old, advice in getattr(schema, "REPLACED", {}).items():
        if name == old or name.startswith(f"{old}."):
            return UserError(f"{name} is not a key here: {advice}.")
    near = nearest_key(schema, name)
    return UserError(f"Unknown key {name}. " + (f"Did you mean {near}?" if near else "--help lists the keys."))


def is_key(schema: Any, name: str) -> bool:
    try:
        declared(schema, name)
    except UserError:
        return False
    return True


def nearest_key(schema: Any, name: str, cutoff: float = 0.6) -> str | None:
    names = [known for known, _, _ in leaves(schema)]
    same_ending = [known for known in names if known.split(".")[-1] == name.split(".")[-1]]
    return next(iter(same_ending or difflib.get_close_matches(name, names, n=1, cutoff=cutoff)), None)


def defaults_of(schema: Any) -> dict[str, Any]:
    """Each key's default, as it is declared. A mapping is empty by default, and so has no keys."""
    return flatten({name: default_of(field) for name, _, field in leaves(schema)})


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def nested(values: Mapping[str, Any], into: dict[str, Any] | None = None) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    tree = {} if into is None else into
    for name, value in values.items():
        *groups, last = name.split(".")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
            if not isinstance(node, dict):
                raise UserError(f"{name} cannot be set, since {group} has a value and so no keys.")
        node[last] = value
    return tree


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def as_flat(config: Any) -> dict[str, Any]:
    return flatten(dataclasses.asdict(config))


def check(schema: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys with their values, each converted to its type and held to its limits."""
    checked = {}
    for name, given in values.items():
        declaration = declared(schema, name)
        is_empty = declaration.may_be_empty and isinstance(given, list | tuple) and not given
        value: Any = [] if is_empty else _convert(name, given, declaration.kind)
        if declaration.parts and isinstance(value, list):
            value = [_part_name(name, item, declaration.parts) for item in value]
        elif declaration.parts and value is not None:
            value = _part_name(name, value, declaration.parts)
        for limit, bound in declaration.limits.items():
            for item in listed(value):
                if not LIMITS[limit](item, bound):
                    raise UserError(f"{name} must be {limit.replace('_', ' ')} {bound:,}, not {item}.")
        checked[name] = value
    return checked


def _part_name(name: str, value: str, built_in: Mapping[str, str]) -> str:
    if value.lower() in built_in:
        return value.lower()
    if not is_users(value):
        raise UserError(f"{name} must be one of {', '.join(built_in)}, or FILE.py:NAME, not {value!r}.")
    return value


def _convert(name: str, value: Any, kind: Any) -> Any:
    number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
    if dataclasses.is_dataclass(kind):
        examples = [f"{name}.{field.name}" for field in dataclasses.fields(kind) if field.name in ("train", "path")]
        raise UserError(f"{name} is a group of keys. Set {examples[0] if examples else 'one of them'}; see --help.")
    for option in alternatives(kind):
        if get_origin(option) is Literal:
            if str(value).lower() in get_args(option):
                return str(value).lower()
        elif get_origin(option) is list:
            if isinstance(value, list | tuple) and value:
                return [_convert(name, item, get_args(option)[0]) for item in value]
        elif option in (int, float):
            if number and (option is float or value == int(value)):
                return option(value)
        elif option is str and (isinstance(value, Path) or (number and isinstance(value, int))):
            return str(value)
        elif option is Any or (get_origin(option) is None and isinstance(value, option)):
            return value
    raise UserError(f"{name} must be {describe(kind)}, not {repr(value)[:80]}.")


def describe(kind: Any) -> str:
    words = [
        "one of " + ", ".join(get_args(option))
        if get_origin(option) is Literal
        else KINDS.get(get_origin(option) or option, "a group of keys")
        for option in alternatives(kind)
        if option is not NoneType
    ]
    return " or ".join(words)


def build(schema: type[T], values: Mapping[str, Any]) -> T:
    """An instance of `schema`: its defaults, overlaid with `values`, whose keys are dotted or nested."""
    return _instance(schema, nested(check(schema, flatten(values))))


def _instance(kind: Any, value: Any) -> Any:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _instance(hints(kind)[name], item) for name, item in value.items()})
    if get_origin(kind) is dict:
        return {name: _instance(get_args(kind)[1], item) for name, item in value.items()}
    return value


def changed(config: T, values: Mapping[str, Any]) -> T:
    """A checked copy of a config, with these dotted keys. No config is changed in place."""
    return build(type(config), as_flat(config) | dict(values)) if values else config


def settle(config: Any, name: str, default: Any) -> None:
    """While a config is made, give a key that is not set the default that follows from the other keys."""
    if getattr(config, name) is None:
        object.__setattr__(config, name, default)


def subset(schema: type[T], config: Any) -> T:
    """The keys of `schema`, from a config that has those and more."""
    return schema(**{name: getattr(config, name) for name, _, _ in leaves(schema)})


def listed(value: T | list[T] | None) -> list[T]:
    """A key that takes one value or several, as a list."""
    return [] if value is None else value if isinstance(value, list) else [value]
