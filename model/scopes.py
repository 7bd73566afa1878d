"""What a position may see. Attention and the mix of neighbours, the only links between positions, go through here."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.system.products import linear

from .attention import attention
from .pointwise import rotated

REACH = 2  # neighbours mixed in on each side


def picked(x: Tensor, at: Tensor) -> Tensor:
    """[B, T, D] to [n, D], at the indices `at` of the flattened [B·T]."""
    return x.flatten(0, 1).index_select(0, at)


def convolved(h: Tensor, weights: Tensor) -> Tensor:
    """A depthwise convolution of [B, T, D] with [D, 2·REACH + 1]. As a channels-last image, `h` needs no copy."""
    image = h[:, None].permute(0, 3, 1, 2)  # [B, D, 1, T]
    with torch.autocast("cpu", enabled=False):  # in bfloat16, its gradient takes twice as long there
        mixed = F.conv2d(image, weights[:, None, None].to(h.dtype), padding=(0, REACH), groups=len(weights))
    return mixed.permute(0, 2, 3, 1).squeeze(1)


def _by_head(x: Tensor, like: Tensor) -> Tensor:
    """[B, T, heads, d] to [B, heads, T, d], in the type of `like`."""
    return (x if x.dtype == like.dtype else x.to(like.dtype)).transpose(1, 2)


class Scope:
    """Every position sees its whole row, but for the padding.

    The axes that every layer moves are moved without einops, which would cost a small sampling call a tenth.
    """

    picks_queries = True
    """All rows have the same positions, so a few queries can be put to all of them."""

    def __init__(self, rotary: Tensor, present: Tensor | None) -> None:
        self.rotary, self.present = rotary, present
        self.mask = None if present is None else present[:, None, None, :]

    def spread(self, x: Tensor) -> Tensor:
        """From a vector for each time of a row, [B, times, C], to what broadcasts over its positions."""
        return x

    def attend(self, qkv: nn.Linear, x: Tensor, at: Tensor | None, normalise: Callable[[Tensor], Tensor]) -> Tensor:
        """Self-attention from [B, T, D] to the same, or to [n, D] if only the positions `at` are wanted."""
        rows, length, size = x.shape
        head_size = self.rotary.shape[-1]
        heads = size // head_size
        if at is None or len(at) >= length or not self.picks_queries:
            q, k, v = qkv(x).view(rows, length, 3, heads, head_size).unbind(2)
            queries, keys = (_by_head(normalise(rotated(part, self.rotary)), v) for part in (q, k))
            mixed = self._attention(queries, *self._with_others(keys, v.transpose(1, 2)), is_last=at is not None)
            mixed = mixed.transpose(1, 2).flatten(2)
            return mixed if at is None else picked(mixed, at)

        # There are so few queries that putting them all to every row is cheaper, and needs no ragged shapes.
        row, position = at // length, at % length
        q = linear(picked(x, at), qkv.weight[:size]).view(1, len(at), heads, head_size)
        k, v = linear(x, qkv.weight[size:]).view(rows, length, 2, heads, head_size).unbind(2)
        queries = _by_head(normalise(rotated(q, self.rotary.index_select(1, position))), v).expand(rows, -1, -1, -1)
        keys, values = self._with_others(_by_head(normalise(rotated(k, self.rotary)), v), v.transpose(1, 2))
        mixed = attention(queries, keys, values, self._mask_at(position))
        return mixed[row, :, torch.arange(len(at), device=at.device)].flatten(1)

    def _with_others(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The input's keys and values, [B, heads, T, d], with those of any positions that are not in the input."""
        return keys, values

    def _attention(self, queries: Tensor, keys: Tensor, values: Tensor, is_last: bool) -> Tensor:
        """softmax(q·kᵀ/√d)·v for every position of the input. Of the last layer, only some are read."""
        return attention(queries, keys, values, self.mask)

    def _mask_at(self, position: Tensor) -> Tensor | None:
        """The keys that these positions of the input see."""
        return self.mask

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        """Each position's mix of the states `h`, [B, T, D], around it."""
        return convolved(self._unpadded(h), weights)

    def _unpadded(self, h: Tensor) -> Tensor:
        return h if self.present is None else h * self.present[..., None]


@dataclass(frozen=True)
class Memory:
    """What one layer keeps of the positions that are not in its input."""

    keys: Tensor
    """[B, heads, room, head_size], as `values`. The input's own are written into it."""
    values: Tensor
    states: Tensor
    """[B, n, D]: what went into the mix of neighbours, at the last REACH finished positions or at all."""

    def of(self, rows: Tensor, end: int) -> "Memory":
        """A copy for some of the rows, with room up to the position `end`."""
        return Memory(self.keys[rows, :, :end], self.values[rows, :, :end], self.states[rows])

    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        self.keys.narrow(2, start, keys.shape[2]).copy_(keys)
        self.values.narrow(2, start, keys.shape[2]).copy_(values)


class WindowScope(Scope):
    """The input is a window of the row. It replaces its part of the `Memory`, and sees all of that."""

    def __init__(self, rotary: Tensor, present: Tensor | None, window: range, memory: Memory) -> None:
        super().__init__(rotary, present)
        self.window, self.memory = window, memory
        self.present = None if present is None else present[:, window.start : window.stop]

    def _with_others(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.memory.write(self.window.start, keys, values)
        return self.memory.keys, self.memory.values

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        start, stop = self.window.start, self.window.stop
        self.memory.states[:, start:stop] = self._unpadded(h)
        first = max(0, start - REACH)
        return convolved(self.memory.states[:, first : stop + REACH], weights)[:, start - first : stop - first]
