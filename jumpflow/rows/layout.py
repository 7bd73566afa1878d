"""How text is laid out in a row. Training, evaluation and sampling all go through here, so they agree.

    packed      text EOS text EOS te        documents joined, and cut anywhere
    wrapped     BOS xt EOS text EOS         the same, between two tokens that frame the row
    document    [label] [prompt EOS] text EOS EOS EOS

A document's row is filled with EOS, and the fill is noised and scored like any token: that is how a model learns where
texts end. Padding is another thing. It only evens out the rows of a batch, and is neither seen nor scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..data.labels import known_as
from ..errors import UserError
from ..flow import Sequences
from ..tokens.tokenizers import Ids, Tokenizer


@dataclass(frozen=True)
class Row:
    tokens: np.ndarray
    free: np.ndarray

    @classmethod
    def join(cls, *parts: tuple[Ids, bool]) -> "Row":
        """A row from runs of ids, each with whether it is free."""
        tokens = np.concatenate([np.asarray(ids, np.int64) for ids, _ in parts])
        return cls(tokens, np.repeat([free for _, free in parts], [len(ids) for ids, _ in parts]))


def collate(rows: Sequence[Row]) -> Sequences:
    lengths = np.array([len(row.tokens) for row in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    tokens, free = np.zeros(present.shape, np.int64), np.zeros_like(present)
    tokens[present] = np.concatenate([row.tokens for row in rows])
    free[present] = np.concatenate([row.free for row in rows])
    return Sequences(
        torch.from_numpy(tokens), torch.from_numpy(free), None if present.all() else torch.from_numpy(present)
    )


@dataclass(frozen=True)
class Layout:
    rows: str
    length: int
    tokenizer: Tokenizer
    labels: Sequence[str] = ()
    score_frame: bool = False
    """The BOS and EOS of a wrapped row are free too. In sampling they are always given."""

    @property
    def blank(self) -> int:
        """The id of a dropped condition. It is also the mask."""
        return self.tokenizer.vocab_size

    @property
    def eos(self) -> list[int]:
        return [] if self.tokenizer.eos is None else [self.tokenizer.eos]

    @property
    def width(self) -> int:
        """Room for text in a row."""
        return self.length - len(self.head(None)) - len(self.tail)

    def head(self, label: str | None) -> list[int]:
        label = None if label is None else known_as(label, self.labels)
        if label is not None and label not in self.labels:
            known = f"It knows {', '.join(self.labels[:50])}." if self.labels else "It was trained without labels."
            raise UserError(f"The model has no label {label!r}. {known}")
        if self.labels:
            return [self.blank if label is None else self.blank + 1 + self.labels.index(label)]
        return [self.tokenizer.bos] if self.rows == "wrapped" and self.tokenizer.bos is not None else []

    @property
    def tail(self) -> list[int]:
        return self.eos if self.rows == "wrapped" else []

    def row(self, text: Ids, prompt: Ids = (), label: str | None = None, *, fill: bool = True) -> Row:
        """`text` is free, and `prompt` given. The two must fit in `width`."""
        spare = self.width - len(prompt) - len(text) if self.rows == "document" and fill else 0
        return Row.join(
            (self.head(label), self.score_frame),
            (prompt, False),
            (text, True),
            (self.eos * spare, True),
            (self.tail, self.score_frame),
        )

    def cropped_prompt(self, prompt: np.ndarray, text_length: int) -> np.ndarray:
        """If the two do not fit, the prompt loses its start, but keeps at least half of the row."""
        keep = min(len(prompt), max(self.width - text_length, self.width // 2))
        return prompt[len(prompt) - keep :]
