"""The default denoiser: RMSNorm, rotary positions, QK-norm, a ReLU² MLP, and a mix of neighbours in every block."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import TIME_FEATURES, time_features, zeroed
from .network import ScopedNetwork, Shape
from .scopes import REACH, Scope, picked

TIME_SCALE = 30  # radians that the fastest feature turns from t = 0 to 1
TIME_GAIN = 0.05  # unscaled, the time's vector soon drowns the tokens', and learning stalls


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


class SquaredReLU(torch.autograd.Function):
    """relu(x)², whose gradient is 2·relu(x). Autograd would take three more passes over the widest tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient * ctx.saved_tensors[0]).mul_(2)


class Block(nn.Module):
    rate_factors: ClassVar = {"mix": 4}  # times optim.lr: these weights are far larger than a matrix's

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.hidden_size
        self.mix = nn.Parameter(torch.randn(size, 2 * REACH + 1) * 0.3)
        self.qkv = nn.Linear(size, 3 * size, bias=False)
        self.out = zeroed(nn.Linear(size, size, bias=False))
        self.up = nn.Linear(size, 4 * size, bias=False)
        self.down = zeroed(nn.Linear(4 * size, size, bias=False))
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, h: Tensor, scope: Scope, at: Tensor | None) -> Tensor:
        """[B, T, D] to the same, or to [n, D] if only the positions `at` are wanted."""
        h = h + scope.neighbours(h, self.mix)
        mixed = scope.attend(self.qkv, norm(h), at, norm)
        if at is not None:
            h = picked(h, at)
        h = h + self.dropout(self.out(mixed))
        wide = SquaredReLU.apply(self.up(norm(h)))
        return h + self.dropout(self.down(wide))


class Transformer(ScopedNetwork):
    _only_weights = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.hidden_size
        self.head_size = size // shape.n_heads
        self.predicts_posterior = shape.predicts_posterior
        self.embedding = nn.Embedding(shape.input_size, size)
        self.embedding.weight.data[shape.vocab_size] *= 0.1  # a quiet mask lets its neighbours be heard
        self.time: nn.Module | None = None
        if shape.time_conditioning:
            self.time = nn.Sequential(
                nn.Linear(TIME_FEATURES, shape.cond_dim), nn.SiLU(), zeroed(nn.Linear(shape.cond_dim, size))
            )
            # Time says how far to trust a free token. This marks the given ones, which are clean at any time.
            self.given = nn.Parameter(torch.zeros(size))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.n_blocks))
        self.head = zeroed(nn.Linear(size, shape.vocab_size, bias=False))

    def _states(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, scopes: Sequence[Scope]) -> Tensor:
        h = self.embedding(tokens).to(self._stream_dtype)
        if self.time is not None:
            time = TIME_GAIN * self.time(time_features(t.to(h.dtype) * TIME_SCALE))
            h = h + scopes[0].spread(time) + ~free[..., None] * self.given
        for block, scope in zip(self.blocks, scopes, strict=True):
            h = block(h, scope, at if block is self.blocks[-1] else None)
        return norm(h)
