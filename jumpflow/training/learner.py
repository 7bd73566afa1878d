"""One step of training, and the state that it changes: the weights, the objective, the optimizers and the EMA."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batches.examples import Examples, keyed_hash
from ..checkpoints.format import Checkpoint
from ..config.parts import is_users
from ..config.train import TrainingConfig
from ..errors import UserError
from ..flow import Batch, Objective, stratified_levels
from ..flow.sequences import Sequences
from ..parts.blueprint import Blueprint
from ..parts.model import Model
from ..parts.weights import State, restore, tensors_of
from ..system.hardware import CPU, name_of, pick_dtype
from ..system.kernels import autocast
from ..system.ranks import Ranks
from .optim import Optimizers
from .parallel import Parallel, buffers_of, by_layout, is_sharded, like, on_first_host, trainable, whole

log = logging.getLogger(__name__)
STEPS_TO_USE_ALL = 20  # an objective may use a weight in only some of its steps
OWN_METRICS = ("loss", "grad_norm", "lr", "tokens", "tokens_per_second")  # logged for every run


def micro_batches(training: TrainingConfig, ranks: Ranks) -> list[list[int]]:
    """This rank's sequences of the global batch, in as many parts as every other rank has."""
    share = math.ceil(training.batch_size / ranks.size)
    parts = math.ceil(share / (training.micro_batch_size or share))
    if parts * ranks.size > training.batch_size:
        raise UserError(
            f"training.batch_size={training.batch_size} cannot give each of {ranks.size} ranks "
            f"{parts} micro-batch(es). Make it a multiple of the number of ranks."
        )
    split = np.array_split(range(training.batch_size), parts * ranks.size)
    return [numbers.tolist() for numbers in split[ranks.rank :: ranks.size]]


@dataclass
class Tally:
    """One rank's share of a step's metrics, each a ratio of two sums. They stay on the device until they are read."""

    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    counts: dict[str, Any] = field(default_factory=lambda: defaultdict(float))

    def add(self, name: str, total: Tensor | float, count: float) -> None:
        self.sums[name] = self.sums[name] + (total.detach().float() if isinstance(total, Tensor) else total)
        self.counts[name] = self.counts[name] + count

    def read(self) -> dict[str, tuple[float, float]]:
        return {name: (float(total), float(self.counts[name])) for name, total in self.sums.items()}


class Learner:
    def __init__(
        self,
        blueprint: Blueprint,
        examples: Examples,
        state: State | None,
        device: torch.device,
        ranks: Ranks,
        default_precision: str | None = None,
        offers: Mapping[str, Callable[["Learner"], Any]] | None = None,
    ) -> None:
        """`offers` makes the further arguments that an objective may take, by name."""
        self.blueprint, self.config, self.examples = blueprint, blueprint.config, examples
        self.device, self.ranks = device, ranks
        self.dtype = pick_dtype(self.config.training.precision or default_precision, device)
        self.parts = micro_batches(self.config.training, ranks)
        self.network = blueprint.network(state, CPU if is_sharded(self.config, ranks) else device, copy=True)
        self.frozen_is_fixed = not is_users(self.config.model.architecture)  # a user's may change what has no gradient
        self.frozen_of_copies: State = {}
        on_demand = {name: partial(make, self) for name, make in (offers or {}).items()}
        self.objective = blueprint.objective(lambda: self._frozen_copy(tensors_of(self.network)), **on_demand)
        minimised = blueprint.with_further_terms(self.objective)
        self.parallel = Parallel(self.network, minimised, self.config, device, self.dtype, ranks)
        self.optimizers = Optimizers(self.network, self.config.optim, self.dtype, self.objective, ranks)
        self.parameters = trainable(self.network)
        self.ema = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        self.unused: list[str] = []

    def step(self, step: int) -> Tally:
        """Take the step with this number, counted from 1. It depends on the seed and the number alone."""
        torch.manual_seed(keyed_hash(self.config.training.seed, step, self.ranks.rank))  # for dropout
        self._begin(step)
        tally = self._compute_gradient(step)
        self._note_unused_weights(step)
        self.optimizers.fill_missing_gradients()
        self.parallel.agree()
        tally.add("grad_norm", self.optimizers.clip_gradient(), 1)
        self.optimizers.step(step)
        self._update_ema(step)
        return tally

    def _note_unused_weights(self, step: int) -> None:
        """A head or an input that the objective never uses would be sampled with, untrained."""
        if step == 1:
            self.unused = list(self.parameters) if is_users(self.config.model.architecture) else []
        self.unused = [name for name in self.unused if self.parameters[name].grad is None]
        if self.unused and step == min(STEPS_TO_USE_ALL, self.config.optim.n_iters):
            log.warning(f"In {step} steps, flow.loss_function has not trained these weights: {', '.join(self.unused)}.")
            self.unused = []

    def _begin(self, step: int) -> None:
        before = dict(self.objective.named_children())
        self.objective.before_step(step, lambda: self._frozen_copy(self._ema_state(self.frozen_of_copies)))
        for name, module in self.objective.named_children():
            is_copy = type(module) is type(self.network) and not trainable(module)
            if name not in before and not is_copy:
                raise UserError(
                    f"flow.loss_function makes {name} in before_step, so a resume would lack it. Make it in __init__."
                )

    def _compute_gradient(self, step: int) -> Tally:
        """Compute the gradient of Σ total / Σ count, with both sums over all micro-batches and ranks."""
        tally, batches = Tally(), self._batches(step)
        for batch in batches:
            is_last = batch is batches[-1]
            with self.parallel.accumulating(more_to_come=not is_last):
                with autocast(self.device, self.dtype):
                    total, loss = self.parallel.loss(batch)
                tally.add("loss", total, loss.count)
                if is_last:
                    count = self.ranks.summed(torch.as_tensor(tally.counts["loss"])).item() or 1
                    # The ranks' gradients are averaged, and we want their sum.
                    self.optimizers.scale_gradient(self.ranks.size / count)
                    total = total / count * self.ranks.size
                total.backward()
            for name, mean in loss.figures.items():
                if name in OWN_METRICS:
                    raise UserError(f"flow.loss_function gives a metric {name}, and train/{name} is taken. Rename it.")
                tally.add(name, mean * loss.count, loss.count)
        return tally

    def _batches(self, step: int) -> list[Batch]:
        """This rank's micro-batches. It reads the other ranks' sequences only for an objective that looks at them."""
        training, size = self.config.training, self.config.training.batch_size
        sees_all = type(self.objective).before_split is not Objective.before_split
        needed = range(size) if sees_all else [number for part in self.parts for number in part]
        levels = stratified_levels(size, np.random.default_rng([training.seed, 0, step]))
        first = (step - 1) // self.objective.steps_a_batch * size
        rngs = {number: np.random.default_rng([training.seed, 1, (step - 1) * size + number]) for number in needed}
        sequences = {number: self.examples.sequence(first + number, rng) for number, rng in rngs.items()}

        def batch_of(numbers: list[int], assigned: Sequence[Any] = ()) -> Batch:
            x_1, own_rngs = Sequences.padded([sequences[each] for each in numbers]), [rngs[each] for each in numbers]
            indices, own = [first + each for each in numbers], [assigned[each] for each in numbers if len(assigned)]
            return Batch(x_1, levels[numbers].tolist(), own_rngs, self.blueprint.path, step, indices, own)

        assigned = self.objective.before_split(batch_of([*needed])) if sees_all else ()
        if sees_all and not (isinstance(assigned, Sized) and len(assigned) == size):
            raise UserError(f"flow.loss_function: before_split must give a value for each of the {size} sequences.")
        return [batch_of(numbers, assigned) for numbers in self.parts]

    @torch.no_grad()
    def _update_ema(self, step: int) -> None:
        """The average spans about the last tenth of the steps so far, so the initial weights soon fade from it."""
        decay = min(self.config.training.ema_decay, (step + 1) / (step + 10))
        for averages, parameters in zip(by_layout(self.ema.values()), by_layout(self.parameters.values()), strict=True):
            torch._foreach_lerp_(averages, parameters, 1 - decay)

    def _frozen_copy(self, state: State) -> nn.Module:
        """The copies share their frozen weights: with the network too, if it has them whole and in that type."""
        copy = self.blueprint.network(state | self.frozen_of_copies, self.device, self.dtype, copy=True)
        if self.frozen_is_fixed:
            self.frozen_of_copies = {name: each for name, each in copy.named_parameters() if not each.requires_grad}
        return copy.eval().requires_grad_(False)

    def _frozen(self) -> State:
        return {name: weights for name, weights in self.network.named_parameters() if name not in self.parameters}

    def _ema_state(self, at_hand: State | None = None) -> State:
        """Frozen weights and buffers are not averaged. Every rank must ask."""
        state = self._frozen() | (at_hand or {}) | buffers_of(self.network) | self.ema
        return {name: whole(tensor.detach()) for name, tensor in state.items()}

    def ema_model(self, dtype: torch.dtype | None = None) -> Model:
        """The model with averaged weights. It may share the learner's tensors, so it is good until the next step."""
        return Model(self.blueprint, self._ema_state(), self.device, dtype or self.dtype, packs=False)

    def checkpoint(
        self, step: int, data: dict[str, list[str]], history: dict[str, Any], with_frozen: bool, copy: bool = True
    ) -> Checkpoint:
        """All that a resume needs, on the CPU. Every rank must ask, and only the first gets the tensors."""
        gathered = partial(on_first_host, ranks=self.ranks, copy=copy)
        buffers = gathered(buffers_of(self.network))
        return Checkpoint(
            self.blueprint,
            step,
            model=gathered(self.parameters) | buffers,
            ema=gathered(self.ema) | buffers,
            frozen=gathered(self._frozen(), copy=copy and not self.frozen_is_fixed) if with_frozen else {},
            buffers=tuple(buffers),
            data=data,
            training={
                "optimizers": self.optimizers.state(gathered),
                "objective": gathered(self._objectives_own()),
                "history": history,
                "precision": name_of(self.dtype),
            },
        )

    def _objectives_own(self) -> State:
        """The objective's own state. Its copies of the network have the frozen weights too, which are stored once."""
        copies = [name for name, module in self.objective.named_children() if type(module) is type(self.network)]
        state = tensors_of(self.objective)
        for attribute, (name, weights) in product(copies, (self._frozen() | self.frozen_of_copies).items()):
            if (own := state.get(f"{attribute}.{name}")) is not None and own.equal(whole(weights).to(own.dtype)):
                del state[f"{attribute}.{name}"]
        return state

    @torch.no_grad()
    def restore(self, ema: State, training: dict[str, Any]) -> None:
        for name, average in self.ema.items():
            average.copy_(like(average, ema[name].to(self.device)))
        self.optimizers.restore(training["optimizers"])
        self._restore_copies(training["objective"])
        restore(self.objective, training["objective"], self.device)

    def _restore_copies(self, saved: State) -> None:
        """Give the objective the copies of the network that it took from `ema()` and kept."""
        modules: dict[str, State] = defaultdict(dict)
        for name, tensor in saved.items():
            attribute, _, within = name.partition(".")
            modules[attribute][within] = tensor
        for attribute, state in modules.items():
            if getattr(self.objective, attribute, None) is None:
                with_frozen = {name: whole(weights.detach()) for name, weights in self._frozen().items()} | state
                if with_frozen.keys() == tensors_of(self.network).keys():
                    setattr(self.objective, attribute, self._frozen_copy(with_frozen))
