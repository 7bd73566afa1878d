"""The mixture path p_t(z | x) = κ·[z = x] + (1 − κ)·p0(z), and drawing noisy rows from it.

Noise is drawn on the CPU with one generator per row. So a row's noise does not depend on its batch or its device,
and the positions that need logits are known without asking the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator

from .rows import Noised, Sequences
from .schedules import Polynomial, Schedule
from .sources import MaskSource, Source

EDGE = 1e-12  # keeps κ and 1 − κ off exact zero, where their logarithms are infinite
Corruption = tuple[np.ndarray, np.ndarray, np.ndarray]


def stratified_levels(count: int, rng: Generator) -> np.ndarray:
    """`count` noise levels in (0, 1). Each is uniform; together they are evenly spread, and neighbours sum to 1."""
    pairs = (count + 1) // 2
    lattice = (rng.random() + np.arange(pairs) / pairs) % 1
    return np.stack([lattice, 1 - lattice], axis=1).ravel()[:count]


@dataclass(frozen=True)
class MixturePath:
    source: Source
    schedule: Schedule = Polynomial()
    block_size: int | None = None
    """Makes a row a chain of blocks, each with a flow of its own that is given the clean blocks before it."""

    def noise(self, x_1: Sequences, levels: Sequence[float], rngs: Sequence[Generator], *, for_bound: bool) -> Noised:
        """Corrupt the free positions of each row, the more the higher its level, which must be uniform on (0, 1).

        For cross-entropy, t = 1 − level. A bound is an integral over κ that no schedule changes, so `for_bound`
        draws κ itself, in the way that has the least variance, and weights the row to match. A row's blocks get
        evenly spaced levels in a random order, each of them uniform too.
        """
        tokens, free = x_1.tokens.numpy().copy(), x_1.free.numpy()
        size = self.block_size or tokens.shape[1]
        corrupt = self._mask_exactly if isinstance(self.source, MaskSource) else self._replace_independently
        rests, weights = np.zeros((2, len(tokens), -(-tokens.shape[1] // size)))
        for row, (level, rng) in enumerate(zip(levels, rngs, strict=True)):
            places = np.flatnonzero(free[row])
            used, block = np.unique(places // size, return_inverse=True)
            own = (np.clip(level, EDGE, 1 - EDGE) + rng.permutation(len(used)) / max(1, len(used))) % 1
            hit, rests[row, used], weights[row, used] = corrupt(block, own.clip(EDGE), rng, for_bound)
            tokens[row, places[hit]] = self.source.sample(rng, int(hit.sum()))
        rest = rests.ravel().clip(EDGE**2, 1 - EDGE)
        at = np.flatnonzero(free & self.source.uncertain(tokens))
        return Noised(
            x_1.tokens,
            replace(x_1, tokens=torch.from_numpy(tokens)),
            t=torch.from_numpy(self.schedule.time(1 - rest)),
            kappa=torch.from_numpy(1 - rest),
            rest=torch.from_numpy(rest),
            weight=torch.from_numpy(weights.ravel()),
            at=torch.from_numpy(at),
            count=int(free.sum()) if for_bound else len(at),
            block_size=self.block_size,
        )

    # These two take the block of each free position, and each block's level. They return which positions are hit,
    # and each block's 1 − κ and weight.

    def _mask_exactly(self, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool) -> Corruption:
        """Mask exactly k of the n free positions. With k uniform on 1..n, their mean loss is the bound per token."""
        n = np.bincount(block)
        k = np.ceil((level if for_bound else 1 - self.schedule.kappa(1 - level)) * n).clip(1)
        shuffled = np.lexsort((rng.random(len(block)), block))  # within each block
        hit = shuffled - (n.cumsum() - n)[block] < k[block]
        return hit, rng.beta(k, n - k + 1), n / k if for_bound else np.ones_like(k)

    def _replace_independently(
        self, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """For a bound, 1 − κ = v² with weight 2v: the variance is then finite, with no cut-off near κ = 1."""
        rest, weight = (level**2, 2 * level) if for_bound else (1 - self.schedule.kappa(1 - level), np.ones_like(level))
        return rng.random(len(block)) < rest[block], rest, weight
