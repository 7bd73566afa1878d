"""Training examples, and their order.

Example i is a function of the seed and of i alone, so there is no loader state.
"""

import hashlib
import logging
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.random import Generator

from ..config.data import DataConfig
from ..flow.sequences import TokenSequence
from ..tokens.store import Store
from .layout import Layout

log = logging.getLogger(__name__)
MOST_SPANS = 3


class Examples:
    def __init__(self, stores: Sequence[Store], layout: Layout, data: DataConfig, seed: int) -> None:
        self.stores, self.layout, self.data, self.seed = stores, layout, data, seed
        # For each store with windows: how many of an epoch's examples its documents give, up to and with each one.
        self.examples_up_to: dict[int, np.ndarray] = {}
        if layout.rows != "document":
            self.sizes = [math.ceil(len(store.tokens) / layout.width) for store in stores]
        else:
            self.sizes = [len(store.documents) for store in stores]
            if any(store.summary["longest"] > layout.of(store).width for store in stores):
                self._say_what_does_not_fit()
                self._count_windows()
        self.weights = [Fraction(str(weight)) for weight in data.weights or self.sizes]

    def _fitting(self, store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each document: the tokens of its prompt, those of its text, and how many of the latter fit at once."""
        layout, prompts = self.layout.of(store), store.documents["given"]
        texts = store.lengths - prompts
        return prompts, texts - len(layout.eos), layout.width - layout.kept_of_prompt(prompts, texts)

    def _count_windows(self) -> None:
        """A long document gives as many examples per epoch as it would fill."""
        for number, store in enumerate(self.stores if self.data.crop == "windows" else ()):
            _, texts, fitting = self._fitting(store)
            self.examples_up_to[number] = np.ceil(texts / fitting).astype(int).clip(1).cumsum()
            self.sizes[number] = int(self.examples_up_to[number][-1])

    def _say_what_does_not_fit(self) -> None:
        prompts, texts, fitting = map(np.concatenate, zip(*map(self._fitting, self.stores), strict=True))
        widths = np.repeat([self.layout.of(s).width for s in self.stores], [len(s.documents) for s in self.stores])
        advice = "Raise model.length, if the model allows it, to keep them whole"
        if count := int((texts > fitting).sum()):
            which = f"{count:,} of {len(texts):,} documents, of up to {(prompts + texts).max():,} tokens,"
            if self.data.crop == "start":
                share = (texts - fitting).clip(0).sum() / texts.sum()
                log.warning(
                    f"{which} are cropped by data.crop=start, so {share:.1%} of the tokens are never trained on. "
                    f"{advice}."
                )
            else:
                log.warning(f"{which} are trained on in windows of {self.layout.width:,}. {advice}.")
        if (lost := prompts - (widths - fitting)).any():
            log.warning(
                f"{np.count_nonzero(lost):,} of {len(prompts):,} prompts lose their start, which is "
                f"{lost.sum() / prompts.sum():.1%} of all the prompts' tokens. {advice}."
            )

    def _chosen(self, index: int, sizes: Sequence[int]) -> tuple[int, int, int]:
        """A store's number, one of its `sizes` items, and its epoch's key."""
        corpus, number = interleave(index, self.weights)
        epoch, place = divmod(number, sizes[corpus])
        key = keyed_hash(self.seed, corpus, epoch)
        return corpus, shuffled(place, sizes[corpus], key), key

    def document(self, index: int) -> tuple[Store, int]:
        """The document of an example. With packed sequences, it is one that stands for the example."""
        corpus, chosen, _ = self._chosen(index, [len(store.documents) for store in self.stores])
        return self.stores[corpus], chosen

    def sequence(self, index: int, rng: Generator) -> TokenSequence:
        corpus, chosen, key = self._chosen(index, self.sizes)
        if corpus in self.examples_up_to:
            chosen = int(self.examples_up_to[corpus].searchsorted(chosen, side="right"))
        store = self.stores[corpus]
        sequence = (
            self._document(store, chosen, rng) if self.layout.rows == "document" else self._packed(store, chosen, key)
        )
        return self._conditioned(sequence, rng)

    def _packed(self, store: Store, index: int, key: int) -> TokenSequence:
        """The store is read as a ring, from a start that moves with the epoch: no token is lost, and cuts vary."""
        width = self.layout.width
        places = (key % len(store.tokens) + index * width + np.arange(width)) % len(store.tokens)
        return self.layout.sequence(store.tokens[places])

    def _document(self, store: Store, index: int, rng: Generator) -> TokenSequence:
        prompt, text, label = store.document(index)
        layout = self.layout.of(store)
        kept = layout.cropped_prompt(prompt, len(text)) if len(prompt) else prompt
        size, start = layout.width - len(kept), 0
        if self.data.crop == "random":
            start = int(rng.integers(max(0, len(text) - size) + 1)) // layout.window_step * layout.window_step
        elif self.data.crop == "windows" and len(text) - len(layout.eos) > size:
            # A window that hangs over an end is moved inside. Otherwise the first and last tokens would be rare.
            start = int(np.clip(rng.integers(1 - size, len(text)), 0, len(text) - size))
            start -= start % layout.window_step
            end = store.document_start(index) + len(prompt) + start
            kept = store.tokens[end - len(kept) : end]  # a later window is given what directly precedes it
        sequence = layout.sequence(layout.augmented(text[start : start + size], rng), kept, label)
        # Each condition is dropped on its own, and `_conditioned` drops them all at once.
        values = {
            name: own for name, own in store.conditions(index).items() if rng.random() >= self.data.condition_dropout
        }
        return layout.conditioned(sequence, values, len(kept), start)

    def _conditioned(self, sequence: TokenSequence, rng: Generator) -> TokenSequence:
        """Give a random prefix, or all but some spans. Then, now and then, blank all that is given."""
        kind, drop = rng.random(2).tolist()
        if kind >= self.data.prefix_rate + self.data.span_rate and drop >= self.data.condition_dropout:
            return sequence
        free = np.flatnonzero(sequence.free)
        ends = np.flatnonzero(sequence.tokens[free] != self.layout.tokenizer.eos)
        size = min(len(free), ends[-1] + 2) if len(ends) else 1  # up to the first EOS that pads it
        if kind < self.data.prefix_rate:
            sequence.free[free[: rng.integers(size)]] = False
        elif kind < self.data.prefix_rate + self.data.span_rate:
            count = min(rng.integers(1, MOST_SPANS + 1), (size + 1) // 2)
            sequence.free[:] = False
            for start, end in np.sort(rng.choice(size + 1, 2 * count, replace=False)).reshape(-1, 2):
                sequence.free[free[start:end]] = True
        if drop < self.data.condition_dropout and (self.layout.rows != "wrapped" or sequence.free.sum() < len(free)):
            return sequence.unconditional(self.layout.blank)
        return sequence


def keyed_hash(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def shuffled(index: int, size: int, key: int) -> int:
    """The `index`-th element of a permutation of range(`size`).

    A Feistel network permutes the next power of four; applying it until the result is in range permutes the range.
    """
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ (keyed_hash(key, turn, right) % (1 << bits))
        index = left << bits | right
        if index < size:
            return index


def interleave(index: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """Which stream the `index`-th example of a weighted mixture comes from, and its number in that stream."""
    for stream, weight in enumerate(weights[:-1]):
        share = weight / sum(weights[stream:])
        taken = int(index * share)
        if int((index + 1) * share) > taken:
            return stream, taken
        index -= taken
    return len(weights) - 1, index
