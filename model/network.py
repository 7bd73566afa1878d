"""What the networks share: their sizes, and the three ways to run them: on rows, on blocks, and with a cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .block_scopes import TrainingScope
from .caches import ApproximateCache, Cache
from .causal import CausalCache, CausalPass, CausalScope
from .passes import Kept
from .pointwise import rotary_angles
from .scopes import Scope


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
    output_size: int | None = None
    """The head's width, if the path needs another than V."""
    causal: bool = False
    """With blocks, a clean token sees no later one."""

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
    causal = False
    shifts = False
    fits_a_graph = True
    """`encode` launches the same kernels for any input of one shape, and never waits for the device."""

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
        scope = TrainingScope(block_size, tokens.shape[1], self._rotary, present, self.causal)
        return self._after(clean, tokens, t, at, free, [scope] * len(self.blocks))

    def encode_both(
        self,
        block_size: int,
        clean: Tensor,
        tokens: Tensor,
        t: Tensor,
        at: Tensor,
        free: Tensor,
        present: Tensor | None,
        clean_at: Tensor,
    ) -> Tensor:
        scope = TrainingScope(block_size, tokens.shape[1], self._rotary, present, self.causal)
        return self._after(clean, tokens, t, at, free, [scope] * len(self.blocks), clean_at)

    def causal_cache(self, block_size: int, rows: int, length: int) -> CausalCache:
        return CausalCache(self, self.head.out_features, block_size, Kept(rows, length), self.head.weight.device)

    def run_causally(self, inputs: CausalPass, at: Tensor) -> Tensor:
        """Such a network takes no time, and so need not know which tokens are given."""
        scopes = CausalScope.for_layers(len(self.blocks), inputs, self.head_size, self._stream_dtype)
        tokens = inputs.tokens
        return self._states(tokens, torch.zeros(len(tokens), 1, device=tokens.device), at, tokens >= 0, scopes)

    def cache(self, block_size: int, rows: int, length: int) -> Cache:
        return Cache(self, block_size, rows, length)

    def approximate_cache(self, window: range) -> ApproximateCache:
        return ApproximateCache(self, window)

    def _after(
        self,
        clean: Tensor,
        tokens: Tensor,
        t: Tensor,
        at: Tensor,
        free: Tensor,
        scopes: Sequence[Scope],
        clean_at: Tensor | None = None,
    ) -> Tensor:
        """`_states` of the input [clean ; tokens]. The clean part counts as given, at t = 1."""
        clean_length = clean.shape[1]
        at = at + (at // max(1, tokens.shape[1]) + 1) * clean_length
        if clean_at is not None:
            at = torch.cat([at, clean_at + clean_at // clean_length * tokens.shape[1]])
        return self._states(
            tokens=torch.cat([clean, tokens], dim=1),
            t=F.pad(t, (1, 0), value=1),
            at=at,
            free=F.pad(free, (clean_length, 0)),
            scopes=scopes,
        )

    @property
    def _stream_dtype(self) -> torch.dtype:
        """The stream that layers add to stays in float32 when the weights are in 16 bits."""
        return torch.promote_types(self.embedding.weight.dtype, torch.float32)

    def _rotary(self, positions: range) -> Tensor:
        return rotary_angles(positions, self.head_size, self._stream_dtype, self.head.weight.device)
