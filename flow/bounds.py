"""Monte Carlo estimates of a path's upper bounds on the negative log-likelihood."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from einops import rearrange, reduce
from torch import Tensor

from .adapters import as_network
from .losses import block_losses, cross_entropy
from .network import STATE
from .paths.path import stratified_levels
from .paths.process import Process
from .posterior import named_outputs
from .sequences import Sequences

REPLICATES = 8
NOISE_BINS = 10


class Dataset(Protocol):
    """Anything that hands out batches by the sequences' numbers, as `Sequences` does."""

    def __len__(self) -> int: ...

    def __getitem__(self, sequences: Sequence[int]) -> Sequences: ...


@dataclass(frozen=True)
class Bounds:
    """Sums in nats and float64. Those of several shares add up to those of the whole."""

    elbo: Tensor
    """[replicates, sequences]: independent, unbiased estimates of each sequence's ELBO."""
    flow_bound: Tensor
    """The same for the generalized-KL bound. With the mask source it equals `elbo`."""
    by_noise: Tensor
    """[2, NOISE_BINS]: summed cross-entropy, and the weight that it is summed over, in even bins of 1 − κ."""
    by_name: Mapping[str, Tensor] = field(default_factory=dict)
    """Every bound that the path has, or else its loss. One of the two above that it lacks is NaN."""


@torch.no_grad()
def estimate_bounds(
    network: Any,
    path: Process,
    sequences: Dataset,
    *,
    draws: int = 16,
    seed: Sequence[int] = (0,),
    batch_size: int = 32,
    share: tuple[int, int] = (0, 1),
    on_batch: Callable[[int], None] | None = None,
    own_seeds: Sequence[int] | None = None,
) -> Bounds:
    """Estimate the path's bounds with `draws` network passes over each sequence.

    The passes are dealt into up to `REPLICATES` independent replicates. Within one, noise levels are stratified over a
    sequence's passes and across the sequences. `share=(i, n)` does the i-th of n parts of the work. Neither it nor
    `batch_size` changes what is drawn. With `own_seeds`, a sequence's noise follows from its own one, wherever it
    stands: levels are then not stratified across the sequences.

    A network that carries state gets it from a first pass on the same noise. So the bounds are those of the model that
    makes two passes in every step. They do not hold for a sampler that carries the state from step to step.
    """
    network = as_network(network, path)
    path = path.for_bounds(network.predicts_posterior)
    strata = [len(part) for part in np.array_split(range(draws), min(draws, REPLICATES))]
    measures = path.bounds or {path.loss_name: cross_entropy}
    integrands = list(dict.fromkeys(measures.values()))  # a path may have one bound under two names
    sums = torch.zeros(len(integrands), len(strata) * len(sequences), dtype=torch.float64)
    by_noise = torch.zeros(2, NOISE_BINS, dtype=torch.float64)
    part, parts = share
    passes = islice(_passes(strata, len(sequences), seed, own_seeds), part, None, parts)
    while batch := list(islice(passes, batch_size)):
        rngs = [np.random.default_rng([*seed, 1, each.replicate, each.stratum, each.seed]) for each in batch]
        x_1 = sequences[[each.sequence for each in batch]]
        noised = path.noise(x_1, [each.level for each in batch], rngs, for_bound=bool(path.bounds))
        if network.carries_state:
            noised = noised.with_inputs(**named_outputs(network, path, noised, STATE))
        losses = block_losses(network, path, noised, [*integrands, cross_entropy])

        by_pass = reduce(losses[:-1], "bound (passes blocks) -> bound passes", "sum", passes=len(batch))
        cells = torch.tensor([each.replicate * len(sequences) + each.sequence for each in batch])
        sums.index_add_(1, cells, by_pass)
        scored_weight = noised.weight * noised.block.bincount(minlength=len(noised.weight))
        by_noise.index_add_(1, (noised.rest * NOISE_BINS).long(), torch.stack([losses[-1], scored_weight]))
        if on_batch:
            on_batch(len(batch))

    means = rearrange(sums, "bound (replicate sequence) -> bound replicate sequence", replicate=len(strata))
    means = means / torch.tensor(strata)[:, None]
    by_name = {name: means[integrands.index(integrand)] for name, integrand in measures.items()}
    absent = torch.full(means.shape[1:], torch.nan, dtype=torch.float64)
    return Bounds(by_name.get("elbo", absent), by_name.get("flow_bound", absent), by_noise, by_name)


class _Pass(NamedTuple):
    replicate: int
    stratum: int
    sequence: int
    seed: int
    level: float


def _passes(
    strata: Sequence[int], sequences: int, seed: Sequence[int], own_seeds: Sequence[int] | None
) -> Iterator[_Pass]:
    """Every network pass. A sequence's offset within its stratum is mirrored in every other one."""
    for replicate, count in enumerate(strata):
        if own_seeds is None:
            rng = np.random.default_rng([*seed, 0, replicate])
            offsets = rng.permutation(stratified_levels(sequences, rng)).tolist()
        else:
            offsets = [np.random.default_rng([*seed, 0, replicate, own]).random() for own in own_seeds]
        for sequence, offset in enumerate(offsets):
            for stratum in range(count):
                within = 1 - offset if stratum % 2 else offset
                own_seed = sequence if own_seeds is None else own_seeds[sequence]
                yield _Pass(replicate, stratum, sequence, own_seed, (stratum + within) / count)


def mean_and_stderr(replicates: Tensor) -> tuple[float, float]:
    """The mean of independent estimates, [replicates], and its standard error."""
    return replicates.mean().item(), replicates.std().item() / math.sqrt(len(replicates))
