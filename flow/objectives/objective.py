"""What an objective is to the learner: clean rows in, and a summed loss with its count out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from numpy.random import Generator
from torch import Tensor, nn

from ..denoiser import Denoiser, check_shape
from ..paths.path import EDGE, Path
from ..rows import Noised, Sequences


@dataclass(frozen=True)
class Batch:
    """One micro-batch of clean rows, on the CPU, with all that it takes to noise them."""

    x_1: Sequences
    levels: Sequence[float]
    """A noise level for each row, uniform on (0, 1). They are stratified over the whole step."""
    rngs: Sequence[Generator]
    """A generator for each row. What is drawn from it does not depend on the ranks or the micro-batches."""
    path: Path
    step: int
    """Counted from 1."""
    examples: Sequence[int] = ()
    """Each row's number among all that the run draws from its data."""

    def noise(self, *, for_bound: bool = False) -> Noised:
        """The rows with noise, for a cross-entropy or for a bound. A second call draws anew, at the same levels."""
        return self.path.noise(self.x_1, self.levels, self.rngs, for_bound=for_bound)

    def noised_as(self, x_t: Tensor, kappa: Tensor) -> Noised:
        """The rows with noise of your own, `x_t`, [B, L], for a cross-entropy. `kappa` is as in `Noised`."""
        kappa = kappa.double().clamp(EDGE, 1 - EDGE)
        is_scored = self.x_1.free & torch.from_numpy(self.path.uncertain(x_t.numpy()))
        return Noised(
            x_1=self.x_1.tokens,
            x_t=replace(self.x_1, tokens=x_t.where(self.x_1.free, self.x_1.tokens)),
            t=torch.from_numpy(self.path.schedule.time(kappa.numpy())),
            kappa=kappa,
            rest=1 - kappa,
            weight=torch.ones_like(kappa),
            at=is_scored.flatten().nonzero()[:, 0],
            count=int(is_scored.sum()),
            block_size=self.path.block_size,
        )


@dataclass(frozen=True)
class Loss:
    """A step minimises Σ total / Σ count, with both sums over its micro-batches and ranks."""

    total: Tensor
    count: float
    figures: Mapping[str, Tensor | float] = field(default_factory=dict)
    """Means over this micro-batch. They are averaged by `count`, and logged as `train/NAME`."""

    def __post_init__(self) -> None:
        check_shape(self.total, "flow.loss_function must give a Loss whose total is a scalar tensor,", {})
        for name, figure in self.figures.items():
            if not isinstance(figure, int | float):
                check_shape(figure, f"flow.loss_function must give the figure {name} as a number, or a tensor", {})


class Objective(nn.Module):
    """A training method. Its parameters are trained and its buffers kept; both are equal over ranks, and saved."""

    inherits: ClassVar[Sequence[str]] = ()
    """Config keys that must be as the run of `init_from` had them."""
    steps_a_batch: int = 1
    """So many steps in a row get the same examples, each time with new random numbers."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, network: Denoiser, batch: Batch) -> Loss:
        """The loss of one micro-batch. It may run the network any number of times."""
        raise NotImplementedError

    def before_step(self, step: int, ema: Callable[[], nn.Module]) -> None:
        """Called once a step, before its micro-batches. `ema()` makes a frozen copy of the averaged network."""
