"""The default denoiser: RMSNorm, rotary positions, QK-norm, a ReLU² MLP, and a mix of neighbours in every layer."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jumpflow.flow.network import BlockDenoiser
from jumpflow.flow.view import View
from jumpflow.system.kernels import Linear, full_precision, norm, squared_relu

from .backbone import Extensible, Shape
from .layers import TIME_FEATURES, normal, time_features, zeroed
from .mixing import REACH, mixer_for, picked

TIME_SCALE = 30  # radians that the fastest feature turns from t = 0 to 1
TIME_GAIN = 0.05  # unscaled, the time's vector soon drowns the tokens', and learning stalls


class Layer(nn.Module):
    rate_factors: ClassVar = {"mix": 4}  # times optim.lr: these weights are far larger than a matrix's

    def __init__(self, shape: Shape, neighbours: int = 2 * REACH + 1) -> None:
        super().__init__()
        size = shape.hidden_size
        self.mix = nn.Parameter(normal(size, neighbours, std=0.3)) if neighbours else None
        self.qkv = Linear(size, 3 * size, bias=False)
        self.out = zeroed(Linear(size, size, bias=False))
        self.up = Linear(size, 4 * size, bias=False)
        self.down = zeroed(Linear(4 * size, size, bias=False))
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, h: Tensor, mixer: Any, at: Tensor | None) -> Tensor:
        """[B, T, D] to the same, or to [n, D] if only the positions `at` are wanted."""
        if self.mix is not None:
            h = h + mixer.neighbours(h, self.mix)
        mixed = mixer.self_attention(self.qkv, norm(h), at, norm)
        if at is not None:
            h = picked(h, at)
        h = h + self.dropout(self.out(mixed))
        wide = squared_relu(self.up(norm(h)))
        return h + self.dropout(self.down(wide))


class Timing:
    """Adds the time to the embeddings, if the network is conditioned on it."""

    marks_given = True

    def add_timing(self, shape: Shape) -> None:
        self.time: nn.Module | None = None
        if shape.time_conditioning:
            self.time = nn.Sequential(
                nn.Linear(TIME_FEATURES, shape.cond_dim),
                nn.SiLU(),
                zeroed(nn.Linear(shape.cond_dim, shape.hidden_size)),
            )
            # Time says how far to trust a free token. This marks the given ones, which are clean at any time.
            self.given = nn.Parameter(torch.zeros(shape.hidden_size))

    def timed(self, h: Tensor, view: View, spread: Callable[[Tensor], Tensor]) -> Tensor:
        """`spread` takes a vector for each of the view's times to its inputs."""
        if self.time is None:
            return h
        time = TIME_GAIN * self.time(time_features(view.t.to(h.dtype) * TIME_SCALE))
        return h + spread(time) + ~view.free[..., None] * self.given


class Transformer(Timing, Extensible, BlockDenoiser):
    _only_weights = True
    fits_a_graph = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.hidden_size
        self.head_size = size // shape.n_heads
        self.predicts_posterior, self.causal = shape.predicts_posterior, shape.causal
        std = torch.ones(shape.input_size, 1, device="cpu")
        std[shape.vocab_size] = 0.1  # a quiet mask lets its neighbours be heard
        self.embedding = nn.Embedding.from_pretrained(normal(shape.input_size, size, std=std), freeze=False)
        self.add_timing(shape)
        self.blocks = nn.ModuleList(Layer(shape) for _ in range(shape.n_blocks))
        self.head = zeroed(nn.Linear(size, shape.output_size or shape.vocab_size, bias=False))
        self.add_conditioning(shape)

    def run(self, view: View) -> Tensor:
        h = full_precision(self.embedding(view.tokens))  # the residual stream is never in 16 bits
        mixer = mixer_for(view, h, self.head_size)
        h, conditioned = self.with_declared_inputs(self.timed(h, view, mixer.spread), view), self.conditioned(view, h)
        for number, layer in enumerate(self.blocks):
            h = layer(conditioned(h, number), mixer.layer(number), view.at if layer is self.blocks[-1] else None)
        return norm(h)
