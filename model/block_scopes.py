"""Scopes for an input [clean ; noisy]. A position sees its own block in its own part, and the earlier clean blocks."""

import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import attention
from .passes import sees_by_blocks
from .scopes import REACH, Memory, Scope, convolved

TILE = 256  # queries that attend at once in training
Rotary = Callable[[range], Tensor]


class BlockScope(Scope):
    """`clean` and `noisy` are the parts' positions in the row. Each starts where a block does.

    If `causal`, a clean position sees no later one.
    """

    def __init__(
        self, size: int, clean: range, noisy: range, rotary: Rotary, present: Tensor | None, causal: bool
    ) -> None:
        super().__init__(torch.cat([rotary(clean), rotary(noisy)], dim=1), present)
        self.size, self.causal = size, causal
        self.index = torch.arange(len(clean) + len(noisy), device=self.rotary.device)
        self.is_noisy = self.index >= len(clean)
        self.position = self.index + torch.where(self.is_noisy, noisy.start - len(clean), clean.start)
        self.block = self.position // size
        self.time = (self.block - noisy.start // size + 1) * self.is_noisy  # the clean part has a row's first time

    def _visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[B or 1, 1, queries, keys], for indices into the input."""
        visible = sees_by_blocks(self.size, self.position, self.is_noisy, self.causal, queries, keys)
        return visible[None, None] if self.present is None else visible & self.present[:, None, None, keys]

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.time)


class TrainingScope(BlockScope):
    """Both parts cover the whole row. Three quarters of all pairs are ruled out, and most of those are never formed.

    A tile of clean queries meets the clean keys up to its end, and a noisy one those and its own.
    """

    def __init__(self, size: int, length: int, rotary: Rotary, present: Tensor | None, causal: bool) -> None:
        row = range(length)
        super().__init__(size, row, row, rotary, None if present is None else present.repeat(1, 2), causal)
        tile = size * math.ceil(TILE / size)
        self.widths = [min(tile, length - start) for start in range(0, length, tile)] * 2
        count = len(self.widths) // 2
        self.seen_tiles = [[*range(number + 1)] for number in range(count)]
        self.seen_tiles += [[*range(number + 1), count + number] for number in range(count)]
        tiles = self.index.split(self.widths)
        self.masks = [
            self._visible(own, torch.cat([tiles[number] for number in seen]))
            for own, seen in zip(tiles, self.seen_tiles, strict=True)
        ]
        self.sources, self.places = self._blocks_apart(min(size, length), length)

    def _blocks_apart(self, size: int, length: int) -> tuple[Tensor, Tensor]:
        """A row to convolve, in which each block has the clean states before it on its left, and zeros on its right.

        Returns where that row's entries are in [clean ; noisy ; zero], and where the input's are in that row.
        """
        device = self.index.device
        offset = torch.arange(-REACH, size + REACH, device=device)
        position = torch.arange(0, length, size, device=device)[:, None] + offset  # [blocks, REACH + size + REACH]
        is_hidden = (position < 0) | (position >= length) | (offset >= size)
        sources = torch.stack([position, position + length * (offset >= 0)]).masked_fill(is_hidden, 2 * length)
        number = self.block + len(position) * self.is_noisy
        return sources.flatten(), number * len(offset) + REACH + self.position % size

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        states = F.pad(self._unpadded(h), (0, 0, 0, 1))
        if not self.causal:
            return convolved(states.index_select(1, self.sources), weights).index_select(1, self.places)
        length, half = h.shape[1] // 2, len(self.sources) // 2
        clean = convolved(states[:, :length], F.pad(weights[:, : REACH + 1], (0, REACH)))
        noisy = convolved(states.index_select(1, self.sources[half:]), weights)
        return torch.cat([clean, noisy.index_select(1, self.places[length:] - half)], dim=1)

    def _attention(self, queries: Tensor, keys: Tensor, values: Tensor, is_last: bool) -> Tensor:
        query_tiles, key_tiles, value_tiles = (part.split(self.widths, dim=2) for part in (queries, keys, values))
        mixed = []
        for number, (own, seen, mask) in enumerate(zip(query_tiles, self.seen_tiles, self.masks, strict=True)):
            if is_last and not self.causal and number < len(self.widths) // 2:
                mixed.append(torch.zeros_like(own))
                continue
            k, v = (torch.cat([tiles[other] for other in seen], dim=2) for tiles in (key_tiles, value_tiles))
            mixed.append(attention(own, k, v, mask))
        return torch.cat(mixed, dim=2)

    def _mask_at(self, position: Tensor) -> Tensor:
        return self._visible(position, self.index)


class SamplingScope(BlockScope):
    """One noisy block follows the clean part. The positions before that are in a `Memory`."""

    memory: Memory

    def __init__(
        self, size: int, clean: range, noisy: range, rotary: Rotary, present: Tensor | None, causal: bool
    ) -> None:
        super().__init__(size, clean, noisy, rotary, present, causal)
        self.start, self.clean_length, self.end = clean.start, len(clean), noisy.stop  # the compiler takes no ranges
        if clean or present is not None:  # or else the one block sees all that there is
            self.mask = F.pad(self._visible(self.index, self.index), (clean.start, 0), value=True)

        # Where each position's neighbours are in [edge ; clean ; noisy ; zero].
        offset = torch.arange(-REACH, REACH + 1, device=self.index.device)
        neighbour, block = self.position[:, None] + offset, self.block[:, None]
        taps = REACH + torch.where(neighbour // size < block, neighbour - clean.start, self.index[:, None] + offset)
        is_hidden = (neighbour // size > block) | (neighbour >= noisy.stop)
        if causal:
            is_hidden |= ~self.is_noisy[:, None] & (offset > 0)
        self.taps = taps.masked_fill(is_hidden, REACH + len(self.index)).flatten()

    def remembering(self, memory: Memory) -> "SamplingScope":
        """The scope of the layer that has this memory. Using it adds the clean part to the memory."""
        scope = copy.copy(self)
        scope.memory = memory
        return scope

    def _with_others(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.memory.write(self.start, keys, values)
        return self.memory.keys.narrow(2, 0, self.end), self.memory.values.narrow(2, 0, self.end)

    def _mask_at(self, position: Tensor) -> Tensor | None:
        return None if self.mask is None else self.mask[:, :, position]

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        """For so few positions, gathering is faster than a convolution."""
        rows, length, size = h.shape
        edge = self.memory.states
        states = torch.cat([edge, self._unpadded(h), h.new_zeros(rows, 1, size)], dim=1)
        if self.clean_length:
            edge.copy_(states.narrow(1, self.clean_length, REACH))
        around = states.index_select(1, self.taps).view(rows, length, 2 * REACH + 1, size)
        return around.mul_(weights.T.contiguous()).sum(2)
