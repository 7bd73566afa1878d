"""The layers that act on each position alone.

On a CPU their time goes in passes over memory, and autograd takes several times as many as it needs. So there they have
gradients of their own. CUDA and the compiler fuse the plain forms.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-6


def _is_eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def norm(x: Tensor) -> Tensor:
    """x / √(mean(x²) + ε), over the last axis."""
    if not _is_eager_on_cpu(x) or x.dtype == torch.float16 or not x.numel():
        return F.rms_norm(x, x.shape[-1:], eps=EPSILON)
    return _Norm.apply(x) if x.requires_grad else x * _inverse_rms(x)


def _inverse_rms(x: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_number(EPSILON, x.dtype), length, length, value=1 / x.shape[-1]).rsqrt_()


@cache
@torch.inference_mode(False)
def _number(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


class _Norm(torch.autograd.Function):
    """With y = r·x, the gradient is r·(g − y·mean(g·y)). Weight normalisation has one kernel for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        r = _inverse_rms(x)
        y = x * r
        ctx.save_for_backward(y, r)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        y, r = ctx.saved_tensors
        size = y.shape[-1]
        gain = r.reshape(-1, 1) * math.sqrt(size)
        lengths = torch.full_like(gain, math.sqrt(size), dtype=torch.promote_types(gain.dtype, torch.float32))
        g, y = (each.contiguous().view(-1, size) for each in (gradient, y))
        return torch.ops.aten._weight_norm_interface_backward(g, y, gain, lengths, 0)[0].view(gradient.shape)


def rotated(x: Tensor, rotary: Tensor) -> Tensor:
    """Half-split rotary positions, on [B, T, heads, head_size]. `rotary` is from `rotary_angles`."""
    cos, sin = rotary.to(x.dtype) if _is_eager_on_cpu(x) else rotary
    return (_Rotation.apply if x.requires_grad and _is_eager_on_cpu(x) else _turned)(x, cos, sin)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, dims=-1), sin)


class _Rotation(torch.autograd.Function):
    """The gradient is turned back by the same angles."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _Rotation.apply(gradient, cos, -sin), None, None


def rotary_angles(positions: range, head_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Cosines and sines for `rotated`, [2, T, 1, head_size]; the first half of the sines is negated."""
    return _rotary_table(2 ** positions.stop.bit_length(), head_size, dtype, device)[
        :, positions.start : positions.stop
    ]


@cache  # a CUDA graph keeps its address, so it is never dropped
@torch.inference_mode(False)  # training may use it next
def _rotary_table(length: int, head_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    frequencies = 10000 ** (-torch.arange(0, head_size, 2, dtype=dtype, device=device) / head_size)
    angles = torch.arange(length, dtype=dtype, device=device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def squared_relu(x: Tensor) -> Tensor:
    if x.requires_grad:
        return _SquaredReLU.apply(x)
    positive = x.relu()
    return positive.mul_(positive)


class _SquaredReLU(torch.autograd.Function):
    """The gradient is 2·relu(x), in one pass over the widest tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.addcmul(gradient.new_zeros(()), gradient, ctx.saved_tensors[0], value=2)
