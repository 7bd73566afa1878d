"""Speed and memory against the baselines, on CUDA if there is any:  python benchmarks/speed.py [PART ...]

The parts mini and small are the headline table. The sides of every comparison take turns, and nothing is stored.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from contenders import HAS_PACKAGE, OURS, Case, contenders, our_training
from measuring import in_turn, matmul_peak, peak_bytes, print_table, seconds

from jumpflow.system.hardware import keep_freed_memory, name_of, pick_device, pick_dtype
from jumpflow.system.kernels import USES_ONEDNN

SIZES = {"mini": (4, 256, 256), "small": (12, 768, 1024)}
WORK = ("training", "sampling")
ROWS = {  # for training and for sampling, where the Euler solver needs 2 GB a row at the larger size
    "cpu": {"mini": (8, 4), "small": (2, 1)},
    "cuda": {"mini": (128, 32), "small": (16, 8)},
}
TURNS = 3


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtypes: dict[str, torch.dtype]
    """For each kind of work that is to be timed. All sides have the same."""
    compiled: bool


@dataclass(frozen=True)
class Result:
    flops: float
    seconds: float
    memory: int


def race(work: str, case: Case) -> dict[str, Result]:
    torch.compiler.reset()
    sides = {name: make(case) for name, make in contenders(work, case).items()}
    for side in sides.values():
        for _ in range(1 + case.compiled):  # it makes the optimizer's state, and compiles: twice, for a second shape
            side.estimate()
    times = in_turn([side.seconds for side in sides.values()], TURNS)
    return {
        name: Result(side.flops, time, peak_bytes(side.estimate, case.device))
        for (name, side), time in zip(sides.items(), times, strict=True)
    }


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def headline(size: str, machine: Machine) -> None:
    device = machine.device
    on_cpu = device.type == "cpu"
    for work, dtype in machine.dtypes.items():
        rows, races = ROWS[device.type][size][WORK.index(work)], {}
        peak = matmul_peak(device, dtype)
        for source in ("mask", "uniform"):
            case = Case(*SIZES[size], rows, device, dtype, source=source, compiled=machine.compiled)
            races[source] = race(work, replace(case, calls=2 if on_cpu else 20, whole=size == "mini" or not on_cpu))
            peak = max(peak, matmul_peak(device, dtype))  # a machine's speed drifts, so it is sampled throughout
        table = []
        for name in races["mask"]:
            table.append([name])
            for results in races.values():
                table[-1] += (
                    cells(results[name], results[OURS], rows * case.length, peak) if name in results else [""] * 4
                )
        print("{} × {}, length {:,}:".format(*SIZES[size]), end=" ")
        print(f"{work} {rows} row(s) in {name_of(dtype)}. The peak is {peak / 1e9:,.0f} GFLOP/s.")
        columns = ["our speed", "MB", "of the peak"]
        print_table([work, "mask: tokens/s", *columns, "uniform: tokens/s", *columns], table)


def cells(result: Result, ours: Result, tokens: int, peak: float) -> list[str]:
    return [
        figure(tokens / result.seconds),
        "" if result is ours else f"**{figure(result.seconds / ours.seconds)}×**",
        f"{result.memory / 1e6:,.0f}",
        f"{result.flops / result.seconds / peak:.0%}",
    ]


def growth(machine: Machine) -> None:
    rows = 2 if machine.device.type == "cpu" else 32
    table = [["length"], ["batch"], ["vocabulary"]]
    for work in WORK:
        base = Case(4, 256, 128, rows, machine.device, machine.dtypes[work], vocab_size=5000)
        cases = [base, *(replace(base, **{key: 10 * getattr(base, key)}) for key in ("length", "rows", "vocab_size"))]
        sides = [contenders(work, case)[OURS](case) for case in cases]
        for side in sides:
            side.estimate()
        times = in_turn([side.seconds for side in sides], TURNS)
        for first, *others in (times, [peak_bytes(side.estimate, machine.device) for side in sides]):
            for row, other in zip(table, others, strict=True):
                row.append(f"{figure(other / first)}×")
    print(f"Our growth from 4 × 256, length 128, {rows} rows and 5,000 ids.")
    print_table(["ten times the", *(f"{work} {cost}" for work in WORK for cost in ("time", "memory"))], table)


def block_training(machine: Machine) -> None:
    default = {"model.architecture": "transformer", "model.time_conditioning": False, "optim.optimizer": "muon"}
    default |= {"model.predicts_posterior": False}
    table = []
    for layers, width, vocab_size in ((2, 128, 1024), (4, 256, 1024), (12, 768, 50257)):
        rows = 2 if machine.device.type == "cpu" else 16
        dtype = machine.dtypes["training"]
        case = Case(layers, width, 1024, rows, machine.device, dtype, vocab_size, compiled=machine.compiled)
        sides = [our_training(case, default | {"flow.block_size": size}).seconds for size in (None, 16)]
        in_turn(sides, 1)
        plain, blocks = in_turn(sides, TURNS if layers > 4 else 9)
        table.append(
            [f"{layers} × {width}", f"{vocab_size:,}", figure(plain), figure(blocks), f"{blocks / plain:.2f}×"]
        )
    print_table(["length 1,024", "ids", "plain step, s", "blocks of 16, s", "time"], table)


def start_up(machine: Machine) -> None:
    def median(*arguments: str) -> str:
        times = []
        for turn in range(3):
            command = [sys.executable, *(argument.format(turn) for argument in arguments)]
            times.append(seconds(partial(subprocess.run, command, check=True, capture_output=True)))
        return f"{statistics.median(times):.2f}"

    with TemporaryDirectory() as scratch:
        run = f"work_dir={scratch}/{{}}"
        one_step = ["optim.n_iters=1", "training.eval_freq=0", "data.tokenizer=bytes"]
        table = [
            ["`import torch`", median("-c", "import torch")],
            ["`train --help`", median("-m", "jumpflow", "train", "--help")],
            ["`train`: one step and a checkpoint", median("-m", "jumpflow", "train", run, *one_step)],
            ["`sample`: one step", median("-m", "jumpflow", "sample", run, "steps=1")],
        ]
    print_table(["start-up", "seconds"], table)


def shared_cores(machine: Machine) -> None:
    """The tiny model trains on a machine of two cores, of which another program may keep one busy."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GOMP_", "OMP_"))}
    settings = {"one thread": {"OMP_NUM_THREADS": "1"}, "OpenMP's own spinning": {"GOMP_SPINCOUNT": "300000"}}
    settings["**ours**"] = {}

    def seconds_a_token(own: dict[str, str]) -> float:
        with TemporaryDirectory() as scratch:
            keys = [f"work_dir={scratch}", "optim.n_iters=60", "training.eval_freq=0", "logging.log_freq=20"]
            subprocess.run(
                [sys.executable, "-m", "jumpflow", "train", *keys], env=env | own, check=True, capture_output=True
            )
            lines = map(json.loads, Path(scratch, "metrics.jsonl").read_text().splitlines()[1:])
            return statistics.mean(1 / line["train/tokens_per_second"] for line in lines)

    sides = [partial(seconds_a_token, own) for own in settings.values()]
    idle = in_turn(sides, TURNS)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            busy = in_turn(sides, TURNS)
        finally:
            other.kill()
    table = [[name, *(f"{times[0] / times[n]:.2f}×" for times in (idle, busy))] for n, name in enumerate(settings)]
    print_table(["speed of training", "idle machine", "one core is busy"], table)


def main() -> None:
    parts = {size: partial(headline, size) for size in SIZES}
    parts |= {"blocks": block_training, "growth": growth, "start-up": start_up, "shared-cores": shared_cores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: mini small)")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="for all sides (default: as ours is)")
    parser.add_argument("--compile", action="store_true", help="compile the blocks of all sides")
    parser.add_argument("--only", choices=WORK, help="one half of the parts mini and small")
    options = parser.parse_args()
    if set(options.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    keep_freed_memory()
    device = pick_device("cuda" if torch.cuda.is_available() else "cpu")
    for_sampling = options.precision or (None if device.type == "cuda" else "float32")
    dtypes = {"training": pick_dtype(options.precision, device), "sampling": pick_dtype(for_sampling, device)}
    if options.only:
        if set(options.parts) - set(SIZES):
            parser.error("--only is for the parts mini and small")
        dtypes = {options.only: dtypes[options.only]}

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, {'compiled' if options.compile else 'eager'}.")
    print("Only our side keeps an EMA" + (", and sends float32 products to oneDNN." if USES_ONEDNN else "."))
    if not HAS_PACKAGE:
        print("The flow-matching package is not installed, so its loss and its solver are left out.")
    for part in options.parts or SIZES:
        parts[part](Machine(device, dtypes, options.compile))


if __name__ == "__main__":
    main()
