"""Feynman-Kac steering (arXiv 2501.06848): several requests for one sample, which are weighed and resampled on the way.

The target is p(x)·exp(λ·r(x)). A weight is multiplied by exp(new − last estimate of λ·r). The first estimate is 0 and
the last is the true value, so the product is right whatever the others were. A filter's weights go in as they come.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from ..chains import Ask, AskNext
from ..engine import Engine, Request
from ..paths.path import Path
from ..sequences import TokenSequence

Estimate = Callable[[Sequence[Request], Sequence[TokenSequence]], np.ndarray]
"""λ·r of the particles, from their completions. The id V stands where nothing is drawn yet."""


class ParticleGroup:
    """The particles of one sample. It goes by their own progress, so the other requests do not change what it does."""

    def __init__(self, requests: list[Request], rng: Generator, resamplings: int, estimate: Estimate | None) -> None:
        """The particles are resampled at so many evenly spaced points of the way."""
        self.requests, self.rng, self.resamplings, self.estimate = requests, rng, resamplings, estimate
        self.log_weights, self.estimates = np.zeros((2, len(requests)))
        self.points_passed = self.earlier_passes = 0
        self.effective_size = float(len(requests))
        """The least that it has been."""

    @property
    def passes(self) -> int:
        """The passes of the network that all the group's requests have taken so far."""
        return self.earlier_passes + sum(request.passes for request in self.requests)

    def replace(self, number: int, request: Request) -> None:
        self.earlier_passes += self.requests[number].passes
        self.requests[number] = request

    def after_step(self, engine: Engine) -> None:
        for number, request in enumerate(self.requests):
            if request.filter.log_weight:
                self.log_weights[number] += request.filter.log_weight()
                request.filter.log_weight = None
        progress = np.mean(
            [each.decoding.progress(each.sequence, each.ask) if each.ask else 1 for each in self.requests]
        )
        point = int(progress * (self.resamplings + 1))
        if self.points_passed < point <= self.resamplings:
            self.points_passed = point
            self.reweigh(self.estimate(self.requests, self._completions(engine)) if self.estimate else self.estimates)
            self._resample(engine)

    def reweigh(self, estimates: np.ndarray) -> None:
        self.log_weights += estimates - self.estimates
        self.estimates = estimates.copy()
        self.effective_size = min(self.effective_size, _effective_size(self.log_weights))

    def choose(self) -> int:
        """The number of one particle, which is drawn by the weights."""
        return int(self.rng.choice(len(self.requests), p=_normalised(self.log_weights)))

    def _completions(self, engine: Engine) -> list[TokenSequence]:
        """Copies of the sequences, with one draw from the posterior wherever their current block is still open."""
        copies, asks = {request: request.sequence.copy() for request in self.requests}, {}
        for request, copy in copies.items():
            if request.ask is None or isinstance(request.ask, AskNext) or not isinstance(engine.path, Path):
                continue
            block = request.ask.block or range(len(copy))
            copy.tokens[block.stop :][copy.free[block.stop :]] = engine.path.vocab_size
            is_open = (copy.free & engine.path.uncertain(copy.tokens))[block.start : block.stop]
            at = block.start + np.flatnonzero(is_open)
            asks[request] = Ask(at, request.ask.kappa, inputs=request.ask.inputs, block=request.ask.block)
        for request, draws in engine.answers(asks).items():
            copies[request].tokens[asks[request].at] = draws.tokens
            request.filter.log_weight = None  # these draws are not kept
        return list(copies.values())

    def _resample(self, engine: Engine) -> None:
        """If the effective size is under half. It is systematic: one uniform number places evenly spaced points."""
        count = len(self.requests)
        if _effective_size(self.log_weights) >= count / 2:
            return
        edges = _normalised(self.log_weights).cumsum()[:-1]
        chosen = np.searchsorted(edges, (self.rng.random() + np.arange(count)) / count, side="right")
        offspring = np.bincount(chosen, minlength=count)
        replaced, parents = np.flatnonzero(offspring == 0), np.repeat(np.arange(count), (offspring - 1).clip(0))
        self.estimates[replaced] = self.estimates[parents]
        self.log_weights[:] = np.logaddexp.reduce(self.log_weights) - np.log(count)
        for number, parent in zip(replaced.tolist(), parents.tolist(), strict=True):
            engine.cancel(self.requests[number])
            self.replace(number, engine.fork(self.requests[parent], self.requests[number].rng))


def _normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _effective_size(log_weights: np.ndarray) -> float:
    return float(1 / (_normalised(log_weights) ** 2).sum())
