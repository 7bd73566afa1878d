"""Mixtures whose source is a distribution over the real tokens, so that any token of a sequence may be noise.

With m = 1 − κ, two quantities carry every formula. They are `Scored.c` and `Scored.g`:

    c(y) = log(1 + κ / (m·p0(y)))        g(y) = log(1 + κ·u(y) / (m·p0(y)))

They give the posterior as log p(y | x_t) = log u(y) + [y = z]·c(z) − g(z). Written with them, no term subtracts
nearly equal numbers and then divides by κ or m, so float32 is enough at both ends of the path.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from jumpflow.system.kernels import to_device

from ..chains import Ask, Chain, Steps
from ..losses import Scored
from ..schedules import Schedule
from .mixture import Source
from .path import Corruption


def flow_bound(s: Scored) -> Tensor:
    """The generalized-KL bound's integrand, [n] (arXiv 2412.03487).

    ([z = x] − p(z | x_t) − [z ≠ x]·log p(x | x_t)) / m
    """
    g_z = s.g(s.z, s.log_u_z)
    if_clean = -s.log_u_z.expm1() * (-g_z).exp()
    if_corrupted = g_z - s.log_u_x - (s.log_u_z + s.c(s.z) - g_z).exp()
    return torch.where(s.z == s.x, if_clean, if_corrupted) / s.rest


def elbo(s: Scored) -> Tensor:
    """The ELBO's integrand, [n] (arXiv 2310.16834).

        p0(z)/κ · Σ_y (s(y) − r(y) + r(y)·log(r(y)/s(y)))

    With q_x = p_t(· | x) and q_u = κ·u + m·p0, the ratios are r = q_x / q_x(z) and s = q_u / q_u(z). The sum is then
    (ρ − 1 − log ρ + KL(q_x ‖ q_u)) / q_x(z), where ρ = q_x(z) / q_u(z).
    """
    p0 = s.log_p0.exp()
    is_clean = s.z == s.x
    c_x = s.c(s.x)
    mean_g = F.softplus(s.log_u + s.log_odds[:, None] - s.log_p0) @ p0
    kl = (s.kappa + s.rest * p0[s.x]) * c_x - s.kappa * s.g(s.x, s.log_u_x) - s.rest * mean_g
    log_rho = is_clean * c_x - s.g(s.z, s.log_u_z)
    q_x_at_z = is_clean * s.kappa + s.rest * p0[s.z]
    return p0[s.z] / (s.kappa * q_x_at_z) * (log_rho.expm1() - log_rho + kl)


class TokenSource(Source):
    """Any distribution over the real tokens that gives each of them some mass.

    `weights` is [V], and need not sum to 1.
    """

    mends = True

    def __init__(self, weights: Tensor) -> None:
        if not (weights > 0).all():
            raise ValueError("a source over tokens must give every token a positive weight")
        self.vocab_size = len(weights)
        self.probs = (weights.double() / weights.double().sum()).numpy(force=True)
        self.log_probs = torch.from_numpy(np.log(self.probs))
        self.bounds = {"elbo": elbo, "flow_bound": flow_bound}
        self._edges = np.cumsum(self.probs)[:-1]

    @classmethod
    def uniform(cls, vocab_size: int) -> "TokenSource":
        return cls(torch.ones(vocab_size))

    @classmethod
    def unigram(cls, counts: Tensor) -> "TokenSource":
        """Token frequencies, with one added to every count."""
        return cls(counts + 1)

    def sample(self, rng: Generator, count: int) -> np.ndarray:
        return np.searchsorted(self._edges, rng.random(count), side="right")

    def uncertain(self, x_t: np.ndarray) -> np.ndarray:
        return np.ones(x_t.shape, dtype=bool)

    def corrupt(
        self, schedule: Schedule, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """For a bound, 1 − κ = v² with weight 2v: the variance is then finite, with no cut-off near κ = 1."""
        if for_bound:
            one_minus_kappa, weight = level**2, 2 * level
        else:
            one_minus_kappa, weight = 1 - schedule.kappa(1 - level), np.ones_like(level)
        is_replaced = rng.random(len(x)) < one_minus_kappa[block]
        z = x.copy()
        z[is_replaced] = self.sample(rng, int(is_replaced.sum()))
        return z, one_minus_kappa, weight

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        """Only the logit of z changes, by c(z)."""
        is_token = z < self.vocab_size  # a label or a blank has nothing to copy
        z = z.clamp_max(self.vocab_size - 1)
        c = F.softplus(kappa.log() - rest.log() - self.log_probs[z])
        change = (sign * c * is_token).to(logits.dtype)
        logits.scatter_add_(1, to_device(z[:, None], logits.device), to_device(change[:, None], logits.device))

    def log_p_x(self, scored: Scored) -> Tensor:
        x, z = scored.x, scored.z
        return -(scored.g(z, scored.log_u_z) - scored.log_u_x - (z == x) * scored.c(z))

    def ancestral_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        """Draw x from the posterior. Then draw from p_s(· | x), or stay at z with the probability

            (κ_t/κ_s)·p_s(z | x)/p_t(z | x)

        That probability is least when x ≠ z, so only positions whose uniform number lies above that floor need x.
        """
        floor = kappa_t / kappa_s * (1 - kappa_s) / (1 - kappa_t)
        uniform = chain.rng.random(len(chain.free))
        may_move = uniform >= floor
        positions = chain.free[may_move]
        if not len(positions):
            return
        draws = yield Ask(positions, kappa_t, greedy=greedy)
        x, p0 = draws.tokens, self.probs[draws.tokens]
        stay_if_clean = kappa_t / kappa_s * (kappa_s + (1 - kappa_s) * p0) / (kappa_t + (1 - kappa_t) * p0)
        stays = (chain.tokens[positions] == x) & (uniform[may_move] < stay_if_clean)
        redrawn = np.where(chain.rng.random(len(x)) < kappa_s, x, self.sample(chain.rng, len(x)))
        chain.tokens[positions] = np.where(stays, x, redrawn)
