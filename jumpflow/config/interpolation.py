"""`${optim.n_iters}` in a value: what it stands for, and where it is only text."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError, brief
from .fields import ADDED, as_flat, build, defaults_of, flatten, hints, listed, nested
from .parts import is_users

log = logging.getLogger(__name__)
TEXT_IN_TRAINING = tuple(f"training.sampling.{name}" for name in ("prompt", "label", "regex", "system", "stop"))
ALWAYS_TEXT = ("prompt", "label", "regex", "ban", "system", "stop", "given", *TEXT_IN_TRAINING)
MAPPINGS_OF_TEXT = ("given.", "conditions.", "training.sampling.given.", "training.sampling.conditions.")


def resolved(schema: Any, values: dict[str, Any], typed_as_text: Collection[str]) -> dict[str, Any]:
    """A key that is not stated stands for its default, or in a resume for its stored value."""
    pending = {key: value for key, value in values.items() if key not in ALWAYS_TEXT and _is_pending(value)}
    pending = {key: value for key, value in pending.items() if not key.startswith(MAPPINGS_OF_TEXT)}
    if not pending:
        return values
    plain = {key: value for key, value in values.items() if key not in pending}
    known = defaults_of(schema) | plain
    with suppress(UserError):  # some defaults follow from other keys
        known |= as_flat(build(schema, plain))
    if "work_dir" in pending:
        plain["work_dir"] = _resolve(schema, "work_dir", known, pending, typed_as_text)
    if hasattr(schema, "GROUPS") and plain.get("work_dir"):
        known |= _stored(plain["work_dir"]) | plain
    return values | {key: _resolve(schema, key, known, pending, typed_as_text) for key in pending} | plain


def _is_pending(value: Any) -> bool:
    """A path that exists is taken literally."""
    for text in (item for item in listed(value) if isinstance(item, str) and "${" in item):
        path = text.rpartition(":")[0] if is_users(text) else text
        if not os.path.exists(os.path.expanduser(path)):
            return True
    return False


def _stored(work_dir: str) -> dict[str, Any]:
    try:
        return flatten(yaml.safe_load(Path(work_dir, ".hydra/config.yaml").expanduser().read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError):  # there is no run yet, or planning will say what is wrong with it
        return {}


def _resolve(schema: Any, key: str, known: dict[str, Any], pending: dict[str, Any], as_text: Collection[str]) -> Any:
    from hydra.core.utils import setup_globals
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    setup_globals()  # ${now:...}
    context = {name: _escaped(value) for name, value in known.items()}
    for name, value in pending.items():
        items = [item if _is_pending(item) else _escaped(item) for item in listed(value)]
        context[name] = items if isinstance(value, list) else items[0]
    context |= {name.removeprefix(f"{ADDED}."): value for name, value in context.items()}
    try:
        value = OmegaConf.select(OmegaConf.create(nested(context)), key, throw_on_missing=True)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        meant_a_key = any(word in (*hints(schema), "hydra") for word in re.findall(r"\$\{(\w+)", str(pending[key])))
        if meant_a_key or key not in as_text:
            raise UserError(f"Cannot resolve {key}={pending[key]}: {brief(error)}") from None
        log.warning(f"{key}={pending[key]} is taken as it is, since it cannot be resolved: {brief(error)}")
        return pending[key]


def _escaped(value: Any) -> Any:
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
