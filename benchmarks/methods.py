"""The example methods against the default, at equal training time.

python benchmarks/methods.py text shakespeare.txt
python benchmarks/methods.py sudoku

Each method's number of steps is set from the CPU time of a few, so that it trains as long as the default does. Runs
take one thread each, side by side, in a folder that is then deleted. The tables show the time that each really took.
"""

import argparse
import csv
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from measuring import mean_and_spread, print_table, side_by_side
from paths import NOTHING_GIVEN, SEEDS, held_out_rows, judged, train_judge

import jumpflow
from jumpflow import flow

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
sys.path.append(str(EXAMPLES))
CALLS, SAMPLES, PUZZLES = (8, 32), 64, 200


@dataclass(frozen=True)
class Method:
    keys: dict[str, Any]
    samplers: dict[str, dict[str, Any]] = field(default_factory=dict)
    """On text they take the place of `flow`. On Sudoku they stand beside `margin`."""
    start: float = 0.0
    """The share of the time that first trains the default, for `init_from`."""


def methods(code: Path, strength: float) -> dict[str, Method]:
    """`code` holds the examples, and `strength` is the planner's. All settings were tuned on other data and seeds."""
    looping = {"model.architecture": f"{code}/self_conditioning.py:Looping"}
    two_passes = {"flow.loss_function": f"{code}/self_conditioning.py:SelfConditioning", "flow.options.share": 0.3}
    trajectories = {"flow.loss_function": f"{code}/trajectories.py:OnTrajectories"}
    trajectories |= {"flow.options.stages": 2, "training.batch_size": 8}
    planner = {"model.architecture": f"{code}/planner.py:WithPlanner"}
    planner |= {"flow.loss_function": f"{code}/planner.py:Planning"}
    planned = {"planned": {"sampler": f"{code}/planner.py:planned", "options": {"strength": strength}}}
    score_model = {"flow.path": f"{code}/sedd.py:ScoreEntropy", "flow.loss_function": "elbo"}
    uniform = {"flow.source_distribution": "uniform", "model.predicts_posterior": True}
    both = {name: {"sampler": name} for name in ("flow", "confidence")}
    return {
        "default": Method({}, both),
        "SEDD": Method(score_model, {"euler": {"sampler": f"{code}/sedd.py:euler"}}),
        "self-conditioning": Method(looping | two_passes),
        "trajectories": Method(trajectories, both),
        "trajectories, with a state": Method(looping | trajectories, both),
        "planner": Method(planner, planned, start=0.8),
        "uniform source": Method(uniform),
        "optimal transport": Method(uniform | {"flow.loss_function": f"{code}/coupling.py:OptimalTransport"}),
    }


def timed(keys: dict[str, Any], folder: Path, steps: int) -> tuple[jumpflow.Run, float]:
    started = time.process_time()
    run = jumpflow.train(keys | {"work_dir": folder, "optim.n_iters": steps, "training.eval_freq": 0})
    return run, time.process_time() - started


def seconds_per_step(task: dict[str, Any], method: Method) -> float:
    """The mean of 20 steps, after 5 that warm up."""
    clock: list[float] = []
    with TemporaryDirectory() as scratch:
        timed(task, start := Path(scratch, "start"), 1)
        keys = task | method.keys | ({"init_from": start} if method.start else {})
        keys |= {"work_dir": Path(scratch, "run"), "optim.n_iters": 26, "training.eval_freq": 0, "logging.log_freq": 1}
        jumpflow.train(keys, callbacks=lambda _: clock.append(time.process_time()))
    return (clock[24] - clock[4]) / 20


def trained(task: dict[str, Any], method: Method, steps: int, cost: float, folder: Path) -> tuple[jumpflow.Run, float]:
    """It has the time of so many `steps` of the default. One of its own takes `cost` times as long."""
    keys, before = task | method.keys, 0.0
    if method.start:
        keys["init_from"] = folder / "start"
        _, before = timed(task, folder / "start", round(steps * method.start))
    run, seconds = timed(keys, folder / "run", round(steps * (1 - method.start) / cost))
    return run, before + seconds


def on_text(text: Path, run: jumpflow.Run, method: Method) -> dict[Any, Any]:
    held_out = flow.Sequences.of(held_out_rows(run, text, 128))
    nats = flow.estimate_bounds(run.network, run.path, held_out, draws=4).elbo.mean().item()
    found: dict[Any, Any] = {"bound": nats / 128 / math.log(2)}
    for name, options in (method.samplers or {"flow": {}}).items():
        options = options | {"num_samples": SAMPLES, "seed": run.config.training.seed}
        found[name] = [[sample.tokens for sample in run.sample(steps=steps, **options)] for steps in CALLS]
    return found


def on_sudoku(file: Path, run: jumpflow.Run, method: Method) -> dict[Any, Any]:
    from sudoku import solved

    rows = list(csv.reader(file.read_text().splitlines()))[1 : 1 + PUZZLES]
    puzzles = [np.array([int(digit) or -1 for digit in puzzle]).reshape(9, 9) for puzzle, _ in rows]
    samplers = {"margin": {"sampler": "margin"}} if run.config.flow.source_distribution == "mask" else {"flow": {}}
    samplers |= {name: own for name, own in method.samplers.items() if name != "confidence"}  # margin is the better

    def share(**options: Any) -> float:
        samples = run.sample(given=puzzles, num_samples=1, temperature=0, batch_size=100, **options)
        return 100 * np.mean(solved(puzzles, [sample.value for sample in samples]))

    return {name: [share(steps=steps, **own) for steps in CALLS] for name, own in samplers.items()}


def one_run(measure: Callable[..., dict[Any, Any]], task: dict[str, Any], method: Method, *budget: Any) -> Any:
    with TemporaryDirectory() as scratch:
        run, seconds = trained(task, method, *budget, Path(scratch))
        return {"seconds": seconds, "steps": run.step} | measure(run, method)


def compared(task: dict[str, Any], chosen: dict[str, Method], steps: int, measure: Any) -> dict[str, list[Any]]:
    """Each method's results, by seed."""
    probes = side_by_side([partial(seconds_per_step, task, method) for method in chosen.values()] * 3)
    costs = dict(zip(chosen, np.median(np.reshape(probes, (3, -1)), axis=0).tolist(), strict=True))
    jobs = [
        partial(one_run, measure, task | {"training.seed": seed}, method, steps, costs[name] / costs["default"])
        for name, method in chosen.items()
        for seed in SEEDS
    ]
    results = iter(side_by_side(jobs))
    return {name: [next(results) for _ in SEEDS] for name in chosen}


def training_of(name: str, runs: list[Any]) -> list[str]:
    return [name, f"{runs[0]['steps']:,}", f"{np.mean([run['seconds'] for run in runs]):.0f}"]


def samplers_of(runs: list[Any]) -> list[str]:
    return [name for name, value in runs[0].items() if isinstance(value, list)]


def text(file: Path, scratch: Path) -> None:
    train_judge(file, scratch)
    judge = jumpflow.load(scratch / "judge")
    task = {"data.train": file, "data.tokenizer": "char"} | NOTHING_GIVEN
    results = compared(task, methods(EXAMPLES, strength=0.1), 400, partial(on_text, file))
    table = [
        [*training_of(name, runs), mean_and_spread([run["bound"] for run in runs]), sampler]
        + [judged(judge, list(by_seed)) for by_seed in zip(*(run[sampler] for run in runs), strict=True)]
        for name, runs in results.items()
        for sampler in samplers_of(runs)
    ]
    print_table(["method", "steps", "seconds", "ELBO", "sampler", *(f"{calls} calls" for calls in CALLS)], table)
    print(f"Held-out text: {judged(judge, [held_out_rows(judge, file, 96).tolist()])}")


def sudoku_task(folder: Path) -> dict[str, Any]:
    """Write the puzzles, and the examples with the network for records as their base class."""
    from sudoku import COUNTS, write_puzzles

    write_puzzles(folder, side=9, clues=30, counts=COUNTS | {"test": PUZZLES})
    for example in EXAMPLES.glob("*.py"):
        source = example.read_text().replace("Transformer", "RelationalTransformer")
        source = source.replace("shape: Shape)", "shape: Shape, structure)").replace("_(shape)", "_(shape, structure)")
        (folder / example.name).write_text(source)
    files = {f"data.{name}": folder / f"{name}.csv" for name in ("train", "valid")}
    return {"data.structure": f"{EXAMPLES}/sudoku.py:Sudoku"} | files


def sudoku(scratch: Path) -> None:
    task = sudoku_task(scratch)
    results = compared(task, methods(scratch, strength=1.0), 300, partial(on_sudoku, scratch / "test.csv"))
    table = [
        [*training_of(name, runs), sampler]
        + [mean_and_spread(by_seed, 1) for by_seed in zip(*(run[sampler] for run in runs), strict=True)]
        for name, runs in results.items()
        for sampler in samplers_of(runs)
    ]
    print_table(["method", "steps", "seconds", "sampler", *(f"solved in {calls} calls, %" for calls in CALLS)], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("text").add_argument("file", type=Path)
    parts.add_parser("sudoku")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if options.part == "text":
            text(options.file, Path(scratch))
        else:
            sudoku(Path(scratch))


if __name__ == "__main__":
    main()
