"""Filters that multiply the posterior by a factor for each token, before a draw."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from ..chains import Ask
from ..decoding import Decoding, Query
from ..draw import LazyOutputs, Posteriors, draw_tokens
from ..engine import Filter
from ..network import check_shape
from ..paths.process import Process
from ..sequences import TokenSequence

MOST_CANDIDATES = 4096  # tokens of a vocabulary, each of which costs the predictor a sequence at each asked position
PREDICTOR_TOKENS = 1 << 16  # in one call of it
LogFactors = Callable[[TokenSequence, Ask], Tensor]
"""Gives [n, k] on the CPU, for the first k tokens at the n asked positions."""


class Reweighted(Filter):
    def __init__(self, factors: Sequence[LogFactors]) -> None:
        self.factors = factors

    @staticmethod
    def answers(
        requests: Sequence[Any], asks: Sequence[Any], queries: Sequence[Query], outputs: LazyOutputs
    ) -> list[Any]:
        by_request = [
            [log_factors(query.sequence, ask) for log_factors in request.filter.factors]
            for request, ask, query in zip(requests, asks, queries, strict=True)
        ]
        total = torch.zeros(len(outputs), outputs.process.vocab_size)
        for own, terms in zip(total.split([len(ask.at) for ask in asks]), by_request, strict=True):
            for term in terms:
                own[:, : term.shape[1]] += term
        if requests[0].shaping.without_banned(total.clone()).isneginf().all(1).any():
            raise UserError("predictor gave -inf for every token that may be drawn at a position, so none can be.")
        posteriors = Posteriors.asked_for(asks, [query.sequence for query in queries], outputs)

        def chunks() -> Iterator[tuple[slice | Tensor, Tensor]]:
            for index, logits in posteriors.in_chunks():
                yield index, logits.add_(to_device(total[index, : logits.shape[1]], logits.device))

        return draw_tokens(asks, [request.rng for request in requests], chunks(), requests[0].shaping)


def without_zero(where: np.ndarray) -> LogFactors:
    """The token 0 is never drawn at the positions that `where`, [L], marks, as "missing" is not in a cell to fill."""
    return lambda sequence, ask: torch.from_numpy(np.where(where[ask.at, None], -np.inf, 0).astype(np.float32))


class PredictorGuidance:
    """A draw of y at position i is weighted by p(c | z with y at i)^w (arXiv 2406.01572).

    With the mask source, one token per call, an exact predictor and w = 1, Bayes' rule makes that the posterior given
    c. The factor 1/p(c | z) is the same for all y, and it is the sampler that chooses when a position is revealed.
    The predictor is not shown the `skipped` first positions, which hold a label.
    """

    def __init__(
        self, predictor: Callable[..., Any], weight: float, path: Process, device: torch.device, skipped: int = 0
    ) -> None:
        self.predictor, self.weight, self.path, self.device, self.skipped = predictor, weight, path, device, skipped
        self.sizes = np.array([field.process.vocab_size for field in path.fields])
        if path.vocab_size > MOST_CANDIDATES:
            raise UserError(
                f"predictor is run once for each token that may be drawn, so it takes a vocabulary of at most "
                f"{MOST_CANDIDATES:,}. This one has {path.vocab_size:,}. Use reward or guidance."
            )

    def __call__(self, sequence: TokenSequence, ask: Ask) -> Tensor:
        fields = np.zeros_like(ask.at) if sequence.fields is None else sequence.fields[ask.at]
        asked, tokens = map(torch.from_numpy, (np.arange(self.path.vocab_size) < self.sizes[fields, None]).nonzero())
        z, places = torch.from_numpy(sequence.tokens[self.skipped :]), torch.from_numpy(ask.at - self.skipped)[asked]
        kappa = Decoding().progress(sequence, ask)  # with blocks, that of the ask is the block's own
        t, at_once = float(self.path.schedule.time(np.array(kappa))), max(1, PREDICTOR_TOKENS // len(z))
        log_p = torch.full((len(ask.at), self.path.vocab_size), -torch.inf)
        for own in torch.arange(len(asked)).split(at_once) if len(asked) else ():
            candidates = z.repeat(len(own), 1).scatter_(1, places[own, None], tokens[own, None])
            log_p[asked[own], tokens[own]] = self._predicted(candidates, t)
        if self.weight < 0 and log_p[asked, tokens].isneginf().any():
            raise UserError("predictor gave -inf, which a negative predictor_weight would make infinitely likely.")
        return (self.weight * log_p).nan_to_num(nan=0, posinf=0, neginf=-torch.inf)

    def _predicted(self, x_t: Tensor, t: float) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            given = self.predictor(x_t.to(self.device), torch.full((len(x_t),), t, device=self.device))
        given = torch.from_numpy(given) if isinstance(given, np.ndarray) else given
        log_p = check_shape(given, "predictor must give log-probabilities", {"B": len(x_t)}).float().cpu()
        if (log_p.isnan() | log_p.isposinf()).any():
            raise UserError("predictor gave NaN or inf, where it must give log p(condition | x_t).")
        return log_p
