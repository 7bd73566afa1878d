"""The causal side of a block model: the law of each token given those before it.

The clean half's output at a position predicts the next one. A row's first token has nothing before it, and is taken
from a block of masks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from .denoiser import CausalDenoiser, Denoiser, device_of, full_precision
from .drawing import Shaping
from .losses import block_losses, total_loss
from .paths.path import Path
from .posterior import posterior_logits
from .rows import Noised, Sequences
from .terms import Term, cross_entropy


@dataclass(frozen=True)
class AskNext:
    """A request for the law of the token at `position`, given the row before it, and after each of the `drafts` too."""

    position: int
    drafts: Sequence[int] = ()
    drafting: bool = False
    """Also let the flow draft what follows each of those tokens."""


@dataclass(frozen=True)
class NextLaws:
    """The answer to an `AskNext`. Its laws are [V], in float64, after temperature, top-k and top-p."""

    logits: Tensor
    """[1 + drafts, V]."""
    draft_logits: Tensor
    """[1 + drafts, new drafts, V]."""
    shaping: Shaping

    def after(self, drafts: int) -> Tensor:
        """The causal law, once so many of the drafts are kept."""
        return self.shaping.probabilities(self.logits[drafts : drafts + 1])[0]

    def drafted_after(self, drafts: int) -> Tensor:
        """The flow's laws for the positions beyond that one, [new drafts, V]."""
        return self.shaping.probabilities(self.draft_logits[drafts])


def first_state(denoiser: Denoiser, path: Path) -> Tensor:
    """[1, D]: what predicts a row's first token."""
    assert path.block_size is not None
    masks = torch.full((1, path.block_size), path.vocab_size, device=device_of(denoiser))
    t, first = torch.zeros(1, 1, device=masks.device), masks.new_zeros(1)
    return cast(CausalDenoiser, denoiser).encode_blocks(path.block_size, masks, masks, t, first, masks > 0, None)


class CausalCalls:
    """Answers the `AskNext` of all rows with one pass, which takes only the tokens that the cache has not seen."""

    def __init__(self, denoiser: Denoiser, path: Path, guidance: float, state: Sequences) -> None:
        assert path.block_size is not None
        self.denoiser, self.path, self.guidance = denoiser, path, guidance
        self.tokens, self.is_given = state.tokens.numpy(), ~state.free.numpy()
        rows, length = self.tokens.shape
        self.copies = 1 if guidance == 1 else 2  # the second is under the null condition
        self.cache = cast(CausalDenoiser, denoiser).causal_cache(path.block_size, rows * self.copies, length)
        self.cached = [self.tokens[0, :0]] * rows

    def answer(self, asks: dict[int, AskNext], banned: Sequence[int | None], shaping: Shaping) -> dict[int, NextLaws]:
        later = {row: ask for row, ask in asks.items() if ask.position}
        logits = dict(self._logits(later)) if later else {}
        for row in asks.keys() - later.keys():
            first = self._through_head(first_state(self.denoiser, self.path), None)
            logits[row] = first, first.new_zeros(1, 0, self.path.vocab_size)
        for row, both in logits.items():
            for part in both:
                shaping.without_banned(part)
                if banned[row] is not None:
                    part[..., banned[row]] = -torch.inf
        return {row: NextLaws(*logits[row], shaping) for row in asks}

    def rows_changed(self) -> None:
        """Each pass compares the rows with what the cache has seen, so there is nothing to do."""

    def _logits(self, asks: dict[int, AskNext]) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
        starts, tokens, nulls, wanted, anchors = [], [], [], [], []
        for row, ask in asks.items():
            whole = np.concatenate([self.tokens[row, : ask.position], np.array(ask.drafts, np.int64)])
            start = min(_common_start(whole, self.cached[row]), ask.position - 1)
            self.cached[row] = whole
            starts.append(start)
            tokens.append(whole[start:])
            nulls.append(np.where(self.is_given[row, start : len(whole)], self.path.vocab_size, whole[start:]))
            wanted.append(np.arange(ask.position - 1, len(whole)))
            anchors.append(wanted[-1] if ask.drafting and self.cache.drafts else wanted[-1][:0])
        rows, copies = list(asks), self.copies
        if copies == 2:
            rows, tokens = rows + [row + len(self.tokens) for row in rows], tokens + nulls
        states = self.cache.encode(rows, starts * copies, tokens, wanted * copies, anchors * copies)
        hidden, *null = (
            torch.cat(parts) for parts in zip(*(each.tensor_split(copies) for each in states), strict=True)
        )
        logits = self._through_head(hidden, null[0] if null else None)

        sizes = [*map(len, wanted), *(len(each) * self.cache.drafts for each in anchors)]
        parts = logits.split(sizes)
        for row, causal, drafted in zip(asks, parts[: len(asks)], parts[len(asks) :], strict=True):
            yield row, (causal, rearrange(drafted, "(group draft) v -> group draft v", group=len(causal)))

    def _through_head(self, hidden: Tensor, null: Tensor | None) -> Tensor:
        """On the CPU, where the rows' samplers decide."""
        masks, kappa = torch.full((len(hidden),), self.path.vocab_size), torch.zeros(len(hidden), dtype=torch.float64)
        guide = None if null is None else (full_precision(null), self.guidance)
        chunks = posterior_logits(self.denoiser, self.path, full_precision(hidden), masks, kappa, guide)
        logits = torch.cat([each for _, each in chunks]).cpu()
        if logits.amax().isnan():
            raise FloatingPointError("the denoiser's logits are not finite")
        return logits


def _common_start(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


class _Ready:
    """A denoiser whose first half has run already."""

    def __init__(self, denoiser: Denoiser, hidden: Tensor) -> None:
        self.hidden, self.head, self.predicts_posterior = hidden, denoiser.head, denoiser.predicts_posterior
        self.parameters = cast(Any, denoiser).parameters

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        return self.hidden


def _as_masks(path: Path, x_1: Sequences, at: Tensor, weights: Tensor) -> Noised:
    """The positions `at`, as masks that are to be predicted. `weights` has one for each row."""
    half = torch.full((len(x_1),), 0.5, dtype=torch.float64)
    x_t = replace(x_1, tokens=torch.full_like(x_1.tokens, path.vocab_size))
    return Noised(x_1.tokens, x_t, half, half, half, weights.double(), at, len(at))


def summed_loss(denoiser: Denoiser, path: Path, x_1: Sequences, at: Tensor, hidden: Tensor, weights: Tensor) -> Tensor:
    """Σ weight·cross-entropy of the clean tokens `at`, from the `hidden` states that predict them."""
    return total_loss(_Ready(denoiser, hidden), path, _as_masks(path, x_1, at, weights), cross_entropy)


def autoregressive_nats(denoiser: Denoiser, path: Path, x_1: Sequences) -> Tensor:
    """The exact negative log-likelihood of each row's free tokens, [B], in float64."""
    return autoregressive_sums(denoiser, path, x_1, [cross_entropy])[0]


@torch.no_grad()
def autoregressive_sums(denoiser: Denoiser, path: Path, x_1: Sequences, terms: Sequence[Term]) -> Tensor:
    """Each term's sum over a row's free tokens, each predicted from those before it: [len(terms), B], in float64."""
    assert path.block_size is not None
    tokens, free = zip(*x_1.unpadded(), strict=True)
    cache = cast(CausalDenoiser, denoiser).causal_cache(path.block_size, *x_1.tokens.shape)
    wanted, none = [np.flatnonzero(each[1:]) for each in free], [np.zeros(0, np.int64)] * len(x_1)
    hidden, _ = cache.encode(range(len(x_1)), [0] * len(x_1), tokens, wanted, none)

    at = x_1.free.flatten().nonzero()[:, 0]
    is_first = at % x_1.tokens.shape[1] == 0
    if is_first.any():
        hidden = torch.cat([hidden, first_state(denoiser, path).expand(int(is_first.sum()), -1)])
    noised = _as_masks(path, x_1, torch.cat([at[~is_first], at[is_first]]), torch.ones(len(x_1)))
    return block_losses(_Ready(denoiser, hidden), path, noised, terms)
