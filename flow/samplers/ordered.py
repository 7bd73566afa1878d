"""Samplers for the mask source, which differ in the order in which they reveal positions."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from ..chains import Ask, Chain, Draws, Steps
from ..requirements import needs

GOLDEN_RATIO = (1 + 5**0.5) / 2


@needs("masks")
def random_order(chain: Chain) -> Steps:
    """One token per call, in a random order. No two tokens are drawn at once, so there is no error from step size."""
    for position in chain.rng.permutation(chain.masked())[:, None]:
        draws = yield Ask(position, chain.revealed_share())
        chain.tokens[position] = draws.tokens


@needs("masks")
def spread(chain: Chain, kappas: Sequence[float], greedy_last: bool = False) -> Steps:
    """As `flow`, but position i is revealed at κ = (u + i·φ) mod 1, with one uniform u and the golden ratio φ.

    Each position's time is still uniform, but those that share a step lie far apart. Drawing them independently then
    loses less, as tokens depend most on their neighbours.
    """
    masked = chain.masked()
    due = (chain.rng.random() + masked * GOLDEN_RATIO) % 1
    for kappa_t, kappa_s in pairwise(kappas):
        positions = masked[(kappa_t <= due) & (due < kappa_s)]
        if len(positions):
            draws = yield Ask(positions, kappa_t, greedy=greedy_last and kappa_s == 1)
            chain.tokens[positions] = draws.tokens
        else:
            yield from chain.idle_step(kappa_t)


@needs("masks", "codebooks")
def coarse_to_fine(chain: Chain, kappas: Sequence[float], greedy_last: bool = False) -> Steps:
    """Reveal the first codebook of every frame, then the second, and so on, each in a random order.

    The schedule says how many tokens a step reveals. A step that would reach into the next codebook is cut in two.
    """
    order = chain.rng.permutation(chain.masked())
    codebooks = np.zeros_like(order) if chain.sequence.fields is None else chain.sequence.fields[order]
    order = order[np.argsort(codebooks, kind="stable")]
    cuts = np.union1d(np.round(np.multiply(kappas, len(order))).astype(int), np.bincount(codebooks).cumsum())
    for start, stop in pairwise(cuts):
        positions = np.sort(order[start:stop])
        draws = yield Ask(positions, chain.revealed_share(), greedy=greedy_last and stop == len(order))
        chain.tokens[positions] = draws.tokens


@needs("masks")
def confidence(chain: Chain, kappas: Sequence[float], greedy_last: bool = False) -> Steps:
    """Draw everywhere, and keep the most probable draws, as many as the schedule allows.

    This changes the distribution.
    """
    yield from _best_first(chain, kappas, greedy_last, lambda draws: draws.probability)


@needs("masks")
def margin(chain: Chain, kappas: Sequence[float], greedy_last: bool = False) -> Steps:
    """As `confidence`, but reveal where the two most probable tokens differ most (arXiv 2502.06768)."""
    yield from _best_first(chain, kappas, greedy_last, lambda draws: draws.top_two @ [1, -1], top_two=True)


def _best_first(
    chain: Chain, kappas: Sequence[float], greedy_last: bool, rank: Callable[[Draws], np.ndarray], top_two: bool = False
) -> Steps:
    for kappa_s in kappas[1:]:
        masked = chain.masked()
        to_reveal = len(masked) - round((1 - kappa_s) * len(chain.free))
        if to_reveal > 0:
            greedy = greedy_last and to_reveal == len(masked)
            draws = yield Ask(masked, chain.revealed_share(), greedy=greedy, top_two=top_two)
            kept = np.argsort(-rank(draws), kind="stable")[:to_reveal]
            chain.tokens[masked[kept]] = draws.tokens[kept]
        else:
            yield from chain.idle_step(chain.revealed_share())


@needs("masks")
def entropy_bounded(chain: Chain, gamma: float = 0.1) -> Steps:
    """Reveal the most certain positions, for as long as their entropies, less the largest, sum to at most γ nats."""
    while len(masked := chain.masked()):
        draws = yield Ask(masked, chain.revealed_share(), entropy=True)
        order = np.argsort(draws.entropy, kind="stable")
        within_budget = draws.entropy[order[:-1]].cumsum() <= gamma
        kept = order[: 1 + np.count_nonzero(within_budget)]
        chain.tokens[masked[kept]] = draws.tokens[kept]


@needs("masks")
def threshold(chain: Chain, threshold: float = 0.9) -> Steps:
    """Draw everywhere, and keep each draw that is at least so probable, and always the best (arXiv 2505.22618)."""
    while len(masked := chain.masked()):
        draws = yield Ask(masked, chain.revealed_share())
        is_kept = draws.probability >= threshold
        is_kept[draws.probability.argmax()] = True
        chain.tokens[masked[is_kept]] = draws.tokens[is_kept]
