"""Whether a part is what its key asks for, and whether the others have what it needs."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from torch import nn

from ..config.parts import is_users
from ..config.train import FlowConfig
from ..errors import UserError
from ..flow import Path, Schedule
from ..flow.plain import has_two_halves
from ..flow.requirements import unmet_needs
from .resolver import Part

TOLERANCE = 1e-6


def check_schedule(part: Part, schedule: Schedule) -> None:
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


def check_path(part: Part, path_or_source: object, vocab_size: int) -> None:
    if (own := getattr(path_or_source, "vocab_size", None)) != vocab_size:
        raise UserError(f"{part} must have the vocab_size that it is offered, {vocab_size}, not {own}.")


def check_term(part: Part, term: Any) -> None:
    call = term.forward if isinstance(term, nn.Module) else term
    if not callable(call) or not _can_take(call, 1):
        raise UserError(f"{part} must derive from jumpflow.flow.Objective, or have a forward that takes a Scored.")


def check_network(part: Part, network: Any) -> None:
    if has_two_halves(network):
        if not isinstance(network.head, nn.Module) or not _can_take(getattr(network, "encode", None), 5):
            raise UserError(f"{part} must have encode(tokens, t, at, free, present), and an nn.Module as its head.")
    elif type(network).forward is nn.Module.forward or not _can_take(network.forward, 2):
        raise UserError(f"{part} must have forward(x_t, t), or else both encode and head.")
    if next(network.parameters(), None) is None:
        raise UserError(f"{part} has no parameters.")


def check_needs(part: Part, options: Collection[str], path: Path, network: object, flow: FlowConfig) -> None:
    """Refuse a sampler or an objective that was marked with `needs`, if the path and the network lack one of them."""
    for need in unmet_needs(part.target, options, path, network):
        if need == "masks":
            has = flow.path if is_users(flow.path) else flow.source_distribution
            raise UserError(f"{part} needs the mask source; this model has {has}.")
        raise UserError(f"{part} needs {need}, which neither flow.path={flow.path} nor the network has.")


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """The layers in a network's `blocks`, if it has any. They are compiled, checkpointed and sharded one by one."""
    blocks = getattr(network, "blocks", None)
    if not isinstance(blocks, nn.ModuleList | nn.Sequential):
        return []
    return [block for block in dict.fromkeys(blocks) if type(block).forward is not nn.Module.forward]


def require_blocks(network: nn.Module, key: str) -> list[nn.Module]:
    if not (blocks := blocks_of(network)):
        raise UserError(f"{key} acts on a network's `blocks`, an nn.ModuleList, and this model.architecture has none.")
    return blocks


def _can_take(function: Callable[..., Any] | Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True
