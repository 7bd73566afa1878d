"""The diffusion Transformer that published checkpoints use: time modulates every layer through adaptive norms."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.flow.network import BlockDenoiser
from jumpflow.flow.view import View
from jumpflow.system.kernels import Linear, full_precision

from .backbone import Extensible, Shape
from .layers import TIME_FEATURES, normal, time_features, zeroed
from .mixing import Mixer, mixer_for, picked


def modulated_norm(h: Tensor, gain: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """shift + norm(h)·gain·(1 + scale)."""
    return torch.addcmul(shift, F.layer_norm(h, h.shape[-1:], eps=1e-5), gain * (1 + scale))


def at_positions(x: Tensor, at: Tensor, length: int) -> Tensor:
    """`picked`, for a tensor that `Mixer.spread` may have left to broadcast."""
    return x.squeeze(1).index_select(0, at // length) if x.shape[1] == 1 else picked(x, at)


class DiTLayer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.hidden_size
        self.modulation = zeroed(nn.Linear(shape.cond_dim, 6 * size))
        self.attention_gain = nn.Parameter(torch.ones(size))
        self.qkv = Linear(size, 3 * size, bias=False)
        self.out = Linear(size, size, bias=False)
        self.mlp_gain = nn.Parameter(torch.ones(size))
        self.up = Linear(size, 4 * size)
        self.down = Linear(4 * size, size)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, h: Tensor, c: Tensor, mixer: Mixer, at: Tensor | None) -> Tensor:
        """[B, T, D] to the same, or to [n, D] if only the positions `at` are wanted."""
        shift, scale, *later = mixer.spread(self.modulation(c)).chunk(6, dim=-1)
        mixed = mixer.self_attention(self.qkv, modulated_norm(h, self.attention_gain, shift, scale), at, lambda x: x)
        if at is not None:
            h, later = picked(h, at), [at_positions(x, at, h.shape[1]) for x in later]
        gate, mlp_shift, mlp_scale, mlp_gate = later
        h = torch.addcmul(h, gate, self.dropout(self.out(mixed)))
        x = modulated_norm(h, self.mlp_gain, mlp_shift, mlp_scale)
        wide = F.gelu(self.up(x), approximate="tanh")
        return torch.addcmul(h, mlp_gate, self.dropout(self.down(wide)))


class DiT(Extensible, BlockDenoiser):
    _only_weights = True
    fits_a_graph = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.hidden_size
        self.head_size = size // shape.n_heads
        self.time_conditioning = shape.time_conditioning
        self.predicts_posterior, self.causal = shape.predicts_posterior, shape.causal
        self.embedding = nn.Embedding.from_pretrained(normal(shape.input_size, size), freeze=False)
        self.time = nn.Sequential(
            nn.Linear(TIME_FEATURES, shape.cond_dim), nn.SiLU(), nn.Linear(shape.cond_dim, shape.cond_dim), nn.SiLU()
        )
        self.blocks = nn.ModuleList(DiTLayer(shape) for _ in range(shape.n_blocks))
        self.gain = nn.Parameter(torch.ones(size))
        self.modulation = zeroed(nn.Linear(shape.cond_dim, 2 * size))
        self.head = zeroed(nn.Linear(size, shape.output_size or shape.vocab_size))
        self.add_conditioning(shape)

    def run(self, view: View) -> Tensor:
        h = full_precision(self.embedding(view.tokens))  # the residual stream is never in 16 bits
        h, mixer = self.with_declared_inputs(h, view), mixer_for(view, h, self.head_size)
        conditioned = self.conditioned(view, h)
        c = self.time(time_features(view.t.to(h.dtype) * self.time_conditioning))
        for number, layer in enumerate(self.blocks):
            h = layer(conditioned(h, number), c, mixer.layer(number), view.at if layer is self.blocks[-1] else None)
        shift, scale = at_positions(mixer.spread(self.modulation(c)), view.at, view.tokens.shape[1]).chunk(2, dim=-1)
        return modulated_norm(h, self.gain, shift, scale)
