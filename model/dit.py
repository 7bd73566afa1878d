"""The diffusion Transformer that published checkpoints use: time modulates every block through adaptive norms."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import TIME_FEATURES, Network, Shape, attend, residual_stream, rotary_angles, time_features, zeroed


def modulated_norm(h: Tensor, gain: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(h, h.shape[-1:], eps=1e-5) * (gain * (1 + scale)) + shift


class DiTBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.hidden_size
        self.n_heads = shape.n_heads
        self.modulation = zeroed(nn.Linear(shape.cond_dim, 6 * size))
        self.attention_gain = nn.Parameter(torch.ones(size))
        self.qkv = nn.Linear(size, 3 * size, bias=False)
        self.out = nn.Linear(size, size, bias=False)
        self.mlp_gain = nn.Parameter(torch.ones(size))
        self.up = nn.Linear(size, 4 * size)
        self.down = nn.Linear(4 * size, size)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, h: Tensor, c: Tensor, rotary: Tensor, present: Tensor | None) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(c)[:, None].chunk(6, dim=-1)
        x = modulated_norm(h, self.attention_gain, shift, scale)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).unbind(2)
        h = h + gate * self.dropout(self.out(attend(q, k, v, rotary, present)))
        x = modulated_norm(h, self.mlp_gain, mlp_shift, mlp_scale)
        return h + mlp_gate * self.dropout(self.down(F.gelu(self.up(x), approximate="tanh")))


class DiT(Network):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.hidden_size
        self.head_size = size // shape.n_heads
        self.time_conditioning = shape.time_conditioning
        self.predicts_posterior = shape.predicts_posterior
        self.embedding = nn.Embedding(shape.input_size, size)
        self.time = nn.Sequential(
            nn.Linear(TIME_FEATURES, shape.cond_dim), nn.SiLU(), nn.Linear(shape.cond_dim, shape.cond_dim), nn.SiLU()
        )
        self.blocks = nn.ModuleList(DiTBlock(shape) for _ in range(shape.n_blocks))
        self.gain = nn.Parameter(torch.ones(size))
        self.modulation = zeroed(nn.Linear(shape.cond_dim, 2 * size))
        self.head = zeroed(nn.Linear(size, shape.vocab_size))

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        h = residual_stream(self.embedding(tokens))
        c = self.time(time_features(t.to(h.dtype) * self.time_conditioning))
        rotary = rotary_angles(tokens.shape[1], self.head_size, h)
        for block in self.blocks:
            h = block(h, c, rotary, present)
        shift, scale = self.modulation(c).index_select(0, at // tokens.shape[1]).chunk(2, dim=-1)
        return modulated_norm(h.flatten(0, 1).index_select(0, at), self.gain, shift, scale)
