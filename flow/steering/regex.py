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

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from ..chains import Ask, AskNext, Draws, NextTokens
from ..decoding import LeftToRight, Query
from ..draw import LazyOutputs, Posteriors, Shaping, draw_tokens, one_draw
from ..engine import Filter, Request
from ..network import slices
from ..paths.path import Path
from .automata import DEAD, TokenAutomaton, log

FLOOR = 1e-260  # of a probability, so that no token of a match is ruled out by rounding
WIDEST_IN_FLOAT32 = 60  # of logits: no probability then underflows
LOST = "No match of regex is possible after what the sampler wrote. It must write only tokens that it was given."


@dataclass(frozen=True)
class Constraint:
    """What one sequence must match.

    Its n constrained positions follow each other in the text, and may have gaps between.
    """

    automaton: TokenAutomaton
    state: int
    """Before the first of them."""
    columns: np.ndarray
    """[n]: where they are in the sequence."""
    classes: Sequence[np.ndarray]
    """For each, the class of every token there."""
    can_match: Sequence[np.ndarray]
    """Before each and after the last, the states from which a match can be completed."""

    def state_after(self, tokens: Sequence[int]) -> int:
        """The tokens are those of its first positions."""
        state, moves = self.state, self.automaton.moves
        for classes, token in zip(self.classes, tokens, strict=False):
            state = moves[state, classes[token]]
        return state

    def stretches(self, tokens: np.ndarray, is_open: np.ndarray, asked: np.ndarray, reached: int) -> list["Stretch"]:
        """Those with an `asked` column, but for any after the match has ended. `is_open` is [n].

        The network has `reached` up to that column.
        """
        automaton, count = self.automaton, int(np.searchsorted(self.columns, reached))
        given = [
            None if free else token for token, free in zip(tokens[self.columns[:count]].tolist(), is_open, strict=False)
        ]
        possible = [frozenset([self.state])]
        for number in range(count):
            possible.append(automaton.reached(possible[-1], self.classes[number], given[number], forwards=True))
        possible[count] &= frozenset(np.flatnonzero(self.can_match[count]).tolist())
        for number in reversed(range(count)):
            possible[number] &= automaton.reached(possible[number + 1], self.classes[number], given[number], False)
        if not possible[0]:
            raise UserError(LOST)
        cuts = [number for number, states in enumerate(possible) if len(states) == 1 or number == count]
        is_asked = np.isin(self.columns, asked).tolist()
        is_free = possible[-1] == {automaton.ended} and automaton.moves[automaton.ended, automaton.anything] != DEAD
        return [
            Stretch(slice(first, end), min(possible[first]), possible[end])
            for first, end in pairwise(cuts)
            if any(is_asked[first:end]) and not (is_free and possible[first] == {automaton.ended})
        ]


class Stretch(NamedTuple):
    """Some of a constraint's positions, with the one state before them, and those that may follow them."""

    positions: slice
    state: int
    last_states: frozenset[int]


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
        is_open = np.isin(columns, ask.at)
        is_open |= self.path.uncertain(tokens.take(columns, mode="clip")) & (block.start <= columns)
        self.stretches = self.constraint.stretches(tokens, is_open, ask.at, block.stop)
        around = [columns[each.positions][is_open[each.positions]] for each in self.stretches]
        return replace(ask, at=np.unique(np.concatenate([ask.at, *around])))

    @staticmethod
    def answers(
        requests: Sequence[Request], asks: Sequence[Any], queries: Sequence[Query], outputs: LazyOutputs
    ) -> list[Any]:
        filters = [cast(MatchesAnywhere, request.filter) for request in requests]
        in_stretches = [own._open_columns(query.ask) for own, query in zip(filters, queries, strict=True)]
        logits = _logits(filters[0].constraint.automaton.tokens, in_stretches, asks, queries, outputs)
        each = zip(filters, requests, asks, in_stretches, logits, strict=True)
        return [own._draws(request, ask, columns, *both) for own, request, ask, columns, both in each]

    def _open_columns(self, widened: Ask) -> np.ndarray:
        own = [self.constraint.columns[each.positions] for each in self.stretches]
        return np.intersect1d(widened.at, np.concatenate(own), assume_unique=True) if own else widened.at[:0]

    def _draws(self, request: Request, ask: Ask, columns: np.ndarray, narrow: Tensor, wide: Tensor) -> Draws:
        """`narrow` has the logits of the allowed tokens at the `columns`, and `wide` all the logits where it asks."""
        if not self.stretches:
            self.log_weight = (lambda: 0.0) if self.weighs else None
            return draw_tokens([ask], [request.rng], [(slice(None), wide)], request.shaping)[0]
        shaping = request.shaping if ask.temperature is None else replace(request.shaping, temperature=ask.temperature)
        at_asked = dict(zip(ask.at.tolist(), shaping.without_banned(wide), strict=True))
        tokens, allowed = request.sequence.tokens, self.constraint.automaton.tokens
        p = _Distributions(allowed, columns, narrow, at_asked, ask, shaping)
        steps = [_Step(self.constraint, stretch, tokens, p) for stretch in self.stretches]
        numbers = {column: own for step in steps for column, own in step.draws(p, request.rng, self.weighs).items()}
        for column in p.wide:
            if column not in numbers:  # it follows the match, or only fills the last block up
                numbers[column] = p.numbers(column, p.any_token(column, request.rng), None)
        if self.weighs:
            masses = {column: p.allowed_mass(column) for column in p.wide}
            self.log_weight = lambda: sum(step.log_weight(masses) for step in steps)
        elif p.temperature != 1:  # a draw's probability is from before any temperature
            p = _Distributions(allowed, columns, narrow, at_asked, ask, Shaping(banned=shaping.banned))
            for stretch in self.stretches:
                numbers |= _Step(self.constraint, stretch, tokens, p).described(numbers, p)
        table = np.array([numbers[column] for column in p.wide], float)
        return Draws(table[:, 0].astype(np.int64), table[:, 1], table[:, 2], table[:, 3:])


def _logits(
    allowed: np.ndarray,
    columns: Sequence[np.ndarray],
    asks: Sequence[Ask],
    queries: Sequence[Query],
    outputs: LazyOutputs,
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each query, the `allowed` tokens' logits at its `columns`, and all logits at those of its ask."""
    widened = [query.ask for query in queries]
    posteriors = Posteriors.asked_for(widened, [query.sequence for query in queries], outputs)
    starts = np.cumsum([0, *(len(ask.at) for ask in widened[:-1])])
    open_at, asked_at = (
        [start + np.searchsorted(ask.at, own) for start, ask, own in zip(starts, widened, wanted, strict=True)]
        for wanted in (columns, [ask.at for ask in asks])
    )
    tokens, vocab_size = torch.from_numpy(allowed), outputs.process.vocab_size
    most = max(map(len, open_at)) * len(allowed) + max(map(len, asked_at)) * vocab_size
    for some in slices(len(queries), max(1, most), torch.device("cpu")):
        narrow, wide = np.concatenate(open_at[some]), np.concatenate(asked_at[some])
        if 2 * len(allowed) < vocab_size:
            of_allowed, of_all = posteriors[narrow].logits(tokens), posteriors[wide].logits()
        else:  # most logits are needed anyway, so the head runs once
            further = np.setdiff1d(wide, narrow)
            both = np.append(narrow, further)
            logits, order = posteriors[both].logits(), both.argsort()
            of_allowed = logits[: len(narrow)].index_select(1, tokens)
            of_all = logits[order[np.searchsorted(both[order], wide)]]
        yield from zip(
            of_allowed.split([*map(len, open_at[some])]), of_all.split([*map(len, asked_at[some])]), strict=True
        )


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
                kept_masses.append(float(_log_mass(logits.cpu(), ~is_ruled_out, answer.shaping.temperature)))
            logits.masked_fill_(to_device(is_ruled_out, logits.device), -torch.inf)
            state = reached[ask.drafts[number]] if number < len(ask.drafts) else DEAD

        def log_weight() -> float:
            """That of the tokens that were kept, up to the end of the match."""
            total = 0.0
            for mass, classes, token in zip(kept_masses, own.classes[first:], tokens[ask.position :], strict=False):
                if token == len(classes):  # it is still a mask
                    break
                total += mass
                if classes[token] == automaton.end:
                    break
            return total

        self.log_weight = log_weight


def _log_mass(logits: Tensor, tokens: Tensor | np.ndarray, temperature: float) -> Tensor:
    return (logits.double() / temperature).log_softmax(-1)[tokens].logsumexp(-1)


class _Distributions:
    """One sequence's distributions in one step, by column: `narrow` over the `allowed` tokens, and `wide` over all
    where it asks.
    """

    def __init__(
        self,
        allowed: np.ndarray,
        columns: np.ndarray,
        narrow: Tensor,
        wide: dict[int, Tensor],
        ask: Ask,
        shaping: Shaping,
    ) -> None:
        self.allowed, self.wide, self.ask = allowed, wide, ask
        self.temperature = shaping.temperature or 1.0
        self.cut = replace(shaping, temperature=0.0 if ask.greedy or not shaping.temperature else 1.0)
        least, most = torch.aminmax(narrow)
        fits_float32 = (most - least) / self.temperature < WIDEST_IN_FLOAT32
        logits = (narrow if fits_float32 else narrow.double()) / self.temperature
        banned = [*shaping.banned, *([] if ask.banned is None else [ask.banned])]
        is_banned: Any = np.ix_(np.isin(columns, ask.at), np.isin(allowed, banned)) if banned else ([], [])
        logits.numpy()[is_banned] = -np.inf
        probs = (logits.softmax(-1) if fits_float32 else logits.softmax(-1).clamp_min_(FLOOR)).numpy()
        if np.isnan(probs[:, 0]).any():
            raise FloatingPointError("the denoiser's logits are not finite")
        probs[is_banned] = 0
        self.narrow = dict(zip(columns.tolist(), probs, strict=True))
        if ask.banned is not None:
            for own in wide.values():
                own[ask.banned] = -torch.inf

    def drawn(self, logits: Tensor, rng: Generator) -> int:
        return one_draw(self.cut.probabilities(logits[None]), rng)

    def chosen(self, probs: np.ndarray, rng: Generator) -> int:
        if self.cut == Shaping(banned=self.cut.banned):
            return one_draw(torch.from_numpy(probs), rng)
        return self.drawn(torch.from_numpy(log(probs)), rng)

    def any_token(self, column: int, rng: Generator) -> int:
        return self.drawn(self.wide[column].double() / self.temperature, rng)

    def allowed_mass(self, column: int) -> float:
        return float(_log_mass(self.wide[column], self.allowed, self.temperature).exp().clamp_min(FLOOR))

    def numbers(self, column: int, token: int, matching: np.ndarray | None) -> list[float]:
        """The token, a probability, the entropy and the top two: under a distribution of `_Step`, or with no
        constraint.
        """
        ask, logits, any_token = self.ask, self.wide[column], 1.0 if matching is None else matching[-1]
        whole = logits.softmax(-1).double().mul_(any_token) if any_token else torch.zeros_like(logits).double()
        if matching is not None:
            whole.numpy()[self.allowed] += matching[:-1]
        probability = float(whole[token if ask.probability_of is None else ask.probability_of])
        entropy = float(torch.special.entr(whole).sum()) if ask.entropy else 0
        return [token, probability, entropy, *(whole.topk(2).values.tolist() if ask.top_two else [0, 0])]


class _Step:
    """The draws in one stretch. Each is a list of the `numbers` of `_Distributions`, by its column."""

    def __init__(self, constraint: Constraint, stretch: Stretch, tokens: np.ndarray, p: _Distributions) -> None:
        self.automaton, self.tokens, self.state = constraint.automaton, tokens, stretch.state
        self.columns, self.classes = (
            constraint.columns[stretch.positions].tolist(),
            constraint.classes[stretch.positions],
        )
        self.masses = []
        for column, classes in zip(self.columns, self.classes, strict=True):
            if column in p.narrow:
                self.masses.append(self.automaton.masses(self.automaton.of_allowed(classes), p.narrow[column]))
            else:
                self.masses.append(self.automaton.masses(classes[tokens[column], None]))
        self.betas = self._backward(self.automaton.among(stretch.last_states), self.masses)
        if self.betas[0][self.state] == -np.inf:
            raise UserError(LOST)

    def _backward(self, beta: np.ndarray, masses: Sequence[np.ndarray]) -> list[np.ndarray]:
        betas = [beta]
        for own in reversed(masses):
            betas.append(self.automaton.backward(betas[-1], own))
        return betas[::-1]

    def _given_a_match(self, p: _Distributions, number: int, alpha: np.ndarray) -> np.ndarray:
        """Over the allowed tokens, and last over "any token, as the match has ended"."""
        automaton, shares = self.automaton, self.automaton.shares(alpha, self.masses[number], self.betas[number + 1])
        of_tokens = p.narrow[self.columns[number]] * shares[automaton.of_allowed(self.classes[number])]
        matching = np.append(of_tokens, shares[automaton.anything])
        return matching / matching.sum()

    def draws(self, p: _Distributions, rng: Generator, is_weighed: bool) -> dict[int, list[float]]:
        """The probabilities are those of each position on its own, given a match, whatever was drawn at the others.

        For weights to give the sampler's own distribution, it must choose as it would alone, and so gets the
        unconstrained ones.
        """
        automaton = self.automaton
        numbers: dict[int, list[float]] = {}
        alpha = given_draws = automaton.at(self.state)
        for number, column in enumerate(self._up_to_the_last_asked(p)):
            masses = self.masses[number]
            if column in p.wide:
                matching = self._given_a_match(p, number, alpha)
                choice = p.chosen(self._given_a_match(p, number, given_draws) if numbers else matching, rng)
                if choice < len(automaton.tokens):
                    token = int(automaton.tokens[choice])
                    chosen_class = self.classes[number][token]
                else:
                    token, chosen_class = p.any_token(column, rng), automaton.anything
                masses = automaton.on_arcs(np.arange(automaton.anything + 1) == chosen_class)
                numbers[column] = p.numbers(column, token, None if is_weighed else matching)
            alpha = automaton.forward(alpha, self.masses[number])
            given_draws = automaton.forward(given_draws, masses) if numbers else alpha
        return numbers

    def described(self, drawn: Mapping[int, list[float]], p: _Distributions) -> dict[int, list[float]]:
        """Tokens that were drawn under other distributions, with the probabilities of these."""
        alpha, numbers = self.automaton.at(self.state), {}
        for number, column in enumerate(self._up_to_the_last_asked(p)):
            if column in p.wide:
                numbers[column] = p.numbers(column, int(drawn[column][0]), self._given_a_match(p, number, alpha))
            alpha = self.automaton.forward(alpha, self.masses[number])
        return numbers

    def _up_to_the_last_asked(self, p: _Distributions) -> list[int]:
        return self.columns[: max(number for number, column in enumerate(self.columns) if column in p.wide) + 1]

    def log_weight(self, allowed_masses: Mapping[int, float]) -> float:
        """log Z(before) − log Z(after). A new token has the mass by which its distribution was normalised."""
        masses = list(self.masses)
        for number, (column, classes) in enumerate(zip(self.columns, self.classes, strict=True)):
            if column in allowed_masses and (token := self.tokens[column]) < len(classes):
                normaliser = np.array([1 / allowed_masses[column]])
                masses[number] = self.automaton.masses(classes[token, None], normaliser)
        return float(self.betas[0][self.state] - self._backward(self.betas[-1], masses)[0][self.state])
