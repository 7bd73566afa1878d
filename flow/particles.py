"""Feynman-Kac steering (arXiv 2501.06848): several rows for one sample, which are weighed and resampled on the way.

The target is p(x)·exp(λ·r(x)). A weight is multiplied by exp(new − last estimate of λ·r). The first estimate is 0 and
the last is the true value, so the product is right whatever the others were. A constraint's weights go in as they come.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from .rows import Sequences


class Population:
    """One sample's particles."""

    def __init__(self, size: int, rng: Generator) -> None:
        self.log_weights, self.estimates = np.zeros((2, size))
        self.rng = rng
        self.effective_size = float(size)
        """The least that it has been."""

    def reweigh(self, members: Sequence[int], estimates: np.ndarray) -> None:
        self.log_weights[members] += estimates - self.estimates[members]
        self.estimates[members] = estimates
        self.effective_size = min(self.effective_size, _effective_size(self.log_weights))

    def resample(self, members: Sequence[int]) -> dict[int, int]:
        """If the effective size is under half. Returns the parent of each member that is replaced; the others stay.

        It is systematic: one uniform number places evenly spaced points on the weights.
        """
        log_weights, count = self.log_weights[members], len(members)
        if _effective_size(log_weights) >= count / 2:
            return {}
        edges = _normalised(log_weights).cumsum()[:-1]
        chosen = np.searchsorted(edges, (self.rng.random() + np.arange(count)) / count, side="right")
        offspring = np.bincount(chosen, minlength=count)
        replaced, parents = np.asarray(members)[offspring == 0], np.repeat(members, (offspring - 1).clip(0))
        self.estimates[replaced] = self.estimates[parents]
        self.log_weights[members] = np.logaddexp.reduce(log_weights) - np.log(count)
        return dict(zip(replaced.tolist(), parents.tolist(), strict=True))

    def choose(self) -> int:
        return int(self.rng.choice(len(self.log_weights), p=_normalised(self.log_weights)))


def _normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _effective_size(log_weights: np.ndarray) -> float:
    return float(1 / (_normalised(log_weights) ** 2).sum())


@dataclass
class Particles:
    """The populations of a batch. Each goes by its own rows' progress, so the batch does not change what it does."""

    places: Sequence[tuple[Population, int]]
    """For each row, its population and its number there."""
    resamplings: int
    """At so many evenly spaced points of the way."""
    estimate: Callable[[Sequence[int], Sequences], np.ndarray] | None
    """λ·r of some rows, from their completions. The id V stands where nothing is drawn yet."""
    on_fork: Callable[[int, int], None]
    """Gets a row, and the row that it has become a copy of."""
    passed: dict[Population, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows: dict[Population, dict[int, int]] = {}  # by member
        for row, (population, member) in enumerate(self.places):
            self.rows.setdefault(population, {})[member] = row

    def add(self, row: int, log_weight: float) -> None:
        population, member = self.places[row]
        population.log_weights[member] += log_weight

    def due(self, moved: Collection[int], progress: np.ndarray) -> list[int]:
        """The rows of the populations that have just passed one of the points. `progress` is from 0 to 1, by row."""
        rows = []
        for population in dict.fromkeys(self.places[row][0] for row in moved):
            own = list(self.rows[population].values())
            point = int(progress[own].mean() * (self.resamplings + 1))
            if self.passed.get(population, 0) < point <= self.resamplings:
                self.passed[population] = point
                rows += own
        return rows

    def resample(self, estimates: Mapping[int, float]) -> dict[int, int]:
        """Takes the estimates of the rows that are due, and returns the parent of each row that is replaced."""
        parents: dict[int, int] = {}
        for population in dict.fromkeys(self.places[row][0] for row in estimates):
            rows = self.rows[population]
            population.reweigh(list(rows), np.array([estimates[row] for row in rows.values()]))
            parents |= {rows[member]: rows[parent] for member, parent in population.resample(list(rows)).items()}
        return parents
