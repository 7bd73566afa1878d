"""What a probability path p_t(z | x) is to the rest of the code.

Noise is drawn on the CPU with one generator per row. So a row's noise does not depend on its batch or its device,
and the positions that need logits are known without asking the device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from .. import drawing
from ..chains import Ask, Draws
from ..drawing import Shaping
from ..rows import Noised, Sequences
from ..schedules import Polynomial, Schedule
from ..terms import Scored, Term

EDGE = 1e-12  # keeps κ and 1 − κ off exact zero, where their logarithms are infinite
Corruption = tuple[np.ndarray, np.ndarray, np.ndarray]


def stratified_levels(count: int, rng: Generator) -> np.ndarray:
    """`count` noise levels in (0, 1). Each is uniform; together they are evenly spread, and neighbours sum to 1."""
    pairs = (count + 1) // 2
    lattice = (rng.random() + np.arange(pairs) / pairs) % 1
    return np.stack([lattice, 1 - lattice], axis=1).ravel()[:count]


class Path(ABC):
    """A law p_t(z | x) for each position, with its clock κ = schedule(t). Ids below V are tokens, and V is the mask.

    A path also has the steps that it allows. Each is a generator like a sampler, for one step from κ_t to κ_s:

        flow_step(chain, kappa_t, kappa_s, greedy)               for the `flow` sampler
        corrector_step(chain, kappa_t, kappa_s, greedy, b)       for that sampler with `eta`
        ancestral_step(chain, kappa_t, kappa_s, greedy)          for the `ancestral` sampler
    """

    vocab_size: int
    schedule: Schedule = Polynomial()
    block_size: int | None = None
    """Makes a row a chain of blocks, each with a flow of its own that is given the clean blocks before it."""
    masks: bool = False
    """True if a position holds its clean token with probability κ, and else the mask. Time then tells nothing."""
    bounds: Mapping[str, Term] = {}
    """The integrand of each bound on the negative log-likelihood, by name. The first is the one that is reported."""
    why_no_bounds: str = ""
    """For a message."""
    loss_name: str = "cross_entropy"
    """What −`log_p_x` is called where it is reported, for lack of a bound."""
    resizes: bool = False
    """True if a row changes its length. The path then has its own `noise` and `begin`."""
    output_size: int | None = None
    """Set if the head gives so many outputs, which are no logits of tokens. The path then has its own `answer`, and
    `scored(outputs, noised, chunk)`, which makes what a loss is given."""
    bound_steps: int | None = None
    """Set if the bounds are those of sampling in so many steps. `with_bound_steps(steps)` then gives another path."""
    mends: bool = False
    """True if a token that shows late may be wrong, so that the network learns to correct one."""
    log_p0: Tensor = torch.empty(0)
    """For `Scored.log_p0`."""

    @abstractmethod
    def start(self, rng: Generator, count: int) -> np.ndarray:
        """`count` ids, drawn at t = 0."""

    @abstractmethod
    def corrupt(
        self, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """Noise one row's free tokens `x`, [n]. `block`, [n], indexes `level`, which is uniform on (0, 1).

        Returns z, [n], and for each block its 1 − κ and its weight. For cross-entropy, t = 1 − level and the weight
        is 1. With `for_bound`, the weighted sum of a bound's integrand must estimate that bound without bias.
        """

    @abstractmethod
    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        """Add sign·log p_t(z | x) to the logit of every x, in place. A constant for each position may be left out.

        `logits` is [n, V], on any device. The others are [n], on the CPU: `kappa` and `rest`, 1 − κ, in float64.
        """

    def uncertain(self, z: np.ndarray) -> np.ndarray:
        """Where the posterior needs the network. Elsewhere z is surely clean, and is not scored."""
        return np.ones(z.shape, dtype=bool)

    def log_p_x(self, scored: Scored) -> Tensor:
        """log p(x | x_t), [n]. A path overrides this if it has a cheaper form."""
        return scored.log_p.gather(1, scored.x[:, None])[:, 0]

    def with_last_draw(self) -> "Path":
        """The path to take the bounds of, if the network's logits are the posterior's own."""
        return self

    def begin(self, start: Sequences, rngs: Sequence[Generator]) -> Sequences:
        """A copy of the rows, as they are at t = 0."""
        state = replace(start, tokens=start.tokens.clone(), free=start.free.clone())
        for tokens, free, rng in zip(state.tokens.numpy(), state.free.numpy(), rngs, strict=True):
            tokens[free] = self.start(rng, int(free.sum()))
        return state

    def answer(
        self, asks: Sequence[Ask], rngs: Sequence[Generator], chunks: Iterable[tuple[slice, Tensor]], shaping: Shaping
    ) -> list[Draws]:
        """Each ask's draws, from the posterior's logits at all their positions."""
        return drawing.answer(asks, rngs, chunks, shaping)

    def noise(self, x_1: Sequences, levels: Sequence[float], rngs: Sequence[Generator], *, for_bound: bool) -> Noised:
        """Corrupt the free positions of each row, the more the higher its level, which must be uniform on (0, 1).

        For cross-entropy, t = 1 − level. A bound is an integral over κ that no schedule changes, so `for_bound`
        draws κ itself, in the way that has the least variance, and weights the row to match. A row's blocks get
        evenly spaced levels in a random order, each of them uniform too.
        """
        tokens, free = x_1.tokens.numpy().copy(), x_1.free.numpy()
        rows, length = tokens.shape
        block_size = self.block_size or length
        one_minus_kappa, weight = np.zeros((2, rows, math.ceil(length / block_size)))
        for row, (level, rng) in enumerate(zip(levels, rngs, strict=True)):
            places = np.flatnonzero(free[row])
            used_blocks, block = np.unique(places // block_size, return_inverse=True)
            offsets = rng.permutation(len(used_blocks)) / max(1, len(used_blocks))
            block_levels = ((np.clip(level, EDGE, 1 - EDGE) + offsets) % 1).clip(EDGE)
            corruption = self.corrupt(tokens[row, places], block, block_levels, rng, for_bound)
            tokens[row, places], one_minus_kappa[row, used_blocks], weight[row, used_blocks] = corruption

        one_minus_kappa = one_minus_kappa.ravel().clip(EDGE**2, 1 - EDGE)
        scored = np.flatnonzero(free & self.uncertain(tokens))
        return Noised(
            x_1=x_1.tokens,
            x_t=replace(x_1, tokens=torch.from_numpy(tokens)),
            t=torch.from_numpy(self.schedule.time(1 - one_minus_kappa)),
            kappa=torch.from_numpy(1 - one_minus_kappa),
            rest=torch.from_numpy(one_minus_kappa),
            weight=torch.from_numpy(weight.ravel()),
            at=torch.from_numpy(scored),
            count=int(free.sum()) if for_bound else len(scored),
            block_size=self.block_size,
        )
