"""Faster kernels for a CPU. Which one runs follows from the CPU, the types and the shapes, and never from a timing.

- torch's float32 product is MKL's, which uses AVX-512 on Intel's CPUs alone. On AMD's, oneDNN's is about twice as fast.
- In bfloat16 on AMD's CPUs, attention by plain products is about three times as fast as torch's fused kernel.
- The norm and the activation spend their time in passes over memory, and autograd takes several times as many as it
  needs. So they have gradients of their own.

On other devices, and under `torch.compile`, torch's own choice stands.
"""

import math
import os
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .packing import HAS_ONEDNN, onednn_linear, packed_product

LEAST_WORK = 2**24  # multiplications; below that, a call to oneDNN costs more than it saves
LEAST_WIDTH = 512  # of a product whose left side must first be transposed
CONVERTED = {"cpu": 2**22}  # weights that are in another type at once
CONVERTED_ON_AN_ACCELERATOR = 2**26
MASK_ALIGNMENT = 16  # CUDA's attention copies a mask whose rows do not start at multiples of this
SCORES = 2**21  # attention scores that exist at once, so that they stay in the CPU's cache
EPSILON = 1e-6

CPU_FEATURES: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()


def is_amd(cpu: Mapping[str, Any]) -> bool:
    return bool(cpu.get("sse4a"))  # no other maker has these instructions


def prefers_onednn(cpu: Mapping[str, Any]) -> bool:
    """Whether MKL leaves this CPU's AVX-512 unused, and torch has the operators that use it."""
    mkl_is_held_back = is_amd(cpu) or os.environ.get("MKL_ENABLE_INSTRUCTIONS") == "AVX2"
    return HAS_ONEDNN and mkl_is_held_back and bool(cpu.get("avx512_dq"))


HAS_MKL = torch.backends.mkl.is_available()
USES_ONEDNN = prefers_onednn(CPU_FEATURES)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory to CUDA need not be waited for. One to MPS must be, or it would read freed memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def full_precision(x: Tensor) -> Tensor:
    """`x` in float32, unless it is float64 already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype if reduced else None, enabled=reduced)


def product_type(x: Tensor) -> torch.dtype:
    """The type that a matrix product of `x` is computed in."""
    kind = "cpu" if x.is_cpu else x.device.type  # this is the faster way to ask
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def _is_mkls(a: Tensor, b: Tensor) -> bool:
    """Whether torch would give this product to MKL. The compiler makes its own choice."""
    if torch.compiler.is_compiling() or not (HAS_MKL and a.is_cpu and a.dtype == b.dtype == torch.float32):
        return False
    return not torch.is_autocast_enabled("cpu")


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, of two matrices or two stacks of them, where no gradient is needed."""
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    is_transposed = a.stride(-1) != 1
    pays = rows * inner * columns >= LEAST_WORK and not (is_transposed and max(rows, columns) < LEAST_WIDTH)
    if not (USES_ONEDNN and pays and _is_mkls(a, b)):
        return torch.matmul(a, b, out=out)
    if a.ndim == 3:
        result = torch.stack([product(left, right) for left, right in zip(a, b, strict=True)])
    elif is_transposed and columns < min(rows, inner):  # oneDNN copies its left side, so that gets the smaller one
        result = onednn_linear(b.T, a).T
    else:
        result = onednn_linear(a, b.T)
    return result if out is None else out.copy_(result)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        multiply = torch.matmul if torch.is_grad_enabled() else product  # a second derivative may follow
        by_row = gradient.reshape(-1, len(weight))
        return (
            multiply(by_row, weight).view(x.shape) if needs_x else None,
            multiply(by_row.T, x.reshape(len(by_row), -1)) if needs_weight else None,
            by_row.sum(0) if needs_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·Wᵀ + b, as `F.linear`. Frozen weights may have another type than the one that computes."""
    if packed := packed_product(x, weight):
        return packed(x) if bias is None else packed(x).add_(bias)
    dtype = product_type(x)
    if torch.compiler.is_compiling():
        return F.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))
    if weight.dtype != dtype and not weight.requires_grad:
        output = _ConvertedLinear.apply(x.to(dtype), weight)
        return output if bias is None else output + bias.to(dtype)
    if USES_ONEDNN and x.numel() * len(weight) >= LEAST_WORK and _is_mkls(x, weight):
        return (_OneDnnLinear.apply if torch.is_grad_enabled() else onednn_linear)(x, weight, bias)
    return F.linear(x, weight.to(dtype) if weight.itemsize < dtype.itemsize else weight, bias)


class Linear(nn.Linear):
    """`nn.Linear`, with the product of `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _ConvertedLinear(torch.autograd.Function):
    """Frozen weights are converted for each product, a piece at a time. Autograd would keep the converted copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        rows = x.reshape(-1, x.shape[-1])
        parts = [product(rows, piece.T) for piece in _converted(weight, x.dtype)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        parts = gradient.reshape(-1, len(weight)).split(_piece_size(weight), dim=1)
        d_x = reduce(Tensor.add_, map(product, parts, _converted(weight, gradient.dtype)))
        return d_x.view(*gradient.shape[:-1], weight.shape[1]), None


def _piece_size(weight: Tensor) -> int:
    return max(1, CONVERTED.get(weight.device.type, CONVERTED_ON_AN_ACCELERATOR) // weight.shape[1])


def _converted(weight: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """The pieces share one buffer: malloc would put each small output where the last piece was, and grow."""
    pieces = weight.split(_piece_size(weight))
    buffer = torch.empty_like(pieces[0], dtype=dtype)
    return (buffer[: len(piece)].copy_(piece) for piece in pieces)


def attention_bias(is_seen: Tensor, sharing: int, dtype: torch.dtype) -> Tensor:
    """A mask as the attention kernel takes it: 0 or −∞, with its rows repeated for the heads that share their keys.

    Given a boolean mask, the kernel would make this in every layer, and keep each for the backward pass.
    """
    count, _, queries, keys = is_seen.shape
    shape = (count, 1, sharing if queries > 1 else 1, queries, math.ceil(keys / MASK_ALIGNMENT) * MASK_ALIGNMENT)
    bias = torch.full(shape, -torch.inf, dtype=dtype, device=is_seen.device)[..., :keys]
    return bias.masked_fill_(is_seen[:, :, None], 0).flatten(2, 3)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q·kᵀ/√d)·v, of tensors [B, heads, T, d]. Query heads that share their keys attend as one head.

    `mask` is an `attention_bias`. Or else it is [B or 1, 1, queries or 1, keys], and true where a key is seen.
    """
    shape, sharing = queries.shape, queries.shape[1] // keys.shape[1]
    if sharing > 1:
        queries = queries.reshape(len(queries), keys.shape[1], -1, shape[3])
    if mask is not None and mask.dtype != values.dtype:
        mask = attention_bias(mask, sharing, values.dtype) if mask.dtype == torch.bool else mask.to(values.dtype)
    is_slow_fused = USES_ONEDNN and values.is_cpu and values.dtype == torch.bfloat16
    if is_slow_fused and queries.numel() and not torch.compiler.is_compiling():
        mixed = _ByProducts.apply(queries, keys, values, mask)
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    return mixed.reshape(shape) if sharing > 1 else mixed


def _weights(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """The softmax of a few heads at a time. Here `queries`, which are scaled, and `keys` are [B·heads, T, d]."""
    count = max(1, SCORES // (queries.shape[1] * keys.shape[1]))
    bias = None if mask is None else mask[:, 0].clamp_min(torch.finfo(keys.dtype).min)
    for first in range(0, len(queries), count):
        heads = slice(first, first + count)
        scores = queries[heads] @ keys[heads].mT
        if bias is not None:
            rows = torch.arange(len(queries))[heads] * len(bias) // len(queries)
            scores += bias if len(bias) == 1 else bias[rows]
        yield heads, scores.softmax(-1)


class _ByProducts(torch.autograd.Function):
    """The weights are made again for the gradient, so that memory grows with the length and not with its square."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (part.flatten(0, 1) for part in (queries * queries.shape[-1] ** -0.5, keys, values))
        ctx.save_for_backward(q, k, v, mask)
        mixed = q.new_empty(q.shape)
        for heads, weights in _weights(q, k, mask):
            torch.bmm(weights, v[heads], out=mixed[heads])
        return mixed.view(queries.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask = ctx.saved_tensors
        d_mixed, (d_q, d_k, d_v) = gradient.flatten(0, 1), (part.new_empty(part.shape) for part in (q, k, v))
        for heads, weights in _weights(q, k, mask):
            d_scores = torch._softmax_backward_data(d_mixed[heads] @ v[heads].mT, weights, -1, weights.dtype)
            torch.bmm(d_scores, k[heads], out=d_q[heads])
            torch.bmm(d_scores.mT, q[heads], out=d_k[heads])
            torch.bmm(weights.mT, d_mixed[heads], out=d_v[heads])
        d_q *= q.shape[-1] ** -0.5
        return *(part.unflatten(0, gradient.shape[:2]) for part in (d_q, d_k, d_v)), None


def _is_eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def norm(x: Tensor, epsilon: float = EPSILON) -> Tensor:
    """x / √(mean(x²) + ε), over the last axis."""
    if not _is_eager_on_cpu(x) or x.dtype == torch.float16 or not x.numel():
        return F.rms_norm(x, x.shape[-1:], eps=epsilon)
    return _Norm.apply(x, epsilon) if x.requires_grad else x * _inverse_rms(x, epsilon)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_number(epsilon, x.dtype), length, length, value=1 / x.shape[-1]).rsqrt_()


@cache
@torch.inference_mode(False)
def _number(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


class _Norm(torch.autograd.Function):
    """With y = r·x, the gradient is r·(g − y·mean(g·y)). Weight normalisation has one kernel for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        r = _inverse_rms(x, epsilon)
        y = x * r
        ctx.save_for_backward(y, r)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        y, r = ctx.saved_tensors
        size = y.shape[-1]
        gain = r.reshape(-1, 1) * math.sqrt(size)
        lengths = torch.full_like(gain, math.sqrt(size), dtype=torch.promote_types(gain.dtype, torch.float32))
        g, y = (each.contiguous().view(-1, size) for each in (gradient, y))
        return torch.ops.aten._weight_norm_interface_backward(g, y, gain, lengths, 0)[0].view(gradient.shape), None


def rotated(x: Tensor, rotary: Tensor) -> Tensor:
    """Half-split rotary positions, on [B, T, heads, head_size]. `rotary` has the cosines and the sines."""
    cos, sin = rotary.to(x.dtype) if _is_eager_on_cpu(x) else rotary
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, dims=-1), sin)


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
