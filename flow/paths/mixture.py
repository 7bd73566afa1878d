"""The mixture path: a position holds its clean token with probability κ, and else a draw from a source p0.

    p_t(z | x) = κ·[z = x] + (1 − κ)·p0(z)

The default source, the mask, is here. The others are in `tokens.py` and `hybrid.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..chains import Ask, Chain, Steps
from ..losses import Scored, Term, cross_entropy
from ..schedules import Polynomial, Schedule
from .path import Corruption, Path


class Source(ABC):
    """p0, the distribution of one position at t = 0, with its mixture's formulas.

    `Path` says what each of them means.
    """

    vocab_size: int
    log_probs: Tensor
    """[V], or [V + 1] with the mask last."""
    bounds: Mapping[str, Term]
    masks = False
    mends = False
    has_corrector = True
    """Whether `flow_step` takes b."""

    @abstractmethod
    def sample(self, rng: Generator, count: int) -> np.ndarray:
        """`count` ids, drawn from p0."""

    @abstractmethod
    def uncertain(self, x_t: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def corrupt(
        self, schedule: Schedule, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption: ...

    @abstractmethod
    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None: ...

    @abstractmethod
    def log_p_x(self, scored: Scored) -> Tensor: ...

    @abstractmethod
    def ancestral_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps: ...

    def flow_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool, b: float = 0.0) -> Steps:
        """Draw from the posterior with probability a, from the source with probability b, and otherwise stay.

            a = (κ_s − (1 − b)·κ_t) / (1 − κ_t)

        The rate is integrated exactly over the step, so the last step has a = 1 and leaves no noise.
        """
        tokens, free = chain.tokens, chain.free
        a = 1.0 if kappa_s == 1 else (kappa_s - (1 - b) * kappa_t) / (1 - kappa_t)
        uniform = chain.rng.random(len(free))
        jumping = free[uniform < a]
        if len(jumping) and len(jumping := jumping[self.uncertain(tokens[jumping])]):
            draws = yield Ask(jumping, kappa_t, greedy=greedy)
            tokens[jumping] = draws.tokens
        if b:
            returning = free[uniform >= 1 - b]
            tokens[returning] = self.sample(chain.rng, len(returning))


class MaskSource(Source):
    """All mass on one extra id, V. A revealed token is its own posterior, and a masked one has the posterior u."""

    masks = True

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.mask_id = vocab_size
        self.log_probs = torch.full((vocab_size + 1,), -torch.inf, dtype=torch.float64)
        self.log_probs[self.mask_id] = 0
        # The two bounds are one: the cross-entropy, under the weights that `corrupt` gives.
        self.bounds = {"elbo": cross_entropy, "flow_bound": cross_entropy}

    def sample(self, rng: Generator, count: int) -> np.ndarray:
        return np.full(count, self.mask_id)

    def uncertain(self, x_t: np.ndarray) -> np.ndarray:
        return x_t == self.mask_id

    def corrupt(
        self, schedule: Schedule, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """Mask exactly k of a block's n free positions. With k uniform on 1..n, their mean loss is the bound per token.

        Given k, 1 − κ ~ Beta(k, n − k + 1).
        """
        n = np.bincount(block)
        masked_share = level if for_bound else 1 - schedule.kappa(1 - level)
        k = np.maximum(np.ceil(masked_share * n), 1)
        shuffled_within_blocks = np.lexsort((rng.random(len(block)), block))
        block_starts = n.cumsum() - n
        is_masked = shuffled_within_blocks - block_starts[block] < k[block]
        weight = n / k if for_bound else np.ones_like(k)
        rest = np.array([rng.beta(masks, size - masks + 1) for masks, size in zip(k.tolist(), n.tolist(), strict=True)])
        return np.where(is_masked, self.mask_id, x), rest, weight

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        """A mask is as likely under every x, so there is nothing to add."""

    def log_p_x(self, scored: Scored) -> Tensor:
        return scored.log_u_x

    def ancestral_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        """This step has the distribution of the flow's step, which takes fewer draws."""
        return self.flow_step(chain, kappa_t, kappa_s, greedy)


@dataclass(frozen=True)
class MixturePath(Path):
    """A source, with a schedule and perhaps blocks."""

    source: Source
    schedule: Schedule = Polynomial()
    block_size: int | None = None

    @property
    def vocab_size(self) -> int:  # type: ignore[override]
        return self.source.vocab_size

    @property
    def masks(self) -> bool:  # type: ignore[override]
        return self.source.masks

    @property
    def mends(self) -> bool:  # type: ignore[override]
        return self.source.mends

    @property
    def bounds(self) -> Mapping[str, Term]:  # type: ignore[override]
        return self.source.bounds

    @property
    def log_p0(self) -> Tensor:  # type: ignore[override]
        return self.source.log_probs

    def start(self, rng: Generator, count: int) -> np.ndarray:
        return self.source.sample(rng, count)

    def corrupt(
        self, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        return self.source.corrupt(self.schedule, x, block, level, rng, for_bound)

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        self.source.add_log_likelihood(logits, z, kappa, rest, sign)

    def uncertain(self, z: np.ndarray) -> np.ndarray:
        return self.source.uncertain(z)

    def log_p_x(self, scored: Scored) -> Tensor:
        return self.source.log_p_x(scored)

    def flow_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        return self.source.flow_step(chain, kappa_t, kappa_s, greedy)

    @property
    def corrector_step(self) -> Callable[[Chain, float, float, bool, float], Steps] | None:
        return self.source.flow_step if self.source.has_corrector else None

    def ancestral_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        return self.source.ancestral_step(chain, kappa_t, kappa_s, greedy)

    def for_bounds(self, predicts_posterior: bool) -> Path:
        return LastDraw(self.source, self.schedule, self.block_size) if predicts_posterior and not self.masks else self


class LastDraw(MixturePath):
    """A model that flows until 1 − κ = δ, and then draws each token from its posterior, as a sampler's last step does.

    A network that outputs the posterior itself never becomes quite sure of a clean token. If it flowed on to κ = 1, it
    would jump at a rate of the order of 1/(1 − κ) for ever, and both bounds would be infinite. The bounds of this model
    are the integrals up to 1 − δ, plus the cross-entropy of the last draw.
    """

    LAST_LEVEL = 2.0**-5  # δ is 1/1024 for a source over tokens

    def corrupt(
        self, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """The levels below the last all stand at δ. Together they have the weight δ."""
        z, rest, weight = super().corrupt(x, block, level.clip(self.LAST_LEVEL), rng, for_bound)
        return z, rest, np.where(level < self.LAST_LEVEL, rest / self.LAST_LEVEL, weight)

    @property
    def bounds(self) -> Mapping[str, Term]:  # type: ignore[override]
        one = np.zeros(1, int)
        _, (delta,), _ = self.corrupt(one, one, np.zeros(1), np.random.default_rng(0), for_bound=True)

        def ended(integrand: Term) -> Term:
            return lambda s: torch.where(s.rest <= delta, cross_entropy(s) / delta, integrand(s))

        return {name: ended(integrand) for name, integrand in self.source.bounds.items()}
