"""Which kernel multiplies matrices. That follows from the CPU, the types and the shapes, never from a timing.

torch's float32 product is MKL's, which uses AVX-512 on Intel's CPUs alone. On AMD's, oneDNN's is about twice as fast.
Everywhere else, and in 16 bits, torch's own choice stands.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_WORK = 2**24  # multiplications; below that, a call to oneDNN costs more than it saves
LEAST_WIDTH = 512  # of a product whose left side must first be transposed
FEW_ROWS = 64  # up to here, a product spends much of its time in laying out the weights
LEAST_PACKED = 2**18  # weights; with fewer, few rows go faster through MKL
PACK_AFTER = 12  # uses with few rows, which together lose about what packing costs
WIDENED = 2**22  # weights that are in a wider type at once

Place = tuple[int, torch.Size, tuple[int, ...]]
CPU_FEATURES: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()


def is_amd(cpu: Mapping[str, Any]) -> bool:
    return bool(cpu.get("sse4a"))  # no other maker has these instructions


def prefers_onednn(cpu: Mapping[str, Any]) -> bool:
    """Whether MKL leaves this CPU's AVX-512 unused, and torch has the operators that use it."""
    mkl_is_held_back = is_amd(cpu) or os.environ.get("MKL_ENABLE_INSTRUCTIONS") == "AVX2"
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    return HAS_MKL and mkl_is_held_back and bool(cpu.get("avx512_dq")) and has_operators


HAS_MKL = torch.backends.mkl.is_available()
USES_ONEDNN = prefers_onednn(CPU_FEATURES)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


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


class PackedWeights:
    """Copies of weights, in the layout that the kernel reads fastest."""

    def __init__(self) -> None:
        self.uses: Counter[Place] = Counter()
        self.copies: dict[Place, Tensor] = {}

    def get(self, weight: Tensor) -> Tensor | None:
        """None for a small or seldom used weight, and for a computed one, whose memory may soon be another's."""
        if USES_ONEDNN and weight.numel() < LEAST_PACKED:
            return None
        if not isinstance(weight, nn.Parameter) and not isinstance(weight._base, nn.Parameter):
            return None
        place = (weight.data_ptr(), weight.shape, weight.stride())
        if place not in self.copies:
            self.uses[place] += 1
            if self.uses[place] > PACK_AFTER:
                self.copies[place] = self._packed(weight.detach())
        return self.copies.get(place)

    @staticmethod
    def _packed(weight: Tensor) -> Tensor:
        if USES_ONEDNN:
            return torch.ops.mkldnn._reorder_linear_weight(weight, FEW_ROWS)
        return weight.T.contiguous().T


_packed_weights: ContextVar[PackedWeights | None] = ContextVar("packed_weights", default=None)


@contextmanager
def fixed_weights(packed: PackedWeights | None = None) -> Iterator[None]:
    """No weight changes in here. Those that often meet few rows are then packed once, at the price of a copy.

    Work that pauses keeps its copies by giving the same `packed` each time.
    """
    token = _packed_weights.set(packed or PackedWeights())
    try:
        yield
    finally:
        _packed_weights.reset(token)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·Wᵀ + b, as `F.linear`."""
    if not _is_mkls(x, weight):
        return F.linear(x, weight, bias)
    rows = x.numel() // weight.shape[1]
    store = _packed_weights.get()
    if store and 0 < rows <= FEW_ROWS and not torch.is_grad_enabled():
        packed = store.get(weight)
        if packed is not None:
            return onednn_linear(x, packed, bias) if packed.is_mkldnn else F.linear(x, packed, bias)
    if USES_ONEDNN and rows * weight.numel() >= LEAST_WORK:
        return (_OneDnnLinear.apply if torch.is_grad_enabled() else onednn_linear)(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    """`nn.Linear`, with the product of `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class WideningLinear(nn.Linear):
    """Its weights may have fewer bits than its input. They are then widened for each product, a piece at a time."""

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype == input.dtype or torch.is_autocast_enabled(input.device.type):
            output = linear(input, self.weight)
        else:
            output = torch.cat([linear(input, piece) for piece in self._widened(input.dtype)], dim=-1)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _widened(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Without a gradient, in one buffer: malloc would put each small output where the last piece was, and grow."""
        pieces = self.weight.split(max(1, WIDENED // self.in_features))
        if torch.is_grad_enabled():
            return (piece.to(dtype) for piece in pieces)
        buffer = torch.empty_like(pieces[0], dtype=dtype)
        return (buffer[: len(piece)].copy_(piece) for piece in pieces)
