"""Self-correction (GIDD, arXiv 2503.04482): a model that was trained on wrong tokens revises its own sample."""

import numpy as np

from ..chains import Ask, Chain, Sampler, Steps

KAPPA = 0.99  # the text is taken to be all but clean
TEMPERATURE = 0.1


def corrected(chain: Chain, sampler: Sampler, rounds: int) -> Steps:
    """Run the sampler. Then, in each round, draw at every free position and apply the likeliest change alone."""
    yield from sampler(chain)
    for _ in range(rounds):
        draws = yield Ask(chain.free, KAPPA, temperature=TEMPERATURE)
        changes = np.flatnonzero(draws.tokens != chain.tokens[chain.free])
        if not len(changes):
            return
        likeliest = changes[draws.probability[changes].argmax()]
        chain.tokens[chain.free[likeliest]] = draws.tokens[likeliest]
