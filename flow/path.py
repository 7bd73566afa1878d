"""The mixture path p_t(z | x) = κ·[z = x] + (1 − κ)·p0(z), and drawing noisy rows from it.

Noise is drawn on the CPU with one generator per row. So a row's noise does not depend on its batch or its device,
and the positions that need logits are known without asking the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from .denoiser import Sequences
from .schedules import Polynomial, Schedule
from .sources import MaskSource, Source

EDGE = 1e-12  # keeps κ and 1 − κ off exact zero, where their logarithms are infinite


def stratified_levels(count: int, rng: Generator) -> np.ndarray:
    """`count` noise levels in (0, 1). Each is uniform; together they are evenly spread, and neighbours sum to 1."""
    pairs = (count + 1) // 2
    lattice = (rng.random() + np.arange(pairs) / pairs) % 1
    return np.stack([lattice, 1 - lattice], axis=1).ravel()[:count]


@dataclass(frozen=True)
class Noised:
    """Clean rows, their noisy copies, and the positions at which a loss is due. All of it is on the CPU."""

    x_1: Tensor
    x_t: Sequences
    t: Tensor
    """[B], like `kappa`, `rest` and `weight`."""
    kappa: Tensor
    rest: Tensor
    """1 − κ. It is carried, since near κ = 1 subtraction would lose it."""
    weight: Tensor
    """What a position's term is multiplied by, so that the row's sum estimates the loss without bias."""
    at: Tensor
    """[n]: the scored positions, as indices into the flattened [B·L]."""
    count: int
    """What to divide the summed loss by: scored positions for cross-entropy, free positions for a bound."""

    @property
    def row(self) -> Tensor:
        """[n]: the row of each scored position."""
        return self.at // self.x_1.shape[1]


@dataclass(frozen=True)
class MixturePath:
    source: Source
    schedule: Schedule = Polynomial()

    def noise(self, x_1: Sequences, levels: Sequence[float], rngs: Sequence[Generator], *, for_bound: bool) -> Noised:
        """Corrupt the free positions of each row, the more the higher its level, which must be uniform on (0, 1).

        For cross-entropy, t = 1 − level. A bound is an integral over κ that no schedule changes, so `for_bound`
        draws κ itself, in the way that has the least variance, and weights the row to match.
        """
        tokens, free = x_1.tokens.numpy().copy(), x_1.free.numpy()
        corrupt = self._mask_exactly if isinstance(self.source, MaskSource) else self._replace_independently
        drawn = []
        for row, (level, rng) in enumerate(zip(levels, rngs, strict=True)):
            hit, rest, weight = corrupt(np.flatnonzero(free[row]), min(max(level, EDGE), 1 - EDGE), rng, for_bound)
            tokens[row, hit] = self.source.sample(rng, len(hit))
            rest = min(max(rest, EDGE**2), 1 - EDGE)
            drawn.append((self.schedule.time(1 - rest), 1 - rest, rest, weight))
        at = torch.from_numpy(np.flatnonzero(free & self.source.uncertain(tokens)))
        t, kappas, rests, weights = torch.tensor(drawn, dtype=torch.float64).T
        x_t = replace(x_1, tokens=torch.from_numpy(tokens))
        return Noised(x_1.tokens, x_t, t, kappas, rests, weights, at, int(free.sum()) if for_bound else len(at))

    def _mask_exactly(
        self, free: np.ndarray, level: float, rng: Generator, for_bound: bool
    ) -> tuple[np.ndarray, float, float]:
        """Mask exactly k of the L free positions. With k uniform on 1..L, their mean loss is the bound per token."""
        if not len(free):
            return free, level, 0.0
        share = level if for_bound else 1 - self.schedule.kappa(1 - level)
        k = max(1, math.ceil(share * len(free)))
        return rng.permutation(free)[:k], rng.beta(k, len(free) - k + 1), len(free) / k if for_bound else 1.0

    def _replace_independently(
        self, free: np.ndarray, level: float, rng: Generator, for_bound: bool
    ) -> tuple[np.ndarray, float, float]:
        """For a bound, 1 − κ = v² with weight 2v: the variance is then finite, with no cut-off near κ = 1."""
        rest, weight = (level**2, 2 * level) if for_bound else (1 - self.schedule.kappa(1 - level), 1.0)
        return free[rng.random(len(free)) < rest], rest, weight
