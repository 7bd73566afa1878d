"""This checkout's speed against another's, such as a release:  python benchmarks/against.py path/to/other/checkout

Each side is a process of its own, which uses only the commands and `jumpflow.load`. They take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import print_table, seconds

HERE = Path(__file__).resolve().parents[1]
STEPS = 5  # in a turn of training
MODELS = {
    "tiny": [],
    "tiny, uniform source": ["flow.source_distribution=uniform"],
    "tiny, blocks of 16": ["flow.block_size=16"],
    "mini": ["model=mini", "training.batch_size=4"],
}


def serve(keys: list[str]) -> None:
    """Do one turn of the work that each line of input names, and answer with its seconds."""
    import jumpflow
    from jumpflow.cli import main

    answers, sys.stdout = sys.stdout, sys.stderr

    def train() -> float:
        """Steps are read off the log, so that starting and saving are left out."""
        folder = Path(tempfile.mkdtemp(dir="."))
        timing = [f"optim.n_iters={2 * STEPS}", f"logging.log_freq={STEPS}", "training.eval_freq=0"]
        main(["train", *keys, *timing, "training.precision=float32", f"work_dir={folder}"])
        runs.append(jumpflow.load(folder))
        last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
        return last["train/tokens"] / 2 / last["train/tokens_per_second"]

    runs: list[jumpflow.Run] = []
    work = {
        "training": train,
        "sampling one row": lambda: seconds(lambda: runs[0].sample(num_samples=1, steps=64)),
        "sampling eight rows": lambda: seconds(lambda: runs[0].sample(num_samples=8, steps=8)),
    }
    for line in sys.stdin:
        print(work[line.strip()](), file=answers, flush=True)


def compare(other: Path, keys: list[str], turns: int, scratch: str) -> list[str]:
    """For each kind of work, the median over the turns of our time over theirs."""
    sides = [
        subprocess.Popen(
            [sys.executable, Path(__file__).resolve(), str(root), "--serve", *keys],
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
            ratios.append(times[sides[0]] / times[sides[1]])
        cells.append(f"{statistics.median(ratios[1:]):.3f}")
    for side in sides:
        side.communicate()
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--serve", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve is not None:
        return serve(options.serve)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [[name, *compare(options.other, MODELS[name], options.turns, scratch)] for name in options.models]
    print_table(["our time over theirs", "training", "sampling one row", "sampling eight rows"], rows)


if __name__ == "__main__":
    main()
