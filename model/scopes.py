"""What a position may see. Attention and the mix of neighbours, the only links between positions, go through here."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

REACH = 2  # neighbours mixed in on each side


def picked(x: Tensor, at: Tensor) -> Tensor:
    """[B, T, D] to [n, D], at the indices `at` of the flattened [B·T]."""
    return rearrange(x, "b t d -> (b t) d").index_select(0, at)


@lru_cache(maxsize=8)  # a sampler asks for the same ones call after call
@torch.inference_mode(False)  # training may use them next
def rotary_angles(positions: range, head_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Cosines and sines for `rotated`, [2, T, 1, head_size]; the first half of the sines is negated."""
    frequencies = 10000 ** (-torch.arange(0, head_size, 2, dtype=dtype, device=device) / head_size)
    angles = torch.arange(positions.start, positions.stop, dtype=dtype, device=device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def rotated(x: Tensor, rotary: Tensor) -> Tensor:
    """Half-split rotary positions, on [B, T, heads, head_size]."""
    return torch.addcmul(x * rotary[0], x.roll(x.shape[-1] // 2, dims=-1), rotary[1])


class Scope:
    """Every position sees its whole row, but for the padding."""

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
        if at is None or len(at) >= length:
            q, k, v = rearrange(qkv(x), "b t (part h d) -> b t part h d", part=3, d=head_size).unbind(2)
            mixed = self._attention(rotated(normalise(q), self.rotary), normalise(k), v, self.mask)
            return mixed if at is None else picked(mixed, at)

        # There are so few queries that putting them all to every row is cheaper, and needs no ragged shapes.
        row, position = at // length, at % length
        q = rearrange(F.linear(picked(x, at), qkv.weight[:size]), "n (h d) -> 1 n h d", d=head_size)
        k, v = rearrange(F.linear(x, qkv.weight[size:]), "b t (part h d) -> part b t h d", part=2, d=head_size)
        q = rotated(normalise(q), self.rotary[:, position]).expand(rows, -1, -1, -1)
        mask = None if self.mask is None else self.mask.expand(-1, -1, length, -1)[:, :, position]
        mixed = self._attention(q, normalise(k), v, mask)
        return mixed[row, torch.arange(len(at), device=at.device)]

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """softmax(q·kᵀ/√d)·v, from three of [B, T, heads, d] to [B, T, D]. `q` is rotated already."""
        k = rotated(k, self.rotary)
        # [B, heads, T, d]. These swaps, and the two in `neighbours`, would cost a small sampling call 5% in einops.
        queries, keys, values = (x.to(v.dtype).transpose(1, 2) for x in (q, k, v))
        keys, values = self._with_past(keys, values)
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        return rearrange(mixed, "b h t d -> b t (h d)")

    def _with_past(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return keys, values

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        """A depthwise convolution with `weights`, [D, 2·REACH + 1]. As a channels-last image, `h` needs no copy."""
        image = self._unpadded(h)[:, None].permute(0, 3, 1, 2)  # [B, D, 1, T]
        mixed = F.conv2d(image, weights[:, None, None], padding=(0, REACH), groups=len(weights))
        return mixed.permute(0, 2, 3, 1).squeeze(1)

    def _unpadded(self, h: Tensor) -> Tensor:
        return h if self.present is None else h * self.present[..., None]


@dataclass(frozen=True)
class Memory:
    """What one layer keeps of the finished blocks."""

    keys: Tensor
    """[B, heads, room, head_size], as `values`. The part past the finished blocks is scratch space."""
    values: Tensor
    edge: Tensor
    """[B, REACH, D]: the last states that went into the mix of neighbours."""

    def of(self, rows: Tensor, end: int) -> "Memory":
        """A copy for some of the rows, with room up to the position `end`."""
        return Memory(self.keys[rows, :, :end], self.values[rows, :, :end], self.edge[rows])


class BlockScope(Scope):
    """The input is [clean ; noisy]. A position sees its own block in its own part, and the earlier clean blocks.

    `clean` and `noisy` are the parts' positions in the row. In training both cover all of it. In sampling, the noisy
    block follows the clean part, and the positions before that are in a `Memory`.
    """

    memory: Memory | None = None

    def __init__(
        self, size: int, clean: range, noisy: range, rotary: Callable[[range], Tensor], present: Tensor | None
    ) -> None:
        super().__init__(torch.cat([rotary(clean), rotary(noisy)], dim=1), present)
        self.start, self.n_clean = clean.start, len(clean)
        index = torch.arange(len(clean) + len(noisy), device=self.rotary.device)
        is_noisy = index >= len(clean)
        position = index + torch.where(is_noisy, noisy.start - len(clean), clean.start)
        block = position // size
        self.time = (block - noisy.start // size + 1) * is_noisy  # the clean part has the first of a row's times

        in_own_block = (block[:, None] == block) & (is_noisy[:, None] == is_noisy)
        earlier_and_clean = (block[:, None] > block) & ~is_noisy
        visible = (in_own_block | earlier_and_clean)[None, None]
        self.mask = F.pad(visible if self.mask is None else visible & self.mask, (clean.start, 0), value=True)

        # Where each neighbour is in [edge ; clean ; noisy ; zero].
        offset = torch.arange(-REACH, REACH + 1, device=index.device)[:, None]
        neighbour = position + offset
        in_earlier_block = neighbour // size < block
        is_hidden = (neighbour // size > block) | (neighbour >= noisy.stop)
        taps = REACH + torch.where(in_earlier_block, neighbour - clean.start, index + offset)
        self.taps = taps.masked_fill(is_hidden, REACH + len(position))

    def remembering(self, memory: Memory) -> "BlockScope":
        """The scope of the layer that has this memory. Using it adds the clean part to the memory."""
        scope = copy.copy(self)
        scope.memory = memory
        return scope

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.time)

    def _with_past(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.memory is None:
            return keys, values
        start, end = self.start, self.start + keys.shape[2]
        self.memory.keys[:, :, start:end] = keys
        self.memory.values[:, :, start:end] = values
        return self.memory.keys[:, :, :end], self.memory.values[:, :, :end]

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        states = F.pad(self._unpadded(h), (0, 0, REACH, 1))
        if self.memory is not None:
            states[:, :REACH] = self.memory.edge
            self.memory.edge.copy_(states[:, self.n_clean : self.n_clean + REACH])
        mixed = torch.zeros_like(h)
        for tap, weight in zip(self.taps, weights.T.contiguous(), strict=True):
            mixed.addcmul_(states.index_select(1, tap), weight)
        return mixed
