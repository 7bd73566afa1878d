"""Noticing validation text that is in the training data too, though in another file."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from .store import Store

log = logging.getLogger(__name__)
PASSAGES, PASSAGE_TOKENS, FEWEST_TOKENS = 8, 128, 32
CHUNK, MOST_SEARCHED = 1 << 22, 1 << 26  # tokens of each training corpus


def warn_of_leaks(train: Sequence[Store], valid: Mapping[str, Store]) -> None:
    """Look for a few evenly spaced passages of each validation set. One or two may recur by chance, as licences do."""
    for name, store in valid.items():
        size = min(PASSAGE_TOKENS, len(store.tokens) - 1)  # without the last EOS
        if size < FEWEST_TOKENS:
            continue
        starts = np.linspace(0, len(store.tokens) - 1 - size, PASSAGES).astype(int)
        missing = [store.tokens[start : start + size].tobytes() for start in starts]
        for tokens in (each.tokens for each in train):
            for start in range(0, min(len(tokens), MOST_SEARCHED), CHUNK):
                chunk = tokens[start : start + CHUNK + size].tobytes()
                missing = [passage for passage in missing if passage not in chunk]
        if (found := PASSAGES - len(missing)) >= PASSAGES / 2:
            log.warning(
                f"{found} of {PASSAGES} passages of {name} are in the training data too, so validation flatters."
            )
