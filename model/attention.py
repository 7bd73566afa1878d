"""softmax(q·kᵀ/√d)·v, by the kernel that is the faster on this machine.

In bfloat16 on AMD's CPUs, plain products are about three times as fast as torch's fused attention.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jumpflow.system import products

SCORES = 2**21  # that exist at once, so that they stay in the CPU's cache


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """All are [B, heads, T, d]. `mask` is [B or 1, 1, queries or 1, keys], and true where a key is seen."""
    is_slow_fused = products.USES_ONEDNN and values.is_cpu and values.dtype == torch.bfloat16
    if is_slow_fused and queries.numel() and not torch.compiler.is_compiling():
        return _ByProducts.apply(queries, keys, values, mask)
    return F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)


def _weights(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """The softmax of a few heads at a time. Here `queries`, which are scaled, and `keys` are [B·heads, T, d]."""
    count = max(1, SCORES // (queries.shape[1] * keys.shape[1]))
    bias = None if mask is None else (~mask[:, 0]).to(keys.dtype) * torch.finfo(keys.dtype).min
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
