"""Molecules: a recipe for QM9, and metrics by RDKit. A label from 0 to 9 says which tenth by QED a molecule is in.

python examples/molecules.py qm9.csv runs/qm9
python eval.py work_dir=runs/qm9 data=qm9.csv metrics=examples/molecules.py:molecules sampler=random_order
"""

import sys
from functools import cache
from statistics import fmean
from typing import Any

from rdkit import Chem, rdBase
from rdkit.Chem import QED

import jumpflow

rdBase.DisableLog("rdApp.*")


@cache  # each validation brings the same references
def canonical(smiles: str) -> str | None:
    """None unless it is a molecule. RDKit would take the empty text for one, and all after a blank for its name."""
    molecule = Chem.MolFromSmiles(smiles) if smiles.split() == [smiles] else None
    return molecule and Chem.MolToSmiles(molecule)


def valid(texts: list[str]) -> list[bool]:
    return [canonical(text) is not None for text in texts]


def qed(texts: list[str]) -> list[float]:
    """A reward: drug-likeness from 0 to 1, and 0 for what is no molecule."""
    return [QED.qed(Chem.MolFromSmiles(text)) if canonical(text) else 0.0 for text in texts]


def molecules(texts: list[str], references: list[str]) -> dict[str, float]:
    """`valid` is a share of the samples, `distinct` of the valid ones, and `novel` of the distinct ones.

    Novel means not among the references, which are the documents of the data that is evaluated on.
    """
    found = [molecule for text in texts if (molecule := canonical(text))]
    distinct = set(found)
    novel = distinct - set(map(canonical, references))
    scores = {smiles: QED.qed(molecule) for smiles in distinct if (molecule := Chem.MolFromSmiles(smiles))}
    return {
        "valid": len(found) / len(texts),
        "distinct": len(distinct) / max(1, len(found)),
        "novel": len(novel) / max(1, len(distinct)),
        "qed": fmean([scores[smiles] for smiles in found if smiles in scores] or [0]),
        "qed_of_novel": fmean([scores[smiles] for smiles in novel if smiles in scores] or [0]),
        "length": fmean(map(len, texts)),
        "length_of_references": fmean(map(len, references)),
    }


def trained(file: str, folder: str, steps: int, **keys: Any) -> jumpflow.Run:
    config = {
        "work_dir": folder,
        "data": {"train": file, "text_column": "smiles", "tokenizer": "smiles", "holdout": 0.02},
        "data.label_column": "qed",
        "data.label_bins": 10,
        "model": {"length": 24, "n_blocks": 4},  # the label, and QM9's longest molecule
        "training": {"batch_size": 64, "metrics": valid, "sampling.sampler": "random_order", "eval_freq": 2000},
        "optim.n_iters": steps,
    }
    return jumpflow.train(config | keys)


def main(file: str, folder: str = "runs/qm9", steps: int | str = 3300) -> None:
    trained(file, folder, int(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
