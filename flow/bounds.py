"""Monte Carlo estimates of a path's upper bounds on the negative log-likelihood."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from einops import rearrange, reduce
from torch import Tensor

from .denoiser import Denoiser
from .losses import block_losses
from .paths.path import Path, stratified_levels
from .rows import Sequences
from .terms import cross_entropy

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
    by_name: Mapping[str, Tensor] = field(default_factory=dict)
    """Every bound that the path has, or else its loss. One of the two above that it lacks is NaN."""


def estimate_bounds(
    denoiser: Denoiser,
    path: Path,
    rows: Rows,
    *,
    draws: int = 16,
    seed: Sequence[int] = (0,),
    batch_size: int = 32,
    share: tuple[int, int] = (0, 1),
    on_batch: Callable[[int], None] | None = None,
    row_seeds: Sequence[int] | None = None,
) -> Bounds:
    """Estimate the path's bounds with `draws` network passes over each row.

    The passes are dealt into up to `REPLICATES` independent replicates. Within one, noise levels are stratified over
    a row's passes and across the rows. `share=(i, n)` does the i-th of n parts of the work. Neither it nor
    `batch_size` changes what is drawn. With `row_seeds`, a row's noise follows from its own one, wherever it stands:
    levels are then not stratified across the rows.
    """
    if getattr(denoiser, "predicts_posterior", False):
        path = path.with_last_draw()
    strata = [len(part) for part in np.array_split(range(draws), min(draws, REPLICATES))]
    measures = path.bounds or {path.loss_name: cross_entropy}
    integrands = list(dict.fromkeys(measures.values()))  # a path may have one bound under two names
    sums = torch.zeros(len(integrands), len(strata) * len(rows), dtype=torch.float64)
    by_noise = torch.zeros(2, NOISE_BINS, dtype=torch.float64)
    part, parts = share
    passes = islice(_passes(strata, len(rows), seed, row_seeds), part, None, parts)
    while batch := list(islice(passes, batch_size)):
        rngs = [np.random.default_rng([*seed, 1, each.replicate, each.stratum, each.seed]) for each in batch]
        x_1 = rows[[each.row for each in batch]]
        noised = path.noise(x_1, [each.level for each in batch], rngs, for_bound=bool(path.bounds))
        losses = block_losses(denoiser, path, noised, [*integrands, cross_entropy])

        by_pass = reduce(losses[:-1], "bound (passes blocks) -> bound passes", "sum", passes=len(batch))
        cells = torch.tensor([each.replicate * len(rows) + each.row for each in batch])
        sums.index_add_(1, cells, by_pass)
        scored_weight = noised.weight * noised.block.bincount(minlength=len(noised.weight))
        by_noise.index_add_(1, (noised.rest * NOISE_BINS).long(), torch.stack([losses[-1], scored_weight]))
        if on_batch:
            on_batch(len(batch))

    means = rearrange(sums, "bound (replicate row) -> bound replicate row", replicate=len(strata))
    means = means / torch.tensor(strata)[:, None]
    by_name = {name: means[integrands.index(integrand)] for name, integrand in measures.items()}
    absent = torch.full(means.shape[1:], torch.nan, dtype=torch.float64)
    return Bounds(by_name.get("elbo", absent), by_name.get("flow_bound", absent), by_noise, by_name)


class _Pass(NamedTuple):
    replicate: int
    stratum: int
    row: int
    seed: int
    level: float


def _passes(strata: Sequence[int], rows: int, seed: Sequence[int], row_seeds: Sequence[int] | None) -> Iterator[_Pass]:
    """Every network pass. A row's offset within its stratum is mirrored in every other one."""
    for replicate, count in enumerate(strata):
        if row_seeds is None:
            rng = np.random.default_rng([*seed, 0, replicate])
            offsets = rng.permutation(stratified_levels(rows, rng)).tolist()
        else:
            offsets = [np.random.default_rng([*seed, 0, replicate, own]).random() for own in row_seeds]
        for row, offset in enumerate(offsets):
            for stratum in range(count):
                within = 1 - offset if stratum % 2 else offset
                yield _Pass(
                    replicate, stratum, row, row if row_seeds is None else row_seeds[row], (stratum + within) / count
                )


def mean_and_stderr(replicates: Tensor) -> tuple[float, float]:
    """The mean of independent estimates, [replicates], and its standard error."""
    return replicates.mean().item(), replicates.std().item() / math.sqrt(len(replicates))
