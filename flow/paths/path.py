"""A probability path p_t(z | x): the process in which every position is noised on its own, and keeps its place."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..chains import Ask, Draws
from ..draw import LazyOutputs, Posteriors, Shaping, draw_tokens
from ..losses import Scored, Targets
from ..sequences import Noised, Sequences, TokenSequence
from .process import Process

EDGE = 1e-12  # keeps κ and 1 − κ off exact zero, where their logarithms are infinite
ONLY_BLOCK = np.zeros(1, np.int64)
Corruption = tuple[np.ndarray, np.ndarray, np.ndarray]


def stratified_levels(count: int, rng: Generator) -> np.ndarray:
    """`count` noise levels in (0, 1). Each is uniform; together they are evenly spread, and neighbours sum to 1."""
    pairs = (count + 1) // 2
    lattice = (rng.random() + np.arange(pairs) / pairs) % 1
    return np.stack([lattice, 1 - lattice], axis=1).ravel()[:count]


class Path(Process):
    """A subclass gives the three abstract methods, and the steps that it allows. `Process` has the attributes.

    If `start` or `corrupt` has a further argument `positions`, it gets the indices of its tokens in the sequence, [n].
    """

    gives_logits = True
    log_p0: Tensor = torch.empty(0)
    """For `Scored.log_p0`."""

    @property
    def output_size(self) -> int:
        return self.vocab_size

    @abstractmethod
    def start(self, rng: Generator, count: int) -> np.ndarray:
        """`count` ids, drawn at t = 0."""

    @abstractmethod
    def corrupt(
        self, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """Noise one sequence's free tokens `x`, [n]. `block`, [n], indexes `level`, which is uniform on (0, 1).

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

    def noise(self, x_1: Sequences, levels: Sequence[float], rngs: Sequence[Generator], *, for_bound: bool) -> Noised:
        """Corrupt the free positions of each sequence, the more the higher its level, which must be uniform on (0, 1).

        For cross-entropy, t = 1 − level. A bound is an integral over κ that no schedule changes, so `for_bound`
        draws κ itself, in the way that has the least variance, and weights the sequence to match. Its blocks get
        evenly spaced levels in a random order, each of them uniform too.
        """
        tokens, free = x_1.tokens.numpy().copy(), x_1.free.numpy()
        count, length = tokens.shape
        block_size = self.block_size or length
        one_minus_kappa, weight = np.zeros((2, count, math.ceil(length / block_size)))
        for number, (level, rng) in enumerate(zip(np.clip(levels, EDGE, 1 - EDGE), rngs, strict=True)):
            places = free[number].nonzero()[0]
            if block_size < length or not len(places):
                used_blocks, block = np.unique(places // block_size, return_inverse=True)
                block_levels = ((level + rng.permutation(len(used_blocks)) / max(1, len(used_blocks))) % 1).clip(EDGE)
            else:  # the same for one block, at a third of the cost for a short sequence
                used_blocks, block, block_levels = ONLY_BLOCK, np.zeros_like(places), np.array([level])
            where = _positions_for(type(self).corrupt, places)
            corruption = self.corrupt(tokens[number, places], block, block_levels, rng, for_bound, **where)
            tokens[number, places], one_minus_kappa[number, used_blocks], weight[number, used_blocks] = corruption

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

    def scored(self, outputs: Tensor, targets: Targets, index: slice | Tensor) -> Scored:
        self.make_logits_of_u(outputs, targets, index)
        return self.scored_from_log_u(outputs.log_softmax(-1) if self.gives_logits else outputs, targets, index)

    def make_logits_of_u(self, logits: Tensor, targets: Targets, index: slice | Tensor) -> None:
        """If the network's logits are the posterior's, turn them into those of u(x) ∝ p(x | x_t) / p_t(z | x)."""
        if targets.predicts_posterior:
            z, kappa, rest = (each[index] for each in targets.noise)
            self.add_log_likelihood(logits, self.own_ids(z, targets.process), kappa, rest, -1)

    def scored_from_log_u(self, log_u: Tensor, targets: Targets, index: slice | Tensor) -> Scored:
        x, z = targets.x[index], self.own_ids(targets.z[index], targets.process)
        log_u_z = log_u.gather(1, z.clamp_max(self.vocab_size - 1)[:, None])[:, 0]
        z_on_cpu, kappa, rest = (each[index] for each in targets.noise)
        return Scored(
            chunk=index,
            x=x,
            z=z,
            kappa=targets.kappa[index],
            rest=targets.rest[index],
            log_p0=targets.placed(self.log_p0),
            log_u=log_u,
            log_u_x=log_u.gather(1, x[:, None])[:, 0],
            log_u_z=log_u_z.masked_fill(z >= self.vocab_size, -torch.inf),
            path=self,
            noise=(self.own_ids(z_on_cpu, targets.process), kappa, rest),
        )

    def own_ids(self, z: Tensor, whole: Process) -> Tensor:
        """The ids with this path's own mask, if it is the path of one field of a `whole` with a larger vocabulary."""
        return z if whole.vocab_size == self.vocab_size else z.clamp_max(self.vocab_size)

    def begin(self, start: TokenSequence, rng: Generator) -> TokenSequence:
        sequence, places = start.copy(), np.flatnonzero(start.free)
        sequence.tokens[places] = self.start(rng, len(places), **_positions_for(type(self).start, places))
        return sequence

    def draw(
        self,
        asks: Sequence[Ask],
        sequences: Sequence[TokenSequence],
        rngs: Sequence[Generator],
        outputs: LazyOutputs,
        shaping: Shaping,
    ) -> list[Draws]:
        return draw_tokens(asks, rngs, Posteriors.asked_for(asks, sequences, outputs).in_chunks(), shaping)


def _positions_for(method: Callable[..., Any], positions: np.ndarray) -> dict[str, np.ndarray]:
    return {"positions": positions} if _takes_positions(method) else {}


@cache
def _takes_positions(method: Callable[..., Any]) -> bool:
    return "positions" in inspect.signature(method).parameters
