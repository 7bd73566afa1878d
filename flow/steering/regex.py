"""Drawing so that an automaton accepts the result. It is a filter between the network and the draw, for any sampler.

Under a step's distributions, with revealed tokens one-hot, a backward and a forward pass give Z, the mass of the
completions that match, and each token's share of it. The asked positions are drawn one after the other by those shares,
so a match stays possible whichever of them the sampler keeps. That is not the model's distribution given a match, but
weights make it so: each step multiplies a particle's by Z(before)/Z(after).

Two choices change what is proposed, and not the weighted distribution. Each position is normalised over the tokens that
a match may hold, so that the other logits are needed at the asked positions alone. And of the positions that the
network has not reached, only this counts: whether a match can be completed there.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError

from ..chains import Ask, AskNext, Draws, NextTokens
from ..decoding import Query
from ..draw import LazyOutputs, Posteriors, Shaping, one_draw
from ..engine import Filter, Request
from ..network import slices
from ..paths.path import Path
from .automata import DEAD, TokenAutomaton, log

FLOOR = -600.0  # of a log-probability, so that no token of a match is ruled out by rounding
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


@dataclass
class MatchesAnywhere(Filter):
    """For a sampler that asks at any positions. It widens each ask to the block's other open ones, and owns the draw.

    If it `weighs`, it keeps what `log_weight` needs.
    """

    constraint: Constraint
    path: Path
    weighs: bool

    @property
    def kind(self) -> Any:
        return id(self.constraint.automaton)

    def widened(self, request: Request, ask: Ask) -> Ask:
        columns, block = self.constraint.columns, ask.block or range(len(request.sequence))
        columns = columns[(block.start <= columns) & (columns < block.stop)]
        still_open = columns[self.path.uncertain(request.sequence.tokens[columns])]
        return replace(ask, at=np.union1d(ask.at, still_open).astype(np.int64))

    @staticmethod
    def answers(
        requests: Sequence[Request], asks: Sequence[Any], queries: Sequence[Query], outputs: LazyOutputs
    ) -> list[Any]:
        filters = [cast(MatchesAnywhere, request.filter) for request in requests]
        logits = _logits(torch.from_numpy(filters[0].constraint.automaton.tokens), asks, queries, outputs)
        return [
            own._draws(request, ask, dict(zip(query.ask.at.tolist(), narrow, strict=True)), wide)
            for own, request, ask, query, (narrow, wide) in zip(filters, requests, asks, queries, logits, strict=True)
        ]

    def _draws(self, request: Request, ask: Ask, at_open: dict[int, Tensor], wide: Tensor) -> Draws:
        shaping = request.shaping if ask.temperature is None else replace(request.shaping, temperature=ask.temperature)
        at_asked = dict(zip(ask.at.tolist(), shaping.without_banned(wide), strict=True))
        tokens, allowed = request.sequence.tokens, self.constraint.automaton.tokens
        reached = ask.block.stop if ask.block else len(tokens)
        p = _Distributions(allowed, at_open, at_asked, ask, shaping)
        step = _Step(self.constraint, tokens, p, reached)
        draws = step.draws(p, request.rng, self.weighs)
        if self.weighs:
            self.log_weight = partial(step.log_weight, {column: p.allowed_mass(column) for column in p.wide})
        elif p.temperature != 1:  # a draw's probability is from before any temperature
            p = _Distributions(allowed, at_open, at_asked, ask, Shaping(banned=shaping.banned))
            draws = _Step(self.constraint, tokens, p, reached).described(draws.tokens, p)
        return draws


def _logits(
    allowed: Tensor, asks: Sequence[Ask], queries: Sequence[Query], outputs: LazyOutputs
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each query, the `allowed` tokens' logits at all its positions, and all logits at those of its ask."""
    widened = [query.ask for query in queries]
    posteriors = Posteriors.asked_for(widened, [query.sequence for query in queries], outputs)
    open_at = np.split(np.arange(len(outputs)), np.cumsum([len(ask.at) for ask in widened])[:-1])
    asked_at = [own[np.searchsorted(wide.at, ask.at)] for own, wide, ask in zip(open_at, widened, asks, strict=True)]
    most = max(map(len, open_at)) * len(allowed) + max(map(len, asked_at)) * outputs.process.vocab_size
    for some in slices(len(queries), max(1, most), torch.device("cpu")):
        narrow, wide = open_at[some], asked_at[some]
        yield from zip(
            posteriors[np.concatenate(narrow)].logits(allowed).split([*map(len, narrow)]),
            posteriors[np.concatenate(wide)].logits().split([*map(len, wide)]),
            strict=True,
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
        answers = Filter.answers(requests, asks, queries, outputs)
        for request, ask, answer in zip(requests, asks, answers, strict=True):
            cast(MatchesFromTheLeft, request.filter)._restrict(request.sequence.tokens, ask, answer)
        return answers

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
                kept_masses.append(float(_log_mass(logits, ~is_ruled_out, answer.shaping.temperature)))
            logits.masked_fill_(is_ruled_out, -torch.inf)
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


def _as_draws(numbers: Sequence[list[float]]) -> Draws:
    table = np.array(numbers, float).reshape(-1, 5)
    return Draws(table[:, 0].astype(np.int64), table[:, 1], table[:, 2], table[:, 3:])


class _Distributions:
    """One sequence's distributions in one step, by column: `narrow` over the `allowed` tokens, and `wide` over all
    where it asks.
    """

    def __init__(
        self, allowed: np.ndarray, narrow: dict[int, Tensor], wide: dict[int, Tensor], ask: Ask, shaping: Shaping
    ) -> None:
        self.allowed, self.wide, self.ask = allowed, wide, ask
        self.temperature = shaping.temperature or 1.0
        self.cut = replace(shaping, temperature=0.0 if ask.greedy or not shaping.temperature else 1.0)
        logits = torch.stack([*narrow.values()]).double() if narrow else torch.zeros(0, len(allowed))
        banned = [*shaping.banned, *([] if ask.banned is None else [ask.banned])]
        is_banned = torch.from_numpy(np.outer(np.isin(list(narrow), list(wide)), np.isin(allowed, banned)))
        log_probs = (logits.masked_fill_(is_banned, -torch.inf) / self.temperature).log_softmax(-1)
        probs = log_probs.clamp_min_(FLOOR).exp_().masked_fill_(is_banned, 0).numpy()
        if np.isnan(probs).any():
            raise FloatingPointError("the denoiser's logits are not finite")
        self.narrow = dict(zip(narrow, probs, strict=True))
        if ask.banned is not None:
            for own in wide.values():
                own[ask.banned] = -torch.inf

    def drawn(self, logits: Tensor, rng: Generator) -> int:
        return one_draw(self.cut.probabilities(logits[None]), rng)

    def any_token(self, column: int, rng: Generator) -> int:
        return self.drawn(self.wide[column].double() / self.temperature, rng)

    def allowed_mass(self, column: int) -> float:
        return float(_log_mass(self.wide[column], self.allowed, self.temperature).clamp_min(FLOOR).exp())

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
    """One sequence's draws. Its positions run from the first that is open to the last that the network has reached."""

    def __init__(self, constraint: Constraint, tokens: np.ndarray, p: _Distributions, reached: int) -> None:
        self.automaton, self.tokens = constraint.automaton, tokens
        first, end = np.searchsorted(constraint.columns, [min(p.narrow, default=reached), reached])
        self.columns, self.classes = constraint.columns[first:end].tolist(), constraint.classes[first:end]
        self.state = constraint.state_after(tokens[constraint.columns[:first]].tolist())
        self.masses = []
        for column, classes in zip(self.columns, self.classes, strict=True):
            if column in p.narrow:
                self.masses.append(self.automaton.masses(classes[self.automaton.tokens], p.narrow[column]))
            else:
                self.masses.append(self.automaton.masses(classes[tokens[column], None]))
        self.betas = self._backward(log(constraint.can_match[end]), self.masses)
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
        of_tokens = p.narrow[self.columns[number]] * shares[self.classes[number][automaton.tokens]]
        matching = np.append(of_tokens, shares[automaton.anything])
        return matching / matching.sum()

    def draws(self, p: _Distributions, rng: Generator, is_weighed: bool) -> Draws:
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
                choice = p.drawn(
                    torch.from_numpy(log(self._given_a_match(p, number, given_draws) if numbers else matching)), rng
                )
                if choice < len(automaton.tokens):
                    token = int(automaton.tokens[choice])
                    chosen_class = self.classes[number][token]
                else:
                    token, chosen_class = p.any_token(column, rng), automaton.anything
                masses = automaton.on_arcs(np.arange(automaton.anything + 1) == chosen_class)
                numbers[column] = p.numbers(column, token, None if is_weighed else matching)
            alpha = automaton.forward(alpha, self.masses[number])
            given_draws = automaton.forward(given_draws, masses) if numbers else alpha
        for column in p.wide:
            if column not in numbers:  # it only fills the last block up
                numbers[column] = p.numbers(column, p.any_token(column, rng), None)
        return _as_draws([numbers[column] for column in p.wide])

    def described(self, tokens: np.ndarray, p: _Distributions) -> Draws:
        """Tokens that were drawn under other distributions, with the probabilities of these."""
        alpha, given_a_match = self.automaton.at(self.state), {}
        for number, column in enumerate(self._up_to_the_last_asked(p)):
            if column in p.wide:
                given_a_match[column] = self._given_a_match(p, number, alpha)
            alpha = self.automaton.forward(alpha, self.masses[number])
        drawn = zip(p.wide, tokens.tolist(), strict=True)
        return _as_draws([p.numbers(column, token, given_a_match.get(column)) for column, token in drawn])

    def _up_to_the_last_asked(self, p: _Distributions) -> list[int]:
        return self.columns[: np.searchsorted(self.columns, max(p.wide, default=0)) + 1]

    def log_weight(self, allowed_masses: Mapping[int, float]) -> float:
        """log Z(before) − log Z(after). A new token has the mass by which its distribution was normalised."""
        masses = list(self.masses)
        for number, (column, classes) in enumerate(zip(self.columns, self.classes, strict=True)):
            if column in allowed_masses and (token := self.tokens[column]) < len(classes):
                normaliser = np.array([1 / allowed_masses[column]])
                masses[number] = self.automaton.masses(classes[token, None], normaliser)
        return float(self.betas[0][self.state] - self._backward(self.betas[-1], masses)[0][self.state])
