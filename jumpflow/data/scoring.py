"""Rows for evaluation: every token of a store exactly once, in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..flow import Sequences
from .layout import Layout, collate
from .store import Store

# A run of a store's tokens that is scored in one row, and its document (−1 if the row packs several).
SPAN = np.dtype([("document", "<i8"), ("start", "<i8"), ("end", "<i8")])


@dataclass(frozen=True)
class ScoredRows:
    store: Store
    layout: Layout
    spans: np.ndarray
    total: int
    """The tokens that are scored when no row is left out."""
    fill: bool = True
    """Score the EOS that fills a document's row. Without it a text is scored as the start of a document."""

    @classmethod
    def of(cls, store: Store, layout: Layout) -> "ScoredRows":
        """Rows as in training, but that the last one may be short, and that a long document takes several."""
        if layout.rows == "document" or store.summary["prompted"] or store.labels:
            return cls.by_document(store, layout)
        spans = np.full(math.ceil(len(store.tokens) / layout.width), -1, SPAN)
        spans["start"] = np.arange(len(spans)) * layout.width
        spans["end"] = np.minimum(spans["start"] + layout.width, len(store.tokens))
        return cls(store, layout, spans, len(store.tokens))

    @classmethod
    def by_document(cls, store: Store, layout: Layout, ends: bool = True) -> "ScoredRows":
        """No row holds two documents. Without `ends`, the EOS that ends each is not scored."""
        spans = []
        for index, end in enumerate(store.documents["end"].tolist()):
            prompt, text, _ = store.document(index)
            start, end = end - len(text), end - (0 if ends else len(layout.eos))
            room = layout.width - len(layout.cropped_prompt(prompt, end - start))
            if layout.rows == "document" and ends and end - start == room + 1:
                end -= 1  # a text that fills its row exactly has no EOS, in training either
            spans += [(index, first, min(first + room, end)) for first in range(start, end, room)]
        return cls(store, layout, np.array(spans, SPAN), sum(end - start for _, start, end in spans), fill=ends)

    @property
    def counts(self) -> np.ndarray:
        """The tokens of text that each row scores. The fill is scored too, but not counted."""
        return self.spans["end"] - self.spans["start"]

    def thinned(self, tokens: int | None) -> "ScoredRows":
        """Evenly spaced rows that hold about this many tokens, or that many positions if rows are filled."""
        keep = len(self) if tokens is None else min(len(self), math.ceil(tokens / self.layout.length))
        return replace(self, spans=self.spans[np.arange(keep) * len(self) // keep])

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: Sequence[int]) -> Sequences:
        built = []
        for document, start, end in self.spans[list(rows)].tolist():
            text = self.store.tokens[start:end]
            prompt, _, label = self.store.document(document) if document >= 0 else (text[:0], None, None)
            built.append(
                self.layout.row(
                    text, prompt[max(0, len(prompt) - self.layout.width + len(text)) :], label, fill=self.fill
                )
            )
        return collate(built)
