"""The hybrid source (GIDD, arXiv 2503.04482): masks, and on the way some wrong tokens, which the model learns to
correct.

With m = 1 − κ, the share f of wrong tokens half-way, and c = 2f/(1 − f)·√(κ·m):

    p_t(z | x) = (κ·[z = x] + m·[z = mask] + c/V·[z is a token]) / (1 + c)

That is proportional to [z = x] + a(z), with a(mask) = m/κ and a = c/(V·κ) for a token. So, as with any mixture, the
posterior adds one number to the logit of z: log(1 + 1/a).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from ..chains import Ask, Chain, Steps
from ..losses import Scored
from ..schedules import Schedule
from .mixture import Source
from .path import Corruption


class Shares(NamedTuple):
    """The chances that a position shows its clean token, the mask, or a uniform draw. They sum to 1."""

    clean: np.ndarray
    mask: np.ndarray
    uniform: np.ndarray


class HybridSource(Source):
    mends = True
    has_corrector = False

    def __init__(self, vocab_size: int, uniform_share: float = 0.2) -> None:
        if not 0 < uniform_share < 1:
            raise UserError(f"flow.uniform_share must lie between 0 and 1, not at {uniform_share}.")
        self.vocab_size = self.mask_id = vocab_size
        self.strength = 2 * uniform_share / (1 - uniform_share)
        self.log_probs = torch.full((vocab_size + 1,), -torch.inf, dtype=torch.float64)
        self.log_probs[self.mask_id] = 0
        self.bounds = {"elbo": self.elbo}

    def shares(self, rest: np.ndarray | float) -> Shares:
        c = self.strength * np.sqrt((1 - rest) * rest)
        return Shares((1 - rest) / (1 + c), rest / (1 + c), c / (1 + c))

    def sample(self, rng: Generator, count: int) -> np.ndarray:
        return np.full(count, self.mask_id)

    def uncertain(self, x_t: np.ndarray) -> np.ndarray:
        return np.ones(x_t.shape, dtype=bool)

    def corrupt(
        self, schedule: Schedule, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """For a bound, 1 − κ = v⁴ with weight 4v³. Wrong tokens fade as √(1 − κ), so at v² the variance is infinite."""
        if for_bound:
            one_minus_kappa, weight = level**4, 4 * level**3
        else:
            one_minus_kappa, weight = 1 - schedule.kappa(1 - level), np.ones_like(level)
        is_clean, noise = self._noise(self.shares(one_minus_kappa[block]), len(x), rng)
        return np.where(is_clean, x, noise), one_minus_kappa, weight

    def _noise(self, shares: Shares, count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """A draw from p_t(· | x), without x: where it is x, and what it is elsewhere."""
        uniform = rng.random(count)
        noise = np.where(uniform < shares.mask, self.mask_id, rng.integers(self.vocab_size, size=count))
        return uniform >= shares.mask + shares.uniform, noise

    def _log_a(self, kappa: Tensor, rest: Tensor) -> Tensor:
        return math.log(self.strength / self.vocab_size) + (rest.log() - kappa.log()) / 2

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        change = (sign * F.softplus(-self._log_a(kappa, rest)) * (z < self.vocab_size)).to(logits.dtype)
        index = z.clamp_max(self.vocab_size - 1)[:, None]
        logits.scatter_add_(1, to_device(index, logits.device), to_device(change[:, None], logits.device))

    def log_p_x(self, scored: Scored) -> Tensor:
        return scored.log_u_x + self._log_rho(scored)

    def _log_rho(self, s: Scored) -> Tensor:
        """log ρ, with ρ = ([z = x] + a(z)) / (u(z) + a(z)). It is 0 at a mask."""
        log_a = self._log_a(s.kappa, s.rest)
        return (s.z == s.x) * F.softplus(-log_a) - F.softplus(s.log_u_z - log_a)

    def elbo(self, s: Scored) -> Tensor:
        """The integrand, [n]. With q_x = p_t(· | x), and q_u the same with u in the place of x, its sum over y is

            |da(z)/dκ| / ([z = x] + a(z)) · (ρ − 1 − log ρ + KL(q_x ‖ q_u))

        a(z) falls at the relative rate 1/(κ·m) for the mask, and at half of that for a token.
        """
        log_a = self._log_a(s.kappa, s.rest)
        a, log_rho = log_a.exp(), self._log_rho(s)
        clean_share = s.kappa / (1 + self.strength * (s.kappa * s.rest).sqrt())
        at_x = (1 + a) * F.softplus(-log_a) - F.softplus(s.log_u_x - log_a)
        kl = clean_share * (at_x - a * F.softplus(s.log_u - log_a[:, None]).sum(1))
        rate = torch.where(s.z == self.mask_id, 1, torch.where(s.z == s.x, log_a.sigmoid(), 1) / 2)
        return rate / (s.kappa * s.rest) * (log_rho.expm1() - log_rho + kl)

    def flow_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool, b: float = 0.0) -> Steps:
        """The least-jump step: mass leaves what loses mass, for what gains it. Neither depends on x.

        Masks always lose and x always gains. Other tokens gain until κ = 1/2, and then lose; one that was right jumps
        to itself.
        """
        tokens, free, rng = chain.tokens, chain.free, chain.rng
        now, then = self.shares(1 - kappa_t), self.shares(1 - kappa_s)
        token_stays = then.uniform / now.uniform if now.uniform else 1.0
        stays = np.where(tokens[free] == self.mask_id, then.mask / now.mask, token_stays)
        leaving = free[rng.random(len(free)) >= stays]
        to_clean, to_uniform = then.clean - now.clean, np.maximum(0, then.uniform - now.uniform)
        is_to_clean = rng.random(len(leaving)) * (to_clean + to_uniform) <= to_clean
        if is_to_clean.any():
            draws = yield Ask(leaving[is_to_clean], kappa_t, greedy=greedy)
            tokens[leaving[is_to_clean]] = draws.tokens
        tokens[leaving[~is_to_clean]] = rng.integers(self.vocab_size, size=np.count_nonzero(~is_to_clean))

    def ancestral_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        """Stay with probability ([z = x] + a_s(z)) / ([z = x] + a_t(z)), or else draw from p_s(· | x).

        That is least when x ≠ z, so only positions whose uniform number lies above that floor may need x.
        """
        tokens, rng = chain.tokens, chain.rng
        mask_floor = kappa_t / kappa_s * (1 - kappa_s) / (1 - kappa_t)
        uniform = rng.random(len(chain.free))
        may_move = uniform >= np.where(tokens[chain.free] == self.mask_id, mask_floor, math.sqrt(mask_floor))
        positions, uniform = chain.free[may_move], uniform[may_move]
        z = tokens[positions]
        is_clean, noise = self._noise(self.shares(1 - kappa_s), len(z), rng)
        x, needs_x = np.full(len(z), -1), is_clean | (z != self.mask_id)
        if needs_x.any():
            draws = yield Ask(positions[needs_x], kappa_t, greedy=greedy)
            x[needs_x] = draws.tokens
        a_t, a_s = (self.strength / self.vocab_size * math.sqrt((1 - k) / max(k, 1e-300)) for k in (kappa_t, kappa_s))
        stays = (z == x) & (uniform < (1 + a_s) / (1 + a_t))
        tokens[positions] = np.where(stays | is_clean, x, noise)
