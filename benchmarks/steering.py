"""Steering:  python benchmarks/steering.py validity FOLDER qm9.csv | letter FOLDER | qed RUN FOLDER | regex TEXT

RUN is a run of examples/molecules.py. New runs are kept in FOLDER, and a second call finds them finished.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from measuring import in_turn, now, print_table

import jumpflow
from jumpflow.system.hardware import keep_freed_memory

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
SAMPLES = 256
PATTERNS = ["[0-9]{3}-[0-9]{4}", "[0-9 ]+", "[a-z ]+", r'\{"name": "[^"\\]{1,20}", "age": [0-9]{1,2}\}']


def learned(start: Path, folder: Path, reward: Any, keys: dict[str, Any]) -> jumpflow.Run:
    started = time.process_time()
    run = jumpflow.train({"experiment": "rl", "init_from": start, "rl.reward": reward, "work_dir": folder} | keys)
    print(f"Reinforcement learning took {run.step:,} steps, and {time.process_time() - started:.0f} s of CPU time.")
    return run


def shares(samples: list[jumpflow.Sample]) -> list[str]:
    """Of all samples: those that are valid, and valid and distinct."""
    from molecules import canonical

    found = [molecule for sample in samples if (molecule := canonical(sample.text))]
    return [f"{count / len(samples):.1%}" for count in (len(found), len(set(found)))]


def validity(folder: Path, file: Path) -> None:
    from molecules import valid

    data = {"train": file, "text_column": "smiles", "tokenizer": "smiles", "rows": "document"}
    keys = {"data": data, "model.length": 23, "optim.n_iters": 1200, "training.eval_freq": 0}
    runs = {"before": jumpflow.train(keys | {"work_dir": folder / "start"})}
    runs["after"] = learned(folder / "start", folder / "rl", valid, {})
    table = []
    for name, run in runs.items():
        samples = run.sample(num_samples=1000, batch_size=250, seed=1)
        table.append([name, *shares(samples), f"{fmean(len(sample.text) for sample in samples):.1f}"])
    print_table(["", "valid", "valid and distinct", "mean length"], table)


def letter(folder: Path) -> None:
    """An easy reward: the share of one letter, in texts of eight that are equally likely."""

    def share(responses: list[str]) -> list[float]:
        return [response.count("b") / max(1, len(response)) for response in responses]

    texts = ["".join(letters) for letters in np.random.default_rng(1).choice([*"abcdefgh"], (100, 2000))]
    keys = {"data.tokenizer": "char", "model.length": 32, "optim.n_iters": 100, "training.eval_freq": 0}
    runs = {"before": jumpflow.train(keys | {"work_dir": folder / "start"}, texts=texts)}
    runs["after"] = learned(folder / "start", folder / "rl", share, {"optim.n_iters": 150})
    for name, run in runs.items():
        print(f"{name}: {fmean(share([each.text for each in run.sample(num_samples=250, batch_size=250)])):.3f}")


def qed(start: Path, folder: Path) -> None:
    import molecules

    scored = []

    def reward(texts: list[str]) -> list[float]:
        scored.extend(texts)
        return molecules.qed(texts)

    unlabelled = {f"data.{name}": None for name in ("label_column", "label_bins", "label_edges")}
    slowly = {"optim.n_iters": 200, "optim.lr": 3e-4, "flow.options.kl_weight": 0.01}
    run, tuned = jumpflow.load(start), learned(start, folder, molecules.qed, unlabelled | slowly)
    eight = {"reward": reward, "particles": 8}
    cases = {
        "plain": (run, {}),
        "best of 8": (run, eight | {"resamplings": 0, "reward_weight": 10**6}),
        "8 particles, λ = 20, `resamplings=0`": (run, eight | {"resamplings": 0, "reward_weight": 20}),
        "8 particles, λ = 20": (run, eight | {"reward_weight": 20}),
        "`label=9 guidance=2`": (run, {"label": "9", "guidance": 2}),
        "reinforcement learning": (tuned, {}),
    }
    table = []
    for name, (model, keys) in cases.items():
        scored.clear()
        samples = model.sample(num_samples=SAMPLES, batch_size=256, sampler="random_order", **keys)
        rewards = molecules.qed([sample.text for sample in samples])
        costs = [f"{fmean(sample.calls for sample in samples):.0f}", f"{len(scored) / SAMPLES:.0f}"]
        table.append([name, *costs, f"{fmean(rewards):.3f}", f"{fmean(filter(None, rewards)):.3f}", *shares(samples)])
    print_table(["", "passes", "rewards", "mean reward", "QED of the valid", "valid", "valid and distinct"], table)


def regex(text: Path) -> None:
    with TemporaryDirectory() as folder:
        keys = {"data.train": text, "data.tokenizer": "gpt2", "model.length": 32, "optim.n_iters": 20}
        run = jumpflow.train(keys | {"training.eval_freq": 0, "work_dir": folder})

    def seconds(pattern: str | None) -> float:
        started = now()
        run.sample(num_samples=16, regex=pattern)
        return now() - started

    table = []
    for pattern in PATTERNS:
        seconds(pattern)  # this builds the automaton
        plain, constrained = in_turn([partial(seconds, None), partial(seconds, pattern)], 5)
        table.append([f"`{pattern}`", f"{constrained:.2f}", f"{constrained / plain:.1f}×"])
    print_table(["`regex`", "seconds", "of plain sampling"], table)


def main() -> None:
    parts = {"validity": validity, "letter": letter, "qed": qed, "regex": regex}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", nargs="+", type=Path)
    options = parser.parse_args()
    keep_freed_memory()
    parts[options.part](*options.paths)


if __name__ == "__main__":
    main()
