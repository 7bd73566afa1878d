"""Sampling from an edit flow, whose sequences grow and shrink. Each gap ends with a blank, which marks it as open."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

from ..batches.edits import EditLayout
from ..config.fields import listed
from ..config.inference import SampleOptions
from ..errors import UserError
from ..flow.paths.edit import EditedSequence
from ..flow.sequences import TokenSequence
from ..parts.model import Model
from ..tokens.prompt_format import PromptFormat
from .canvas import Canvas, given_by, sample_length
from .partial import PartialSample
from .prompts import Prompt


@dataclass(frozen=True)
class PartialEdit(PartialSample):
    """An edit flow's unfinished sample. It has one window, which is the whole sequence."""

    @classmethod
    def of(
        cls, prompt: Prompt, prompt_format: PromptFormat, model: Model, options: SampleOptions, ends: list[int]
    ) -> Self:
        data, canvas = model.config.data, _canvas(prompt, prompt_format, cast(EditLayout, model.layout), options)
        first, *others = (given for given, _ in canvas.sizes)
        # With masks, any revealed token stands for given text. Here the network must have been trained with some.
        if any(others) and not data.span_rate:
            raise UserError("This model was trained with data.span_rate=0, so it takes no text after a gap.")
        if first and not (data.prefix_rate or data.span_rate or data.paired):
            raise UserError("This model was trained with data.prefix_rate=0, so it takes no prompt.")
        return cls(prompt, canvas, (), listed(options.stop), None, canvas.sequence)

    @classmethod
    def stop_tokens(cls, model: Model, options: SampleOptions, is_response: bool) -> list[int]:
        """There are none, since the flow draws no EOS."""
        if options.stop_at_eos is False:
            raise UserError("This model chooses where a text ends, so stop_at_eos cannot be turned off.")
        return []

    @property
    def never_drawn(self) -> list[int]:
        return self.canvas.layout.eos

    @property
    def _ending(self) -> list[int]:
        """Given text at the end is told that the document ends there."""
        return [] if self.canvas.sequence.free[-1] else self.canvas.layout.eos

    def next_window(self) -> tuple[Self, TokenSequence] | None:
        if self.window:
            return None
        sequence = TokenSequence.join((self.head, False), (self.sequence.tokens, False), (self._ending, False))
        sequence.free[len(self.head) :][: len(self.sequence)] = self.sequence.free
        return replace(self, window=range(len(self.sequence))), self.conditioned(sequence)

    def with_window(self, drawn: TokenSequence) -> Self:
        own = slice(len(self.head), len(drawn) - len(self._ending))
        return replace(self, sequence=replace(drawn, tokens=drawn.tokens[own].copy(), free=drawn.free[own]))

    def check_drawn(self, start: TokenSequence, drawn: TokenSequence, banned: tuple[int, ...], sampler: str) -> None:
        """Only the flow's own step writes to the sequence."""

    def is_cut_off(self) -> bool:
        return cast(EditedSequence, self.sequence).has_been_full

    def result(self) -> tuple[TokenSequence, Canvas]:
        tokens, free = self.sequence.tokens, self.sequence.free
        is_mark = free & (tokens == self.canvas.layout.blank)
        sizes, place = [], 0
        for given, _ in self.canvas.sizes:
            place += given
            has_gap = place < len(is_mark) and free[place]
            sizes.append((given, int(is_mark[place:].argmax()) if has_gap else 0))
            place += sizes[-1][1] + has_gap
        return TokenSequence(tokens[~is_mark], free[~is_mark]), replace(self.canvas, sizes=sizes)


def _canvas(prompt: Prompt, prompt_format: PromptFormat, layout: EditLayout, options: SampleOptions) -> Canvas:
    """Each gap has a blank for its mark, and the first also one for each token to come.

    A source is in it at the start.
    """
    has_source = layout.has_source
    texts, given, typed_gaps, own_layout, shown = given_by(
        prompt, prompt_format, layout, options, partial(_gap_size, has_source)
    )
    source = given[0][:-1] if has_source else []
    length = sample_length(0 if has_source else len(given[0]), own_layout, options, stops=False)
    taken = len(source) if has_source else sum(map(len, given))
    if taken >= length:
        raise UserError(
            f"The prompt {shown} has {taken:,} tokens, and leaves nothing to draw in a length of {length:,}. "
            "Shorten it, or set a larger length."
        )
    gaps = [[layout.blank]] * (len(given) - 1) + [[] if typed_gaps else [layout.blank]]
    gaps[0] = source + gaps[0] + [layout.blank] * (length - taken)
    for number in range(1, len(given) - 1):
        if not given[number]:  # two gaps that touch are one
            gaps[number] = []
    pairs = list(zip(given, gaps, strict=True))
    sequence = TokenSequence.join(*(part for ids, gap in pairs for part in ((ids, False), (gap, True))))
    return Canvas(sequence, texts, [(len(ids), len(gap)) for ids, gap in pairs], bool(typed_gaps), own_layout)


def _gap_size(has_source: bool, size: str) -> int:
    if has_source:
        raise UserError("This model edits its whole prompt, and takes no gap in it.")
    if size != "?":
        raise UserError("This model chooses the length of a gap itself. Write <mask:?>.")
    return 0
