"""What the maths needs from a network, and how its output becomes the posterior p(x_1 | x_t).

The logits are those of u(x), the law of a position's clean token given all *other* positions. The posterior is
p(x | x_t) ∝ u(x)·p_t(z | x), with z the position's current token, so the network never has to learn to copy z.
"""

from collections.abc import Iterator
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .path import MixturePath
from .rows import Noised, Sequences
from .sources import MaskSource, Source, TokenSource

# The most logits that exist at once. On a CPU a chunk stays under 32 MB, above which malloc maps fresh pages each time.
CHUNK_LOGITS = {"cpu": 8_000_000}
ACCELERATOR_CHUNK_LOGITS = 128_000_000
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


class Denoiser(Protocol):
    """A network in two halves, so that logits are built only where they are needed."""

    @property
    def head(self) -> nn.Linear:
        """The second half: hidden states [n, D] to logits [n, V]."""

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


def moved(part: Tensor, device: torch.device) -> Tensor:
    """A copy to CUDA need not be waited for. One to MPS must be: it would read the source after it is freed."""
    return part.to(device, non_blocking=device.type == "cuda")


def inputs(denoiser: Denoiser, x_t: Sequences, t: Tensor, at: Tensor) -> Inputs:
    """The arguments of `encode`, on the denoiser's device."""
    device = denoiser.head.weight.device
    tokens, t, at, free = (moved(part, device) for part in (x_t.tokens, t.float(), at, x_t.free))
    return tokens, t, at, free, None if x_t.present is None else moved(x_t.present, device)


def hidden_states(denoiser: Denoiser, noised: Noised) -> Tensor:
    """Run the first half, for the scored positions."""
    tokens, t, at, free, present = inputs(denoiser, noised.x_t, noised.t, noised.at)
    if noised.block_size is None:
        return denoiser.encode(tokens, t, at, free, present)
    clean, t = moved(noised.x_1, tokens.device), t.view(len(tokens), -1)
    return cast(BlockDenoiser, denoiser).encode_blocks(noised.block_size, clean, tokens, t, at, free, present)


def chunks(count: int, head: nn.Linear) -> Iterator[slice]:
    """Cut `count` positions into runs whose logits fit the budget."""
    size = max(1, CHUNK_LOGITS.get(head.weight.device.type, ACCELERATOR_CHUNK_LOGITS) // head.out_features)
    return (slice(start, start + size) for start in range(0, count, size))


def full_precision(x: Tensor) -> Tensor:
    """`x` in float32, unless it is float64 already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def copy_bonus(source: TokenSource, z: Tensor, kappa: Tensor, rest: Tensor) -> Tensor:
    """log(1 + κ / ((1 − κ)·p0(z))): added to the logit of z, it turns u into the posterior. `rest` is 1 − κ."""
    return F.softplus(kappa.log() - rest.log() - source.log_probs[z])


def posterior_logits(
    denoiser: Denoiser, source: Source, hidden: Tensor, z: Tensor, kappa: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Logits of p(x | x_t), a chunk at a time. The positions' tokens `z` and their `kappa` are [n], on the CPU."""
    head, hidden = denoiser.head, hidden.to(denoiser.head.weight.dtype)
    for chunk in chunks(len(z), head):
        # For a few positions, the product is two to three times as fast on a CPU with the weights on the left.
        logits = full_precision((head.weight @ hidden[chunk].T).T.contiguous())
        if head.bias is not None:
            logits += head.bias
        if isinstance(source, TokenSource) and not denoiser.predicts_posterior:
            real = z[chunk].clamp_max(source.vocab_size - 1)  # a label or a blank is no token, and has nothing to copy
            bonus = copy_bonus(source, real, kappa[chunk], (1 - kappa[chunk]).clamp_min(1e-30)) * (real == z[chunk])
            logits.scatter_add_(1, real[:, None].to(logits.device), bonus[:, None].to(logits.dtype).to(logits.device))
        yield chunk, logits


@torch.no_grad()
def log_posterior(denoiser: Denoiser, path: MixturePath, x_t: Sequences, t: Tensor) -> Tensor:
    """log p(x | x_t) at every position, [B, L, V]. It is for inspection: nothing else builds a tensor this large.

    `t` is [B]. With blocks, each takes the blocks before it in `x_t` as clean.
    """
    z, length, size = x_t.tokens.flatten(), x_t.tokens.shape[1], path.block_size
    t = t.double().repeat_interleave(-(-length // (size or length)))
    kappa = torch.from_numpy(path.schedule.kappa(t.numpy()))
    whole = Noised(x_t.tokens, x_t, t, kappa, 1 - kappa, torch.ones_like(t), torch.arange(len(z)), len(z), size)
    parts = posterior_logits(denoiser, path.source, hidden_states(denoiser, whole), z, kappa[whole.block])
    result = torch.cat([logits.log_softmax(-1) for _, logits in parts])
    if isinstance(path.source, MaskSource):
        known = (z < path.source.vocab_size).nonzero()[:, 0]
        result[known] = -torch.inf
        result[known, z[known]] = 0
    return result.unflatten(0, x_t.tokens.shape)
