"""What an objective is to the learner: clean sequences in, and a summed loss with its count out.

The usual one is `PerPosition`, the mean of a loss over the scored positions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from numpy.random import Generator
from torch import Tensor, nn

from jumpflow.errors import UserError

from ..fused import other_leaves
from ..losses import Scored, Term, elbo, generalized_kl, total_loss
from ..network import check_shape
from ..paths.path import EDGE
from ..requirements import needs
from ..sequences import Noised, Sequences


@dataclass(frozen=True)
class Batch:
    """One micro-batch of clean sequences, on the CPU, with all that it takes to noise them."""

    x_1: Sequences
    levels: Sequence[float]
    """A noise level for each sequence, uniform on (0, 1). They are stratified over the whole step."""
    rngs: Sequence[Generator]
    """A generator for each sequence. What is drawn from it does not depend on the ranks or the micro-batches."""
    path: Any
    """The `Process`."""
    step: int
    """Counted from 1."""
    examples: Sequence[int] = ()
    """Each sequence's number among all that the run draws from its data."""
    assigned: Sequence[Any] = ()
    """What `Objective.before_split` gave for each sequence."""

    def noise(self, *, for_bound: bool = False) -> Noised:
        """The sequences with noise, for a cross-entropy or for a bound.

        A second call draws anew, at the same levels.
        """
        return self.path.noise(self.x_1, self.levels, self.rngs, for_bound=for_bound)

    def noised_as(self, x_t: Tensor, kappa: Tensor) -> Noised:
        """The sequences with noise of your own, `x_t`, [B, L], for a cross-entropy. `kappa` is as in `Noised`."""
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
        for name, value in self.figures.items():
            if not isinstance(value, int | float):
                check_shape(value, f"flow.loss_function must give the metric {name} as a number, or a tensor", {})


class Objective(nn.Module):
    """A training method. Its parameters are trained and its buffers kept; both are equal over ranks, and saved."""

    inherits: ClassVar[Sequence[str]] = ()
    """Config keys that must be as the run of `init_from` had them."""
    steps_a_batch: int = 1
    """So many consecutive steps get the same examples, each time with new random numbers."""
    needs_replies: ClassVar[bool] = True
    """False if the data may be prompts alone."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, network: Any, batch: Batch) -> Loss:
        """The loss of one micro-batch. It may run the network any number of times."""
        raise NotImplementedError

    def before_step(self, step: int, ema: Callable[[], nn.Module]) -> None:
        """Called once per step, before its micro-batches. `ema()` makes a frozen copy of the averaged network."""

    def before_split(self, batch: Batch) -> Sequence[Any]:
        """Sees a step's whole batch, the same on every rank, and gives a value for each sequence, as a coupling does.

        `forward` finds those of its micro-batch in `Batch.assigned`.
        """
        return ()

    def prepared_data(self, data: Any) -> Any:
        """What to train on, given the run's `TrainingData`. It is called once, before the ranks join."""
        return data.as_read


class PerPosition(Objective):
    """The mean of `term` over the scored positions, or with `for_bound` its integral over κ, per token.

    A term that is an `nn.Module` has its parameters trained.
    """

    def __init__(self, term: Term, for_bound: bool = False) -> None:
        super().__init__()
        self.term, self.for_bound = term, for_bound

    def forward(self, network: Any, batch: Batch) -> Loss:
        noised = batch.noise(for_bound=self.for_bound)
        return Loss(total_loss(network, batch.path, noised, self._checked_term), noised.count)

    def _checked_term(self, scored: Scored) -> Tensor:
        """A term with parameters never runs compiled, so the check can be left out there."""
        values = self.term(scored)
        if torch.compiler.is_compiling() or not isinstance(values, Tensor):
            return values
        if set(other_leaves(values, vars(scored).values())) - set(self.parameters()):
            raise UserError(
                "flow.loss_function uses a parameter that nothing would train or save. "
                "Make the loss a class, with the parameter as its attribute."
            )
        return values


@needs("elbo")
class Elbo(PerPosition):
    def __init__(self) -> None:
        super().__init__(elbo, for_bound=True)


@needs("flow_bound")
class GeneralizedKL(PerPosition):
    def __init__(self) -> None:
        super().__init__(generalized_kl, for_bound=True)
