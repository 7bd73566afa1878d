"""Conditions and codebooks. New runs are kept in FOLDER.

python benchmarks/conditions.py qed FOLDER qm9.csv
python benchmarks/conditions.py memory FOLDER
python benchmarks/conditions.py codebooks FOLDER
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import print_table, side_by_side

import jumpflow

SAMPLES = 1000
SETTINGS = ((1, 1.0), (2, 1.0), (4, 1.0), (4, 0.5), (3, 0.15))  # guidance and temperature
QED_KEYS = {
    "a number": {"data.conditions.qed": "vector"},
    "a label, of 10 bins": {"data.label_column": "qed", "data.label_bins": 10},
}


def obtained(run: jumpflow.Run, asked: np.ndarray, **options: Any) -> list[str]:
    """The share of valid samples, and among those the distinct ones, the correlation and the mean error."""
    from rdkit import Chem, rdBase
    from rdkit.Chem import QED

    rdBase.DisableLog("rdApp.*")
    edges = run.config.data.label_edges
    given = {"label": np.searchsorted(edges, asked, side="right")} if edges else {"conditions": {"qed": asked}}
    molecules = [Chem.MolFromSmiles(each.value or "?") for each in run.sample(num_samples=1, **given, **options)]
    is_valid = np.array([each is not None for each in molecules])
    found = np.array([QED.qed(each) for each in molecules if each is not None])
    distinct = len({Chem.MolToSmiles(each) for each in molecules if each is not None}) / len(found)
    correlation, error = np.corrcoef(asked[is_valid], found)[0, 1], np.abs(asked[is_valid] - found).mean()
    return [f"{is_valid.mean():.1%}", f"{distinct:.1%}", f"{correlation:.3f}", f"{error:.3f}"]


def one_model(folder: Path, name: str, asked: np.ndarray) -> list[list[str]]:
    keys = {"data.structure": "molecule", "data.train": folder / "train.csv", "data.holdout": 0.01}
    started = time.process_time()
    run = jumpflow.train(keys | QED_KEYS[name] | {"work_dir": folder / name.split()[1].strip(",")})
    seconds = f"{time.process_time() - started:.0f}"
    return [[name, seconds, str(w), str(t), *obtained(run, asked, guidance=w, temperature=t)] for w, t in SETTINGS]


def qed(folder: Path, file: Path) -> None:
    """The asked values are those of molecules that are left out of training. The two models take a thread each."""
    header, *rows = csv.reader(file.read_text().splitlines())
    rows = [rows[number] for number in np.random.default_rng(0).permutation(len(rows))]
    (folder / "train.csv").write_text("".join(",".join(row) + "\n" for row in (header, *rows[SAMPLES:])))
    asked = np.array([float(row[header.index("qed")]) for row in rows[:SAMPLES]])
    tables = side_by_side([partial(one_model, folder, name, asked) for name in QED_KEYS])
    header = ["QED as", "training, s", "`guidance`", "`temperature`", "valid", "distinct", "correlation", "mean error"]
    print_table(header, [row for table in tables for row in table])


def memory(folder: Path) -> None:
    """The peak resident memory of whole commands, on clips of 32 frames with a track of width 256."""

    def peak(*arguments: str) -> str:
        process = subprocess.Popen([sys.executable, "-m", "jumpflow", *arguments], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        assert not status
        return f"{usage.ru_maxrss / 1000:.0f}"

    table = []
    for count in (3000, 30000):
        track = np.broadcast_to(np.arange(count, dtype=np.float32)[:, None, None], (count, 32, 256))
        tokens = np.random.default_rng(0).integers(64, size=(count, 32, 2), dtype=np.uint8)
        np.savez(file := folder / f"{count}.npz", tokens=tokens, track=track)
        keys = ["data.codebooks=true", f"data.train={file}", "data.conditions.track=aligned", "optim.n_iters=100"]
        keys += [f"data.cache_dir={folder}/cache", "training.eval_freq=0"]
        peaks = peak("prepare", *keys), peak("train", *keys, f"work_dir={folder}/{count}")
        table.append([f"{count:,}", f"{file.stat().st_size / 1e6:.0f}", *peaks])
    print_table(["clips", "file, MB", "`prepare`, MB", "`train`, MB"], table)


def codebooks(folder: Path) -> None:
    """A training step on 16 clips of 64 frames, with 256 entries in a codebook."""
    table = []
    for count, shares_positions in ((1, True), (4, True), (8, True), (4, False)):
        clock: list[float] = []
        keys = {"data.structure": "array", "data.codebooks": shares_positions, "model.hidden_size": 128}
        keys |= {"training.batch_size": 16, "optim.n_iters": 30, "training.eval_freq": 0, "logging.log_freq": 1}
        jumpflow.train(
            keys | {"work_dir": folder / f"{count}-{shares_positions}"},
            records=np.random.default_rng(0).integers(256, size=(200, 64, count)),
            callbacks=lambda _, clock=clock: clock.append(time.perf_counter()),
        )
        table.append([str(count), str(shares_positions).lower(), f"{1000 * np.median(np.diff(clock)):.0f}"])
    print_table(["codebooks", "`data.codebooks`", "ms per step"], table)


def main() -> None:
    parts = {"qed": qed, "memory": memory, "codebooks": codebooks}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", nargs="+", type=Path)
    options = parser.parse_args()
    options.paths[0].mkdir(parents=True, exist_ok=True)
    parts[options.part](*options.paths)


if __name__ == "__main__":
    main()
