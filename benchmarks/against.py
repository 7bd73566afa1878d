"""This checkout's speed against another's, such as a release:  python benchmarks/against.py path/to/other/checkout

Each side is a process of its own, which uses only the commands and `jumpflow.load`, at their defaults.
They take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
MODELS = {  # the keys, the steps in a turn of training, and the options of sampling one row
    "tiny": ([], 10, {"steps": 64}),
    "tiny, uniform source": (
        ["flow.source_distribution=uniform", "data.prefix_rate=0", "data.span_rate=0"],
        10,
        {"steps": 64},
    ),
    "mini": (["model=mini"], 3, {"steps": 64}),
    "mini, blocks of 16, GPT-2's ids": (["model=mini", "flow.block_size=16", "data.tokenizer=gpt2"], 1, {}),
}


def serve(model: str) -> None:
    """Do one turn of the work that each line of input names, and answer with its seconds."""
    import jumpflow
    from jumpflow.cli import main

    keys, steps, one_row = MODELS[model]
    answers, sys.stdout = sys.stdout, sys.stderr

    def train() -> float:
        """Steps are read off the log, so that starting and saving are left out."""
        folder = Path(tempfile.mkdtemp(dir="."))
        timing = [f"optim.n_iters={2 * steps}", f"logging.log_freq={steps}", "training.eval_freq=0"]
        main(["train", *keys, *timing, f"work_dir={folder}"])
        runs[:] = [jumpflow.load(folder)]
        last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
        return last["train/tokens"] / 2 / last["train/tokens_per_second"]

    runs: list[jumpflow.Run] = []
    work = {
        "training": train,
        "sampling one row": lambda: timeit.timeit(lambda: runs[0].sample(num_samples=1, **one_row), number=1),
        "sampling eight rows": lambda: timeit.timeit(lambda: runs[0].sample(num_samples=8, steps=8), number=1),
    }
    for line in sys.stdin:
        print(work[line.strip()](), file=answers, flush=True)


def compare(other: Path, model: str, turns: int, scratch: str) -> list[str]:
    """For each kind of work, the median over the turns of their time over ours."""
    sides = [
        subprocess.Popen(
            [sys.executable, Path(__file__).resolve(), str(root), "--serve", model],
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": str(root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        for root in (HERE, other.resolve())
    ]

    def turn(side: subprocess.Popen[str], work: str) -> float:
        print(work, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    cells = []
    for work in ("training", "sampling one row", "sampling eight rows"):
        ratios = []
        for number in range(turns + 1):
            times = {side: turn(side, work) for side in (sides if number % 2 else sides[::-1])}
            ratios.append(times[sides[1]] / times[sides[0]])
        cells.append(f"{statistics.median(ratios[1:]):.2f}×")
    for side in sides:
        side.communicate()
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve is not None:
        return serve(options.serve)
    from measuring import print_table  # it needs this checkout, which a side may not be

    with tempfile.TemporaryDirectory() as scratch:
        rows = [[name, *compare(options.other, name, options.turns, scratch)] for name in options.models]
    print_table(["our speed", "training", "sampling one row", "sampling eight rows"], rows)


if __name__ == "__main__":
    main()
