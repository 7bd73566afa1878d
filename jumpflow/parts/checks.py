"""Whether a part is what its key asks for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from ..errors import UserError
from ..flow import Schedule
from ..flow.adapters import can_take, has_two_halves
from .resolver import Part

TOLERANCE = 1e-6


def check_schedule(part: Part, schedule: Schedule) -> None:
    check_attributes(part, schedule, {})
    t = np.linspace(0, 1, 65)
    kappa = schedule.kappa(t)
    if not isinstance(kappa, np.ndarray) or kappa.shape != t.shape:
        raise UserError(f"{part}: kappa must give a NumPy array of the shape of t.")
    if not np.allclose(kappa[[0, -1]], [0, 1], rtol=0, atol=TOLERANCE):
        raise UserError(f"{part}: kappa must go from 0 at t = 0 to 1 at t = 1, not from {kappa[0]:g} to {kappa[-1]:g}.")
    if not (np.diff(kappa) >= 0).all():
        raise UserError(f"{part}: kappa must never fall.")
    kappa = kappa.clip(0, 1)
    times = schedule.time(kappa)
    if not isinstance(times, np.ndarray) or times.shape != t.shape:
        raise UserError(f"{part}: time must give a NumPy array of the shape of kappa.")
    if not np.allclose(schedule.kappa(times), kappa, rtol=0, atol=TOLERANCE):
        raise UserError(f"{part}: time must be the inverse of kappa. Leave it out, and it is found by bisection.")


def check_attributes(part: Part, made: object, given: Mapping[str, object]) -> None:
    """A path, a source or a schedule must keep what it is given, and has no weights that are trained."""
    for name, value in given.items():
        if (own := getattr(made, name, None)) != value:
            raise UserError(f"{part} must have the attribute {name}, as it is offered: {value}, not {own}.")
    owned = [made, *getattr(made, "__dict__", {}).values()]
    weights = [*owned, *(p for module in owned if isinstance(module, nn.Module) for p in module.parameters())]
    if any(isinstance(each, nn.Parameter) and each.requires_grad for each in weights):
        raise UserError(f"{part} has a parameter that nothing would train. Only a network and an objective can learn.")


def check_term(part: Part, term: Any) -> None:
    call = term.forward if isinstance(term, nn.Module) else term
    if not can_take(call, 1) or hasattr(term, "before_step"):
        raise UserError(f"{part} must derive from jumpflow.flow.Objective, or have only a forward that takes a Scored.")


def check_network(part: Part, network: Any) -> None:
    has_forward = type(network).forward is not nn.Module.forward and can_take(network.forward, 2)
    if not has_two_halves(network) and not has_forward:
        raise UserError(
            f"{part} must have forward(x_t, t), or else head and encode(tokens, t, at, free, present). "
            "Any further argument needs the default None."
        )
    if has_two_halves(network):
        if not isinstance(network.head, nn.Module):
            raise UserError(f"{part} must have an nn.Module as its head.")
        latest = next(each for each in type(network).__mro__ if vars(each).keys() & {"forward", "encode", "run"})
        if has_forward and not vars(latest).keys() & {"encode", "run"}:
            raise UserError(f"{part} inherits an encode, so its forward would never run. Override encode instead.")
    if next(network.parameters(), None) is None:
        raise UserError(f"{part} has no parameters.")


def layers_of(network: nn.Module) -> list[nn.Module]:
    """The layers in a network's `blocks`, if it has any. They are compiled, checkpointed and sharded one by one."""
    blocks = getattr(network, "blocks", None)
    if not isinstance(blocks, nn.ModuleList | nn.Sequential):
        return []
    return [block for block in dict.fromkeys(blocks) if type(block).forward is not nn.Module.forward]
