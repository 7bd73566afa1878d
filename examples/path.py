"""A path of your own: masks, as in the mixture, but frequent tokens are revealed before rare ones.

python train.py flow.path=examples/path.py:FrequentFirst flow.options.lead=1
"""

from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from jumpflow import flow


class FrequentFirst(flow.Path):
    """The token x shows with probability κ^w(x), and else the mask. w is 1 for the commonest, and up to 1 + lead."""

    def __init__(self, vocab_size: int, counts: Tensor, schedule: flow.Schedule, lead: float = 1.0) -> None:
        self.vocab_size, self.schedule = vocab_size, schedule
        self.w = 1 + lead * (1 - counts.log1p() / counts.log1p().max())
        self.bounds = {"elbo": self.elbo}

    def start(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.full(count, self.vocab_size)

    def uncertain(self, z: np.ndarray) -> np.ndarray:
        return z == self.vocab_size

    def corrupt(
        self, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: np.random.Generator, for_bound: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        one_minus_kappa = level**2 if for_bound else 1 - self.schedule.kappa(1 - level)
        shows = rng.random(len(x)) < (1 - one_minus_kappa[block]) ** self.w.numpy()[x]
        return np.where(shows, x, self.vocab_size), one_minus_kappa, 2 * level if for_bound else np.ones_like(level)

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        """A mask has the likelihood 1 − κ^w(x). Revealed tokens are never scored."""
        logits += sign * (-torch.expm1(self.w * (-rest[:, None]).log1p())).log().to(logits)

    def elbo(self, s: flow.Scored) -> Tensor:
        """Σ_y R(y)·p(y) − R(x) − R(x)·log p(x), where R = w·κ^(w − 1) / (1 − κ^w) is the rate of showing."""
        w, log_kappa = self.w.to(s.kappa), s.kappa.log().where(s.kappa < 0.5, (-s.rest).log1p())[:, None]
        rates = w * torch.exp((w - 1) * log_kappa) / -torch.expm1(w * log_kappa)
        own_rate = rates.gather(1, s.x[:, None])[:, 0]
        return (rates * s.log_p.exp()).sum(1) - own_rate - own_rate * s.log_p_x

    def flow_step(
        self, chain: flow.Chain, kappa_t: float, kappa_s: float, greedy: bool
    ) -> Generator[flow.Ask, flow.Draws, None]:
        """Draw x at every mask, and show it with probability (κ_s^w − κ_t^w) / (1 − κ_t^w)."""
        masked = chain.free[self.uncertain(chain.tokens[chain.free])]
        if len(masked) and kappa_t < kappa_s:
            draws = yield flow.Ask(masked, kappa_t, greedy)
            w = self.w.numpy()[draws.tokens]
            shows = chain.rng.random(len(masked)) < (kappa_s**w - kappa_t**w) / (1 - kappa_t**w)
            chain.tokens[masked[shows]] = draws.tokens[shows]
