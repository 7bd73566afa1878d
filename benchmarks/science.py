"""SMILES and proteins:  python benchmarks/science.py molecules FOLDER qm9.csv | proteins P62593.fasta blat_dms.csv

A flow and the autoregressive baseline train side by side, on one thread each. They are kept in FOLDER, and a second
call finds them finished.
"""

import argparse
import csv
import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from measuring import now, print_table, side_by_side

import jumpflow
from jumpflow.cli import main as command

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
sys.path.append(str(EXAMPLES))
AUTOREGRESSIVE = {"flow.block_size": 1}


def timed(train: Callable[[], jumpflow.Run]) -> str:
    started = time.process_time()
    return f"{train().step:,} steps in {time.process_time() - started:.0f} s of one core"


def train_both(flow: Callable[[], jumpflow.Run], baseline: Callable[[], jumpflow.Run]) -> None:
    print(
        "The flow took {}, and the baseline {}.".format(*side_by_side([partial(timed, flow), partial(timed, baseline)]))
    )


def evaluated(run: Path, *keys: str) -> dict[str, Any]:
    with redirect_stdout(sys.stderr):
        command(["eval", f"work_dir={run}", f"output={run}/result.json", "batch_size=256", *keys])
    return json.loads((run / "result.json").read_text())


def molecules(folder: Path, file: Path) -> None:
    from molecules import trained

    flow, baseline = folder / "flow", folder / "autoregressive"
    train_both(
        partial(trained, str(file), str(flow), 3300),
        partial(trained, str(file), str(baseline), 1500, **AUTOREGRESSIVE),
    )
    top = "sampler=random_order temperature=0.7 label=9"
    at_random = [f"sampler=random_order temperature={each}" for each in (1, 0.7, 0.35)]
    cases = [(flow, keys) for keys in (*at_random, "sampler=confidence", top, f"{top} guidance=2")]
    cases += [(baseline, keys) for keys in ("", "temperature=0.7", "temperature=0.7 label=9")]
    table = []
    for run, keys in cases:
        options = [f"data={file}", f"metrics={EXAMPLES}/molecules.py:molecules", "num_samples=1024", *keys.split()]
        found = evaluated(run, *options)["molecules"]
        shares = [f"{found[name]:.1%}" for name in ("valid", "distinct", "novel")]
        means = [f"{found['qed']:.3f}", f"{found['qed_of_novel']:.3f}", f"{found['length']:.1f}"]
        table.append([run.name, keys and f"`{keys}`", *shares, *means])
    print_table(["model", "keys", "valid", "distinct", "novel", "QED", "of the novel", "length"], table)
    print(f"The data's mean length is {found['length_of_references']:.1f} characters.")


def proteins(fasta: Path, measured: Path) -> None:
    from proteins import ESM, first_sequence
    from scipy.stats import spearmanr

    with measured.open() as file:
        _, *rows = csv.reader(file)
    mutants, fitness = zip(*rows, strict=True)
    run, started = jumpflow.load(ESM), now()
    odds = run.log_odds(first_sequence(str(fasta)), mutants)
    correlation = spearmanr(odds, [*map(float, fitness)]).statistic
    print_table(
        ["mutants", "Spearman", "seconds"], [[f"{len(odds):,}", f"{correlation:.4f}", f"{now() - started:.0f}"]]
    )


def main() -> None:
    parts = {"molecules": molecules, "proteins": proteins}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", nargs="+", type=Path)
    options = parser.parse_args()
    parts[options.part](*options.paths)


if __name__ == "__main__":
    main()
