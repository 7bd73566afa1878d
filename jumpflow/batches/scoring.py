"""Sequences for evaluation: every token of a store exactly once, in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..flow import Sequences
from ..tokens.store import Store
from .examples import keyed_hash
from .layout import Layout

# A run of a store's tokens that is scored in one sequence, and its document (−1 if the sequence packs several).
SPAN = np.dtype([("document", "<i8"), ("start", "<i8"), ("end", "<i8")])


def evenly(size: int, most: int | None) -> np.ndarray:
    """Evenly spaced numbers below `size`: `most` of them, or all."""
    count = min(size, most or size)
    return np.arange(count) * size // max(1, count)


@dataclass(frozen=True)
class ScoredSequences:
    store: Store
    layout: Layout
    spans: np.ndarray
    bytes_per_token: float
    """The mean over the text that the sequences were taken from; 0 for data that came as ids."""
    pad_with_eos: bool = True
    """Score the EOS that fills a document's sequence. Without it a text is scored as the start of a document."""

    @classmethod
    def of(cls, store: Store, layout: Layout, tokens: int | None = None) -> "ScoredSequences":
        """Sequences as in training, but that the last one may be short, and that a long document takes several.

        With `tokens`, only evenly spaced sequences are kept, which have about that many positions.
        """
        most = math.ceil(tokens / layout.length) if tokens else None
        if layout.rows == "document" or store.summary["prompted"] or store.labels:
            ends = layout.rows == "document"  # only such a model has learned where a response ends
            sequences = cls.by_document(store, layout, ends, documents=evenly(len(store.documents), most))
            return replace(sequences, spans=sequences.spans[evenly(len(sequences), most)])
        starts = evenly(math.ceil(len(store.tokens) / layout.width), most) * layout.width
        spans = np.full(len(starts), -1, SPAN)
        spans["start"], spans["end"] = starts, np.minimum(starts + layout.width, len(store.tokens))
        text_bytes = 0 if store.summary.get("lossy") else store.summary["bytes"]
        return cls(store, layout, spans, text_bytes / len(store.tokens))

    @classmethod
    def by_document(
        cls, store: Store, layout: Layout, ends: bool = True, documents: np.ndarray | None = None
    ) -> "ScoredSequences":
        """No sequence holds two documents. Without `ends`, the EOS that ends each is not scored."""
        layout = layout.of(store)
        layout.check_fits(store, ends)
        chosen = np.arange(len(store.documents)) if documents is None else documents
        spans = []
        for index, end in zip(chosen.tolist(), store.documents["end"][chosen].tolist(), strict=True):
            prompt, text, _ = store.document(index)
            start, end = end - len(text), end - (0 if ends else len(layout.eos))
            own = layout.holding(len(prompt) + end - start)
            space = own.width - len(own.cropped_prompt(prompt, end - start))
            if layout.rows == "document" and ends and layout.eos and end - start == space + 1:
                end -= 1  # a text that fills its sequence exactly has no EOS, in training either
            spans += [(index, first, min(first + space, end)) for first in range(start, end, space)]
        ratio = int(store.text_bytes(chosen).sum()) / max(1, sum(end - start for _, start, end in spans))
        return cls(store, layout, np.array(spans, SPAN), ratio, pad_with_eos=ends)

    @property
    def counts(self) -> np.ndarray:
        """The tokens of text that each sequence scores. The EOS padding is scored too, but not counted."""
        return self.layout.scored_tokens(self.store, self.spans)

    @property
    def frame_tokens(self) -> int:
        """The BOS and EOS around all the sequences, if they are scored. They count as tokens, and have no bytes."""
        return len(self) * (self.layout.length - self.layout.width) if self.layout.score_frame else 0

    @property
    def longest(self) -> int:
        """About how many positions the longest sequence has."""
        given = self.store.documents["given"][self.spans["document"]]
        return min(self.layout.widest.length, int((given + self.counts).max(initial=0)))

    def seeds(self) -> list[int]:
        """A number for each sequence that its contents alone decide."""
        sequences = (self[[number]] for number in range(len(self)))
        return [keyed_hash(*sequence.tokens[0].tolist(), int(sequence.free.sum())) for sequence in sequences]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, sequences: Sequence[int]) -> Sequences:
        built = []
        for document, start, end in self.spans[list(sequences)].tolist():
            text = self.store.tokens[start:end]
            prompt, _, label = self.store.document(document) if document >= 0 else (text[:0], None, None)
            skipped = start - self.store.document_start(document) - len(prompt) if document >= 0 else 0
            if len(prompt) or self.layout.fills_last_window:  # a later part is given what directly precedes it
                prompt = self.store.tokens[self.store.document_start(document) : start]
            layout = self.layout.holding(len(prompt) + len(text))
            given = prompt[max(0, len(prompt) + len(text) - layout.width) :] if len(prompt) else layout.opening
            sequence = layout.sequence(text, given, label, pad_with_eos=self.pad_with_eos)
            built.append(layout.conditioned(sequence, self.store.conditions(document), len(given), skipped))
        return Sequences.padded(built)
