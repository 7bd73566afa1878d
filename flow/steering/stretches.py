"""The mathematics of `regex.py`: where a match is still open, and one sequence's draws there, given a match."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError

from ..chains import Ask
from ..draw import Shaping, one_draw
from .automata import TokenAutomaton, log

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

    def stretches(self, tokens: np.ndarray, is_open: np.ndarray, is_asked: list[bool], reached: int) -> list["Stretch"]:
        """The stretches that are asked in, up to the end of the match. `is_open` and `is_asked` are [n].

        The network has `reached` up to that column.
        """
        automaton, count = self.automaton, int(np.searchsorted(self.columns, reached))
        given = [
            None if free else token for token, free in zip(tokens[self.columns[:count]].tolist(), is_open, strict=False)
        ]
        possible, any_token_follows = [frozenset([self.state])], automaton.moves[automaton.ended, automaton.anything]
        for number in range(count):
            if any_token_follows and possible[-1] == {automaton.ended}:
                break
            possible.append(automaton.reached(possible[-1], self.classes[number], given[number], forwards=True))
        count = len(possible) - 1
        possible[count] &= frozenset(np.flatnonzero(self.can_match[count]).tolist())
        for number in reversed(range(count)):
            possible[number] &= automaton.reached(possible[number + 1], self.classes[number], given[number], False)
        if not possible[0]:
            raise UserError(LOST)
        cuts = [number for number, states in enumerate(possible) if len(states) == 1 or number == count]
        return [
            Stretch(slice(first, end), min(possible[first]), possible[end])
            for first, end in pairwise(cuts)
            if any(is_asked[first:end]) and not (any_token_follows and possible[first] == {automaton.ended})
        ]


class Stretch(NamedTuple):
    """Some of a constraint's positions, with the one state before them, and those that may follow them."""

    positions: slice
    state: int
    last_states: frozenset[int]


def log_mass(logits: Tensor, tokens: Tensor | np.ndarray, temperature: float) -> Tensor:
    return (logits.double() / temperature).log_softmax(-1)[tokens].logsumexp(-1)


class Distributions:
    """One sequence's distributions in one step, by column: `narrow` over the `allowed` tokens, and `wide` over all
    where it asks.
    """

    def __init__(
        self,
        automaton: TokenAutomaton,
        columns: np.ndarray,
        narrow: Tensor,
        wide: dict[int, Tensor],
        ask: Ask,
        shaping: Shaping,
    ) -> None:
        self.allowed, self.wide, self.ask = automaton.tokens, wide, ask
        self.temperature = shaping.temperature or 1.0
        self.cut = replace(shaping, temperature=0.0 if ask.greedy or not shaping.temperature else 1.0)
        least, most = torch.aminmax(narrow)
        fits_float32 = (most - least) / self.temperature < WIDEST_IN_FLOAT32
        logits = narrow if fits_float32 else narrow.double()
        logits = logits if self.temperature == 1 else logits / self.temperature
        banned = [*shaping.banned, *([] if ask.banned is None else [ask.banned])]
        is_banned: Any = np.ix_(np.isin(columns, ask.at), np.isin(self.allowed, banned)) if banned else ([], [])
        logits.numpy()[is_banned] = -np.inf
        probs = (logits.softmax(-1) if fits_float32 else logits.softmax(-1).clamp_min_(FLOOR)).numpy()
        if np.isnan(probs[:, 0]).any():
            raise FloatingPointError("the denoiser's logits are not finite")
        probs[is_banned] = 0
        self.narrow = dict(zip(columns.tolist(), probs, strict=True))
        self.by_group = dict(zip(self.narrow, np.add.reduceat(probs, automaton.group_starts, axis=1), strict=True))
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
        return float(log_mass(self.wide[column], self.allowed, self.temperature).exp().clamp_min(FLOOR))

    def numbers(self, column: int, token: int, matching: np.ndarray | None) -> list[float]:
        """The token, a probability, the entropy and the top two: under a distribution of `Step`, or with no
        constraint.
        """
        ask, logits, any_token = self.ask, self.wide[column], 1.0 if matching is None else matching[-1]
        reported = token if ask.probability_of is None else ask.probability_of
        if not (ask.entropy or ask.top_two):
            of_a_match = 0 if matching is None else matching[:-1][self.allowed == reported].sum()
            return [token, of_a_match + (any_token and any_token * float(logits.softmax(-1)[reported])), 0, 0, 0]
        whole = logits.softmax(-1).double().mul_(any_token) if any_token else torch.zeros_like(logits).double()
        if matching is not None:
            whole.numpy()[self.allowed] += matching[:-1]
        probability = float(whole[reported])
        entropy = float(torch.special.entr(whole).sum()) if ask.entropy else 0
        return [token, probability, entropy, *(whole.topk(2).values.tolist() if ask.top_two else [0, 0])]


class Step:
    """The draws in one stretch. Each is a list of the `numbers` of `Distributions`, by its column."""

    def __init__(self, constraint: Constraint, stretch: Stretch, tokens: np.ndarray, p: Distributions) -> None:
        self.automaton, self.tokens, self.state = constraint.automaton, tokens, stretch.state
        self.columns = constraint.columns[stretch.positions].tolist()
        self.classes = constraint.classes[stretch.positions]
        classes = np.stack([own[self.automaton.leaders] for own in self.classes])
        weights = np.zeros(classes.shape)
        for number, column in enumerate(self.columns):
            if column in p.by_group:
                weights[number] = p.by_group[column]
            else:
                classes[number, 0], weights[number, 0] = self.classes[number][tokens[column]], 1
        self.masses = list(self.automaton.masses(classes, weights))
        self.betas = self._backward(self.automaton.among(stretch.last_states), self.masses)
        if self.betas[0][self.state] == -np.inf:
            raise UserError(LOST)

    def _backward(self, beta: np.ndarray, masses: Sequence[np.ndarray]) -> list[np.ndarray]:
        betas = [beta]
        for own in reversed(masses):
            betas.append(self.automaton.backward(betas[-1], own))
        return betas[::-1]

    def _given_a_match(self, p: Distributions, number: int, alpha: np.ndarray) -> np.ndarray:
        """The distribution given a match: over the allowed tokens, and last over "any, as the match has ended"."""
        automaton, shares = self.automaton, self.automaton.shares(alpha, self.masses[number], self.betas[number + 1])
        column, of_groups = self.columns[number], shares[self.classes[number][automaton.leaders]]
        total = of_groups @ p.by_group[column] + shares[automaton.anything]
        sizes = np.append(automaton.group_sizes, 1)
        matching = np.repeat(np.append(of_groups, shares[automaton.anything]) / total, sizes)
        matching[:-1] *= p.narrow[column]
        return matching

    def draws(self, p: Distributions, rng: Generator, is_weighed: bool) -> dict[int, list[float]]:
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

    def described(self, drawn: Mapping[int, list[float]], p: Distributions) -> dict[int, list[float]]:
        """Tokens that were drawn under other distributions, with the probabilities of these."""
        alpha, numbers = self.automaton.at(self.state), {}
        for number, column in enumerate(self._up_to_the_last_asked(p)):
            if column in p.wide:
                numbers[column] = p.numbers(column, int(drawn[column][0]), self._given_a_match(p, number, alpha))
            alpha = self.automaton.forward(alpha, self.masses[number])
        return numbers

    def _up_to_the_last_asked(self, p: Distributions) -> list[int]:
        return self.columns[: max(number for number, column in enumerate(self.columns) if column in p.wide) + 1]

    def log_weight(self, allowed_masses: Mapping[int, float]) -> float:
        """log Z(before) − log Z(after). A new token has the mass by which its distribution was normalised."""
        masses = list(self.masses)
        for number, (column, classes) in enumerate(zip(self.columns, self.classes, strict=True)):
            if column in allowed_masses and (token := self.tokens[column]) < len(classes):
                normaliser = np.array([1 / allowed_masses[column]])
                masses[number] = self.automaton.masses(classes[token, None], normaliser)
        return float(self.betas[0][self.state] - self._backward(self.betas[-1], masses)[0][self.state])
