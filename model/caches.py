"""Running a network on a part of its rows, with what its layers kept of the rest."""

from functools import lru_cache, partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .block_scopes import SamplingScope
from .scopes import REACH, Memory, WindowScope

if TYPE_CHECKING:
    from .network import ScopedNetwork


def _memories(network: "ScopedNetwork", rows: int, length: int, states: int) -> list[Memory]:
    """One for each layer, with room for `length` keys and values and so many states."""
    like, width = network.head.weight, network.head.in_features
    shape = (rows, width // network.head_size, length, network.head_size)
    zeros = like.new_zeros(rows, states, width, dtype=network._stream_dtype)
    return [Memory(like.new_empty(shape), like.new_empty(shape), zeros.clone()) for _ in network.blocks]


class Cache:
    """The finished blocks of a batch, as every layer sees them. They never change, so it is exact.

    A finished block waits, and goes through the network beside the next noisy one: it costs no call of its own.
    """

    def __init__(self, network: "ScopedNetwork", block_size: int, rows: int, length: int) -> None:
        self.network, self.block_size, self.length = network, block_size, 0
        self.memories = _memories(network, rows, length, REACH)
        self.waiting = network.head.weight.new_empty(rows, 0, dtype=torch.long)
        # The calls for one block share a scope, unless they have padding: a tensor is equal to itself alone.
        self._scope = lru_cache(maxsize=1)(
            partial(SamplingScope, block_size, rotary=network._rotary, causal=network.causal)
        )

    def append(self, tokens: Tensor) -> None:
        self.waiting = torch.cat([self.waiting, tokens], dim=1)

    def encode(
        self, rows: Tensor, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None
    ) -> Tensor:
        if len(rows) == len(self.waiting):
            return self._run(self.memories, tokens, t, at, free, present)
        if self.waiting.numel():  # the rows that sit this call out must move on too
            nothing = self.waiting[:, :0]
            self._run(self.memories, nothing, t.new_ones(len(nothing)), at[:0], nothing.bool(), None)
        end = self.length + tokens.shape[1]
        return self._run([memory.of(rows, end) for memory in self.memories], tokens, t, at, free, present)

    def _run(
        self, memories: list[Memory], tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None
    ) -> Tensor:
        clean, start = self.waiting[: len(tokens)], self.length
        self.waiting = self.waiting[:, :0]
        self.length += clean.shape[1]
        present = None if present is None else F.pad(present, (clean.shape[1], 0), value=True)
        noisy = range(self.length, self.length + tokens.shape[1])
        scope = self._scope(range(start, self.length), noisy, present=present)
        scopes = [scope.remembering(memory) for memory in memories]
        return self.network._after(clean, tokens, t[:, None], at, free, scopes)


class ApproximateCache:
    """A full-sequence network on one window of its rows (Fast-dLLM, arXiv 2505.22618).

    The first call runs on the whole rows, and is exact. Later ones run on the window, and see every other position as
    it was then. They take the same arguments, for all or some of the first call's `rows`.
    """

    def __init__(self, network: "ScopedNetwork", window: range) -> None:
        self.network, self.window = network, window
        self.rows: Tensor | None = None
        self.memories: list[Memory] = []

    def encode(
        self, rows: Tensor, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None
    ) -> Tensor:
        length, window = tokens.shape[1], self.window
        if self.rows is None:
            self.memories, window = _memories(self.network, len(rows), length, length), range(length)
        elif len(rows) < len(self.rows):  # a row that has finished its block does not come back
            kept = torch.searchsorted(self.rows, rows)
            self.memories = [memory.of(kept, length) for memory in self.memories]
        self.rows = rows
        rotary, columns = self.network._rotary(window), slice(window.start, window.stop)
        scopes = [WindowScope(rotary, present, window, memory) for memory in self.memories]
        within = at // length * len(window) + at % length - window.start
        return self.network._states(tokens[:, columns], t[:, None], within, free[:, columns], scopes)
