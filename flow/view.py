"""A `View` is all that one call of a network is given: tokens, times, who sees whom, and where outputs are wanted.

One rule says who sees whom. An input is either *clean*, or belongs to a *group* of noisy tokens, and it has a
*horizon*:

    an input sees the clean tokens before its horizon, and the tokens of its own group.

| view | clean inputs, and their horizon | groups, and their horizon |
|---|---|---|
| whole sequences | none | the whole sequence |
| block training | the whole sequence: the end of their block | every block: its start |
| block sampling | those that are not cached yet: the same | the current block: its start |
| causal decoding | those that are not cached yet: right after themselves | none |
| drafts | the same | a block of masks after a clean token: right after that |
| approximate window | none: stale keys in the cache stand in for them | the window: the end of the sequence |

The views of training are built here, and those of sampling in `decoding.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jumpflow.system.kernels import to_device

from .kv_cache import KVCache
from .sequences import Noised, Sequences

CLEAN, HIDDEN = 0, -1  # the group of the clean inputs, and the column of a neighbour that is not seen


class Group(NamedTuple):
    """Noisy inputs at consecutive positions, which see each other."""

    first: int
    size: int
    horizon: int


class Span(NamedTuple):
    """The inputs of one sequence: its clean tokens at the positions from `start` up to `end`, and then its groups.

    Their keys fill consecutive *columns* from `start` on, so the column of a clean token is its position.
    """

    start: int
    end: int
    groups: tuple[Group, ...] = ()
    slot: int = 0
    """Where the cache has the sequence."""

    @property
    def width(self) -> int:
        return self.end - self.start + sum(group.size for group in self.groups)


class Visibility:
    """The rule, for the T inputs of some spans that are laid end to end. Every array is [T].

    A clean token sees up to the end of its block of `clean_block` positions. That is 1 in a causal network.
    """

    def __init__(self, spans: Sequence[Span], clean_block: int) -> None:
        runs, groups = [], 0  # runs of inputs that differ only in their position and their column
        for start, end, own_groups, slot in spans:
            runs.append((end - start, start, start, end, CLEAN, slot))
            column = end
            for first, size, horizon in own_groups:
                groups += 1
                runs.append((size, first, column, horizon, groups, slot))
                column += size
        table = np.array(runs)
        sizes = table[:, 0]
        within_run = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        positions, columns, horizons, self.groups, self.slots = np.repeat(table[:, 1:], sizes, axis=0).T.copy()
        self.positions, self.columns = positions + within_run, columns + within_run
        block_ends = (self.positions // clean_block + 1) * clean_block
        self.horizons = np.where(self.groups == CLEAN, np.minimum(block_ends, horizons), horizons)

    def mask(self, inputs: slice, count: int = 1) -> np.ndarray:
        """Which columns the inputs see, [count, width, columns]. They are `count` whole spans of equal width."""
        columns, horizons, groups = (
            each[inputs].reshape(count, -1) for each in (self.columns, self.horizons, self.groups)
        )
        key_groups = np.full((count, max(columns.max() + 1, horizons.max())), CLEAN)
        key_groups[np.arange(count)[:, None], columns] = groups
        is_before_horizon = np.arange(key_groups.shape[1]) < horizons[..., None]
        return np.where(key_groups[:, None] == CLEAN, is_before_horizon, key_groups[:, None] == groups[..., None])

    def neighbours(self, reach: int) -> np.ndarray:
        """The column of what each input sees at the positions around its own, or `HIDDEN`: [T, 2·reach + 1]."""
        offsets, count = np.arange(-reach, reach + 1), len(self.groups)
        others, positions = np.arange(count)[:, None] + offsets, self.positions[:, None] + offsets
        is_in_group = (self.groups.take(others, mode="clip") == self.groups[:, None]) & (self.groups[:, None] != CLEAN)
        is_in_group &= (others >= 0) & (others < count)
        clean_columns = np.where((positions >= 0) & (positions < self.horizons[:, None]), positions, HIDDEN)
        return np.where(is_in_group, self.columns[:, None] + offsets, clean_columns)


@dataclass(frozen=True)
class View:
    """Without a cache, it has B sequences that are laid out alike.

    With one, B is 1, and the spans follow each other.
    """

    tokens: Tensor
    """[B, T], as are `free`, `present` and `fields`. `Sequences` says what they and the `inputs` mean."""
    free: Tensor
    t: Tensor
    """[B, 1] for whole sequences. Otherwise it has the time of the clean inputs, and then that of each group."""
    at: Tensor
    """[n]: where outputs are wanted, as indices into the flattened [B·T]."""
    present: Tensor | None = None
    fields: Tensor | None = None
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()
    """There are none if every input sees its whole sequence."""
    clean_block: int = 1
    cache: KVCache | None = None

    def to(self, device: torch.device) -> "View":
        if device.type == "cpu":
            return self
        tensors: dict[str, Any] = {
            name: to_device(value, device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **tensors, inputs={name: to_device(value, device) for name, value in self.inputs.items()})


def whole_view(x_t: Sequences, t: Tensor, at: Tensor, shifts: bool) -> View:
    """Every token sees its whole sequence. The outputs predict the positions `at`.

    If the network `shifts`, a position is predicted by the output before it, and the first by its own.
    """
    if shifts:
        at = at - (at % x_t.tokens.shape[1] > 0).long()
    return View(x_t.tokens, x_t.free, t.float()[:, None], at, x_t.present, x_t.fields, x_t.inputs)


def block_training_view(noised: Noised, block_size: int, causal: bool, shifts: bool, mask: int) -> View:
    """Each sequence twice, clean and then noisy, so that all its blocks are trained in one pass."""
    x_t, (count, length) = noised.x_t, noised.x_1.shape
    groups = tuple(Group(first, min(block_size, length - first), first) for first in range(0, length, block_size))
    sequence, position = noised.at // length, noised.at % length
    present, fields = (None if each is None else each.repeat(1, 2) for each in (x_t.present, x_t.fields))
    column = length + position
    if shifts:
        # A block's first token is predicted by the clean one before it. A mask that ends a block then predicts nothing.
        # It is hidden, so that sampling need not compute it.
        column = torch.where(position % block_size == 0, position, column).sub(1).where(position > 0, length)
        ends_a_block = (torch.arange(length) % block_size == block_size - 1) & (torch.arange(length) > 0)
        is_idle = F.pad(ends_a_block & (x_t.tokens == mask), (length, 0))
        present = ~is_idle if present is None else present & ~is_idle
    return View(
        tokens=torch.cat([noised.x_1, x_t.tokens], dim=1),
        free=F.pad(x_t.free, (length, 0)),
        t=F.pad(noised.t.float().view(count, -1), (1, 0), value=1),
        at=sequence * 2 * length + column,
        present=present,
        fields=fields,
        inputs=x_t.inputs,
        spans=(Span(0, length, groups),),
        clean_block=1 if causal else block_size,
    )


def clean_view(x_1: Sequences, at: Tensor, clean_block: int) -> View:
    """Clean tokens alone, with their own outputs at `at`. In a causal network, each predicts the next token."""
    given, t, spans = torch.zeros_like(x_1.free), torch.ones(len(x_1), 1), (Span(0, x_1.tokens.shape[1]),)
    return View(x_1.tokens, given, t, at, x_1.present, x_1.fields, x_1.inputs, spans, clean_block)
