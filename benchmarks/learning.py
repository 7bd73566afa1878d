"""How soon the default recipe reaches the baseline's bound:  python benchmarks/learning.py shakespeare.txt [PART]

Runs take one thread each, side by side. Steps are timed afterwards, with all threads and the two sides in turn.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from baseline import KEYS, Baseline
from measuring import mean_and_spread, print_table, seconds, side_by_side

from jumpflow.batches.examples import Examples
from jumpflow.batches.scoring import ScoredSequences
from jumpflow.evaluation.likelihood import measure
from jumpflow.flow.sequences import Sequences
from jumpflow.model.mixing import Mixer
from jumpflow.parts.model import Model
from jumpflow.system.hardware import keep_freed_memory
from jumpflow.system.ranks import Ranks
from jumpflow.training.learner import Learner
from jumpflow.training.plan import Plan, make_plan

CPU, SEEDS = torch.device("cpu"), (0, 1, 2)
ATTEND = Mixer.self_attention
REMOVED = {
    "mix": patch.object(Mixer, "neighbours", lambda self, h, weights: 0 * weights.sum()),
    "norm": patch.object(Mixer, "self_attention", lambda self, qkv, x, at, _: ATTEND(self, qkv, x, at, lambda x: x)),
}


@dataclass(frozen=True)
class Trial:
    keys: dict[str, Any] = field(default_factory=dict)
    baseline: bool = False
    removed: str | None = None

    def __or__(self, keys: dict[str, Any]) -> "Trial":
        return replace(self, keys=self.keys | keys)

    def plan(self) -> Plan:
        return make_plan((KEYS if self.baseline else {}) | {"training.precision": "float32"} | self.keys, None)

    def start(self) -> tuple[Callable[[int], object], Callable[[], Model]]:
        """What takes a step, and what gives the model: the baseline's last weights, or our EMA."""
        plan = self.plan()
        blueprint, training = plan.blueprint, plan.blueprint.config.training
        examples = Examples(plan.data.train, blueprint.layout, blueprint.config.data, training.seed)
        if not self.baseline:
            learner = Learner(blueprint, examples, None, CPU, Ranks())
            return learner.step, lambda: learner.ema_model(torch.float32)
        theirs, rng = Baseline(blueprint, CPU, torch.float32), np.random.default_rng(0)

        def step(number: int) -> None:
            rows = range((number - 1) * training.batch_size, number * training.batch_size)
            theirs.step(number, Sequences.padded([examples.sequence(row, rng) for row in rows]).tokens)

        return step, lambda: Model(blueprint, theirs.network.state_dict(), CPU, torch.float32)

    def score(self, model: Model) -> float:
        rows = ScoredSequences.of(next(iter(self.plan().data.valid.values())), model.layout, 32768)
        return measure(model, rows, 4, 0, 16, Ranks()).summary()["elbo"]["bits_per_byte"]

    def bound(self) -> float:
        keep_freed_memory()
        with REMOVED.get(self.removed or "", nullcontext()):
            step, model = self.start()
            for number in range(1, self.keys["optim.n_iters"] + 1):
                step(number)
            return self.score(model())


def bounds(trials: list[Trial]) -> list[float]:
    return side_by_side([trial.bound for trial in trials])


def over_seeds(trial: Trial) -> list[Trial]:
    return [trial | {"training.seed": seed} for seed in SEEDS]


def wall_times(trials: list[Trial], steps: int = 4) -> list[float]:
    """Each trial's steps times the time of one: the median of five turns. Compiling is not counted."""
    steppers, times, numbers = [trial.start()[0] for trial in trials], [[] for _ in trials], count(1)
    for _ in range(6):
        for trial, step, own in zip(trials, steppers, times, strict=True):
            with REMOVED.get(trial.removed or "", nullcontext()):
                own.append(seconds(lambda step=step: [step(next(numbers)) for _ in range(steps)]) / steps)
    return [statistics.median(own[1:]) * trial.keys["optim.n_iters"] for trial, own in zip(trials, times, strict=True)]


def race(shakespeare: dict[str, Any]) -> None:
    """The baseline has the best of the rates 0.001, 0.003 and 0.01, and the faster of eager and compiled."""
    theirs = Trial(shakespeare | {"model.n_blocks": 4, "optim.n_iters": 2000, "optim.lr": 0.001}, baseline=True)
    ours = Trial(shakespeare | {"optim.n_iters": 600})
    their_bound, *our_bounds = bounds([theirs, *over_seeds(ours)])
    eager, compiled, our_time = wall_times([theirs, theirs | {"model.compile": True}, ours])
    table = []
    for name, trial, found, time in (
        ("the baseline, " + ("compiled" if compiled < eager else "eager"), theirs, [their_bound], min(eager, compiled)),
        ("ours", ours, our_bounds, our_time),
    ):
        size = sum(parameter.numel() for parameter in trial.plan().blueprint.network().parameters())
        table.append([name, mean_and_spread(found), f"{trial.keys['optim.n_iters']:,}", f"{size:,}", f"{time:.0f}"])
    print_table(["", "bits a character", "steps", "parameters", "seconds"], table)


def compare(variants: dict[str, Trial]) -> None:
    found = np.reshape(bounds([each for trial in variants.values() for each in over_seeds(trial)]), (-1, len(SEEDS)))
    rows = zip(variants, found.tolist(), strict=True)
    print_table(["", "bits a character"], [[name, mean_and_spread(own)] for name, own in rows])


def precisions(shakespeare: dict[str, Any]) -> None:
    default = Trial(shakespeare | {"optim.n_iters": 300})
    compare({name: default | {"training.precision": name} for name in ("bfloat16", "float32")})


def ablations(shakespeare: dict[str, Any]) -> None:
    default = Trial(shakespeare | {"optim.n_iters": 300})
    slower = {"optim.muon_lr": 0.01, "optim.beta1": 0.9, "optim.beta2": 0.95}
    variants = {
        "the default": default,
        "`optim.muon_lr=0.01 optim.beta1=0.9 optim.beta2=0.95`": default | slower,
        "`optim.optimizer=adamw optim.lr=0.003`": default | {"optim.optimizer": "adamw", "optim.lr": 0.003},
        "`model.architecture=dit`": default | {"model.architecture": "dit"},
        "`flow.exponent=0.5`": default | {"flow.exponent": 0.5},
        "no mix of neighbours": replace(default, removed="mix"),
        "no QK-norm": replace(default, removed="norm"),
    }
    compare(variants)


def main() -> None:
    parts = {"race": race, "precisions": precisions, "ablations": ablations}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    options = parser.parse_args()
    keep_freed_memory()
    for part in [options.part] if options.part else parts:
        parts[part]({"data.train": str(options.text), "data.tokenizer": "char"})


if __name__ == "__main__":
    main()
