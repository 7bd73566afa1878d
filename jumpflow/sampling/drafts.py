"""A sample while it is drawn: the rows that the network gets, and how they make up the whole."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from ..rows.layout import Row
from .canvas import Canvas
from .prompts import Prompt
from .windows import end_of, windows


class Draft:
    """Its canvas is filled a window at a time. It ends at the first of `ends`, or of the strings `stop`."""

    def __init__(
        self,
        number: int,
        prompt: Prompt,
        canvas: Canvas,
        rng: Generator,
        block_size: int | None,
        ends: Sequence[int],
        stop: Sequence[str],
    ) -> None:
        self.number, self.prompt, self.canvas, self.rng, self.ends = number, prompt, canvas, rng, ends
        self.layout, self.head, self.stop = canvas.layout, canvas.layout.head(prompt.label), stop
        self.row = Row(canvas.row.tokens.copy(), canvas.row.free)
        self.windows, self.part = windows(self.row, self.head, self.layout, block_size), slice(0)
        self.drawn_up_to = 0  # by the rows before the last
        self.calls = 0

    def next_row(self) -> Row | None:
        """None once the sample is whole."""
        if self._end() is not None or self.has_stop_string() or not (window := next(self.windows, None)):
            return None
        self.drawn_up_to = self.part.stop
        row, self.part = window
        return row

    def take(self, row: Row) -> None:
        """The last of those rows, as it stands now."""
        self.row.tokens[self.part] = row.tokens[len(self.head) :][: self.part.stop - self.part.start]

    def become(self, other: "Draft") -> None:
        """Take the text of a particle of the same sample."""
        self.row.tokens[:] = other.row.tokens

    def supposing(self, row: Row) -> "Draft":
        """A copy, which has taken that row."""
        other = copy.copy(self)
        other.row = Row(self.row.tokens.copy(), self.row.free)
        other.take(row)
        return other

    def written_out(self) -> tuple[str, str]:
        """Its whole text and its response, as far as they are drawn, and up to any stop string."""
        text, response = self._written_out(self._stop_string_end())
        cut = len(response) - min(
            (response.find(stop) for stop in self.stop if stop in response), default=len(response)
        )
        return text[: len(text) - cut], response[: len(response) - cut]

    def _written_out(self, count: int | None = None) -> tuple[str, str]:
        row, canvas = self.result()
        is_drawn = np.append(row.tokens[:count] < self.layout.blank, False)
        return canvas.written_out(row.tokens[: is_drawn.argmin()].tolist())

    def has_stop_string(self, count: int | None = None) -> bool:
        """Whether the response has one so far, or within the sample's first `count` tokens."""
        response = self._written_out(count)[1] if self.stop else ""
        return any(stop in response for stop in self.stop)

    def _stop_string_end(self) -> int | None:
        """How many tokens the sample has, up to the one that completes its first stop string."""
        if not self.has_stop_string():
            return None
        return bisect_left(range(len(self.row.tokens)), True, key=self.has_stop_string)

    def finish(self) -> tuple[Row, str, int | None]:
        """The tokens of the whole sample, why it ended, and the stop token that it ended at, if it did at one."""
        row, _ = self.result()
        if count := self._stop_string_end():
            return Row(row.tokens[:count], row.free[:count]), "stop", None
        if (end := self._end()) is not None:
            return row, "stop", int(self.row.tokens[end])
        return row, "length" if self._is_cut_off() else "stop", None

    def _is_cut_off(self) -> bool:
        return not self.canvas.has_gaps

    def result(self) -> tuple[Row, Canvas]:
        end = self._end()
        return Row(self.row.tokens[:end], self.row.free[:end]), self.canvas

    def _end(self) -> int | None:
        return end_of(self.row, self.ends)


class ResizingDraft(Draft):
    """One row, which grows and shrinks. Each gap ends with a blank, which marks it as open."""

    is_started = ran_out_of_room = False

    def next_row(self) -> Row | None:
        """Given text at the end is told that the document ends there."""
        if self.is_started:
            return None
        self.is_started = True
        self.ending = [] if self.row.free[-1] else self.layout.eos
        return Row(
            np.concatenate([self.head, self.row.tokens, self.ending]).astype(np.int64),
            np.pad(self.row.free, (len(self.head), len(self.ending))),
        )

    def take(self, row: Row) -> None:
        part = slice(len(self.head), len(row.tokens) - len(self.ending))
        self.row = Row(row.tokens[part].copy(), row.free[part].copy())
        self.ran_out_of_room |= len(self.row.tokens) == len(self.canvas.row.tokens)

    def become(self, other: Draft) -> None:
        assert isinstance(other, ResizingDraft)
        self.row, self.ran_out_of_room = other.row, other.ran_out_of_room

    def _is_cut_off(self) -> bool:
        return self.ran_out_of_room

    def result(self) -> tuple[Row, Canvas]:
        is_mark = self.row.free & (self.row.tokens == self.layout.blank)
        sizes, place = [], 0
        for given, _ in self.canvas.sizes:
            place += given
            has_gap = place < len(is_mark) and self.row.free[place]
            sizes.append((given, int(is_mark[place:].argmax()) if has_gap else 0))
            place += sizes[-1][1] + has_gap
        return Row(self.row.tokens[~is_mark], self.row.free[~is_mark]), replace(self.canvas, sizes=sizes)
