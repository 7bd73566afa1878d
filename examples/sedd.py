"""A score model: SEDD with the absorbing source (Lou et al., arXiv 2310.16834), with its bound and its Euler sampler.

python train.py flow.path=examples/sedd.py:ScoreEntropy flow.loss_function=elbo work_dir=runs/sedd
python sample.py work_dir=runs/sedd trust_code=true sampler=examples/sedd.py:euler

At a mask z, the head's outputs o give the ratios s(y) = κ/(1 − κ)·exp(o(y)) ≈ p_t(y)/p_t(z). They are not normalised,
so the network also learns how fast each position is to be revealed.
"""

from collections.abc import Generator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from jumpflow import flow


def score_entropy(s: flow.Scored) -> Tensor:
    """The ELBO's integrand, Σ_y (s(y) − r(y) + r(y)·log(r(y)/s(y))) / κ, where r is κ/(1 − κ) at x and else 0.

    Its factor 1/(1 − κ) is in the mask source's weights.
    """
    return s.log_u.exp().sum(1) - 1 - s.log_u_x


class ScoreEntropy(flow.MixturePath):
    gives_logits = False  # so `log_u` is o itself, without a softmax

    def __init__(self, vocab_size: int, schedule: flow.Schedule) -> None:
        super().__init__(flow.MaskSource(vocab_size), schedule)

    @property
    def bounds(self) -> Mapping[str, Any]:
        return {"elbo": score_entropy}

    def log_p_x(self, scored: flow.Scored) -> Tensor:
        return scored.log_u_x - scored.log_u.logsumexp(1)


@flow.needs("masks")
def euler(chain: flow.Chain, kappas: Sequence[float]) -> Generator[flow.Ask, flow.Draws, None]:
    """A mask jumps to y with probability Δκ·s(y)/κ. The last step reveals all that are left.

    The rates of all y together decide whether it jumps. Where to is the engine's own draw, which is in proportion to
    s(y), and so obeys the temperature, bans and a regular expression.
    """
    for kappa_t, kappa_s in pairwise(kappas):
        if len(masked := chain.masked()):
            draws = yield flow.Ask(masked, kappa_t, want=["logits"])
            probability = (kappa_s - kappa_t) / (1 - kappa_t) * np.exp(draws.outputs["logits"]).sum(1)
            jumps = (chain.rng.random(len(masked)) < probability) | (kappa_s == 1)
            chain.tokens[masked[jumps]] = draws.tokens[jumps]
