"""`regex`, from the pattern and a prompt's canvas to the constraint on each row that is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..flow.automata import START, WHOLE, TokenAutomaton, log
from ..flow.constraints import Constraint
from ..tokens.patterns import byte_automaton
from ..tokens.spelling import spelling
from ..tokens.tokenizers import Identity, Tokenizer
from .canvas import Canvas
from .drafts import Draft


class Place(IntEnum):
    """What stands before a token, as far as that changes its part of the response. See `Canvas.written_out`."""

    NOTHING = auto()
    A_TYPED_SPACE = auto()
    A_TOKEN = auto()


class Kind(NamedTuple):
    place: Place
    ends_a_gap: bool


@dataclass(frozen=True)
class _Plan:
    """For a canvas's n free positions: the fields of `Constraint`."""

    automaton: TokenAutomaton
    classes: list[np.ndarray]
    can_match: list[np.ndarray]


class Matching:
    """Making it checks that each canvas can hold a match."""

    def __init__(
        self,
        pattern: str,
        tokenizer: Tokenizer,
        canvases: Sequence[Canvas],
        banned: tuple[int, ...],
        ends: Sequence[int],
        open_ended: bool,
    ) -> None:
        self.over_bytes, self.tokenizer = byte_automaton(pattern), tokenizer
        self.ends = [token for token in ends if token not in banned]
        kinds = frozenset(kind for canvas in canvases for kind in _kinds(canvas, tokenizer))
        self.automaton = _lifted(pattern, tokenizer, kinds, banned, tuple(self.ends), open_ended)
        self.classes = {(kind, True): classes for kind, classes in self.automaton.class_of.items()}
        for kind, classes in self.automaton.class_of.items():  # no end is drawn in a gap
            self.classes[kind, False] = np.where(classes == self.automaton.end, 0, classes)
        self.steps_back: dict[tuple[tuple[Kind, bool], bytes], np.ndarray] = {}
        self.plans: dict[tuple[tuple[Kind, bool], ...], _Plan] = {}
        for canvas in canvases:
            self._plan(canvas)

    def constraint(self, draft: Draft) -> Constraint:
        """For the row that the draft has just given out."""
        plan, free = self._plan(draft.canvas), np.flatnonzero(draft.row.free)
        first, end = np.searchsorted(free, [draft.drawn_up_to, draft.part.stop])
        whole = Constraint(plan.automaton, START, free, plan.classes, plan.can_match)
        return Constraint(
            plan.automaton,
            whole.state_after(draft.row.tokens[free[:first]].tolist()),
            free[first:end] - draft.part.start + len(draft.head),
            plan.classes[first:end],
            plan.can_match[first : end + 1],
        )

    def check(self, response: str) -> None:
        if not self.over_bytes.matches(response):
            raise UserError(
                f"The response {response[:80]!r} does not match regex. Either the sampler wrote tokens that it had not "
                "drawn together, or this tokenizer's text is more than its tokens' texts in a row."
            )

    def _plan(self, canvas: Canvas) -> _Plan:
        kinds = tuple((kind, not canvas.has_gaps) for kind in _kinds(canvas, self.tokenizer))
        if kinds not in self.plans:
            can_match = [self.automaton.accepts]
            for kind in reversed(kinds):
                can_match.append(self._step_back(kind, can_match[-1]))
            if not can_match[-1][START]:
                exact = canvas.has_gaps or not self.ends
                raise UserError(
                    f"regex has no match of {'exactly' if exact else 'at most'} {len(kinds):,} token(s), the room that "
                    "the length or the gaps leave. It needs another length, or characters that the model lacks or ban "
                    "forbids."
                )
            self.plans[kinds] = _Plan(self.automaton, [self.classes[kind] for kind in kinds], can_match[::-1])
        return self.plans[kinds]

    def _step_back(self, kind: tuple[Kind, bool], after: np.ndarray) -> np.ndarray:
        key = (kind, after.tobytes())
        if key not in self.steps_back:
            self.steps_back[key] = (
                self.automaton.backward(log(after), self.automaton.masses(self.classes[kind])) > -np.inf
            )
        return self.steps_back[key]


def _kinds(canvas: Canvas, tokenizer: Tokenizer) -> list[Kind]:
    """Of each free position."""
    kinds, start = [], 0
    for typed, (given, gap) in zip(canvas.texts, canvas.sizes, strict=True):
        ids = canvas.row.tokens[start : start + given].tolist()
        before, first = tokenizer.decode(ids), Place.A_TOKEN
        follows_a_document = ids[-1:] == [tokenizer.eos] and not isinstance(tokenizer, Identity)
        if follows_a_document or not (start or before):
            first = Place.NOTHING
        elif typed[-1:].isspace() and not before[-1:].isspace():
            first = Place.A_TYPED_SPACE
        for number in range(gap):
            kinds.append(Kind(Place.A_TOKEN if number else first, canvas.has_gaps and number == gap - 1))
        start += given + gap
    return kinds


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
