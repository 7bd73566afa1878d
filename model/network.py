"""What the networks share: their sizes, and the three ways to run them: on rows, on blocks, and with a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .scopes import REACH, BlockScope, Memory, Scope, rotary_angles


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    """V, the number of logits. The input also takes the id V, for a mask or a blank, and V + 1 + i for label i."""
    hidden_size: int
    n_blocks: int
    n_heads: int
    cond_dim: int = 128
    dropout: float = 0.0
    n_labels: int = 0
    time_conditioning: bool = False
    predicts_posterior: bool = False

    @property
    def input_size(self) -> int:
        return self.vocab_size + 1 + self.n_labels


class Network(nn.Module):
    """A `jumpflow.flow.Denoiser` whose parts training can find: its `blocks` are compiled and sharded one by one."""

    embedding: nn.Embedding
    blocks: nn.ModuleList
    head: nn.Linear
    predicts_posterior: bool = False

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x_t: Tensor, t: Tensor) -> Tensor:
        """Both halves, at every position: ids [B, L] and times [B], to logits [B, L, V]."""
        everywhere = torch.arange(x_t.numel(), device=x_t.device)
        hidden = self.encode(x_t, t.float(), everywhere, torch.ones_like(x_t, dtype=torch.bool), None)
        return rearrange(self.head(hidden), "(b l) v -> b l v", b=len(x_t))


class ScopedNetwork(Network):
    """A network that links positions through a `Scope` alone. That makes it a `jumpflow.flow.BlockDenoiser` too."""

    head_size: int

    def _states(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, scopes: Sequence[Scope]) -> Tensor:
        """Hidden states [n, D] at the indices `at` of the flattened `tokens`, with a scope for each layer.

        `t` is [B, times], for `Scope.spread`.
        """
        raise NotImplementedError

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        scope = Scope(self._rotary(range(tokens.shape[1])), present)
        return self._states(tokens, t[:, None], at, free, [scope] * len(self.blocks))

    def encode_blocks(
        self,
        block_size: int,
        clean: Tensor,
        tokens: Tensor,
        t: Tensor,
        at: Tensor,
        free: Tensor,
        present: Tensor | None,
    ) -> Tensor:
        row = range(tokens.shape[1])
        scope = BlockScope(block_size, row, row, self._rotary, None if present is None else present.repeat(1, 2))
        return self._after(clean, tokens, t, at, free, [scope] * len(self.blocks))

    def cache(self, block_size: int, rows: int, length: int) -> "Cache":
        return Cache(self, block_size, rows, length)

    def _after(
        self, clean: Tensor, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, scopes: Sequence[Scope]
    ) -> Tensor:
        """`_states` of the input [clean ; tokens]. The clean part counts as given, at t = 1."""
        clean_length = clean.shape[1]
        row = at // max(1, tokens.shape[1])
        return self._states(
            tokens=torch.cat([clean, tokens], dim=1),
            t=F.pad(t, (1, 0), value=1),
            at=at + (row + 1) * clean_length,
            free=F.pad(free, (clean_length, 0)),
            scopes=scopes,
        )

    @property
    def _stream_dtype(self) -> torch.dtype:
        """The stream that layers add to stays in float32 when the weights are in 16 bits."""
        return torch.promote_types(self.embedding.weight.dtype, torch.float32)

    def _rotary(self, positions: range) -> Tensor:
        return rotary_angles(positions, self.head_size, self._stream_dtype, self.head.weight.device)


class Cache:
    """The finished blocks of a batch, as every layer sees them. They never change, so it is exact.

    A finished block waits, and goes through the network beside the next noisy one: it costs no call of its own.
    """

    def __init__(self, network: ScopedNetwork, block_size: int, rows: int, length: int) -> None:
        self.network, self.block_size, self.length = network, block_size, 0
        like, width = network.head.weight, network.head.in_features
        shape = (rows, width // network.head_size, length, network.head_size)
        edge = like.new_zeros(rows, REACH, width, dtype=network._stream_dtype)
        self.memories = [Memory(like.new_empty(shape), like.new_empty(shape), edge.clone()) for _ in network.blocks]
        self.waiting = like.new_empty(rows, 0, dtype=torch.long)
        # The calls for one block share a scope, unless they have padding: a tensor is equal to itself alone.
        self._scope = lru_cache(maxsize=1)(partial(BlockScope, block_size, rotary=network._rotary))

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
