"""Packed weights, for decoding on an x86 CPU.

A product with few rows spends its time in reading the weights and laying them out. So they are copied once into the
layout that a kernel reads fastest. Most pretrained models are stored in 16 bits. FBGEMM has a kernel that reads those
as they are, and still multiplies and sums in float32, which halves the reading. Other weights go to oneDNN.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

FEW_ROWS = 64
FEW_ROWS_OF_16_BITS = 512  # unless they are packed, such weights must be widened for every product
LEAST_PACKED = 2**16  # weights; with fewer, a call to these kernels costs more than it saves
MOST_PACKED = 2**32  # bytes of copies. The weights of a larger model are packed only up to there.
HAS_ONEDNN = torch.backends.mkl.is_available() and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)
HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
    torch.ops.quantized, "linear_dynamic_fp16"
)

Product = Callable[[Tensor], Tensor]
Place = tuple[tuple[int, torch.Size, tuple[int, ...]], ...]


class Copy(NamedTuple):
    product: Product
    size: int
    """In bytes."""
    checksums: Tensor


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _fits_float16(weight: Tensor) -> bool:
    """Whether float16 changes the weights by less than float32's own rounding.

    It holds every bfloat16 number from 2⁻¹⁷ up to 65,504 exactly.
    """
    return bool((weight.half().float().sub_(weight).norm() <= 2**-24 * weight.norm()).item())


def _packed(weights: Sequence[Tensor]) -> Copy:
    wide, checksums = torch.cat(list(weights)).float().contiguous(), torch.cat([*map(_checksums, weights)])
    if HAS_FBGEMM and _fits_float16(wide):
        half = torch.ops.quantized.linear_prepack_fp16(wide)
        product = torch.ops.quantized.linear_dynamic_fp16.default._op  # its wrapper would add a tenth to a step
        return Copy(lambda x: product(x, half), 2 * wide.numel(), checksums)
    whole = torch.ops.mkldnn._reorder_linear_weight(wide, FEW_ROWS)
    return Copy(lambda x: onednn_linear(x, whole), 4 * wide.numel(), checksums)


def _checksums(weight: Tensor) -> Tensor:
    """torch's own version count misses a change through `.data`.

    The sums of the bits, by row and by column, show the smallest one. Those of the values show a change of all signs.
    """
    weight = weight if weight.is_contiguous() else weight.T  # as GPT-2's lie in memory
    bits = weight.contiguous().view(torch.int16)
    sums = [bits.sum(0, dtype=torch.int16), bits.sum(1, dtype=torch.int16), weight.sum(1).view(torch.int16)]
    return torch.cat(sums)


class PackedWeights:
    """The copies for one piece of work, during which no weight changes.

    It takes over those of earlier work from `copies`, if their weights are still the same, and adds its own there.
    """

    def __init__(self, copies: dict[Place, Copy] | None = None) -> None:
        self.copies = {} if copies is None else copies
        self.products: dict[Place, Product | None] = {}

    def product_with(self, weights: Sequence[Tensor]) -> Product | None:
        """x ↦ x·Wᵀ, where W has the weights one below the other."""
        if not all(isinstance(weight if weight._base is None else weight._base, nn.Parameter) for weight in weights):
            return None  # the memory of a computed weight may soon be another's
        place = tuple((weight.data_ptr(), weight.shape, weight.stride()) for weight in weights)
        if place not in self.products:
            self.products[place] = self._product(weights, place)
        return self.products[place]

    def _product(self, weights: Sequence[Tensor], place: Place) -> Product | None:
        if place in self.copies and not self.copies[place].checksums.equal(torch.cat([*map(_checksums, weights)])):
            del self.copies[place]
        if place not in self.copies:
            size = sum(weight.nbytes for weight in weights) + sum(copy.size for copy in self.copies.values())
            if not HAS_ONEDNN or sum(map(torch.numel, weights)) < LEAST_PACKED or size > MOST_PACKED:
                return None
            self.copies[place] = _packed(weights)
        return self.copies[place].product


_current: ContextVar[PackedWeights | None] = ContextVar("packed_weights", default=None)


@contextmanager
def fixed_weights(packed: PackedWeights | None) -> Iterator[None]:
    """Within this context, products with few rows use `packed`."""
    token = _current.set(packed)
    try:
        yield
    finally:
        _current.reset(token)


def packed_product(x: Tensor, *weights: Tensor) -> Product | None:
    """The kernel for `x`, if that is float32 on the CPU, has few rows and needs no gradient."""
    if torch.compiler.is_compiling() or (packed := _current.get()) is None or torch.is_grad_enabled():
        return None
    if not x.is_cpu or x.ndim < 2 or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return None
    most_rows = FEW_ROWS_OF_16_BITS if weights[0].itemsize == 2 else FEW_ROWS
    return packed.product_with(weights) if 0 < x.numel() <= most_rows * x.shape[-1] else None
