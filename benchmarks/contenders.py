"""The sides of the speed benchmark, set up for training and for sampling on random tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import Any

import numpy as np
import torch
from baseline import KEYS, Baseline
from measuring import seconds, seconds_a_call

from jumpflow.batches.examples import Examples
from jumpflow.config.fields import build
from jumpflow.config.inference import SampleOptions
from jumpflow.config.train import TrainConfig
from jumpflow.parts.blueprint import Blueprint
from jumpflow.parts.model import Model
from jumpflow.sampling.generate import Sampling
from jumpflow.sampling.prompts import Prompt
from jumpflow.system.hardware import CPU, name_of
from jumpflow.system.ranks import Ranks
from jumpflow.tokens.store import Store
from jumpflow.tokens.tokenizers import Identity
from jumpflow.training.learner import Learner


@dataclass(frozen=True)
class Case:
    layers: int
    width: int
    length: int
    rows: int
    device: torch.device
    dtype: torch.dtype
    vocab_size: int = 50257
    source: str = "mask"
    compiled: bool = False
    calls: int = 2
    """How many network calls of a sampling run are timed."""
    whole: bool = False
    """Time all of our sampling run instead."""

    def blueprint(self, more: dict[str, Any] | None = None) -> Blueprint:
        keys = {
            "model.n_blocks": self.layers,
            "model.hidden_size": self.width,
            "model.n_heads": self.width // 64,
            "model.length": self.length,
            "model.compile": self.compiled,
            "flow.source_distribution": self.source,
            "flow.loss_function": "generalized_kl",
            "training.batch_size": self.rows,
            "training.precision": name_of(self.dtype),
        }
        return Blueprint(build(TrainConfig, KEYS | keys | (more or {})), Identity(self.vocab_size, None))

    def flops(self, scored: float, queries: float) -> float:
        """Of the products in one forward pass. The shares of the positions that the last layer serves are given."""
        square, attention = 2 * self.width**2, 4 * self.length * self.width
        last = 2 * square + queries * (square + attention) + scored * (9 * square + 2 * self.width * self.vocab_size)
        return self.rows * self.length * ((self.layers - 1) * (12 * square + attention) + last)


@dataclass(frozen=True)
class Contender:
    flops: float
    estimate: Callable[[], float]
    """Does a training step, or a piece of a sampling run that holds its peak of memory. Returns the whole's time."""
    whole: Callable[[], float] | None = None

    def seconds(self) -> float:
        return (self.whole or self.estimate)()


def our_training(case: Case, keys: dict[str, Any] | None = None) -> Contender:
    blueprint, steps = case.blueprint(keys), count(1)
    store = Store.in_memory([np.random.default_rng(0).integers(case.vocab_size, size=100 * case.length)])
    examples = Examples([store], blueprint.layout, blueprint.config.data, 0)
    learner = Learner(blueprint, examples, None, case.device, Ranks())
    flops = 3 * case.flops(0.5 if case.source == "mask" else 1, 1)
    return Contender(flops, lambda: seconds(lambda: learner.step(next(steps))))


def baseline_training(case: Case, loss: str) -> Contender:
    baseline, steps = Baseline(case.blueprint({"flow.loss_function": loss}), case.device, case.dtype), count(1)
    x_1 = torch.randint(case.vocab_size, (case.rows, case.length))
    return Contender(3 * case.flops(1, 1), lambda: seconds(lambda: baseline.step(next(steps), x_1)))


def our_sampling(case: Case, cuda_graph: bool = False) -> Contender:
    def sampling(case: Case, cuda_graph: bool = False) -> Sampling:
        blueprint = case.blueprint()
        model = Model(blueprint, blueprint.network().state_dict(), case.device, case.dtype)
        if case.compiled:
            model.compile()
        options = SampleOptions(num_samples=case.rows, batch_size=case.rows, cuda_graph=cuda_graph)
        return Sampling(model, options, [Prompt()])

    # Which steps need the network is decided without it, so a small one makes just as many calls.
    list(
        counted := sampling(
            replace(case, layers=1, width=64, vocab_size=2, compiled=False, device=CPU, dtype=torch.float32)
        )
    )
    timed, calls = sampling(case, cuda_graph), counted.cost.calls

    def estimate() -> float:
        if case.source != "mask":  # the last step draws everywhere
            list(Sampling(timed.model, replace(timed.options, steps=1), [Prompt()]))
        return calls * seconds_a_call(lambda: list(timed), timed.model.network.embedding, case.calls)

    flops = counted.cost.passes / case.rows * case.flops(0, 0)

    def whole() -> float:
        return seconds(lambda: list(timed))

    if cuda_graph:  # a replay calls no module, so no call can be timed alone
        return Contender(flops, whole)
    return Contender(flops, estimate, whole if case.whole else None)


def eulers_solver(case: Case) -> Contender:
    baseline = Baseline(case.blueprint(), case.device, case.dtype)
    baseline.network.eval()
    x_0, times = baseline.noise((case.rows, case.length)), torch.linspace(0, 1, case.length + 1)
    return Contender(
        case.length * case.flops(1, 1),
        lambda: case.length * seconds_a_call(lambda: baseline.sample(x_0, times), baseline.posterior, case.calls),
    )


def bare_passes(case: Case, reuses: bool) -> Contender:
    """The network alone, with no solver and no draw. No sampler that runs it densely is faster.

    With `reuses`, a pass follows only a step that changed the batch, as in MDLM. Each token falls in one step, evenly.
    """
    baseline = Baseline(case.blueprint(), case.device, case.dtype)
    baseline.network.eval()
    x_0, passes = baseline.noise((case.rows, case.length)), float(case.length)
    if reuses:
        passes = 1 + (case.length - 1) * (1 - (1 - 1 / case.length) ** x_0.numel())
    return Contender(passes * case.flops(1, 1), lambda: passes * seconds(lambda: baseline.forward(x_0)))


OURS = "**ours**"
HAS_PACKAGE = bool(find_spec("flow_matching"))


def contenders(work: str, case: Case) -> dict[str, Callable[[Case], Contender]]:
    """By name. Two baselines need the `flow-matching` package, and are left out without it."""
    sides: dict[str, Callable[[Case], Contender]] = {}
    if work == "training":
        if HAS_PACKAGE:
            sides["generalized KL"] = partial(baseline_training, loss="generalized_kl")
        sides["cross-entropy"] = partial(baseline_training, loss="cross_entropy")
        return sides | {OURS: our_training}
    if HAS_PACKAGE:
        sides["Euler solver"] = eulers_solver
    sides["bare passes"] = partial(bare_passes, reuses=False)
    if case.source == "mask":  # with any other, the network takes the time, and no pass can be reused
        sides["bare passes, reused"] = partial(bare_passes, reuses=True)
    sides[OURS] = our_sampling
    if case.device.type == "cuda":
        sides["ours, `cuda_graph=true`"] = partial(our_sampling, cuda_graph=True)
    return sides
