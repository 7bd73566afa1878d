"""Samplers that draw from left to right, by the causal side of a model that was trained with `flow.ar_weight`."""

from collections.abc import Generator, Sequence

from torch import Tensor

from ..chains import AskNext, Chain, NextTokens
from ..draw import one_draw
from ..requirements import needs

CausalSteps = Generator[AskNext, NextTokens, None]


def _happens(chain: Chain, probability: float) -> bool:
    return chain.rng.random() < probability


@needs("causal", "block_size")
def autoregressive(chain: Chain) -> CausalSteps:
    """Draw from left to right, with one token per pass."""
    for position in chain.free.tolist():
        answer = yield AskNext(position, draw=True)
        chain.tokens[position] = answer.token


@needs("causal", "block_size")
def speculative(chain: Chain) -> CausalSteps:
    """Draw as `autoregressive` does, in fewer passes: the flow drafts from q, and the causal side, p, verifies.

    From the left, a draft is kept with probability min(1, p/q). At the first rejection a token is drawn from
    max(p − q, 0), and if all are kept, one more from p. The same pass drafts anew for each of those outcomes.
    """
    if chain.path.block_size == 1:  # there are no drafts
        return (yield from autoregressive(chain))
    position, end = int(chain.free[0]), int(chain.free[-1]) + 1
    drafts: Sequence[int] = []
    proposals: Sequence[Tensor] = []
    while position < end:
        drafts = drafts[: end - position - 1]
        answer = yield AskNext(position, drafts, drafting=True)
        if answer.best:  # at temperature 0, a draft is kept if it is the best token
            kept = next((n for n, draft in enumerate(drafts) if draft != answer.best[n][0]), len(drafts))
            token, *next_drafts = answer.best[kept]
        else:
            kept, token = _verified(chain, answer, drafts, proposals)
            proposals = list(answer.drafted_after(kept))[: max(0, end - position - kept - 2)]
            next_drafts = [one_draw(q, chain.rng) for q in proposals]
        chain.tokens[position : position + kept + 1] = [*drafts[:kept], token]
        position, drafts = position + kept + 1, next_drafts


def _verified(chain: Chain, answer: NextTokens, drafts: Sequence[int], proposals: Sequence[Tensor]) -> tuple[int, int]:
    """How many of the drafts are kept, and the token that follows those."""
    for kept, (draft, q) in enumerate(zip(drafts, proposals, strict=True)):
        p = answer.after(kept)
        if not _happens(chain, min(1, float(p[draft] / q[draft]))):
            return kept, one_draw((p - q).clamp_min(0), chain.rng)
    return len(drafts), one_draw(answer.after(len(drafts)), chain.rng)
