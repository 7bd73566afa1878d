"""Watching text emerge from noise: live in the terminal, or in an HTML replay."""

import json
import time
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group
from rich.live import Live
from rich.rule import Rule
from rich.text import Text

from ..batches.layout import Layout
from ..flow.sequences import TokenSequence
from ..system.atomic import write_text
from ..system.console import stderr
from ..system.logs import printable
from .samples import Sample

MASK, OPEN_END = "▒", "▏"  # a masked token, and the mark of a gap that may grow
LIVE_SAMPLES, REPLAY_SAMPLES = 2, 8
FRAME_SECONDS = 1 / 30


def changes(before: np.ndarray, now: np.ndarray, resizes: bool) -> list[tuple[range, range]]:
    """From left to right, the runs of `before` that have gone, each with the run of `now` that took its place."""
    if len(before) == len(now) and not resizes:
        return [(range(place, place + 1),) * 2 for place in np.flatnonzero(before != now).tolist()]
    matcher = SequenceMatcher(None, before.tolist(), now.tolist(), autojunk=False)
    return [(range(a, b), range(c, d)) for kind, a, b, c, d in matcher.get_opcodes() if kind != "equal"]


class Spelling:
    """One token's text as it looks inside a sentence, where some tokenizers put a space that they omit at the start."""

    def __init__(self, layout: Layout) -> None:
        self.tokenizer, self.mask = layout.tokenizer, MASK if layout.keeps_places else OPEN_END
        self.of = cache(self._spell)

    def _spell(self, token: int) -> str:
        if token >= self.tokenizer.vocab_size:
            return self.mask
        return printable(self.tokenizer.decode([token, token])[len(self.tokenizer.decode([token])) :])


class LiveView:
    """The first of the running samples, redrawn as they change.

    Given text is bold, what just came is green, and what an edit just took away is struck out in red.
    """

    def __init__(self, layout: Layout, titled: bool = True) -> None:
        self.spelling, self.resizes = Spelling(layout), not layout.keeps_places
        self.drawn_at, self.titled = 0.0, titled
        self.before: dict[int, np.ndarray] = {}
        self.display = Live(console=stderr, auto_refresh=False, transient=True, redirect_stdout=False)

    def __call__(self, numbers: Sequence[int], sequences: Sequence[TokenSequence]) -> None:
        if time.monotonic() - self.drawn_at < FRAME_SECONDS:
            return
        shown = dict(zip(numbers[:LIVE_SAMPLES], sequences, strict=False))
        parts: list[Rule | Text] = []
        for number, sequence in shown.items():
            if self.titled:
                parts.append(Rule(f"sample {number + 1}"))
            parts.append(self._text(self.before.get(number, sequence.tokens), sequence))
        self.before = {number: sequence.tokens.copy() for number, sequence in shown.items()}
        self.display.start()
        self.display.update(Group(*parts), refresh=True)
        self.drawn_at = time.monotonic()

    def _text(self, before: np.ndarray, sequence: TokenSequence) -> Text:
        styles, gone = ["" if free else "bold" for free in sequence.free], {}
        for old, new in changes(before, sequence.tokens, self.resizes):
            styles[new.start : new.stop] = ["green"] * len(new)
            gone[new.start] = "".join(map(self.spelling.of, before[old.start : old.stop].tolist()))
        text = Text(overflow="fold", no_wrap=False)
        for place, (token, style) in enumerate(zip(sequence.tokens.tolist(), styles, strict=True)):
            if self.resizes:
                text.append(gone.get(place, ""), "red strike")
            piece = self.spelling.of(token)
            text.append(piece, "dim" if piece == self.spelling.mask else style)
        return text


class Replay:
    """Records which tokens changed at each network call, for the first samples."""

    def __init__(self, layout: Layout) -> None:
        self.spelling, self.resizes = Spelling(layout), not layout.keeps_places
        self.before: dict[int, np.ndarray] = {}
        self.films: dict[int, dict[str, Any]] = {}

    def __call__(self, numbers: Sequence[int], sequences: Sequence[TokenSequence]) -> None:
        for number, sequence in zip(numbers, sequences, strict=True):
            if number < REPLAY_SAMPLES:
                frame = []  # each entry has a place, how many tokens go there, and those that come
                for old, new in changes(self.before.get(number, sequence.tokens[:0]), sequence.tokens, self.resizes):
                    frame.append(
                        (new.start, len(old), [self.spelling.of(int(sequence.tokens[place])) for place in new])
                    )
                film = self.films.setdefault(number, {"given": (~sequence.free).tolist(), "frames": []})
                if frame:
                    film["frames"].append(frame)
                self.before[number] = sequence.tokens.copy()

    def write(self, path: Path, samples: Sequence[Sample]) -> None:
        films = [film | {"text": printable(samples[number].text)} for number, film in self.films.items()]
        # With no "<" left in it, no text can close the script element that holds it.
        data = json.dumps({"mask": self.spelling.mask, "resizes": self.resizes, "films": films}).replace("<", "\\u003c")
        write_text(path, Path(__file__).with_name("replay.html").read_text(encoding="utf-8").replace("FILMS", data))
