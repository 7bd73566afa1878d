"""Monte Carlo estimates of the two upper bounds on the negative log-likelihood."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .denoiser import Denoiser
from .losses import block_losses
from .path import MixturePath, stratified_levels
from .rows import Sequences

REPLICATES = 8
NOISE_BINS = 10


class Rows(Protocol):
    """Anything that hands out batches by row number, as `Sequences` does."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Sequence[int]) -> Sequences: ...


@dataclass(frozen=True)
class Bounds:
    """Sums in nats and float64. Those of several shares add up to those of the whole."""

    elbo: Tensor
    """[replicates, rows]: independent, unbiased estimates of each row's reversal bound."""
    flow_bound: Tensor
    """The same for the flow bound. With the mask source it equals `elbo`."""
    by_noise: Tensor
    """[2, NOISE_BINS]: summed cross-entropy, and the weight that it is summed over, in even bins of 1 − κ."""


def estimate_bounds(
    denoiser: Denoiser,
    path: MixturePath,
    rows: Rows,
    *,
    draws: int = 16,
    seed: Sequence[int] = (0,),
    batch_size: int = 32,
    share: tuple[int, int] = (0, 1),
    on_batch: Callable[[int], None] | None = None,
) -> Bounds:
    """Estimate both bounds with `draws` network passes over each row.

    The passes are dealt into up to `REPLICATES` independent replicates. Within one, noise levels are stratified over
    a row's passes and across the rows. `share=(i, n)` does the i-th of n parts of the work. Neither it nor
    `batch_size` changes what is drawn.
    """
    strata = [len(part) for part in np.array_split(range(draws), min(draws, REPLICATES))]
    sums = torch.zeros(2, len(strata), len(rows), dtype=torch.float64)
    by_noise = torch.zeros(2, NOISE_BINS, dtype=torch.float64)
    passes = islice(_passes(strata, len(rows), seed), share[0], None, share[1])
    while batch := list(islice(passes, batch_size)):
        replicates, _, indices, levels = zip(*batch, strict=True)
        rngs = [np.random.default_rng([*seed, 1, *key]) for *key, _ in batch]
        noised = path.noise(rows[indices], levels, rngs, for_bound=True)
        losses = block_losses(denoiser, path.source, noised, ["elbo", "generalized_kl", "cross_entropy"])
        cells = torch.tensor(replicates) * len(rows) + torch.tensor(indices)
        sums.flatten(1).index_add_(1, cells, losses[:2].view(2, len(batch), -1).sum(2))
        weights = noised.weight * noised.block.bincount(minlength=len(noised.weight))
        by_noise.index_add_(1, (noised.rest * NOISE_BINS).long(), torch.stack([losses[2], weights]))
        if on_batch:
            on_batch(len(batch))
    elbo, flow_bound = sums / torch.tensor(strata)[:, None]
    return Bounds(elbo, flow_bound, by_noise)


def _passes(strata: Sequence[int], rows: int, seed: Sequence[int]) -> Iterator[tuple[int, int, int, float]]:
    """(replicate, stratum, row, noise level) of every pass. A row's offset is mirrored in every other stratum."""
    for replicate, count in enumerate(strata):
        rng = np.random.default_rng([*seed, 0, replicate])
        for row, offset in enumerate(rng.permutation(stratified_levels(rows, rng))):
            for stratum in range(count):
                yield replicate, stratum, row, (stratum + (1 - offset if stratum % 2 else offset)) / count


def mean_and_stderr(replicates: Tensor) -> tuple[float, float]:
    """The mean of independent estimates, [replicates], and its standard error."""
    return replicates.mean().item(), replicates.std().item() / math.sqrt(len(replicates))
