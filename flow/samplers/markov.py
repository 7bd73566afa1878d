"""Samplers in which every position jumps independently at each step of a time grid. The path knows the steps."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from ..chains import Chain, Steps
from ..requirements import needs


@needs("flow_step", eta="corrector_step")
def flow(chain: Chain, kappas: Sequence[float], eta: float = 0.0, greedy_last: bool = False) -> Steps:
    """Follow the path with as few jumps as it takes.

    η > 0 adds a corrector: a position goes back to the source with probability b = min(η·Δt, 1 − κ_s), and others
    move on to make up for it. For the mask source that is remasking.
    """
    steps = len(kappas) - 1
    for kappa_t, kappa_s in pairwise(kappas):
        greedy = greedy_last and kappa_s == 1
        if b := min(eta / steps, 1 - kappa_s):
            step = chain.path.corrector_step(chain, kappa_t, kappa_s, greedy, b)
        else:
            step = chain.path.flow_step(chain, kappa_t, kappa_s, greedy)
        yield from _or_idle(step, chain, kappa_t)


@needs("ancestral_step")
def ancestral(chain: Chain, kappas: Sequence[float], greedy_last: bool = False) -> Steps:
    """Reverse the noising process: draw x from the posterior, and then the next state given x and the current one."""
    for kappa_t, kappa_s in pairwise(kappas):
        step = chain.path.ancestral_step(chain, kappa_t, kappa_s, greedy_last and kappa_s == 1)
        yield from _or_idle(step, chain, kappa_t)


def _or_idle(step: Steps, chain: Chain, kappa: float) -> Steps:
    """The path's step, or an idle one if that asks nothing."""
    if (ask := next(step, None)) is None:
        yield from chain.idle_step(kappa)
        return
    with suppress(StopIteration):
        while True:
            ask = step.send((yield ask))
