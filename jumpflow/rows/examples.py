"""Training examples. Example i is a function of the seed and of i alone."""

import logging
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.random import Generator

from ..config.data import DataConfig
from ..tokens.store import Store
from .layout import Layout, Row
from .order import interleave, keyed_hash, shuffled

log = logging.getLogger(__name__)
MOST_SPANS = 3


class Examples:
    def __init__(self, stores: Sequence[Store], layout: Layout, data: DataConfig, seed: int) -> None:
        self.stores, self.layout, self.data, self.seed = stores, layout, data, seed
        by_document = layout.rows == "document"
        self.sizes = [len(s.documents) if by_document else math.ceil(len(s.tokens) / layout.width) for s in stores]
        self.weights = [Fraction(str(weight)) for weight in data.weights or self.sizes]
        if by_document:
            self._warn_of_long_documents()

    def _warn_of_long_documents(self) -> None:
        lengths = np.concatenate([store.lengths for store in self.stores]) - len(self.layout.eos)
        if count := int((lengths > self.layout.width).sum()):
            log.warning(
                f"{count:,} of {len(lengths):,} documents, of up to {lengths.max():,} tokens, are cropped to "
                f"{self.layout.width:,} (data.crop={self.data.crop}). Raise model.length, if the model allows it, to "
                "keep them whole, or set data.max_length to leave them out."
            )

    def _chosen(self, index: int, sizes: Sequence[int]) -> tuple[Store, int, int]:
        """A store, one of its `sizes` items, and its epoch's key."""
        corpus, number = interleave(index, self.weights)
        epoch, place = divmod(number, sizes[corpus])
        key = keyed_hash(self.seed, corpus, epoch)
        return self.stores[corpus], shuffled(place, sizes[corpus], key), key

    def document(self, index: int) -> tuple[Store, int]:
        """That of an example, or with packed rows one that stands for it."""
        return self._chosen(index, [len(store.documents) for store in self.stores])[:2]

    def row(self, index: int, rng: Generator) -> Row:
        store, chosen, key = self._chosen(index, self.sizes)
        row = self._document(store, chosen, rng) if self.layout.rows == "document" else self._packed(store, chosen, key)
        return self._conditioned(row, rng)

    def _packed(self, store: Store, index: int, key: int) -> Row:
        """The store is read as a ring, from a start that moves with the epoch: no token is lost, and cuts vary."""
        width = self.layout.width
        places = (key % len(store.tokens) + index * width + np.arange(width)) % len(store.tokens)
        return self.layout.row(store.tokens[places])

    def _document(self, store: Store, index: int, rng: Generator) -> Row:
        prompt, text, label = store.document(index)
        layout = self.layout.of(store)
        prompt = layout.cropped_prompt(prompt, len(text))
        room = layout.width - len(prompt)
        start = rng.integers(max(0, len(text) - room) + 1) if self.data.crop == "random" else 0
        return layout.row(text[start : start + room], prompt, label)

    def _conditioned(self, row: Row, rng: Generator) -> Row:
        """Give a random prefix, or all but some spans. Then, now and then, blank all that is given."""
        free, (kind, drop) = np.flatnonzero(row.free), rng.random(2)
        ends = np.flatnonzero(row.tokens[free] != self.layout.tokenizer.eos)
        size = min(len(free), ends[-1] + 2) if len(ends) else 1  # up to the first EOS of the fill
        if kind < self.data.prefix_rate:
            row.free[free[: rng.integers(size)]] = False
        elif kind < self.data.prefix_rate + self.data.span_rate:
            count = min(rng.integers(1, MOST_SPANS + 1), (size + 1) // 2)
            row.free[:] = False
            for start, end in np.sort(rng.choice(size + 1, 2 * count, replace=False)).reshape(-1, 2):
                row.free[free[start:end]] = True
        if drop < self.data.condition_dropout and (self.layout.rows != "wrapped" or row.free.sum() < len(free)):
            row.tokens[~row.free] = self.layout.blank
        return row
