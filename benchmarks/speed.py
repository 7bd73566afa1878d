"""Speed and memory against the baseline, on CUDA if there is any:  python benchmarks/speed.py [PART ...]"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory

import torch
from contenders import WORK, Case, Contender
from measuring import matmul_peak, peak_bytes, print_table, seconds

from jumpflow.system.hardware import keep_freed_memory, pick_device, pick_dtype

SIZES = {"mini": (4, 256, 256), "small": (12, 768, 1024)}
ROWS = {  # for training and for sampling, where the baseline needs 2 GB a row at the larger size
    "cpu": {"mini": (8, 4), "small": (2, 1)},
    "cuda": {"mini": (128, 32), "small": (32, 8)},
}


@dataclass(frozen=True)
class Result:
    flops: float
    compiled: bool
    seconds: float
    memory: int


def in_faster_mode(
    make: Callable[[Case], Contender], work: str, case: Case, modes: list[bool], rounds: int
) -> tuple[Contender, bool]:
    """One side, warmed up, and whether it is compiled."""
    contenders = {}
    for compiled in modes:
        contenders[compiled] = make(replace(case, compiled=compiled))
        contenders[compiled].estimate()  # it compiles, and makes the optimizer's state
        if compiled and work == "sampling":  # a second shape compiles once more
            contenders[compiled].estimate()
    turns = modes * rounds if len(modes) > 1 else []
    compiled = min(turns, key=lambda mode: contenders[mode].estimate(), default=modes[0])
    return contenders[compiled], compiled


def race(work: str, case: Case, modes: list[list[bool]], rounds: int) -> list[Result]:
    """The baseline's result and ours, each in the faster of its modes. Timed rounds take turns."""
    torch.compiler.reset()
    sides = [in_faster_mode(make, work, case, own, rounds // 2) for make, own in zip(WORK[work], modes, strict=True)]
    turns = [[contender.seconds() for contender, _ in sides] for _ in range(rounds)]
    return [
        Result(contender.flops, compiled, statistics.median(times), peak_bytes(contender.estimate, case.device))
        for (contender, compiled), times in zip(sides, zip(*turns, strict=True), strict=True)
    ]


def cells(results: list[Result], tokens: int, peak: float) -> list[str]:
    theirs, ours = results[0], results[-1]
    return [
        " / ".join(f"{figure(tokens / r.seconds)}{'ᶜ' * r.compiled}" for r in results),
        f"**{figure(theirs.seconds / ours.seconds)}×**" if theirs is not ours else "",
        " / ".join(f"{r.memory / 1e6:,.0f}" for r in results),
        f"**1/{figure(theirs.memory / ours.memory)}**" if theirs is not ours else "",
        " / ".join(f"{r.flops / r.seconds / peak:.0%}" for r in results),
    ]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratios(size: str, device: torch.device, dtype: torch.dtype) -> None:
    peak, races = 0.0, []
    slow = (size, device.type) == ("small", "cpu")
    for work, rows in zip(WORK, ROWS[device.type][size], strict=True):
        modes = [[False, True] for _ in WORK[work]]
        for source in ("mask", "uniform"):
            calls = 2 if device.type == "cpu" else 20
            case = Case(*SIZES[size], rows, device, dtype, source=source, calls=calls, whole=not slow)
            results = race(work, case, modes, rounds=3 if slow or work == "sampling" else 7)
            modes = [[result.compiled] for result in results]  # the source changes nothing that is compiled
            races.append((f"{work}, {source}", rows, results))
            peak = max(peak, matmul_peak(device, dtype))  # a machine's speed drifts, so it is sampled throughout
    table = [[name, str(rows), *cells(results, rows * case.length, peak)] for name, rows, results in races]
    print("{} × {}, length {:,}. The matrix-product peak is {:,.0f} GFLOP/s.".format(*SIZES[size], peak / 1e9))
    print_table(["work", "rows", "tokens/s", "speed", "MB", "memory", "of the peak"], table)


def growth(device: torch.device, dtype: torch.dtype) -> None:
    base = Case(4, 256, 128, 2 if device.type == "cpu" else 32, device, dtype, vocab_size=5000)
    results, table = {work: race(work, base, [[False]] * len(WORK[work]), 5) for work in WORK}, []
    for name, field in (("length", "length"), ("batch", "rows"), ("vocabulary", "vocab_size")):
        table.append([name])
        for work, before in results.items():
            after = race(work, replace(base, **{field: 10 * getattr(base, field)}), [[False]] * len(before), 3)
            for cost in ("seconds", "memory"):
                factors = (getattr(a, cost) / getattr(b, cost) for a, b in zip(after, before, strict=True))
                table[-1].append(" / ".join(f"{figure(factor)}×" for factor in factors))
    print(f"Growth from 4 × 256, length 128, {base.rows} rows and 5,000 ids, eager.")
    print_table(["ten times the", *(f"{work} {cost}" for work in WORK for cost in ("time", "memory"))], table)


def start_up(device: torch.device, dtype: torch.dtype) -> None:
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


def main() -> None:
    parts = {size: partial(ratios, size) for size in SIZES} | {"growth": growth, "start-up": start_up}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or list(parts)
    if set(chosen) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    keep_freed_memory()
    device = pick_device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = pick_dtype(None, device)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, {dtype}, torch {torch.__version__}.")
    print("Pairs are the baseline / ours. ᶜ marks a side that is faster compiled.\n")
    for part in chosen:
        parts[part](device, dtype)


if __name__ == "__main__":
    main()
