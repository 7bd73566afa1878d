"""The teacher of a distillation run, round by round."""

from collections.abc import Sequence

import torch
from numpy.random import Generator

from ..flow import Noised, distillation_term
from ..flow.terms import Term
from ..parts.blueprint import Blueprint, Model, State
from .parallel import whole


class Teacher:
    """The rounds share the steps evenly. Each makes the student's EMA the teacher, at twice the step size."""

    def __init__(self, blueprint: Blueprint, state: State, device: torch.device, dtype: torch.dtype) -> None:
        self.blueprint, self.config, self.device, self.dtype = blueprint, blueprint.config, device, dtype
        self.restore(state)

    def round(self, step: int) -> int:
        """Counted from 0, for a step that is counted from 1."""
        return (step - 1) * self.config.flow.distillation_rounds // self.config.optim.n_iters

    def prepare(self, step: int, ema: State) -> None:
        if step > 1 and self.round(step) != self.round(step - 1):
            self.restore(ema)

    def loss(self, step: int, noised: Noised, rngs: Sequence[Generator]) -> Term:
        flow = self.config.flow
        assert flow.sampling_steps is not None
        steps = flow.sampling_steps * 2 ** (flow.distillation_rounds - self.round(step))
        return distillation_term(self.model.network, self.blueprint.path, noised, steps, rngs)

    def state(self) -> State:
        return {name: weights.cpu() for name, weights in self.model.network.state_dict().items()}

    def restore(self, state: State) -> None:
        own = {name: whole(weights).clone() for name, weights in state.items()}
        self.model = Model(self.blueprint, own, self.device, self.dtype)
