"""An automaton over bytes, lifted to tokens, and sums over its paths.

Tokens that lead from every state to the same next state form a class. There are far fewer classes than tokens, so the
sums run over classes. They are in logarithms, since the mass of a long match is below the smallest float.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jumpflow.errors import UserError

DEAD = 0  # the state from which nothing matches, and the class of the tokens that always lead there
START = 1
NO_BYTE = 256  # it fills a short token up, and leaves every state as it is
WHOLE = b"\xff"  # no UTF-8 has this byte. In a spelling it says that no character may be half written there.
MOST_WALKS = 50_000_000  # pairs of a state and a token whose first byte it takes
MOST_REMEMBERED = 10_000  # sets of states
Spelling = Sequence[bytes | None]  # each token's bytes, or None for one that no match may hold


@dataclass(frozen=True)
class ByteAutomaton:
    moves: np.ndarray
    """[states, 256]: the next state."""
    accepts: np.ndarray
    """[states]."""

    def matches(self, text: str) -> bool:
        state = START
        for byte in text.encode():
            state = self.moves[state, byte]
        return bool(self.accepts[state])


class TokenAutomaton:
    """A token may be spelt otherwise at some positions, as at the start of a text. Each way has a key in `spellings`.

    A match may stop at one of `ends`, which leads to the state `ended`. Only ends follow it, unless `open_ended`.
    """

    def __init__(
        self, over_bytes: ByteAutomaton, spellings: Mapping[Any, Spelling], ends: Collection[int], open_ended: bool
    ) -> None:
        symbols = list(dict.fromkeys(each for spelling in spellings.values() for each in spelling if each is not None))
        symbol_classes, moves = _classes(over_bytes, symbols)
        by_symbol = dict(zip([None, *symbols], [DEAD, *symbol_classes.tolist()], strict=True))
        self.ended, self.end, self.anything = len(moves), moves.shape[1], moves.shape[1] + 1
        self.class_of = {key: np.array([by_symbol[each] for each in own]) for key, own in spellings.items()}
        for classes in self.class_of.values():
            classes[list(ends)] = self.end
        by_token = np.stack(list(self.class_of.values()), axis=1)
        allowed = np.flatnonzero(by_token.any(1))
        _, groups, self.group_sizes = np.unique(by_token[allowed], axis=0, return_inverse=True, return_counts=True)
        self.tokens = allowed[groups.ravel().argsort(kind="stable")]
        """Those that a match may hold, its end included. A group of them has one class, whichever the spelling."""
        self.group_starts = self.group_sizes.cumsum() - self.group_sizes
        self.leaders = self.tokens[self.group_starts]
        """The first token of each group."""

        self.moves = np.pad(moves, ((0, 1), (0, 2)))
        self.accepts = np.append(over_bytes.accepts, True)
        self.moves[np.flatnonzero(over_bytes.accepts), self.end] = self.ended
        self.moves[self.ended, self.anything if open_ended else self.end] = self.ended
        self._list_arcs()
        self._reached: dict[Any, tuple[frozenset[int], np.ndarray]] = {}
        if open_ended:
            self.moves[self.ended] = self.ended

    def _list_arcs(self) -> None:
        """An arc is a pair of states. Each state has one to itself, if only with no class, so that no sum is empty."""
        states = len(self.moves)
        source, self._class = self.moves.nonzero()
        codes = source * states + self.moves[source, self._class]
        arcs = np.union1d(codes, np.arange(states) * (states + 1))
        self._arc = np.searchsorted(arcs, codes)
        self._source, self._target = np.divmod(arcs, states)
        self._by_target = np.argsort(self._target, kind="stable")
        self._first_from = np.searchsorted(self._source, np.arange(states))
        self._first_into = np.searchsorted(self._target[self._by_target], np.arange(states))

    def reached(self, states: frozenset[int], classes: np.ndarray, token: int | None, forwards: bool) -> frozenset[int]:
        """The states after or else before a position, given those on its other side. With no `token`, it is open."""
        key = (states, id(classes) if token is None else -int(classes[token]), forwards)
        if key not in self._reached:
            is_open = self.masses(classes if token is None else classes[token, None]) > -np.inf
            near, far = (self._source, self._target) if forwards else (self._target, self._source)
            found = frozenset(far[is_open & np.isin(near, list(states))].tolist()) - {DEAD}
            if len(self._reached) >= MOST_REMEMBERED:
                self._reached.clear()
            self._reached[key] = found, classes  # which must live on, to keep its id
        return self._reached[key][0]

    def masses(self, classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Log-masses on the arcs, from those of some classes: [..., arcs] from [..., k], for one position or several.

        Whatever follows an open end has the mass 1.
        """
        by_class = _sums(classes, np.ones(classes.shape) if weights is None else weights, self.anything + 1)
        by_class[..., self.anything] = 1
        return self.on_arcs(by_class)

    def on_arcs(self, by_class: np.ndarray) -> np.ndarray:
        return log(_sums(self._arc, by_class[..., self._class], len(self._source)))

    def at(self, state: int) -> np.ndarray:
        """log α, where the state is known."""
        return self.among([state])

    def among(self, states: Collection[int]) -> np.ndarray:
        """log β, where it is only known which states can go on to a match."""
        beta = np.full(len(self.moves), -np.inf)
        beta[list(states)] = 0
        return beta

    def forward(self, alpha: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """log α after a position: the mass of the beginnings that lead to each state."""
        return np.logaddexp.reduceat((alpha[self._source] + masses)[self._by_target], self._first_into)

    def backward(self, beta: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """log β before a position: the mass of the completions that match from each state."""
        return np.logaddexp.reduceat(beta[self._target] + masses, self._first_from)

    def shares(self, alpha: np.ndarray, masses: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """For each class, the mass of the matches around it, between α and β. The largest that can count is about 1."""
        through = np.where(masses > -np.inf, alpha[self._source] + beta[self._target], -np.inf)[self._arc]
        return np.bincount(self._class, np.exp(through - through.max()), self.anything + 1)


def _sums(bins: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """`np.bincount` along the last axis."""
    if weights.ndim == 1:
        return np.bincount(bins, weights, count)
    apart = bins + count * np.arange(len(weights))[:, None]
    return np.bincount(apart.ravel(), weights.ravel(), count * len(weights)).reshape(-1, count)


def log(x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(x, dtype=float)


def _classes(automaton: ByteAutomaton, symbols: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Each symbol's class, and the moves [states, classes]. Symbols are told apart by a sum of random numbers."""
    lengths = np.array([len(symbol) for symbol in symbols], int)
    letters = np.full((len(symbols), lengths.max(initial=0) + 1), NO_BYTE, np.int16)
    letters[np.arange(letters.shape[1]) < lengths[:, None]] = np.frombuffer(b"".join(symbols), np.uint8)
    states = len(automaton.moves)
    moves = np.column_stack([automaton.moves, np.arange(states)])
    moves[:, ord(WHOLE)] = np.where(moves[:, 0x80:0xC0].any(1), DEAD, np.arange(states))
    walks = int(((moves != DEAD) @ np.bincount(letters[:, 0], minlength=NO_BYTE + 1)).sum())
    if walks > MOST_WALKS:
        raise UserError(
            f"regex has too many states that take most tokens: {walks:,} pairs of a state and a token, and the limit "
            f"is {MOST_WALKS:,}. Write a long counted repeat, such as {{1,5000}}, as + or *."
        )

    rng, signatures = np.random.default_rng(0), np.zeros(len(symbols), np.uint64)
    for _, taken, reached in _walks(moves, letters):
        targets, which = np.unique(reached, return_inverse=True)
        signatures[taken] += rng.integers(1, 2**64, len(targets), np.uint64)[which]
    _, first, classes = np.unique(np.append(np.uint64(0), signatures), return_index=True, return_inverse=True)
    table = np.zeros((states, len(first)), np.int32)
    for state, taken, reached in _walks(moves, letters[first[1:] - 1]):
        table[state, taken + 1] = reached
    return classes[1:], table


def _walks(moves: np.ndarray, letters: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each state, the symbols that it takes, and where they lead."""
    first_letters = letters[:, 0].astype(int)
    for state in range(START, len(moves)):
        reached = moves[state][first_letters]
        unfinished = np.flatnonzero(reached)
        for column in range(1, letters.shape[1]):
            unfinished = unfinished[(letters[unfinished, column] != NO_BYTE) & (reached[unfinished] != DEAD)]
            if not len(unfinished):
                break
            reached[unfinished] = moves[reached[unfinished], letters[unfinished, column]]
        taken = np.flatnonzero(reached)
        yield state, taken, reached[taken]
