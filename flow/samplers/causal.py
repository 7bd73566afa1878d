"""Samplers that draw from left to right, by the causal side of a model that was trained with `flow.ar_weight`."""

from collections.abc import Generator

from torch import Tensor

from ..chains import AskNext, Chain, NextTokens
from ..draw import one_draw
from ..requirements import needs

CausalSteps = Generator[AskNext, NextTokens, None]


def _happens(chain: Chain, probability: float) -> bool:
    return chain.rng.random() < probability


@needs("causal", "block_size")
def autoregressive(chain: Chain) -> CausalSteps:
    """One token per pass."""
    for position in chain.free.tolist():
        answer = yield AskNext(position)
        chain.tokens[position] = one_draw(answer.after(0), chain.rng)


@needs("causal", "block_size")
def speculative(chain: Chain) -> CausalSteps:
    """The same distribution, in fewer passes: the flow drafts tokens from q, and the causal side, p, verifies them.

    From the left, a draft is kept with probability min(1, p/q). At the first rejection a token is drawn from
    max(p − q, 0), and if all are kept, one more from p. The same pass drafts anew for each of those outcomes.
    """
    position, end = int(chain.free[0]), int(chain.free[-1]) + 1
    proposals: list[Tensor] = []
    while position < end:
        proposals = proposals[: end - position - 1]
        drafts = [one_draw(q, chain.rng) for q in proposals]
        answer = yield AskNext(position, drafts, drafting=True)

        kept, p = 0, answer.after(0)
        for draft, q in zip(drafts, proposals, strict=True):
            if not _happens(chain, min(1, float(p[draft] / q[draft]))):
                p = (p - q).clamp_min(0)
                break
            kept += 1
            p = answer.after(kept)
        chain.tokens[position : position + kept + 1] = [*drafts[:kept], one_draw(p, chain.rng)]
        position += kept + 1
        proposals = list(answer.drafted_after(kept))
