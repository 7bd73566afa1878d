"""A sample while it is drawn: the sequences that the network gets, and how they make up the whole.

That is one sequence, or a sliding window where the canvas is longer than the model takes.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..conditions.condition import shown, track_length
from ..config.fields import listed
from ..config.inference import SampleOptions
from ..errors import UserError
from ..flow.sequences import TokenSequence
from ..flow.steering.reweighting import LogFactors
from ..parts.model import Model
from ..tokens.prompt_format import PromptFormat
from .canvas import Canvas, canvas
from .prompts import Prompt
from .samples import Sample


@dataclass(frozen=True)
class PartialSample:
    """A sample that is being drawn. It ends at the first of the tokens `ends`, or of the strings `stop`.

    It never changes, so particles can share it.
    """

    prompt: Prompt
    canvas: Canvas
    ends: Sequence[int]
    stop: Sequence[str]
    block_size: int | None
    sequence: TokenSequence
    """The canvas, as far as it is drawn."""
    window: range = range(0)
    """The part of the canvas that the network has."""
    drawn_before: int = 0
    """Where the window before ended."""

    @classmethod
    def of(
        cls, prompt: Prompt, prompt_format: PromptFormat, model: Model, options: SampleOptions, ends: list[int]
    ) -> Self:
        """The sample as it is before anything is drawn."""
        own = canvas(prompt, prompt_format, model.layout, options, stops=bool(ends), is_paired=model.config.data.paired)
        return cls(prompt, own, ends, listed(options.stop), model.path.block_size, own.sequence)

    @classmethod
    def stop_tokens(cls, model: Model, options: SampleOptions, is_response: bool) -> list[int]:
        """By default, all but running text stops at an EOS. A match of `regex` does, whatever `stop_at_eos` says."""
        layout, stops = model.layout, options.stop_at_eos
        if stops is None:
            stops = bool(layout.eos) and (layout.rows == "document" or is_response)
        if stops and not layout.eos:
            raise UserError("stop_at_eos needs an EOS, and this model was trained without data.eos_id.")
        return layout.stop_tokens if stops or options.regex is not None else []

    @property
    def never_drawn(self) -> list[int]:
        """A gap holds no EOS."""
        return self.canvas.layout.eos if self.canvas.has_gaps else []

    @property
    def head(self) -> list[int]:
        return self.canvas.layout.head(self.prompt.label)

    def seeded(self, key: Sequence[int]) -> Self:
        """The sample that has this key among all that are drawn. Only a record's decoding needs random numbers."""
        return self

    def log_factors(self) -> list[LogFactors]:
        """What the sample itself asks of the draws."""
        return []

    def conditioned(self, window: TokenSequence, start: int = 0) -> TokenSequence:
        """A window that begins at `start` of the canvas, with the prompt's conditions."""
        return self.canvas.layout.conditioned(window, self.prompt.conditions, self.canvas.track_start, start)

    def next_window(self) -> tuple[Self, TokenSequence] | None:
        """The sample at its next window, and the sequence to draw there. A window is given half of the one before."""
        layout, head, done, size = self.canvas.layout, self.head, self.window.stop, len(self.sequence)
        if done >= size or (done and self.has_ended()):
            return None
        start = max(0, min(done - layout.width // 2, size - layout.width))
        stop = min(start + layout.width, size)
        spare = layout.width - (stop - start)
        if self.block_size:  # the last block is drawn whole, as in training, and then cut
            surplus = min(spare, -(len(head) + stop - start) % self.block_size)
            ending = layout.tail if surplus == spare else []
        else:  # a document that is shorter than its sequence is told that it ends there
            surplus, ending = 0, layout.eos * spare if layout.rows == "document" else layout.tail
        own = self.sequence.tokens[start:stop]
        sequence = TokenSequence.join((head, False), (own, False), ([layout.blank] * surplus, True), (ending, False))
        sequence.free[len(head) + done - start : len(head) + stop - start] = self.sequence.free[done:stop]
        return replace(self, window=range(start, stop), drawn_before=done), self.conditioned(sequence, start)

    def with_window(self, drawn: TokenSequence) -> Self:
        """The sample with its window as the engine has it now."""
        return self.with_tokens(drawn.tokens)

    def with_tokens(self, tokens: np.ndarray) -> Self:
        own, whole = tokens[len(self.head) :][: len(self.window)], self.sequence.tokens.copy()
        whole[self.window.start : self.window.start + len(own)] = own
        return replace(self, sequence=TokenSequence(whole, self.sequence.free))

    def ends_with(self, tokens: np.ndarray) -> bool:
        """Whether the sample is complete, if these are the first tokens of its window."""
        return self.with_tokens(tokens).has_ended()

    def has_ended(self) -> bool:
        return self._end() is not None or self._has_stop_string()

    def written_out(self) -> tuple[str, str]:
        """The whole text and the response, as far as they are drawn, and up to any stop string."""
        text, response = self._written_out(self._stop_string_end())
        kept = min((response.find(stop) for stop in self.stop if stop in response), default=len(response))
        return text[: len(text) - len(response) + kept], response[:kept]

    def as_sample(self) -> Sample:
        """The sample's text and what it was drawn for, without its tokens."""
        prompt, (text, response) = self.prompt, self.written_out()
        drawn_for = {"prompt": prompt.text, "label": prompt.label, "given": prompt.given}
        return Sample(text, [], response=response, value=text, conditions=shown(prompt.conditions), **drawn_for)

    def finished(self) -> tuple[TokenSequence, str, int | None]:
        """The tokens of the whole sample, why it ended, and the stop token that it ended at, if it did at one."""
        sequence, _ = self.result()
        if count := self._stop_string_end():
            return TokenSequence(sequence.tokens[:count], sequence.free[:count]), "stop", None
        if (end := self._end()) is not None:
            return sequence, "stop", int(self.sequence.tokens[end])
        return sequence, "length" if self.is_cut_off() else "stop", None

    def is_cut_off(self) -> bool:
        """Whether it is, if it has met no stop token and no stop string."""
        return not self.canvas.has_gaps

    def result(self) -> tuple[TokenSequence, Canvas]:
        end = self._end()
        return TokenSequence(self.sequence.tokens[:end], self.sequence.free[:end]), self.canvas

    def check_order(self, is_causal: bool) -> None:
        """A block is drawn before the later ones exist, so it cannot be given their text."""
        gap, given = np.flatnonzero(self.sequence.free)[0], np.flatnonzero(~self.sequence.free).max(initial=0)
        if not self.block_size or given < gap:
            return
        if is_causal and given > gap:
            raise UserError("This sampler draws from left to right, so it takes no text after a gap. Set sampler=flow.")
        at_gap = self
        while gap >= at_gap.window.stop and (following := at_gap.next_window()):
            at_gap = following[0]
        first, last = ((len(self.head) + place - at_gap.window.start) // self.block_size for place in (gap, given))
        if given >= at_gap.window.stop or last > first:
            raise UserError(
                f"This model draws {self.block_size}-token blocks from left to right, so a gap cannot be given text in "
                "a later block. End the prompt at its first gap, or use a model without flow.block_size."
            )

    def for_training(self, tokens: Sequence[int], generated: Sequence[int]) -> TokenSequence:
        """A finished sample of this prompt as training would have it. `generated` includes its stop token."""
        sequence, layout = self.canvas.sequence, self.canvas.layout
        has_a_track = track_length(layout.conditions, self.prompt.conditions) and len(self.canvas.sizes) == 1
        if len(sequence) > layout.width or (self.canvas.has_gaps and not has_a_track):
            raise UserError(f"To be learned from, a sample has no gaps, and a length of at most {layout.width:,}.")
        return self.conditioned(layout.sequence(generated, sequence.tokens[~sequence.free], self.prompt.label))

    def check_drawn(self, start: TokenSequence, drawn: TokenSequence, banned: tuple[int, ...], sampler: str) -> None:
        """A user's sampler may have written anything."""
        free = start.free[: len(drawn)]
        tokens = drawn.tokens[free]
        if left := int(((tokens < 0) | (tokens >= self.canvas.layout.blank)).sum()):
            raise UserError(f"sampler={sampler} ended with {left} position(s) masked, or at an id that is no token.")
        if banned and len(found := np.intersect1d(np.setdiff1d(tokens, self.ends), banned)):
            raise UserError(f"sampler={sampler} wrote the banned token {found[0]}, without having drawn it.")
        if (drawn.tokens != start.tokens[: len(drawn)])[~free].any():
            raise UserError(f"sampler={sampler} changed a given token. It may write at chain.free only.")

    def _written_out(self, count: int | None = None) -> tuple[str, str]:
        sequence, canvas = self.result()
        is_drawn = np.append(sequence.tokens[:count] < canvas.layout.blank, False)
        return canvas.written_out(sequence.tokens[: is_drawn.argmin()].tolist())

    def _has_stop_string(self, count: int | None = None) -> bool:
        """Whether the response has one so far, or within the sample's first `count` tokens."""
        response = self._written_out(count)[1] if self.stop else ""
        return any(stop in response for stop in self.stop)

    def _stop_string_end(self) -> int | None:
        """How many tokens the sample has, up to the one that completes its first stop string."""
        if not self._has_stop_string():
            return None
        return bisect_left(range(len(self.sequence)), True, key=self._has_stop_string)

    def _end(self) -> int | None:
        """Where the first of `ends` after the last given token is, if there is one."""
        if not self.ends:
            return None
        after = np.flatnonzero(~self.sequence.free).max(initial=-1) + 1
        places = (self.sequence.tokens[after:, None] == self.ends).nonzero()[0]
        return int(after + places[0]) if len(places) else None
