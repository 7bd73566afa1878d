"""Sources: p0, the law of one position at t = 0."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor


class MaskSource:
    """All mass on one extra id, V, that no text uses."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.mask_id = vocab_size

    def sample(self, rng: Generator, count: int) -> np.ndarray:
        return np.full(count, self.mask_id)

    def uncertain(self, x_t: np.ndarray) -> np.ndarray:
        """Where the posterior needs the network. A revealed token is its own posterior."""
        return x_t == self.mask_id


class TokenSource:
    """Any law over the real tokens that gives each of them some mass. `weights` is [V], and need not sum to 1."""

    def __init__(self, weights: Tensor) -> None:
        if not (weights > 0).all():
            raise ValueError("a source over tokens must give every token a positive weight")
        self.vocab_size = len(weights)
        self.probs = (weights.double() / weights.double().sum()).numpy(force=True)
        self.log_probs = torch.from_numpy(np.log(self.probs))
        self._edges = np.cumsum(self.probs)[:-1]

    @classmethod
    def uniform(cls, vocab_size: int) -> "TokenSource":
        return cls(torch.ones(vocab_size))

    @classmethod
    def unigram(cls, counts: Tensor) -> "TokenSource":
        """Token frequencies, with one added to every count."""
        return cls(counts + 1)

    def sample(self, rng: Generator, count: int) -> np.ndarray:
        return np.searchsorted(self._edges, rng.random(count), side="right")

    def uncertain(self, x_t: np.ndarray) -> np.ndarray:
        """Where the posterior needs the network: everywhere, since any token may be noise."""
        return np.ones(x_t.shape, dtype=bool)


Source = MaskSource | TokenSource
