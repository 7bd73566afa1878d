"""The three losses at one position, as functions of log u.

x is the clean token, z the noisy one, and m = 1 − κ. Two quantities carry every formula:

    c(y) = log(1 + κ / (m·p0(y)))        g(y) = log(1 + κ·u(y) / (m·p0(y)))

They give the posterior as log p(y | x_t) = log u(y) + [y = z]·c(z) − g(z). Written with them, no term subtracts
nearly equal numbers and then divides by κ or m, so float32 is enough at both ends of the path.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Scored:
    """n scored positions. Tensors are [n], but for `log_u`, [n, V], and `log_p0`, [V]."""

    chunk: slice
    """Which of the batch's scored positions these are."""
    x: Tensor
    z: Tensor
    kappa: Tensor
    rest: Tensor
    log_p0: Tensor
    log_u: Tensor
    log_u_x: Tensor
    """`log_u` at x, as `log_u_z` is at z. A term that reads only these two has a cheap gradient."""
    log_u_z: Tensor

    def c(self, y: Tensor) -> Tensor:
        return self.g(y, 0.0)

    def g(self, y: Tensor, log_u_y: Tensor | float) -> Tensor:
        return F.softplus(log_u_y + self.log_odds - self.log_p0[y])

    @property
    def log_odds(self) -> Tensor:
        return self.kappa.log() - self.rest.log()


Term = Callable[[Scored], Tensor]


def masked(s: Scored) -> Tensor:
    """−log u(x). With the mask source every loss is this term; they differ only in how rows are weighted."""
    return -s.log_u_x


def cross_entropy(s: Scored) -> Tensor:
    """−log p(x | x_t)."""
    return s.g(s.z, s.log_u_z) - s.log_u_x - (s.z == s.x) * s.c(s.z)


def generalized_kl(s: Scored) -> Tensor:
    """The flow bound's integrand, ([z = x] − p(z | x_t) − [z ≠ x]·log p(x | x_t)) / m (arXiv 2412.03487)."""
    g_z = s.g(s.z, s.log_u_z)
    clean = -s.log_u_z.expm1() * (-g_z).exp()
    corrupted = g_z - s.log_u_x - (s.log_u_z + s.c(s.z) - g_z).exp()
    return torch.where(s.z == s.x, clean, corrupted) / s.rest


def elbo(s: Scored) -> Tensor:
    """The reversal bound's integrand, p0(z)/κ · Σ_y (s(y) − r(y) + r(y)·log(r(y)/s(y))) (arXiv 2310.16834).

    With q_x = p_t(· | x) and q_u = κ·u + m·p0, the ratios are r = q_x / q_x(z) and s = q_u / q_u(z). The sum is then
    (ρ − 1 − log ρ + KL(q_x ‖ q_u)) / q_x(z), where ρ = q_x(z) / q_u(z).
    """
    p0, clean, c_x = s.log_p0.exp(), s.z == s.x, s.c(s.x)
    mean_g = F.softplus(s.log_u + s.log_odds[:, None] - s.log_p0) @ p0
    kl = (s.kappa + s.rest * p0[s.x]) * c_x - s.kappa * s.g(s.x, s.log_u_x) - s.rest * mean_g
    log_rho = clean * c_x - s.g(s.z, s.log_u_z)
    return p0[s.z] / (s.kappa * (clean * s.kappa + s.rest * p0[s.z])) * (log_rho.expm1() - log_rho + kl)


TERMS: dict[str, Term] = {"cross_entropy": cross_entropy, "generalized_kl": generalized_kl, "elbo": elbo}
