"""Edit flows against the mask model:  python benchmarks/edits.py names names.txt | molecules qm9.csv

The two runs take one thread each, side by side, in a folder that is then deleted. `molecules` needs RDKit.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from measuring import now, print_table, side_by_side

import jumpflow
from jumpflow.cli import main as command

KINDS = {"mask": {"data.rows": "document"}, "edit": {"flow.path": "edit"}}
COMMON = {"data.tokenizer": "char", "training.eval_freq": 0}
STEPS = {"mask": 3690, "edit": 2247}  # on molecules


def on_names(file: Path, folder: Path, keys: dict[str, Any]) -> tuple[dict[str, float], dict[int, list[int]]]:
    """The bound, and the lengths of samples by their number of steps."""
    sizes = {"model.length": 16, "training.batch_size": 128, "optim.n_iters": 1000}
    run = jumpflow.train(COMMON | sizes | keys | {"data.train": file, "data.split_by": "line", "work_dir": folder})
    command(["eval", f"work_dir={folder}", f"output={folder}/result.json"])
    samples = {steps: run.sample(num_samples=3000, steps=steps, batch_size=500) for steps in (16, 128)}
    bound = json.loads((folder / "result.json").read_text())["elbo"]
    return bound, {steps: [len(sample.text) for sample in own] for steps, own in samples.items()}


def names(file: Path, scratch: Path) -> None:
    real = [len(name) for name in file.read_text().split()]
    results = side_by_side([partial(on_names, file, scratch / kind, keys) for kind, keys in KINDS.items()])
    table = []
    for kind, (bound, by_steps) in zip(KINDS, results, strict=True):
        for steps, lengths in by_steps.items():
            ours, theirs = (np.bincount(each, minlength=17) / len(each) for each in (lengths, real))
            nats = f"{bound['nats_per_token']:.3f} ± {bound['stderr']:.3f}"
            table.append([kind, nats, str(steps), f"{np.mean(lengths):.2f}", f"{abs(ours - theirs).sum() / 2:.3f}"])
    print_table(["path", "bound, nats per token", "steps", "mean length", "total variation of the lengths"], table)
    print(f"The data's mean length is {np.mean(real):.2f}.")


def on_molecules(file: Path, folder: Path, keys: dict[str, Any]) -> list[str]:
    from rdkit import Chem, RDLogger

    keys = COMMON | keys | {"data.train": file, "data.text_column": "smiles", "model.length": 32}
    keys |= {"training.batch_size": 64, "training.snapshot": 10**6}
    steps = STEPS[folder.name]
    started = now()
    run = jumpflow.train(keys | {"optim.n_iters": steps, "work_dir": folder / "run"})
    seconds = now() - started
    RDLogger.DisableLog("rdApp.*")
    texts = [sample.text for sample in run.sample(num_samples=1000, steps=128, batch_size=250)]
    valid = [Chem.MolToSmiles(molecule) for text in texts if text and (molecule := Chem.MolFromSmiles(text))]
    shares = [f"{count / len(texts):.1%}" for count in (len(valid), len(set(valid)))]
    return [f"{steps:,}", f"{seconds:.0f}", *shares, f"{np.mean([*map(len, texts)]):.1f}"]


def molecules(file: Path, scratch: Path) -> None:
    results = side_by_side([partial(on_molecules, file, scratch / kind, keys) for kind, keys in KINDS.items()])
    table = [[kind, *cells] for kind, cells in zip(KINDS, results, strict=True)]
    print_table(["path", "training steps", "seconds", "valid", "valid and distinct", "mean length"], table)


def main() -> None:
    parts = {"names": names, "molecules": molecules}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        parts[options.part](options.file, Path(scratch))


if __name__ == "__main__":
    main()
