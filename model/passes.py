"""One pass of a network over tokens that stand anywhere and see anything, beside what earlier passes kept."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Kept:
    """What the layers keep of a batch's clean tokens, by position. To cut a row back, a pass ignores its end."""

    rows: int
    length: int
    tensors: dict[Hashable, Tensor] = field(default_factory=dict)

    def like(self, key: Hashable, x: Tensor) -> Tensor:
        """[rows, length, ...], for inputs such as `x`."""
        if key not in self.tensors:
            self.tensors[key] = x.new_zeros(self.rows, self.length, *x.shape[2:])
        return self.tensors[key]


@dataclass(frozen=True)
class Pass:
    tokens: Tensor
    """[B, T], as `positions`."""
    positions: Tensor
    visible: Tensor | None
    """[B or 1, 1, T or 1, seen + T]: the first `seen` kept positions, and then the input. None is everything."""
    kept: Kept | None = None
    seen: int = 0
    rows: Tensor | None = None
    """Which rows of `kept` these are, if not all."""
    stored: tuple[Tensor, Tensor] | None = None
    """The inputs that are to be kept, each as its row and its column."""

    def with_kept(self, key: Hashable, x: Tensor) -> Tensor:
        """From a layer's values at the input, [B, T, ...], to those at all that it may see, [B, seen + T, ...]."""
        if self.kept is None:
            return x
        store = self.kept.like(key, x)
        earlier = store[:, : self.seen] if self.rows is None else store[self.rows, : self.seen]
        joined = torch.cat([earlier, x], dim=1)
        if self.stored is not None:
            row, column = self.stored
            store[row if self.rows is None else self.rows[row], self.positions[row, column]] = x[row, column].detach()
        return joined


def sees_by_blocks(
    size: int, positions: Tensor, is_noisy: Tensor, causal: bool, queries: Tensor | slice, keys: Tensor | slice
) -> Tensor:
    """[queries, keys], which index an input of clean and noisy tokens.

    Each sees the earlier clean blocks, and its own kind in its own block. If `causal`, a clean one sees no later one.
    """
    own, own_kind = positions[queries, None], is_noisy[queries, None]
    other, other_kind = positions[keys], is_noisy[keys]
    in_own_block = (own // size == other // size) & (own_kind == other_kind)
    visible = in_own_block | ((own // size > other // size) & ~other_kind)
    return visible & (own_kind | (own >= other)) if causal else visible
