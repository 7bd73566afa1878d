"""A loss at one position, a `Term`, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from .paths.path import Path


@dataclass(frozen=True)
class Scored:
    """n scored positions. Tensors are [n], unless they say otherwise."""

    chunk: slice
    """Which of the batch's scored positions these are."""
    x: Tensor
    """The clean token."""
    z: Tensor
    """The noisy one. The mask is V."""
    kappa: Tensor
    rest: Tensor
    """1 − κ."""
    log_p0: Tensor
    """A mixture's source: [V], or [V + 1] with the mask last."""
    log_u: Tensor
    """[n, V]: the network's law of the token, given all other positions."""
    log_u_x: Tensor
    """`log_u` at x. A term that reads nothing of size V has a cheap gradient."""
    log_u_z: Tensor
    """`log_u` at z, which is −∞ for a mask."""
    path: "Path" = None  # type: ignore[assignment]

    @property
    def log_p_x(self) -> Tensor:
        """log p(x | x_t): the posterior of the clean token, under any path."""
        return self.path.log_p_x(self)

    @property
    def log_p(self) -> Tensor:
        """[n, V]: the whole posterior, p(· | x_t) ∝ u(·)·p_t(z | ·)."""
        logits = self.log_u.clone()
        self.path.add_log_likelihood(logits, self.z.cpu(), self.kappa.cpu().double(), self.rest.cpu().double(), +1)
        return logits.log_softmax(-1)

    @property
    def log_odds(self) -> Tensor:
        """log(κ / (1 − κ))."""
        return self.kappa.log() - self.rest.log()

    def c(self, y: Tensor) -> Tensor:
        """log(1 + κ / ((1 − κ)·p0(y))), for a mixture."""
        return self.g(y, 0.0)

    def g(self, y: Tensor, log_u_y: Tensor | float) -> Tensor:
        """log(1 + κ·u(y) / ((1 − κ)·p0(y))), for a mixture."""
        return F.softplus(log_u_y + self.log_odds - self.log_p0[y])


Term = Callable[[Scored], Tensor]


def cross_entropy(s: Scored) -> Tensor:
    """−log p(x | x_t)."""
    return -s.log_p_x


def generalized_kl(s: Scored) -> Tensor:
    """The integrand of the path's flow bound."""
    return s.path.bounds["flow_bound"](s)


def elbo(s: Scored) -> Tensor:
    """The integrand of the path's reversal bound."""
    return s.path.bounds["elbo"](s)


TERMS: dict[str, Term] = {"cross_entropy": cross_entropy, "generalized_kl": generalized_kl, "elbo": elbo}
