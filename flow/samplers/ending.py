"""Drawing where a document ends, before a sampler that chooses its own order gets to the sequence.

Such a sampler reveals the EOS that pads a sequence first, since it is the easiest, and so ends texts early.
"""

from dataclasses import replace

import numpy as np
import torch

from ..chains import Ask, Chain, Sampler, Steps
from ..draw import Shaping, one_draw


def end_first(chain: Chain, sampler: Sampler, eos: int, shaping: Shaping) -> Steps:
    """As EOS pads the sequence, p(position i is EOS) = p(length ≤ i).

    So one pass gives the distribution of the length.

    The last token is drawn next: only with it is the network told that the text goes on that far.
    """
    free = chain.free
    draws = yield Ask(free, chain.revealed_share(), probability_of=eos)
    ended_by = np.maximum.accumulate(draws.probability)
    if not ended_by[-1]:  # EOS is banned
        yield from sampler(chain)
        return
    lengths = torch.from_numpy(np.diff(ended_by, prepend=0, append=1).clip(0))
    length = one_draw(shaping.probabilities(lengths.log()[None]), chain.rng)
    chain.tokens[free[length:]] = eos
    if length:
        last = free[length - 1 : length]
        draws = yield Ask(last, chain.revealed_share(), banned=eos)
        chain.tokens[last] = draws.tokens
    if length > 1:
        yield from _without(eos, sampler(replace(chain, free=free[: length - 1])), chain)


def _without(token: int, steps: Steps, whole: Chain) -> Steps:
    """The steps of a sampler that has a part of the sequence, with the whole sequence's time."""
    try:
        ask = next(steps)
        while True:
            ask = steps.send((yield replace(ask, banned=token, kappa=whole.revealed_share())))
    except StopIteration:
        return
