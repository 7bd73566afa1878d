"""How a record is laid out: its label, if the model has labels, and then its positions. It has no EOS."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from ..flow.sequences import TokenSequence
from ..structures import Structure
from ..structures.codebooks import Codebooks
from ..structures.structure import checked
from ..tokens.store import Store
from ..tokens.tokenizers import Ids
from .layout import Layout


@dataclass(frozen=True, kw_only=True)
class RecordLayout(Layout):
    default_sampler = "random_order"  # positions that depend on each other strongly must not be drawn at once
    default_batch_tokens = 16_384

    unit = "position or frame"
    fills_last_window = True

    structure: Structure

    @property
    def tokens_per_position(self) -> int:
        return self.structure.tokens_per_position

    @property
    def window_step(self) -> int:
        return self.width // self.structure.shape[0] if isinstance(self.structure, Codebooks) else 1

    def sequence(
        self, text: Ids, prompt: Ids = (), label: str | None = None, *, pad_with_eos: bool = True
    ) -> TokenSequence:
        """`text` is a record as it is stored, or the end of a clip whose `prompt` is given. The token 0 pads it."""
        stored = np.zeros(self.width, np.int64)
        stored[: len(prompt)] = np.asarray(prompt, np.int64) % self.blank + self.blank
        stored[len(prompt) : len(prompt) + len(text)] = text
        given, tokens = np.divmod(stored, self.blank)
        return self.of_tokens(tokens, given == 0, label)

    def of_tokens(self, tokens: np.ndarray, free: np.ndarray, label: str | None) -> TokenSequence:
        fields = self.structure.fields if len(self.structure.sizes) > 1 else None
        if not (head := self.head(label)):
            return TokenSequence(tokens, free, fields)
        return TokenSequence(
            np.append(head, tokens), np.append(False, free), None if fields is None else np.append(0, fields)
        )

    def augmented(self, text: np.ndarray, rng: Generator) -> np.ndarray:
        if type(self.structure).augment is Structure.augment:
            return text
        given, tokens = np.divmod(text.astype(np.int64), self.blank)
        tokens, is_given = self.structure.augment(tokens, given > 0, rng)
        return checked(tokens, self.structure, least=0) + self.blank * is_given

    def scored_tokens(self, store: Store, spans: np.ndarray) -> np.ndarray:
        return np.array([np.count_nonzero(store.tokens[start:end] < self.blank) for _, start, end in spans.tolist()])
