"""A config as YAML: for `--cfg job`, and for a work directory. Keys that the user added stand where they were typed."""

from dataclasses import asdict
from typing import Any

import yaml

from ..errors import UserError
from .fields import ADDED, build, flatten, nested

ADDED_KEYS = "added_keys"


def as_tree(config: Any) -> dict[str, Any]:
    tree = asdict(config)
    if not (added := flatten(tree.pop(ADDED, {}))):
        return tree
    return nested(added, into=tree) | {ADDED_KEYS: list(added)}


def from_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """The dotted keys of what `as_tree` gave."""
    values = flatten(tree)
    added = values.pop(ADDED_KEYS, [])
    return {f"{ADDED}.{key}" if key in added else key: value for key, value in values.items()}


def as_yaml(tree: Any) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).removesuffix("...\n")


def shown(schema: Any, stated: dict[str, Any], hydra: dict[str, Any], flags: dict[str, str]) -> str:
    """What `--cfg job|hydra|all` prints, or with `-p` a part of it. It is always resolved."""
    job = as_tree(build(schema, stated))
    choices = {"job": job, "hydra": hydra, "all": hydra | job}
    if (which := flags.get("cfg", "job")) not in choices:
        raise UserError(f"--cfg takes job, hydra or all, not {which!r}.")
    part, package = choices[which], flags.get("package", "_global_")
    if package == "_global_":
        return as_yaml(part)
    for word in package.split("."):
        if not isinstance(part, dict) or word not in part:
            raise UserError(f"The config has no {package}. It has: {', '.join(choices[which])}.")
        part = part[word]
    return f"# @package {package}\n{as_yaml(part)}"
