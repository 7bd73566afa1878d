"""Kill training at random moments, saves included, and check that the finished run equals an unbroken one.

python benchmarks/faults.py --ranks 2 --kills 50
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

KEYS = [
    *("data.tokenizer=bytes", "model.hidden_size=64", "model.n_blocks=2", "model.length=16", "model.dropout=0.1"),
    *("training.batch_size=4", "training.snapshot=2", "training.eval_freq=7", "training.eval_tokens=32"),
    *("training.num_samples=1", "flow.sampling_steps=2", "logging.log_freq=3", "training.device=cpu"),
]


def start(folder: Path, ranks: int, steps: int) -> list[subprocess.Popen[bytes]]:
    """The ranks, with the variables that torchrun would give them."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "jumpflow", "train", *KEYS, f"optim.n_iters={steps}", f"work_dir={folder}"]
    quiet = subprocess.DEVNULL
    return [
        subprocess.Popen(
            command, env=os.environ | env | {"WORLD_SIZE": str(ranks), "RANK": str(rank)}, stdout=quiet, stderr=quiet
        )
        for rank in range(ranks)
    ]


def finish(folder: Path, ranks: int, steps: int) -> tuple[dict, list[dict]]:
    assert [process.wait() for process in start(folder, ranks, steps)] == [0] * ranks
    checkpoint = torch.load(folder / "checkpoints/checkpoint.pth", weights_only=True)
    best = torch.load(folder / "checkpoints/best.pth", weights_only=True)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    weights = {"model": checkpoint["model"], "ema": checkpoint["ema"], "best": best["ema"]}
    return weights, [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def kill_once(folder: Path, ranks: int, steps: int, rng: random.Random) -> bool:
    """Half of the kills wait for a save to begin. Returns whether this one left a half-written checkpoint."""

    def starts() -> int:
        file = folder / "environment.jsonl"
        return len(file.read_text().splitlines()) if file.exists() else 0

    def saving() -> bool:
        return any(folder.glob("checkpoints/.*.partial"))

    before, processes = starts(), start(folder, ranks, steps)
    while starts() == before and processes[0].poll() is None:  # until then, nothing is written
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.4))
    if rng.random() < 0.5:
        while not saving() and processes[0].poll() is None:
            time.sleep(0.0005)
    assert processes[0].poll() is None, "the run ended before it could be killed"
    for process in rng.sample(processes, ranks):
        process.kill()
        process.wait()
    return saving()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    rng = random.Random(0)
    with TemporaryDirectory() as scratch:
        broken, unbroken = Path(scratch, "broken"), Path(scratch, "unbroken")
        in_saves = sum(kill_once(broken, options.ranks, options.steps, rng) for _ in range(options.kills))
        reached = torch.load(broken / "checkpoints/checkpoint.pth", weights_only=True)["step"]
        (weights, metrics), expected = (finish(folder, options.ranks, options.steps) for folder in (broken, unbroken))
        torch.testing.assert_close(weights, expected[0], atol=0, rtol=0)
        assert metrics == expected[1]
    print(
        f"{options.ranks} rank(s): {options.kills} kills over the first {reached} steps, {in_saves} inside a save. "
        f"The weights, the EMA, the best checkpoint and all {len(metrics)} lines of metrics equal an unbroken run's."
    )


if __name__ == "__main__":
    main()
