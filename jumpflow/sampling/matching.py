"""`regex`, from the pattern and a prompt's canvas to the constraint on each sequence that is drawn."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from ..errors import UserError
from ..flow.engine import Request
from ..flow.steering.automata import START, WHOLE, TokenAutomaton, log
from ..flow.steering.regex import MatchesAnywhere
from ..flow.steering.stretches import Constraint
from ..tokens.patterns import byte_automaton
from ..tokens.spelling import spelling
from ..tokens.tokenizers import Identity, Tokenizer
from .canvas import Canvas
from .partial import PartialSample


class Place(IntEnum):
    """What stands before a token, as far as that changes its part of the response. See `Canvas.written_out`."""

    NOTHING = auto()
    A_TYPED_SPACE = auto()
    A_TOKEN = auto()


class Kind(NamedTuple):
    place: Place
    ends_a_gap: bool


class Gaps(NamedTuple):
    """All that a match depends on in a canvas: what stands before each gap, and its size."""

    sizes: tuple[tuple[Place, int], ...]
    are_typed: bool

    @classmethod
    def of(cls, canvas: Canvas) -> "Gaps":
        sizes, start, tokenizer = [], 0, canvas.layout.tokenizer
        for typed, (given, gap) in zip(canvas.texts, canvas.sizes, strict=True):
            ids = canvas.sequence.tokens[start : start + given].tolist()
            before, place = tokenizer.decode(ids), Place.A_TOKEN
            follows_a_document = ids[-1:] == [tokenizer.eos] and not isinstance(tokenizer, Identity)
            if follows_a_document or not (start or before):
                place = Place.NOTHING
            elif typed[-1:].isspace() and not before[-1:].isspace():
                place = Place.A_TYPED_SPACE
            sizes.append((place, gap))
            start += given + gap
        return cls(tuple(sizes), canvas.has_gaps)

    def kinds(self) -> list[Kind]:
        """The kind of each free position."""
        return [
            Kind(Place.A_TOKEN if number else place, self.are_typed and number == size - 1)
            for place, size in self.sizes
            for number in range(size)
        ]


@dataclass(frozen=True)
class _Plan:
    """For a canvas's n free positions: those fields of `Constraint` that have an entry for each."""

    classes: list[np.ndarray]
    can_match: list[np.ndarray]


class Matching:
    """Making it checks that each canvas can hold a match."""

    def __init__(
        self,
        pattern: str,
        tokenizer: Tokenizer,
        all_gaps: Collection[Gaps],
        banned: tuple[int, ...],
        ends: Sequence[int],
        open_ended: bool,
    ) -> None:
        self.over_bytes, self.tokenizer = byte_automaton(pattern), tokenizer
        self.ends = [token for token in ends if token not in banned]
        kinds = frozenset(kind for gaps in all_gaps for kind in gaps.kinds())
        self.automaton = _lifted(pattern, tokenizer, kinds, banned, tuple(self.ends), open_ended)
        self.classes = {(kind, True): classes for kind, classes in self.automaton.class_of.items()}
        for kind, classes in self.automaton.class_of.items():  # no end is drawn in a gap
            self.classes[kind, False] = np.where(classes == self.automaton.end, 0, classes)
        self.steps_back: dict[tuple[tuple[Kind, bool], bytes], np.ndarray] = {}
        self.plans = {gaps: self._plan(gaps) for gaps in all_gaps}

    def constraint(self, sample: PartialSample, before: Request | None) -> Constraint:
        """The constraint on the sample's current window. `before` is the request that drew the window before it."""
        plan, free = self.plans[Gaps.of(sample.canvas)], np.flatnonzero(sample.sequence.free)
        first, end = np.searchsorted(free, [sample.drawn_before, sample.window.stop])
        state = START
        if before:
            earlier = cast(MatchesAnywhere, before.filter).constraint
            state = earlier.state_after(before.sequence.tokens[earlier.columns].tolist())
        columns = free[first:end] - sample.window.start + len(sample.head)
        return Constraint(self.automaton, state, columns, plan.classes[first:end], plan.can_match[first : end + 1])

    def check(self, response: str) -> None:
        if not self.over_bytes.matches(response):
            raise UserError(
                f"The response {response[:80]!r} does not match regex. Either the sampler wrote tokens that it had not "
                "drawn together, or this tokenizer's text is more than its tokens' texts in a row."
            )

    def _plan(self, gaps: Gaps) -> _Plan:
        kinds, can_match = [(kind, not gaps.are_typed) for kind in gaps.kinds()], [self.automaton.accepts]
        for kind in reversed(kinds):
            can_match.append(self._step_back(kind, can_match[-1]))
        if not can_match[-1][START]:
            exact = gaps.are_typed or not self.ends
            raise UserError(
                f"regex has no match of {'exactly' if exact else 'at most'} {len(kinds):,} token(s), which the "
                "length or the gaps leave. It needs another length, or characters that the model lacks or ban forbids."
            )
        return _Plan([self.classes[kind] for kind in kinds], can_match[::-1])

    def _step_back(self, kind: tuple[Kind, bool], after: np.ndarray) -> np.ndarray:
        key = (kind, after.tobytes())
        if key not in self.steps_back:
            self.steps_back[key] = (
                self.automaton.backward(log(after), self.automaton.masses(self.classes[kind])) > -np.inf
            )
        return self.steps_back[key]


@lru_cache(maxsize=2)
def _lifted(
    pattern: str,
    tokenizer: Tokenizer,
    kinds: frozenset[Kind],
    banned: tuple[int, ...],
    ends: tuple[int, ...],
    open_ended: bool,
) -> TokenAutomaton:
    def spelt(kind: Kind) -> list[bytes | None]:
        dropped, added = b" " * (kind.place == Place.A_TYPED_SPACE), WHOLE * kind.ends_a_gap
        plain = spelling(tokenizer, kind.place == Place.NOTHING)
        own = [None if each is None else each.removeprefix(dropped) + added for each in plain]
        for token in banned:
            own[token] = None
        return own

    return TokenAutomaton(byte_automaton(pattern), {kind: spelt(kind) for kind in sorted(kinds)}, ends, open_ended)
