"""A record of a part that was given from Python, by which a resume and a report tell it from another."""

import dis
import hashlib
import inspect
import os
import site
import sysconfig
from argparse import Namespace
from dataclasses import is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..system.cache import digest

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), os.path.dirname(os.path.dirname(__file__)))
CONSTANTS = (type(None), int, float, complex, str, bytes, range, np.generic, os.PathLike)
DEEPEST = 8


def record_of(target: Any) -> dict[str, str]:
    """Files: its source, if that can be found, and a hash of all that the source leaves open, which may be secret."""
    source = _source(target)
    return ({"source.py": source} if source else {}) | {"values.py": f"# {digest(_described(target, ()))}\n"}


def _source(target: Any) -> str | None:
    try:
        return inspect.getsource(target)
    except (OSError, TypeError):  # it was typed at a prompt, or is a partial or an instance
        return None


def _described(value: Any, within: tuple[int, ...]) -> str:
    """Describe a value in one line that is the same in every process. `within` has the ids of its containers."""
    if isinstance(value, CONSTANTS):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        numbers = value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value
        data = repr(numbers.tolist()).encode() if numbers.dtype.hasobject else numbers.tobytes()
        return f"array {numbers.shape} {hashlib.sha256(data).hexdigest()}"
    if id(value) in within or len(within) > DEEPEST:
        return "..."
    name, parts = _name_and_parts(value)
    described = sorted(f"{key}={_described(part, (*within, id(value)))}" for key, part in parts.items())
    return f"{name}({', '.join(described)})"


def _name_and_parts(value: Any) -> tuple[str, dict[Any, Any]]:
    if isinstance(value, dict):
        return "dict", {_described(key, ()): item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return "list", dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return "set", {_described(item, ()): None for item in value}
    if isinstance(value, partial):
        return "partial", {"of": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, MethodType):
        return "method", {"of": value.__self__, "function": value.__func__}
    if isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(LIBRARIES):
        return f"{value.__name__} {digest(_source(value) or _compiled(value.__code__))}", _values_of(value)
    if isinstance(value, type):
        methods = {name: item for name, item in vars(value).items() if _is_a_setting(item) and name[0] != "_"}
        methods |= {name: vars(value)[name] for name in ("__init__", "__call__") if name in vars(value)}
        is_users = any(isinstance(item, FunctionType) for item in methods.values())
        return value.__name__, methods | {"bases": value.__bases__} if is_users else {}
    if inspect.isroutine(value) or inspect.ismodule(value):
        return value.__name__, {"wraps": getattr(value, "__wrapped__", None)}
    return "instance", {"of": type(value), **getattr(value, "__dict__", {})}


def _compiled(code: CodeType) -> list[Any]:
    constants = [_compiled(each) if isinstance(each, CodeType) else _described(each, ()) for each in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _values_of(function: FunctionType) -> dict[str, Any]:
    """A function's defaults, and the settings that it reads. A list there, or what it assigns to, may be its log."""
    around = inspect.getclosurevars(function)
    assigned = {
        step.argval for step in dis.get_instructions(function) if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    variables = {**around.globals, **around.nonlocals}
    read = {name: value for name, value in variables.items() if name not in assigned and _is_a_setting(value)}
    return read | {"defaults": (function.__defaults__, function.__kwdefaults__)}


def _is_a_setting(value: Any) -> bool:
    kinds = (*CONSTANTS, tuple, dict, Namespace, SimpleNamespace, FunctionType, partial, torch.Tensor, np.ndarray)
    return isinstance(value, kinds) or is_dataclass(value)
