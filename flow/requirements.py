"""How a sampler or an objective states what it needs of the other parts."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from .paths.path import Path

Part = TypeVar("Part", bound=Callable[..., Any])


def needs(*always: str, **if_given: str) -> Callable[[Part], Part]:
    """Mark a function or a class, so that a run that lacks what it needs is refused before any work.

    A need is the name of one of the path's bounds, or of an attribute of the path, or else of the network, that must
    be there and be true. `needs("flow_step", eta="corrector_step")` needs the second only if the option `eta` is given.
    """

    def mark(part: Part) -> Part:
        part._needs = (always, if_given)  # type: ignore[attr-defined]
        return part

    return mark


def always_needs(part: object, need: str) -> bool:
    while isinstance(part, partial):
        part = part.func
    return need in getattr(part, "_needs", ((), {}))[0]


def unmet_needs(part: object, options: Collection[str], path: Path, network: object) -> list[str]:
    always, if_given = getattr(part, "_needs", ((), {}))
    wanted = [*always, *(need for option, need in if_given.items() if option in options)]

    def is_met(need: str) -> bool:
        value = getattr(path if hasattr(path, need) else network, need, None)
        return need in path.bounds or (value is not None and value is not False)

    return [need for need in wanted if not is_met(need)]
