"""Reading rows from left to right, each at its own pace, and drafting the tokens that follow.

A pass has some new clean tokens of each row, and then groups of masks. A group is a noisy block that starts right after
a clean token, its anchor, and so it drafts what follows that token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .passes import Kept, Pass
from .pointwise import rotary_angles
from .scopes import REACH, Scope


@dataclass(frozen=True, kw_only=True)
class CausalPass(Pass):
    anchors: Tensor
    """[B, T]: the last clean position that each input sees. A clean token's is its own."""
    starts: Tensor
    """[B, 1]: the position of each row's first new token."""
    group_size: int


class Reader(Protocol):
    shifts: bool
    """True if a mask's output predicts the position after it, as a clean token's does."""

    def run_causally(self, inputs: CausalPass, at: Tensor) -> Tensor:
        """Hidden states [n, D] at the indices `at` of the flattened input."""


class CausalCache:
    """A `jumpflow.flow.denoiser.CausalCache`. A block's first token is the clean half's, so the others are drafts."""

    def __init__(self, network: Reader, mask: int, block_size: int, kept: Kept, device: torch.device) -> None:
        self.network, self.mask, self.kept, self.device = network, mask, kept, device
        self.drafts = block_size - 1
        self.group_size = self.drafts if network.shifts else block_size

    def encode(
        self,
        rows: Sequence[int],
        starts: Sequence[int],
        tokens: Sequence[np.ndarray],
        wanted: Sequence[np.ndarray],
        anchors: Sequence[np.ndarray],
    ) -> tuple[Tensor, Tensor]:
        (new, is_new), (anchor, is_anchor) = _stacked(tokens), _stacked(anchors)
        first, size, count = np.array(starts)[:, None], self.group_size, new.shape[1]
        groups = anchor.shape[1]

        own = first + np.arange(count)
        all_anchors = np.hstack([own, anchor.repeat(size, axis=1)])
        positions = all_anchors + np.concatenate([np.zeros(count, int), np.tile(np.arange(1, size + 1), groups)])
        group = np.concatenate([np.full(count, -1), np.arange(groups).repeat(size)])
        width, seen = len(group), max(starts)
        clean_positions = np.hstack([np.broadcast_to(np.arange(seen), (len(rows), seen)), own])
        is_there = np.hstack([np.arange(seen) < first, is_new])
        visible = np.zeros((len(rows), width, seen + width), bool)
        visible[:, :, : seen + count] = is_there[:, None] & (clean_positions[:, None] <= all_anchors[..., None])
        visible[:, :, seen:] |= ((group[:, None] == group) & (group >= 0)) | np.eye(width, dtype=bool)

        next_at = np.concatenate([number * width + each - starts[number] for number, each in enumerate(wanted)])
        row, column = is_anchor.nonzero()
        draft_at = (row * width + count + column * size)[:, None] + np.arange(size - self.drafts, size)
        inputs = CausalPass(
            tokens=self._placed(np.pad(new, ((0, 0), (0, groups * size)), constant_values=self.mask)),
            positions=self._placed(positions),
            visible=self._placed(visible[:, None]),
            kept=self.kept,
            seen=seen,
            rows=None if len(rows) == self.kept.rows else self._placed(np.array(rows)),
            stored=(self._placed(is_new.nonzero()[0]), self._placed(is_new.nonzero()[1])),
            anchors=self._placed(all_anchors),
            starts=self._placed(first),
            group_size=size,
        )
        hidden = self.network.run_causally(inputs, self._placed(np.concatenate([next_at, draft_at.ravel()])))
        return hidden[: len(next_at)], hidden[len(next_at) :]

    def _placed(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _stacked(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of unequal length, filled up with zeros, and where they are not."""
    lengths = np.array([len(row) for row in rows])
    is_there = np.arange(lengths.max()) < lengths[:, None]
    stacked = np.zeros(is_there.shape, np.int64)
    stacked[is_there] = np.concatenate(rows)
    return stacked, is_there


class CausalScope(Scope):
    """One layer's view of a `CausalPass`."""

    picks_queries = False

    def __init__(self, inputs: CausalPass, rotary: Tensor, taps: Tensor, layer: int) -> None:
        super().__init__(rotary, None)
        self.inputs, self.taps, self.layer, self.mask = inputs, taps, layer, inputs.visible

    @classmethod
    def for_layers(cls, count: int, inputs: CausalPass, head_size: int, dtype: torch.dtype) -> list["CausalScope"]:
        assert inputs.kept is not None
        reached = range(inputs.kept.length + inputs.tokens.shape[1] + 1)
        rotary = rotary_angles(reached, head_size, dtype, inputs.tokens.device)[:, inputs.positions]
        taps = _taps(inputs)
        return [cls(inputs, rotary, taps, layer) for layer in range(count)]

    def _with_others(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.inputs.with_kept((self.layer, "keys"), keys.transpose(1, 2))
        values = self.inputs.with_kept((self.layer, "values"), values.transpose(1, 2))
        return keys.transpose(1, 2), values.transpose(1, 2)

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        states = torch.cat([self.inputs.with_kept((self.layer, "states"), h), h.new_zeros(len(h), 1, h.shape[2])], 1)
        rows = torch.arange(len(h), device=h.device)[:, None, None]
        return (states[rows, self.taps] * weights.T).sum(2)


def _taps(inputs: CausalPass) -> Tensor:
    """[B, T, 2·REACH + 1]: where each input's neighbours are in [kept ; input ; zero]."""
    device, width = inputs.tokens.device, inputs.tokens.shape[1]
    offset = torch.arange(-REACH, REACH + 1, device=device)
    position, anchor, start = inputs.positions[..., None], inputs.anchors[..., None], inputs.starts[..., None]
    neighbour = position + offset
    clean = torch.where(neighbour < start, neighbour, inputs.seen + neighbour - start)
    in_group = inputs.seen + torch.arange(width, device=device)[:, None] + offset
    last_seen = anchor + inputs.group_size * (position > anchor)
    is_hidden = (neighbour < 0) | (neighbour > last_seen)
    return torch.where(neighbour <= anchor, clean, in_group).masked_fill(is_hidden, inputs.seen + width)
