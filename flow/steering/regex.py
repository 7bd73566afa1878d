"""Drawing so that an automaton accepts the result. It is a filter between the network and the draw, for any sampler.

Under a step's distributions, with revealed tokens one-hot, a backward and a forward pass give Z, the mass of the
completions that match, and each token's share of it. The asked positions are drawn one after the other by those shares,
so a match stays possible whichever of them the sampler keeps. That is not the model's distribution given a match, but
weights make it so: each step multiplies a particle's by Z(before)/Z(after).

Two choices change what is proposed, and not the weighted distribution. Each position is normalised over the tokens that
a match may hold, so that the other logits are needed at the asked positions alone. And of the positions that the
network has not reached, only this counts: whether a match can be completed there.

Where all the matches that are still possible pass through one state, the two sides are independent. So a step looks
only at the stretches between such places that it asks in.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from jumpflow.system.kernels import to_device

from ..chains import Ask, AskNext, Draws, NextTokens
from ..decoding import LeftToRight, Query
from ..draw import LazyOutputs, Posteriors, Shaping, draw_tokens
from ..engine import Filter, Request
from ..network import CHUNK_LOGITS
from ..paths.path import Path
from .automata import DEAD
from .stretches import Constraint, Distributions, Step, Stretch, log_mass


@dataclass
class MatchesAnywhere(Filter):
    """For a sampler that asks at any positions. It widens each ask to the open ones around it, and owns the draw.

    If it `weighs`, it keeps what `log_weight` needs.
    """

    constraint: Constraint
    path: Path
    weighs: bool
    stretches: Sequence[Stretch] = ()
    """Those of the last ask."""

    @property
    def kind(self) -> Any:
        return id(self.constraint.automaton)

    def widened(self, request: Request, ask: Ask) -> Ask:
        columns, tokens = self.constraint.columns, request.sequence.tokens
        block = ask.block or range(len(tokens))
        is_asked = np.bincount(ask.at.clip(0, len(tokens)), minlength=len(tokens)).take(columns, mode="clip") > 0
        is_open = is_asked | (self.path.uncertain(tokens.take(columns, mode="clip")) & (block.start <= columns))
        self.stretches = self.constraint.stretches(tokens, is_open, is_asked.tolist(), block.stop)
        around = [columns[each.positions][is_open[each.positions]] for each in self.stretches]
        return replace(ask, at=np.unique(np.concatenate([ask.at, *around])))

    @staticmethod
    def answers(
        requests: Sequence[Request], asks: Sequence[Any], queries: Sequence[Query], outputs: LazyOutputs
    ) -> list[Any]:
        filters = [cast(MatchesAnywhere, request.filter) for request in requests]
        columns = [own._open_columns(query.ask) for own, query in zip(filters, queries, strict=True)]
        logits = _logits(filters[0].constraint.automaton.tokens, columns, asks, queries, outputs)
        answers: dict[int, Draws] = {}
        for chunk in logits:
            plain = {number: wide for number, (_, wide) in chunk.items() if not filters[number].stretches}
            for number in chunk.keys() - plain.keys():
                answers[number] = filters[number]._draws(
                    requests[number], asks[number], columns[number], *chunk[number]
                )
            for number in plain:  # they ask only after the end of their match
                filters[number].log_weight = (lambda: 0.0) if filters[number].weighs else None
            if plain:
                own_asks, rngs = [asks[number] for number in plain], [requests[number].rng for number in plain]
                drawn = draw_tokens(own_asks, rngs, [(slice(None), torch.cat([*plain.values()]))], requests[0].shaping)
                answers |= zip(plain, drawn, strict=True)
        return [answers[number] for number in range(len(requests))]

    def _open_columns(self, widened: Ask) -> np.ndarray:
        own = [self.constraint.columns[each.positions] for each in self.stretches]
        return np.intersect1d(widened.at, np.concatenate(own), assume_unique=True) if own else widened.at[:0]

    def _draws(self, request: Request, ask: Ask, columns: np.ndarray, narrow: Tensor, wide: Tensor) -> Draws:
        """`narrow` has the logits of the allowed tokens at the `columns`, and `wide` all the logits where it asks."""
        shaping = request.shaping if ask.temperature is None else replace(request.shaping, temperature=ask.temperature)
        at_asked = dict(zip(ask.at.tolist(), shaping.without_banned(wide), strict=True))
        tokens, automaton = request.sequence.tokens, self.constraint.automaton
        p = Distributions(automaton, columns, narrow, at_asked, ask, shaping)
        steps = [Step(self.constraint, stretch, tokens, p) for stretch in self.stretches]
        numbers = {column: own for step in steps for column, own in step.draws(p, request.rng, self.weighs).items()}
        for column in p.wide:
            if column not in numbers:  # it follows the match, or only fills the last block up
                numbers[column] = p.numbers(column, p.any_token(column, request.rng), None)
        if self.weighs:
            masses = {column: p.allowed_mass(column) for column in p.wide}
            self.log_weight = lambda: sum(step.log_weight(masses) for step in steps)
        elif p.temperature != 1:  # a draw's probability is from before any temperature
            p = Distributions(automaton, columns, narrow, at_asked, ask, Shaping(banned=shaping.banned))
            for stretch in self.stretches:
                numbers |= Step(self.constraint, stretch, tokens, p).described(numbers, p)
        table = np.array([numbers[column] for column in p.wide], float)
        return Draws(table[:, 0].astype(np.int64), table[:, 1], table[:, 2], table[:, 3:])


def _logits(
    allowed: np.ndarray,
    columns: Sequence[np.ndarray],
    asks: Sequence[Ask],
    queries: Sequence[Query],
    outputs: LazyOutputs,
) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
    """Yield, for a few queries at a time, the `allowed` tokens' logits at its `columns`, and all where it asks."""
    widened = [query.ask for query in queries]
    posteriors = Posteriors.asked_for(widened, [query.sequence for query in queries], outputs)
    starts = np.cumsum([0, *(len(ask.at) for ask in widened[:-1])])
    open_at, asked_at = (
        [start + np.searchsorted(ask.at, own) for start, ask, own in zip(starts, widened, wanted, strict=True)]
        for wanted in (columns, [ask.at for ask in asks])
    )
    sizes = [
        len(own) * len(allowed) + len(ask.at) * outputs.process.vocab_size
        for own, ask in zip(columns, asks, strict=True)
    ]
    chunk_of = (np.cumsum(sizes) - 1) // CHUNK_LOGITS["cpu"]
    for first, end in pairwise([0, *np.flatnonzero(np.diff(chunk_of)) + 1, len(queries)]):
        narrow, wide = open_at[first:end], asked_at[first:end]
        both = zip(
            posteriors[np.concatenate(narrow)].logits(torch.from_numpy(allowed)).split([*map(len, narrow)]),
            posteriors[np.concatenate(wide)].logits().split([*map(len, wide)]),
            strict=True,
        )
        yield dict(enumerate(both, int(first)))


@dataclass
class MatchesFromTheLeft(Filter):
    """For a causal sampler. It takes out of each distribution the tokens after which no match could be completed."""

    constraint: Constraint
    weighs: bool

    @staticmethod
    def answers(
        requests: Sequence[Request], asks: Sequence[Any], queries: Sequence[Query], outputs: LazyOutputs
    ) -> list[Any]:
        decoding = cast(LeftToRight, requests[0].decoding)
        logits, answers = decoding.distributions(queries, outputs, requests[0].shaping)
        for request, ask, answer in zip(requests, asks, answers, strict=True):
            cast(MatchesFromTheLeft, request.filter)._restrict(request.sequence.tokens, ask, answer)
        return decoding.with_draws(queries, [request.rng for request in requests], logits, answers)

    def _restrict(self, tokens: np.ndarray, ask: AskNext, answer: NextTokens) -> None:
        own, automaton = self.constraint, self.constraint.automaton
        first = int(np.searchsorted(own.columns, ask.position))
        state, kept_masses = own.state_after(tokens[own.columns[:first]].tolist()), []
        for number, logits in enumerate(answer.logits[: len(own.columns) - first]):
            if state == automaton.ended or not own.can_match[first + number][state]:  # the draft before is rejected
                break
            reached = automaton.moves[state][own.classes[first + number]]
            is_ruled_out = torch.from_numpy(~own.can_match[first + number + 1][reached])
            if self.weighs:
                kept_masses.append(float(log_mass(logits.cpu(), ~is_ruled_out, answer.shaping.temperature)))
            logits.masked_fill_(to_device(is_ruled_out, logits.device), -torch.inf)
            state = reached[ask.drafts[number]] if number < len(ask.drafts) else DEAD

        def log_weight() -> float:
            """The log-weight of the tokens that were kept, up to the end of the match."""
            total = 0.0
            for mass, classes, token in zip(kept_masses, own.classes[first:], tokens[ask.position :], strict=False):
                if token == len(classes):  # it is still a mask
                    break
                total += mass
                if classes[token] == automaton.end:
                    break
            return total

        self.log_weight = log_weight
