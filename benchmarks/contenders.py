"""The two sides of the speed benchmark, set up for training and for sampling on random tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import count

import numpy as np
import torch
from baseline import KEYS, Baseline
from measuring import seconds, seconds_a_call

from jumpflow.config.fields import build
from jumpflow.config.inference import SampleOptions
from jumpflow.config.train import TrainConfig
from jumpflow.parts.blueprint import Blueprint
from jumpflow.parts.model import Model
from jumpflow.rows.examples import Examples
from jumpflow.sampling.generate import Sampling
from jumpflow.sampling.prompts import Prompt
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

    def blueprint(self) -> Blueprint:
        keys = {
            "model.n_blocks": self.layers,
            "model.hidden_size": self.width,
            "model.n_heads": self.width // 64,
            "model.length": self.length,
            "model.compile": self.compiled,
            "flow.source_distribution": self.source,
            "flow.loss_function": "generalized_kl",
            "training.batch_size": self.rows,
            "training.precision": str(self.dtype).removeprefix("torch."),
        }
        return Blueprint(build(TrainConfig, KEYS | keys), Identity(self.vocab_size, None))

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


def our_training(case: Case) -> Contender:
    blueprint, steps = case.blueprint(), count(1)
    store = Store.in_memory([np.random.default_rng(0).integers(case.vocab_size, size=100 * case.length)])
    examples = Examples([store], blueprint.layout, blueprint.config.data, 0)
    learner = Learner(blueprint, examples, None, case.device, Ranks())
    flops = 3 * case.flops(0.5 if case.source == "mask" else 1, 1)
    return Contender(flops, lambda: seconds(lambda: learner.step(next(steps))))


def baseline_training(case: Case) -> Contender:
    baseline, steps = Baseline(case.blueprint(), case.device, case.dtype), count(1)
    x_1 = torch.randint(case.vocab_size, (case.rows, case.length))
    return Contender(3 * case.flops(1, 1), lambda: seconds(lambda: baseline.step(next(steps), x_1)))


def our_sampling(case: Case) -> Contender:
    def sampling(case: Case) -> Sampling:
        blueprint = case.blueprint()
        model = Model(blueprint, blueprint.network().state_dict(), case.device, case.dtype)
        if case.compiled:
            model.compile()
        return Sampling(model, SampleOptions(num_samples=case.rows, batch_size=case.rows), [Prompt()])

    # Which steps need the network is decided without it, so a small one makes just as many calls.
    list(counted := sampling(replace(case, layers=1, width=64, vocab_size=2, compiled=False)))
    timed, calls = sampling(case), counted.cost.calls

    def estimate() -> float:
        if case.source != "mask":  # the last step draws everywhere
            list(Sampling(timed.model, replace(timed.options, steps=1), [Prompt()]))
        return calls * seconds_a_call(lambda: list(timed), timed.model.network.embedding, case.calls)

    flops = counted.cost.rows / case.rows * case.flops(0, 0)
    return Contender(flops, estimate, (lambda: seconds(lambda: list(timed))) if case.whole else None)


def baseline_sampling(case: Case) -> Contender:
    baseline = Baseline(case.blueprint(), case.device, case.dtype)
    baseline.network.eval()
    x_0, times = baseline.noise((case.rows, case.length)), torch.linspace(0, 1, case.length + 1)
    return Contender(
        case.length * case.flops(1, 1),
        lambda: case.length * seconds_a_call(lambda: baseline.sample(x_0, times), baseline.posterior, case.calls),
    )


WORK = {"training": [baseline_training, our_training], "sampling": [baseline_sampling, our_sampling]}
if not find_spec("flow_matching"):
    print("The flow-matching package is not installed, so there is no baseline: these figures are ours alone.")
    WORK = {work: sides[1:] for work, sides in WORK.items()}
