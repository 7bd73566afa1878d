"""Sampling records: a partial record becomes one sequence, and what is drawn there becomes a record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from ..batches.records import RecordLayout
from ..conditions.condition import track_length
from ..config.inference import SampleOptions
from ..data.files import suffix_of
from ..errors import UserError, blamed
from ..flow.sequences import TokenSequence
from ..flow.steering.reweighting import LogFactors, without_zero
from ..parts.model import Model
from ..structures import Structure
from ..structures.pictures import PICTURES, picture
from ..structures.structure import GENERATE, GENERATE_PRESENT, checked
from ..system.atomic import write_bytes
from ..tokens.prompt_format import PromptFormat
from .canvas import Canvas
from .partial import PartialSample
from .prompts import Prompt
from .samples import Sample


@dataclass(frozen=True)
class PartialRecord(PartialSample):
    """A record that is being drawn. It has one window, which is the whole sequence."""

    must_be_present: np.ndarray | None = None
    key: Sequence[int] = ()
    """It seeds what decoding draws, such as a number within its bin. So a reward sees the very record that results."""

    @classmethod
    def of(
        cls, prompt: Prompt, prompt_format: PromptFormat, model: Model, options: SampleOptions, ends: list[int]
    ) -> Self:
        layout = cast(RecordLayout, model.layout)
        structure, tokens = layout.structure, np.full(layout.width, GENERATE)
        if prompt.given is None and options.given:
            typed = options.given
            prompt = replace(prompt, given=structure.from_text(typed) if isinstance(typed, str) else typed)
        if prompt.given is not None:
            with blamed(prompt.where or "In given"):
                tokens = checked(structure.encode_partial(prompt.given), structure)
                prompt = replace(prompt, text=structure.text(prompt.given))
        with blamed(prompt.where or "In conditions"):
            if positions := track_length(layout.conditions, prompt.conditions):
                tokens = structure.of_length(tokens, positions)
        sequence = TokenSequence(np.where(tokens < 0, layout.blank, tokens), tokens < 0)
        present = tokens == GENERATE_PRESENT
        canvas = Canvas(sequence, (), (), False, layout)
        return cls(prompt, canvas, (), (), None, sequence, must_be_present=present if present.any() else None)

    @classmethod
    def stop_tokens(cls, model: Model, options: SampleOptions, is_response: bool) -> list[int]:
        return []

    @property
    def layout(self) -> RecordLayout:
        return cast(RecordLayout, self.canvas.layout)

    def seeded(self, key: Sequence[int]) -> Self:
        return replace(self, key=key)

    def log_factors(self) -> list[LogFactors]:
        if self.must_be_present is None:
            return []
        return [without_zero(np.append(np.zeros(len(self.head), bool), self.must_be_present))]

    def next_window(self) -> tuple[Self, TokenSequence] | None:
        if self.window:
            return None
        sequence = self.layout.of_tokens(self.sequence.tokens, self.sequence.free, self.prompt.label)
        return replace(self, window=range(len(self.sequence))), self.conditioned(sequence)

    @cached_property
    def value(self) -> Any:
        structure, given = self.layout.structure, self.prompt.given
        record = structure.decode(self.sequence.tokens, np.random.default_rng([*self.key, 1]))
        return record if given is None else structure.with_given(record, given)

    def written_out(self) -> tuple[str, str]:
        text = self.layout.structure.text(self.value)
        return text, text

    def as_sample(self) -> Sample:
        return replace(super().as_sample(), value=self.value)

    def finished(self) -> tuple[TokenSequence, str, int | None]:
        return self.sequence, "stop", None

    def check_order(self, is_causal: bool) -> None:
        """Any position may be given."""

    def check_drawn(self, start: TokenSequence, drawn: TokenSequence, banned: tuple[int, ...], sampler: str) -> None:
        super().check_drawn(start, drawn, banned, sampler)
        structure = self.layout.structure
        if (drawn.tokens[len(self.head) :] >= np.asarray(structure.sizes)[structure.fields])[self.sequence.free].any():
            raise UserError(f"sampler={sampler} wrote a token that its position's field does not have.")

    def for_training(self, tokens: Sequence[int], generated: Sequence[int]) -> TokenSequence:
        return self.conditioned(self.layout.of_tokens(np.array(tokens), self.sequence.free, self.prompt.label))


class RecordFile:
    """A file of records, in the format of its suffix. It is written whole, once all of them are drawn."""

    def __init__(self, name: str, structure: Structure, count: int) -> None:
        self.path, self.structure, self.count = Path(name).expanduser(), structure, count
        self.suffix = suffix_of(self.path) or ".jsonl"
        self.records: list[Any] = []
        if self.suffix not in (*structure.suffixes, *PICTURES):
            raise UserError(f"output={name} must end in one of {', '.join((*structure.suffixes, *PICTURES))}.")

    def write(self, number: int, sample: Sample) -> None:
        self.records.append(sample.value)
        if number == 1:  # what cannot be written is rejected before the others are waited for
            self._contents()

    def _contents(self) -> bytes:
        if self.suffix not in PICTURES:
            return self.structure.write(self.records, self.suffix)
        if not (contents := picture(self.structure, self.records, (), self.suffix)):
            raise UserError("This structure has no method draw, and so gives no picture.")
        return contents

    def close(self) -> None:
        """A job that has failed spares an earlier file, which may be the very one that it was to fill."""
        if len(self.records) == self.count:
            write_bytes(self.path, self._contents())
