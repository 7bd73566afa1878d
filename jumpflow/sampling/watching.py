"""Watching text emerge from noise: live in the terminal, or in an HTML replay."""

import json
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group
from rich.live import Live
from rich.rule import Rule
from rich.text import Text

from ..rows.layout import Row
from ..system.atomic import write_text
from ..system.console import stderr
from ..system.logs import printable
from ..tokens.tokenizers import Tokenizer
from .generate import Sample

MASK = "▒"
LIVE_SAMPLES, REPLAY_SAMPLES = 2, 8
FRAME_SECONDS = 1 / 30


class Spelling:
    """One token's text as it looks inside a sentence, where some tokenizers put a space that they omit at the start."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.of = cache(self._spell)

    def _spell(self, token: int) -> str:
        if token >= self.tokenizer.vocab_size:
            return MASK
        return printable(self.tokenizer.decode([token, token])[len(self.tokenizer.decode([token])) :])


class LiveView:
    """The first samples of each batch, redrawn as they change. Given text is bold, and what just changed is green."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.spelling, self.drawn_at = Spelling(tokenizer), 0.0
        self.before: dict[int, np.ndarray] = {}
        self.display = Live(console=stderr, auto_refresh=False, transient=True, redirect_stdout=False)

    def __call__(self, numbers: Sequence[int], rows: Sequence[Row]) -> None:
        if time.monotonic() - self.drawn_at < FRAME_SECONDS:
            return
        shown = dict(zip(numbers[:LIVE_SAMPLES], rows, strict=False))
        parts: list[Rule | Text] = []
        for number, row in shown.items():
            text, changed = Text(overflow="fold", no_wrap=False), row.tokens != self.before.get(number, row.tokens)
            for token, free, new in zip(row.tokens.tolist(), row.free, changed, strict=True):
                piece = self.spelling.of(token)
                text.append(piece, "dim" if piece == MASK else "green" if new else "" if free else "bold")
            parts += [Rule(f"sample {number + 1}"), text]
        self.before = {number: row.tokens.copy() for number, row in shown.items()}
        self.display.start()
        self.display.update(Group(*parts), refresh=True)
        self.drawn_at = time.monotonic()


class Replay:
    """Records which tokens changed at each network call, for the first samples."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.spelling = Spelling(tokenizer)
        self.before: dict[int, np.ndarray] = {}
        self.films: dict[int, dict[str, Any]] = {}

    def __call__(self, numbers: Sequence[int], rows: Sequence[Row]) -> None:
        for number, row in zip(numbers, rows, strict=True):
            if number < REPLAY_SAMPLES:
                film = self.films.setdefault(number, {"given": (~row.free).tolist(), "frames": []})
                if len(changed := np.flatnonzero(row.tokens != self.before.get(number, -1))):
                    film["frames"].append([(i, self.spelling.of(int(row.tokens[i]))) for i in changed.tolist()])
                self.before[number] = row.tokens.copy()

    def write(self, path: Path, samples: Sequence[Sample]) -> None:
        films = [film | {"text": printable(samples[number].text)} for number, film in self.films.items()]
        # With no "<" left in it, no text can close the script element that holds it.
        data = json.dumps({"mask": MASK, "films": films}).replace("<", "\\u003c")
        write_text(path, Path(__file__).with_name("replay.html").read_text(encoding="utf-8").replace("FILMS", data))
