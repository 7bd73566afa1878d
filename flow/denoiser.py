"""What the maths needs from a network.

The logits are those of u(x), the law of a position's clean token given all *other* positions. The posterior is
p(x | x_t) ∝ u(x)·p_t(z | x), with z the position's current token, so the network never has to learn to copy z.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from jumpflow.errors import UserError
from jumpflow.system.products import WideningLinear

from .rows import Noised, Sequences

# The most logits that exist at once. On a CPU a chunk stays under 32 MB, above which malloc maps fresh pages each time.
CHUNK_LOGITS = {"cpu": 8_000_000}
ACCELERATOR_CHUNK_BYTES = 512_000_000
LOSS_BYTES = 4  # a logit, in float32
DRAW_BYTES = 64  # a logit, with its copies in float64 as it is shaped, sorted and summed
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


class Denoiser(Protocol):
    """A network in two halves, so that logits are built only where they are needed."""

    @property
    def head(self) -> nn.Module:
        """The second half: hidden states [n, D] to logits [n, V], each on its own. An `nn.Linear` is the fastest."""

    @property
    def predicts_posterior(self) -> bool:
        """True if the logits are those of p(x | x_t) itself, not of u(x). With the mask source the two are equal."""

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        """The first half: hidden states [n, D] at the positions `at`.

        `tokens`, `free` and `present` are those of `Sequences`, `t` is [B], and `at` is [n], rising, and indexes
        the flattened [B·L].
        """


class BlockDenoiser(Denoiser, Protocol):
    """What a path with a `block_size` needs as well."""

    def encode_blocks(
        self,
        block_size: int,
        clean: Tensor,
        tokens: Tensor,
        t: Tensor,
        at: Tensor,
        free: Tensor,
        present: Tensor | None,
    ) -> Tensor:
        """As `encode`, but a block sees only itself and the earlier blocks of `clean`. `t` is [B, blocks]."""

    def cache(self, block_size: int, rows: int, length: int) -> "BlockCache":
        """An empty cache for a batch of this shape."""


class BlockCache(Protocol):
    def append(self, tokens: Tensor) -> None:
        """Add a finished block to every row."""

    def encode(
        self, rows: Tensor, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None
    ) -> Tensor:
        """As `Denoiser.encode`, for the next block of the rising `rows`."""


class CausalDenoiser(BlockDenoiser, Protocol):
    """What `flow.ar_weight` needs as well: a clean token sees no later one, and its output predicts the next."""

    causal: bool

    def encode_both(
        self,
        block_size: int,
        clean: Tensor,
        tokens: Tensor,
        t: Tensor,
        at: Tensor,
        free: Tensor,
        present: Tensor | None,
        clean_at: Tensor,
    ) -> Tensor:
        """What `encode_blocks` gives, and after it the clean half's states at `clean_at`."""

    def causal_cache(self, block_size: int, rows: int, length: int) -> "CausalCache":
        """An empty one, for a batch of this shape."""


class CausalCache(Protocol):
    drafts: int
    """How many tokens it drafts after the one that the causal side predicts."""

    def encode(
        self,
        rows: Sequence[int],
        starts: Sequence[int],
        tokens: Sequence[np.ndarray],
        wanted: Sequence[np.ndarray],
        anchors: Sequence[np.ndarray],
    ) -> tuple[Tensor, Tensor]:
        """One pass. Each of the rising `rows` is cut back to its start, and goes on with its `tokens`.

        Returns the states at the positions that are `wanted`, which are among the new ones, [n, D]. And those that
        draft the positions from 2 to `drafts` + 1 after each anchor, given the row up to that one, [anchors·drafts, D].
        """


def check_shape(output: Any, what: str, expected: dict[str, int | None]) -> Tensor:
    """`output`, if it is a tensor with these axes. None allows any size."""
    sizes = list(expected.values())
    is_tensor = isinstance(output, Tensor)
    fits = is_tensor and output.ndim == len(sizes)
    if fits and all(size in (None, found) for size, found in zip(sizes, output.shape, strict=True)):
        return output
    shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in expected.items())
    found = f"shape {list(output.shape)}" if is_tensor else f"a {type(output).__name__}"
    raise UserError(f"{what} of shape [{shape}], not {found}.")


def device_of(denoiser: Any) -> torch.device:
    weight = getattr(denoiser.head, "weight", None)
    return weight.device if isinstance(weight, Tensor) else next(denoiser.parameters()).device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory to CUDA need not be waited for.

    One to MPS must be: it would read the source after it is freed.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def full_precision(x: Tensor) -> Tensor:
    """`x` in float32, unless it is float64 already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def inputs(denoiser: Denoiser, x_t: Sequences, t: Tensor, at: Tensor) -> Inputs:
    """The arguments of `encode`, on the denoiser's device."""
    device = device_of(denoiser)
    tokens, t, at, free = (to_device(part, device) for part in (x_t.tokens, t.float(), at, x_t.free))
    present = None if x_t.present is None else to_device(x_t.present, device)
    return tokens, t, at, free, present


def checked_states(hidden: Any, at: Tensor) -> Tensor:
    return check_shape(hidden, "model.architecture: encode must give hidden states", {"len(at)": len(at), "D": None})


def hidden_states(denoiser: Denoiser, noised: Noised) -> Tensor:
    """Run the first half, for the n scored positions: [n, D]."""
    tokens, t, at, free, present = inputs(denoiser, noised.x_t, noised.t, noised.at)
    if noised.block_size is None:
        return checked_states(denoiser.encode(tokens, t, at, free, present), at)
    clean = to_device(noised.x_1, tokens.device)
    t = rearrange(t, "(rows blocks) -> rows blocks", rows=len(tokens))
    hidden = cast(BlockDenoiser, denoiser).encode_blocks(noised.block_size, clean, tokens, t, at, free, present)
    return checked_states(hidden, at)


def linear_head(denoiser: Denoiser, vocab_size: int) -> nn.Linear | None:
    """The head, if calling it would do nothing but x·Wᵀ + b. Only then may a fast path use its weights instead."""
    head = denoiser.head
    if type(head) is not nn.Linear or head.out_features != vocab_size or "forward" in vars(head):
        return None
    hooks = (head._forward_pre_hooks, head._forward_hooks, head._backward_pre_hooks, head._backward_hooks)
    return None if any(hooks) else head


def head_logits(denoiser: Denoiser, hidden: Tensor, vocab_size: int) -> Tensor:
    """Run the second half, whatever it is: [n, D] to [n, V], in full precision. The result may be changed in place."""
    weights = hidden if isinstance(denoiser.head, WideningLinear) else next(denoiser.head.parameters(), hidden)
    logits = denoiser.head(hidden.to(weights.dtype))
    check_shape(logits, "model.architecture: the head must give logits", {"n": len(hidden), "V": vocab_size})
    return logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)


def chunks(count: int, vocab_size: int, device: torch.device, bytes_a_logit: int = LOSS_BYTES) -> Iterator[slice]:
    """Cut `count` positions into runs whose logits fit the budget."""
    size = max(1, CHUNK_LOGITS.get(device.type, ACCELERATOR_CHUNK_BYTES // bytes_a_logit) // vocab_size)
    return (slice(start, start + size) for start in range(0, count, size))
