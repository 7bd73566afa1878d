"""Samplers for any source, in which every position jumps independently at each step of a time grid."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..chains import Ask, Chain, Steps
from ..sources import MaskSource


def flow(chain: Chain, kappas: Sequence[float], eta: float = 0.0, greedy_last: bool = False) -> Steps:
    """Draw from the posterior with probability a, from the source with probability b, and otherwise stay.

        b = min(η·Δt, 1 − κ_s)        a = (κ_s − (1 − b)·κ_t) / (1 − κ_t)

    The rate is integrated exactly over the step, so the last step has a = 1 and leaves no noise. η > 0 is a corrector:
    remasking, for the mask source.
    """
    tokens, free = chain.tokens, chain.free
    for kappa_t, kappa_s in pairwise(kappas):
        b = min(eta / (len(kappas) - 1), 1 - kappa_s)
        a = 1.0 if kappa_s == 1 else (kappa_s - (1 - b) * kappa_t) / (1 - kappa_t)
        u = chain.rng.random(len(free))
        jump = free[u < a]
        jump = jump[chain.source.uncertain(tokens[jump])]
        if len(jump):
            tokens[jump] = (yield Ask(jump, kappa_t, greedy=greedy_last and kappa_s == 1)).tokens
        if b:
            back = free[u >= 1 - b]
            tokens[back] = chain.source.sample(chain.rng, len(back))


def ancestral(chain: Chain, kappas: Sequence[float], greedy_last: bool = False) -> Steps:
    """Draw x from the posterior. Stay at z with probability (κ_t/κ_s)·p_s(z | x)/p_t(z | x), or draw from p_s(· | x).

    That probability is least when x ≠ z, so only positions whose uniform number lies above that floor need x at all.
    """
    tokens, free, source = chain.tokens, chain.free, chain.source
    if isinstance(source, MaskSource):  # the same law, with fewer draws
        yield from flow(chain, kappas, greedy_last=greedy_last)
        return
    for kappa_t, kappa_s in pairwise(kappas):
        if kappa_s == kappa_t:  # a steep schedule can round neighbours together
            continue
        floor = kappa_t / kappa_s * (1 - kappa_s) / (1 - kappa_t)
        u = chain.rng.random(len(free))
        at, u = free[u >= floor], u[u >= floor]
        if not len(at):
            continue
        x = (yield Ask(at, kappa_t, greedy=greedy_last and kappa_s == 1)).tokens
        p0 = source.probs[x]
        stay_if_clean = kappa_t / kappa_s * (kappa_s + (1 - kappa_s) * p0) / (kappa_t + (1 - kappa_t) * p0)
        stay = (tokens[at] == x) & (u < stay_if_clean)
        redrawn = np.where(chain.rng.random(len(at)) < kappa_s, x, source.sample(chain.rng, len(at)))
        tokens[at] = np.where(stay, x, redrawn)
