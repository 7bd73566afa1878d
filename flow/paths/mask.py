"""The mixture whose source is the mask. A revealed token is its own posterior, and a masked one has the posterior u."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..chains import Chain, Steps
from ..schedules import Schedule
from ..terms import Scored, cross_entropy
from .mixture import Source
from .path import Corruption


class MaskSource(Source):
    """All mass on one extra id, V, that no text uses."""

    masks = True

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.mask_id = vocab_size
        self.log_probs = torch.full((vocab_size + 1,), -torch.inf, dtype=torch.float64)
        self.log_probs[self.mask_id] = 0
        # The two bounds are one: the cross-entropy, under the weights that `corrupt` gives.
        self.bounds = {"elbo": cross_entropy, "flow_bound": cross_entropy}

    def sample(self, rng: Generator, count: int) -> np.ndarray:
        return np.full(count, self.mask_id)

    def uncertain(self, x_t: np.ndarray) -> np.ndarray:
        return x_t == self.mask_id

    def corrupt(
        self, schedule: Schedule, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """Mask exactly k of a block's n free positions. With k uniform on 1..n, their mean loss is the bound per token.

        Given k, 1 − κ ~ Beta(k, n − k + 1).
        """
        n = np.bincount(block)
        masked_share = level if for_bound else 1 - schedule.kappa(1 - level)
        k = np.ceil(masked_share * n).clip(1)
        shuffled_within_blocks = np.lexsort((rng.random(len(block)), block))
        block_starts = n.cumsum() - n
        is_masked = shuffled_within_blocks - block_starts[block] < k[block]
        weight = n / k if for_bound else np.ones_like(k)
        return np.where(is_masked, self.mask_id, x), rng.beta(k, n - k + 1), weight

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        """A mask is as likely under every x, so there is nothing to add."""

    def log_p_x(self, scored: Scored) -> Tensor:
        return scored.log_u_x

    def ancestral_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        """It has the law of the flow's step, which takes fewer draws."""
        return self.flow_step(chain, kappa_t, kappa_s, greedy)
