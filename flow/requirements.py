"""How a sampler or an objective states what it needs of the other parts."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

Part = TypeVar("Part", bound=Callable[..., Any])


def needs(*always: str, **if_given: str) -> Callable[[Part], Part]:
    """Mark a function or a class, so that a run that lacks what it needs is rejected before any work.

    A need is the name of one of the path's bounds, or of an attribute of the path, or else of the network, that must
    be there and be true. `needs("flow_step", eta="corrector_step")` needs the second only if the option `eta` is given.
    """

    def mark(part: Part) -> Part:
        part._needs = (always, if_given)  # type: ignore[attr-defined]
        return part

    return mark


def needs_of(part: object, options: Collection[str] = ()) -> list[str]:
    """What a part needs if it is given these options."""
    while isinstance(part, partial):
        part = part.func
    always, if_given = getattr(part, "_needs", ((), {}))
    return [*always, *(need for option, need in if_given.items() if option in options)]
