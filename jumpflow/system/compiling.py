"""torch.compile: for a network's layers, and for the passes over logits in a loss and in a draw."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import brief

log = logging.getLogger(__name__)
LEAST_WIDTH = 1024  # logits per position. With fewer, as in each of a table's many columns, no graph would pay.
_is_asked_for = ContextVar("compiling", default=False)


def compile_each(blocks: Iterable[nn.Module], device: torch.device) -> bool:
    """One layer's graph serves them all, so compiling takes as long for any depth. Returns whether it works here."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # what is raised depends on which tool is missing
        log.warning(f"torch.compile does not work here, so the work goes on without it: {brief(error)}")
        return False
    for block in blocks:
        block.forward = torch.compile(block.forward)
    return True


@contextmanager
def compiling(is_on: bool) -> Iterator[None]:
    """The work in here is that of a compiled network, so the passes over its logits are compiled too.

    DDP would cut each graph at its buckets, so that gradients travel early. With a graph per layer, they do anyway.
    """
    if not is_on:
        yield
        return
    token = _is_asked_for.set(True)
    try:
        with torch._dynamo.config.patch(optimize_ddp=False):
            yield
    finally:
        _is_asked_for.reset(token)


def is_worth_compiling(logits: Tensor) -> bool:
    return _is_asked_for.get() and logits.shape[1] >= LEAST_WIDTH


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)
