"""How text is laid out in a row. Training, evaluation and sampling all go through here, so they agree.

    packed      text EOS text EOS te        documents joined, and cut anywhere
    wrapped     BOS xt EOS text EOS         the same, between two tokens that frame the row
    document    [label] [prompt] text EOS EOS EOS

A document's row is filled with EOS, and the fill is noised and scored like any token: that is how a model learns where
texts end. Padding is another thing. It only evens out the rows of a batch, and is neither seen nor scored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.labels import known_as
from ..errors import UserError
from ..flow import Sequences
from ..flow.rows import padded
from ..tokens.chat import chat_of, has_template
from ..tokens.store import Store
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
    return padded([(row.tokens, row.free) for row in rows])


@dataclass(frozen=True)
class Layout:
    rows: str
    length: int
    tokenizer: Tokenizer
    labels: Sequence[str] = ()
    score_frame: bool = False
    """The BOS and EOS of a wrapped row are free too. In sampling they are always given."""
    resizes: bool = False
    """The path draws a text's length, so a document needs no fill."""
    has_source: bool = False
    """The prompt is what the path starts from. So it stands twice: given, and free before the text."""
    fill_to: int | None = None
    """A block size, if the fill stops where its block does."""
    starts_texts: bool = False
    """Every row starts with the BOS, as in a model's pretraining."""
    starts_chats: bool = False
    """So does a row that holds a conversation. Some chat templates have no BOS."""
    declared_stops: Sequence[int] = ()
    """The tokens that a pretrained model's own configs end a text with."""
    context: int = 0
    """How far a row may grow beyond `length` outside of training: a pretrained decoder's context."""
    in_windows: bool = False
    """The model was trained on parts of documents that are longer than a row, so a sample may be longer too."""
    opening: Sequence[int] = ()
    """What stands in for a missing prompt, if the model has never learned to predict a first token."""

    @property
    def in_chat(self) -> "Layout":
        return replace(self, starts_texts=self.starts_chats)

    def of(self, store: Store) -> "Layout":
        return self.in_chat if store.summary.get("chat") else self

    @property
    def widest(self) -> "Layout":
        return replace(self, length=self.context) if self.context > self.length else self

    def holding(self, tokens: int) -> "Layout":
        """With rows that have grown to hold so many tokens, as far as the `context` allows."""
        if tokens <= self.width or self.context <= self.length:
            return self
        length = self.length + tokens - self.width
        return replace(self, length=min(self.context, length + -length % (self.fill_to or 1)))

    @property
    def holds_whole_documents(self) -> bool:
        return self.rows == "document" and (self.resizes or not self.in_windows)

    @property
    def stop_tokens(self) -> list[int]:
        """All that end a response. The EOS comes last."""
        closing = [chat_of(self.tokenizer).end_of_turn] if has_template(self.tokenizer) else []
        return sorted({*closing, *self.declared_stops} - set(self.eos)) + self.eos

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
        has_bos = self.rows == "wrapped" or self.starts_texts
        return [self.tokenizer.bos] if has_bos and self.tokenizer.bos is not None else []

    @property
    def tail(self) -> list[int]:
        return self.eos if self.rows == "wrapped" else []

    def row(self, text: Ids, prompt: Ids = (), label: str | None = None, *, fill: bool = True) -> Row:
        """`text` is free, and `prompt` given. The two must fit in `width`."""
        if self.starts_texts and list(prompt[:1]) == self.head(None):  # a chat template has its own
            prompt = prompt[1:]
        spare = self.width - len(prompt) - len(text) if self.rows == "document" and fill and not self.resizes else 0
        if self.fill_to:
            has_ended = len(text) > 0 and text[-1] in self.stop_tokens
            spare = min(spare, -(len(self.head(label)) + len(prompt) + len(text)) % self.fill_to) * has_ended
        return Row.join(
            (self.head(label), self.score_frame),
            (prompt, False),
            (prompt if self.has_source else (), True),
            (text, True),
            (self.eos * spare, True),
            (self.tail, self.score_frame),
        )

    def mean_length(self, stores: Sequence[Store]) -> int:
        """The positions in a row of these documents, on average. It is below `length` if the fill stops at a block."""
        if not self.fill_to or self.rows != "document":
            return self.length
        return min(self.length, math.ceil(sum(len(s.tokens) for s in stores) / sum(len(s.documents) for s in stores)))

    def check_pairs_fit(self, store: Store) -> None:
        """A source and a target that were cropped would no longer belong together."""
        if self.has_source and (longest := store.summary["longest"]) > self.width:
            raise UserError(
                f"A source and its target take up to {longest:,} tokens, and a row has room for {self.width:,}. "
                f"Raise model.length, or set data.max_length={self.width - 1} to leave the longer ones out."
            )

    def kept_of_prompt(self, prompt_length: Any, text_length: Any) -> Any:
        """If the two do not fit, the prompt loses its start, but keeps at least half of the row. Arrays work too."""
        return np.minimum(prompt_length, np.maximum(self.width - text_length, self.width // 2))

    def cropped_prompt(self, prompt: np.ndarray, text_length: int) -> np.ndarray:
        return prompt[len(prompt) - self.kept_of_prompt(len(prompt), text_length) :]
