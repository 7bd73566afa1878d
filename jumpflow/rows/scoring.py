"""Rows for evaluation: every token of a store exactly once, in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import UserError
from ..flow import Sequences
from ..tokens.store import Store
from .layout import Layout, collate
from .order import keyed_hash

# A run of a store's tokens that is scored in one row, and its document (−1 if the row packs several).
SPAN = np.dtype([("document", "<i8"), ("start", "<i8"), ("end", "<i8")])


def evenly(size: int, most: int | None) -> np.ndarray:
    """Evenly spaced numbers below `size`: `most` of them, or all."""
    count = min(size, most or size)
    return np.arange(count) * size // max(1, count)


@dataclass(frozen=True)
class ScoredRows:
    store: Store
    layout: Layout
    spans: np.ndarray
    bytes_per_token: float
    """The mean over the text that the rows were taken from; 0 for data that came as ids."""
    fill: bool = True
    """Score the EOS that fills a document's row. Without it a text is scored as the start of a document."""

    @classmethod
    def of(cls, store: Store, layout: Layout, tokens: int | None = None) -> "ScoredRows":
        """Rows as in training, but that the last one may be short, and that a long document takes several.

        With `tokens`, only evenly spaced rows are kept, which have about that many positions.
        """
        most = math.ceil(tokens / layout.length) if tokens else None
        if layout.rows == "document" or store.summary["prompted"] or store.labels:
            ends = layout.rows == "document"  # only such a model has learned where a response ends
            rows = cls.by_document(store, layout, ends, documents=evenly(len(store.documents), most))
            return replace(rows, spans=rows.spans[evenly(len(rows), most)])
        starts = evenly(math.ceil(len(store.tokens) / layout.width), most) * layout.width
        spans = np.full(len(starts), -1, SPAN)
        spans["start"], spans["end"] = starts, np.minimum(starts + layout.width, len(store.tokens))
        text_bytes = 0 if store.summary.get("lossy") else store.summary["bytes"]
        return cls(store, layout, spans, text_bytes / len(store.tokens))

    @classmethod
    def by_document(
        cls, store: Store, layout: Layout, ends: bool = True, documents: np.ndarray | None = None
    ) -> "ScoredRows":
        """No row holds two documents. Without `ends`, the EOS that ends each is not scored."""
        if layout.resizes and not ends:
            raise UserError("A model that draws a text's length scores whole texts only, and not how one starts.")
        layout = layout.of(store)
        layout.check_pairs_fit(store)
        chosen = np.arange(len(store.documents)) if documents is None else documents
        spans = []
        for index, end in zip(chosen.tolist(), store.documents["end"][chosen].tolist(), strict=True):
            prompt, text, _ = store.document(index)
            start, end = end - len(text), end - (0 if ends else len(layout.eos))
            own = layout.holding(len(prompt) + end - start)
            room = own.width - len(own.cropped_prompt(prompt, end - start))
            if layout.rows == "document" and ends and layout.eos and end - start == room + 1:
                end -= 1  # a text that fills its row exactly has no EOS, in training either
            spans += [(index, first, min(first + room, end)) for first in range(start, end, room)]
        ratio = int(store.text_bytes(chosen).sum()) / max(1, sum(end - start for _, start, end in spans))
        return cls(store, layout, np.array(spans, SPAN), ratio, fill=ends)

    @property
    def counts(self) -> np.ndarray:
        """The tokens of text that each row scores. The fill is scored too, but not counted."""
        return self.spans["end"] - self.spans["start"]

    @property
    def frame_tokens(self) -> int:
        """The BOS and EOS around all the rows, if they are scored. They count as tokens, and have no bytes."""
        return len(self) * (self.layout.length - self.layout.width) if self.layout.score_frame else 0

    @property
    def longest(self) -> int:
        """About how many positions the longest row has."""
        given = self.store.documents["given"][self.spans["document"]]
        return min(self.layout.widest.length, int((given + self.counts).max(initial=0)))

    def seeds(self) -> list[int]:
        """A number for each row that its contents alone decide."""
        rows = (self[[number]] for number in range(len(self)))
        return [keyed_hash(*row.tokens[0].tolist(), int(row.free.sum())) for row in rows]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: Sequence[int]) -> Sequences:
        built = []
        for document, start, end in self.spans[list(rows)].tolist():
            text = self.store.tokens[start:end]
            prompt, _, label = self.store.document(document) if document >= 0 else (text[:0], None, None)
            if len(prompt):  # a later part of a long response is given what directly precedes it
                prompt = self.store.tokens[self.store.document_start(document) : start]
            layout = self.layout.holding(len(prompt) + len(text))
            too_many = max(0, len(prompt) + len(text) - layout.width)
            built.append(layout.row(text, prompt[too_many:] if len(prompt) else layout.opening, label, fill=self.fill))
        return collate(built)
