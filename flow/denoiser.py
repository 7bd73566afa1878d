"""What the maths needs from a network, and how its output becomes the posterior p(x_1 | x_t).

The logits are those of u(x), the law of a position's clean token given all *other* positions. The posterior is
p(x | x_t) ∝ u(x)·p_t(z | x), with z the position's current token, so the network never has to learn to copy z.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .sources import MaskSource, Source, TokenSource

# The most logits that exist at once. On a CPU a chunk stays under 32 MB, above which malloc maps fresh pages each time.
CHUNK_LOGITS = {"cpu": 8_000_000}
ACCELERATOR_CHUNK_LOGITS = 128_000_000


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


@dataclass(frozen=True)
class Sequences:
    """A batch of rows. Every tensor is [B, L]."""

    tokens: Tensor
    free: Tensor
    """True where a token is noised, scored or sampled. The other tokens are given, or padding."""
    present: Tensor | None = None
    """False at padding, which the network must not see. None means that there is none."""

    @classmethod
    def of(cls, tokens: Tensor) -> "Sequences":
        """Rows in which every position is free."""
        return cls(tokens, torch.ones_like(tokens, dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Sequence[int]) -> "Sequences":
        index = list(rows)
        return Sequences(self.tokens[index], self.free[index], None if self.present is None else self.present[index])


def moved(part: Tensor, device: torch.device) -> Tensor:
    """A copy to CUDA need not be waited for. One to MPS must be: it would read the source after it is freed."""
    return part.to(device, non_blocking=device.type == "cuda")


def hidden_states(denoiser: Denoiser, x_t: Sequences, t: Tensor, at: Tensor) -> Tensor:
    """Run the first half, on the denoiser's device."""
    device = denoiser.head.weight.device
    tokens, t, at, free = (moved(part, device) for part in (x_t.tokens, t.float(), at, x_t.free))
    present = None if x_t.present is None else moved(x_t.present, device)
    return denoiser.encode(tokens, t, at, free, present)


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
    denoiser: Denoiser, source: Source, x_t: Sequences, t: Tensor, kappa: Tensor, at: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Logits of p(x | x_t) at the uncertain positions `at`, a chunk at a time. The arguments are on the CPU."""
    hidden = hidden_states(denoiser, x_t, t, at).to(denoiser.head.weight.dtype)
    z, kappa = x_t.tokens.flatten()[at], kappa[at // x_t.tokens.shape[1]]
    for chunk in chunks(len(at), denoiser.head):
        logits = full_precision(denoiser.head(hidden[chunk]))
        if isinstance(source, TokenSource) and not denoiser.predicts_posterior:
            real = z[chunk].clamp_max(source.vocab_size - 1)  # a label or a blank is no token, and has nothing to copy
            bonus = copy_bonus(source, real, kappa[chunk], (1 - kappa[chunk]).clamp_min(1e-30)) * (real == z[chunk])
            logits.scatter_add_(1, real[:, None].to(logits.device), bonus[:, None].to(logits.dtype).to(logits.device))
        yield chunk, logits


@torch.no_grad()
def log_posterior(denoiser: Denoiser, source: Source, x_t: Sequences, t: Tensor, kappa: Tensor) -> Tensor:
    """log p(x | x_t) at every position, [B, L, V]. It is for inspection: nothing else builds a tensor this large."""
    z = x_t.tokens.flatten()
    parts = posterior_logits(denoiser, source, x_t, t, kappa, torch.arange(len(z)))
    result = torch.cat([logits.log_softmax(-1) for _, logits in parts])
    if isinstance(source, MaskSource):
        known = (z < source.vocab_size).nonzero()[:, 0]
        result[known] = -torch.inf
        result[known, z[known]] = 0
    return result.unflatten(0, x_t.tokens.shape)


@dataclass(frozen=True)
class Guided:
    """Classifier-free guidance: a denoiser whose posterior is softmax(w·log p_cond + (1 − w)·log p_null).

    The null condition is the same row with the id V at every given position. The head is linear and the two weights
    sum to 1, so mixing the hidden states gives exactly that posterior, and the head runs only once.
    """

    denoiser: Denoiser
    weight: float

    @property
    def head(self) -> nn.Linear:
        return self.denoiser.head

    @property
    def predicts_posterior(self) -> bool:
        return self.denoiser.predicts_posterior

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        both = self.denoiser.encode(
            torch.cat([tokens, tokens.where(free, self.head.out_features)]),
            t.repeat(2),
            torch.cat([at, at + tokens.numel()]),
            free.repeat(2, 1),
            None if present is None else present.repeat(2, 1),
        )
        conditional, null = full_precision(both).chunk(2)
        return null.lerp(conditional, self.weight)
