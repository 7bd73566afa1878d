"""Drawing so that an automaton accepts the result. It acts between the network and the draw, for any sampler.

Under a step's laws, with revealed tokens one-hot, a backward and a forward pass give Z, the mass of the completions
that match, and each token's share of it. The asked positions are drawn one after the other by those shares, so a match
stays possible whichever of them the sampler keeps. That is not the model's law given a match, but weights make it so:
each step multiplies a row's by Z(before)/Z(after).

Two choices change what is proposed, and not the weighted law. Each position's law is normalised over the tokens that a
match may hold, so that the other logits are needed at the asked positions alone. And of the positions that the network
has not reached, only this counts: whether a match can be completed there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError

from .automata import DEAD, TokenAutomaton, log
from .calls import Calls
from .causal import AskNext, NextLaws
from .chains import Ask, Draws
from .denoiser import chunks
from .drawing import Shaping, one_draw
from .posterior import Posteriors

FLOOR = -600.0  # of a log-probability, so that no token of a match is ruled out by rounding
LOST = "No match of regex is possible after what the sampler wrote. It must write only tokens that it was given."


@dataclass(frozen=True)
class Constraint:
    """What one row must match. Its n constrained positions follow each other in the text, and may have gaps between."""

    automaton: TokenAutomaton
    state: int
    """Before the first of them."""
    columns: np.ndarray
    """[n]: where they are in the row."""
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


class Constrained:
    """Answers a batch's asks under its rows' constraints. With `weighs`, it keeps what `log_weight` needs."""

    def __init__(self, constraints: Sequence[Constraint], tokens: np.ndarray, shaping: Shaping, weighs: bool) -> None:
        self.constraints, self.tokens, self.shaping, self.weighs = list(constraints), tokens, shaping, weighs
        self._log_weights: dict[int, Callable[[], float]] = {}

    def log_weight(self, row: int) -> float:
        """Of the row's last step, once its sampler has written what it keeps."""
        return self._log_weights.pop(row, float)()

    def answer(self, network: Calls, asks: dict[int, Ask], rngs: Sequence[Generator], block: slice) -> list[Draws]:
        """One network call, for the asked positions and all the block's others that are still open."""
        network.check(asks)
        wider = {}
        for row, ask in asks.items():
            columns = self.constraints[row].columns
            columns = columns[(block.start <= columns) & (columns < block.stop)]
            still_open = columns[network.path.uncertain(self.tokens[row, columns])]
            wider[row] = replace(ask, at=np.union1d(ask.at, still_open - block.start).astype(np.int64))
        draws = []
        for row, narrow, wide in self._logits(network.posteriors(wider), asks, wider):
            ask, constraint = asks[row], self.constraints[row]
            shaping = self.shaping if ask.temperature is None else replace(self.shaping, temperature=ask.temperature)
            at_open = dict(zip((wider[row].at + block.start).tolist(), narrow, strict=True))
            at_asked = dict(zip((ask.at + block.start).tolist(), shaping.without_banned(wide), strict=True))
            laws = _Laws(constraint.automaton.tokens, at_open, at_asked, ask, shaping)
            step = _Step(constraint, self.tokens[row], laws, block.stop)
            draws.append(step.draws(laws, rngs[row], self.weighs))
            if self.weighs:
                self._log_weights[row] = partial(step.log_weight, {each: laws.allowed_mass(each) for each in laws.wide})
            elif laws.temperature != 1:  # a draw's figures are from before any temperature
                laws = _Laws(constraint.automaton.tokens, at_open, at_asked, ask, Shaping())
                draws[-1] = _Step(constraint, self.tokens[row], laws, block.stop).described(draws[-1].tokens, laws)
        return draws

    def _logits(
        self, posteriors: Posteriors, asks: dict[int, Ask], wider: dict[int, Ask]
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each row, its allowed tokens' logits at the wider ask, and all logits at its own. A few rows at a time."""
        allowed, rows = torch.from_numpy(self.constraints[0].automaton.tokens), list(asks)
        ends = np.cumsum([len(ask.at) for ask in wider.values()])
        open_at = dict(zip(rows, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        asked_at = {row: open_at[row][np.searchsorted(wider[row].at, asks[row].at)] for row in rows}
        most = max(len(open_at[row]) * len(allowed) + len(asked_at[row]) * posteriors.path.vocab_size for row in rows)
        for chunk in chunks(len(rows), max(1, most), torch.device("cpu")):
            narrow, wide = ([positions[row] for row in rows[chunk]] for positions in (open_at, asked_at))
            yield from zip(
                rows[chunk],
                posteriors[np.concatenate(narrow)].whole(allowed).split([*map(len, narrow)]),
                posteriors[np.concatenate(wide)].whole().split([*map(len, wide)]),
                strict=True,
            )

    def restrict(self, row: int, ask: AskNext, laws: NextLaws) -> None:
        """Take out of each causal law the tokens after which no match could be completed."""
        own, automaton = self.constraints[row], self.constraints[row].automaton
        first = int(np.searchsorted(own.columns, ask.position))
        state, kept_masses = own.state_after(self.tokens[row, own.columns[:first]].tolist()), []
        for number, logits in enumerate(laws.logits[: len(own.columns) - first]):
            if state == automaton.ended or not own.can_match[first + number][state]:  # the draft before is refused
                break
            reached = automaton.moves[state][own.classes[first + number]]
            is_ruled_out = torch.from_numpy(~own.can_match[first + number + 1][reached])
            if self.weighs:
                kept_masses.append(float(_log_mass(logits, ~is_ruled_out, self.shaping.temperature)))
            logits.masked_fill_(is_ruled_out, -torch.inf)
            state = reached[ask.drafts[number]] if number < len(ask.drafts) else DEAD

        def log_weight() -> float:
            """Of the tokens that were kept, up to the end of the match."""
            total, tokens = 0.0, self.tokens[row, ask.position :]
            for mass, classes, token in zip(kept_masses, own.classes[first:], tokens, strict=False):
                if token == len(classes):  # it is still a mask
                    break
                total += mass
                if classes[token] == automaton.end:
                    break
            return total

        self._log_weights[row] = log_weight


def _log_mass(logits: Tensor, tokens: Tensor | np.ndarray, temperature: float) -> Tensor:
    return (logits.double() / temperature).log_softmax(-1)[tokens].logsumexp(-1)


def _as_draws(figures: Sequence[list[float]]) -> Draws:
    table = np.array(figures, float).reshape(-1, 5)
    return Draws(table[:, 0].astype(np.int64), table[:, 1], table[:, 2], top_two=table[:, 3:])


class _Laws:
    """One row's laws in one step, by column: `narrow` over the `allowed` tokens, and `wide` over all where it asks."""

    def __init__(
        self, allowed: np.ndarray, narrow: dict[int, Tensor], wide: dict[int, Tensor], ask: Ask, shaping: Shaping
    ) -> None:
        self.allowed, self.wide, self.ask = allowed, wide, ask
        self.temperature = shaping.temperature or 1.0
        self.cut = replace(shaping, temperature=0.0 if ask.greedy or not shaping.temperature else 1.0)
        logits = torch.stack([*narrow.values()]).double() if narrow else torch.zeros(0, len(allowed))
        is_banned = torch.from_numpy(np.outer(np.isin(list(narrow), list(wide)), allowed == ask.banned))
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

    def figures(self, column: int, token: int, law: np.ndarray | None) -> list[float]:
        """The token, a probability, the entropy and the top two: under a law of `_Step`, or with no constraint."""
        ask, logits, any_token = self.ask, self.wide[column], 1.0 if law is None else law[-1]
        whole = logits.softmax(-1).double().mul_(any_token) if any_token else torch.zeros_like(logits).double()
        if law is not None:
            whole.numpy()[self.allowed] += law[:-1]
        probability = float(whole[token if ask.probability_of is None else ask.probability_of])
        entropy = float(torch.special.entr(whole).sum()) if ask.entropy else 0
        return [token, probability, entropy, *(whole.topk(2).values.tolist() if ask.top_two else [0, 0])]


class _Step:
    """One row's draws. Its positions run from the first that is open to the last that the network has reached."""

    def __init__(self, constraint: Constraint, tokens: np.ndarray, laws: _Laws, reached: int) -> None:
        self.automaton, self.tokens = constraint.automaton, tokens
        first, end = np.searchsorted(constraint.columns, [min(laws.narrow, default=reached), reached])
        self.columns, self.classes = constraint.columns[first:end].tolist(), constraint.classes[first:end]
        self.state = constraint.state_after(tokens[constraint.columns[:first]].tolist())
        self.masses = []
        for column, classes in zip(self.columns, self.classes, strict=True):
            if column in laws.narrow:
                self.masses.append(self.automaton.masses(classes[self.automaton.tokens], laws.narrow[column]))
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

    def _law(self, laws: _Laws, number: int, alpha: np.ndarray) -> np.ndarray:
        """Over the allowed tokens, and last over "any token, as the match has ended"."""
        automaton, shares = self.automaton, self.automaton.shares(alpha, self.masses[number], self.betas[number + 1])
        of_tokens = laws.narrow[self.columns[number]] * shares[self.classes[number][automaton.tokens]]
        law = np.append(of_tokens, shares[automaton.anything])
        return law / law.sum()

    def draws(self, laws: _Laws, rng: Generator, is_weighed: bool) -> Draws:
        """The figures are those of each position's own law given a match, whatever was drawn at the others.

        For weights to give the sampler's own law, it must choose as it would alone, and so gets the unconstrained ones.
        """
        automaton = self.automaton
        figures: dict[int, list[float]] = {}
        alpha = given_draws = automaton.at(self.state)
        for number, column in enumerate(self._up_to_the_last_asked(laws)):
            masses = self.masses[number]
            if column in laws.wide:
                law = self._law(laws, number, alpha)
                choice = laws.drawn(
                    torch.from_numpy(log(self._law(laws, number, given_draws) if figures else law)), rng
                )
                if choice < len(automaton.tokens):
                    token = int(automaton.tokens[choice])
                    chosen_class = self.classes[number][token]
                else:
                    token, chosen_class = laws.any_token(column, rng), automaton.anything
                masses = automaton.on_arcs(np.arange(automaton.anything + 1) == chosen_class)
                figures[column] = laws.figures(column, token, None if is_weighed else law)
            alpha = automaton.forward(alpha, self.masses[number])
            given_draws = automaton.forward(given_draws, masses) if figures else alpha
        for column in laws.wide:
            if column not in figures:  # it only fills the last block up
                figures[column] = laws.figures(column, laws.any_token(column, rng), None)
        return _as_draws([figures[column] for column in laws.wide])

    def described(self, tokens: np.ndarray, laws: _Laws) -> Draws:
        """Tokens that were drawn under other laws, with the figures of these."""
        alpha, given_a_match = self.automaton.at(self.state), {}
        for number, column in enumerate(self._up_to_the_last_asked(laws)):
            if column in laws.wide:
                given_a_match[column] = self._law(laws, number, alpha)
            alpha = self.automaton.forward(alpha, self.masses[number])
        drawn = zip(laws.wide, tokens.tolist(), strict=True)
        return _as_draws([laws.figures(column, token, given_a_match.get(column)) for column, token in drawn])

    def _up_to_the_last_asked(self, laws: _Laws) -> list[int]:
        return self.columns[: np.searchsorted(self.columns, max(laws.wide, default=0)) + 1]

    def log_weight(self, allowed_masses: Mapping[int, float]) -> float:
        """log Z(before) − log Z(after). A new token has the mass by which its law was normalised."""
        masses = list(self.masses)
        for number, (column, classes) in enumerate(zip(self.columns, self.classes, strict=True)):
            if column in allowed_masses and (token := self.tokens[column]) < len(classes):
                normaliser = np.array([1 / allowed_masses[column]])
                masses[number] = self.automaton.masses(classes[token, None], normaliser)
        return float(self.betas[0][self.state] - self._backward(self.betas[-1], masses)[0][self.state])
