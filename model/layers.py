"""What the networks share: their sizes, their interface, attention with rotary positions, and features of time."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TIME_FEATURES = 256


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
    """A denoiser whose parts training can find: `blocks` are compiled, sharded and given to Muon one by one."""

    embedding: nn.Embedding
    blocks: nn.ModuleList
    head: nn.Linear
    predicts_posterior: bool = False

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        """Hidden states [n, D] at the indices `at` of the flattened [B·L].

        `tokens` is [B, L] and `t` is [B]. `free` is false at given tokens, and `present` at padding.
        """
        raise NotImplementedError


def residual_stream(embedded: Tensor) -> Tensor:
    """The stream that blocks add to stays in float32 when the weights are in 16 bits."""
    return embedded.to(torch.promote_types(embedded.dtype, torch.float32))


def rotary_angles(length: int, head_size: int, like: Tensor) -> Tensor:
    """Cosines and sines for `attend`, [2, L, 1, head_size]; the first half of the sines is negated."""
    frequencies = 10000 ** (-torch.arange(0, head_size, 2, dtype=like.dtype, device=like.device) / head_size)
    angles = torch.arange(length, dtype=like.dtype, device=like.device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def attend(q: Tensor, k: Tensor, v: Tensor, rotary: Tensor, present: Tensor | None) -> Tensor:
    """Bidirectional attention with half-split rotary positions: [B, L, heads, head_size] each, to [B, L, D]."""
    cos, sin = rotary
    q, k = ((x * cos + x.roll(x.shape[-1] // 2, dims=-1) * sin).to(v.dtype) for x in (q, k))
    mask = None if present is None else present[:, None, None, :]
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), attn_mask=mask)
    return mixed.transpose(1, 2).flatten(2)


def time_features(t: Tensor) -> Tensor:
    """[B] to [B, 256]: 128 cosines, then 128 sines, of t·10000^(−i/128)."""
    half = TIME_FEATURES // 2
    angles = t[:, None] * 10000 ** (-torch.arange(half, dtype=t.dtype, device=t.device) / half)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
