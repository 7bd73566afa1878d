"""One step of training, and the state that it changes: the weights, the optimizers and the EMA."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..config.train import TrainingConfig
from ..errors import UserError
from ..flow import Noised, stratified_levels, total_loss
from ..parts.blueprint import Blueprint, Model, State
from ..rows.examples import Examples
from ..rows.layout import collate
from ..rows.order import keyed_hash
from ..system.hardware import autocast, pick_dtype
from ..system.ranks import Ranks
from .distillation import Teacher
from .optim import Optimizers
from .parallel import accumulating, like, parallelise, whole


def micro_batches(training: TrainingConfig, ranks: Ranks) -> list[list[int]]:
    """This rank's rows of the global batch, in as many parts as every other rank has."""
    share = math.ceil(training.batch_size / ranks.size)
    parts = math.ceil(share / (training.micro_batch_size or share))
    if parts * ranks.size > training.batch_size:
        raise UserError(
            f"training.batch_size={training.batch_size} cannot give each of {ranks.size} ranks "
            f"{parts} micro-batch(es). Make it a multiple of the number of ranks."
        )
    split = np.array_split(range(training.batch_size), parts * ranks.size)
    return [rows.tolist() for rows in split[ranks.rank :: ranks.size]]


class Learner:
    def __init__(
        self, blueprint: Blueprint, examples: Examples, state: State | None, device: torch.device, ranks: Ranks
    ) -> None:
        self.blueprint, self.config, self.examples = blueprint, blueprint.config, examples
        self.device, self.ranks = device, ranks
        self.dtype = pick_dtype(self.config.training.precision, device)
        distilling = bool(self.config.flow.distillation_rounds)
        self.parts = micro_batches(self.config.training, ranks)
        torch.manual_seed(self.config.training.seed)
        self.network = blueprint.network(state and {name: w.to(torch.float32, copy=True) for name, w in state.items()})
        self.objective = parallelise(self.network, self.config, device, ranks)
        self.parameters = dict(self.network.named_parameters())
        self.optimizers = Optimizers(self.network, self.config.optim, self.dtype)
        self.ema = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        self.teacher = Teacher(blueprint, self.ema, device, self.dtype) if distilling else None

    def step(self, step: int) -> Tensor:
        """Take the step with this number, counted from 1. It depends on the seed and the number alone.

        Returns this rank's share of the loss, and of the gradient's norm. They stay on the device.
        """
        if self.teacher:
            self.teacher.prepare(step, self.ema)
        batches = self._noised(step)
        count = self.ranks.summed(torch.tensor(sum(noised.count for noised, _ in batches))).item()
        torch.manual_seed(keyed_hash(self.config.training.seed, step, self.ranks.rank))  # for dropout
        loss = torch.zeros((), device=self.device)
        for number, (noised, rngs) in enumerate(batches, 1):
            with accumulating(self.objective, more_to_come=number < len(batches)):
                with autocast(self.device, self.dtype):
                    term = self.teacher.loss(step, noised, rngs) if self.teacher else self.config.flow.loss_function
                    of_network = partial(total_loss, source=self.blueprint.path.source, noised=noised, loss=term)
                    share = self.objective(of_network) / count
                (share * self.ranks.size).backward()  # the ranks' gradients are averaged, and we want their sum
            loss += share.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.optim.grad_clip or math.inf)
        self.optimizers.step(step)
        self._update_ema(step)
        return torch.stack([loss, whole(norm) / self.ranks.size])

    def _noised(self, step: int) -> list[tuple[Noised, list[Generator]]]:
        training, for_bound = self.config.training, self.config.flow.loss_function != "cross_entropy"
        levels = stratified_levels(training.batch_size, np.random.default_rng([training.seed, 0, step]))
        batches = []
        for rows in self.parts:
            indices = [(step - 1) * training.batch_size + row for row in rows]
            rngs = [np.random.default_rng([training.seed, 1, index]) for index in indices]
            x_1 = collate(list(map(self.examples.row, indices, rngs)))
            batches.append((self.blueprint.path.noise(x_1, levels[rows].tolist(), rngs, for_bound=for_bound), rngs))
        return batches

    @torch.no_grad()
    def _update_ema(self, step: int) -> None:
        """The average spans about the last tenth of the steps so far, so the initial weights soon fade from it."""
        decay = min(self.config.training.ema_decay, (step + 1) / (step + 10))
        torch._foreach_lerp_(list(self.ema.values()), list(self.parameters.values()), 1 - decay)

    def ema_model(self) -> Model:
        return Model(self.blueprint, {name: whole(w) for name, w in self.ema.items()}, self.device, self.dtype)

    def state(self) -> tuple[State, State, dict[str, Any]]:
        """The weights, their EMA and the rest: whole, and on the CPU. Every rank must ask."""
        model, ema = ({name: whole(w.detach()).cpu() for name, w in s.items()} for s in (self.parameters, self.ema))
        teacher = {"teacher": self.teacher.state()} if self.teacher else {}
        return model, ema, {"optimizers": self.optimizers.state()} | teacher

    def restore(self, ema: State, rest: dict[str, Any]) -> None:
        self.ema = {name: like(p, ema[name].to(self.device, copy=True)) for name, p in self.parameters.items()}
        self.optimizers.restore(rest["optimizers"])
        if self.teacher:
            self.teacher.restore(rest["teacher"])
