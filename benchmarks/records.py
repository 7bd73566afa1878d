"""The structures, each at its defaults. New runs are kept in FOLDER.

python benchmarks/records.py adult FOLDER adult_train.csv adult_test.csv     needs `pip install sdv`
python benchmarks/records.py sudoku FOLDER
python benchmarks/records.py qm9 FOLDER qm9.csv
python benchmarks/records.py planar FOLDER planar_train.g6 planar_test.g6
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from measuring import mean_and_spread, print_table

import jumpflow

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
sys.path.append(str(EXAMPLES))
WITHOUT_RELATIONS = """

class Unrelated(Sudoku):
    @property
    def positions(self):
        return [np.arange(81)]

    @property
    def relations(self):
        return []
"""


def command(*arguments: Any) -> float:
    """The seconds that a whole command takes, with its start and the reading of its data."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jumpflow", *map(str, arguments)], check=True, stdout=sys.stderr)
    return time.perf_counter() - started


def evaluated(run: Path, *keys: str) -> dict[str, Any]:
    command("eval", f"work_dir={run}", f"output={run}-result.json", *keys)
    return json.loads(Path(f"{run}-result.json").read_text())


def adult(folder: Path, train_file: Path, test_file: Path) -> None:
    """Shape and Trend are sdmetrics's, over all pairs. The nearest rows are sought among equally many of each file."""
    import pandas
    from sdmetrics.reports.single_table import QualityReport
    from sdv.metadata import Metadata
    from sdv.single_table import GaussianCopulaSynthesizer

    from jumpflow.evaluation.table_metrics import closer_to_training

    real, test = (pandas.read_csv(file, keep_default_na=False) for file in (train_file, test_file))
    is_number = np.array([pandas.api.types.is_numeric_dtype(kind) for kind in real.dtypes])
    kinds = {
        "columns": {
            name: {"sdtype": "numerical" if own else "categorical"} for name, own in zip(real, is_number, strict=True)
        }
    }

    def matrix(rows: Any) -> np.ndarray:
        codes = {name: pandas.Index(real[name].unique()).get_indexer(rows[name]) for name in real.columns[~is_number]}
        return rows[real.columns].assign(**codes).to_numpy(float)

    def scores(rows: Any) -> list[float]:
        report = QualityReport()
        report.real_correlation_threshold = report.real_association_threshold = 0
        report.generate(real, rows, kinds, verbose=False)
        assert (
            report.get_details("Column Pair Trends")["Score"].count() == len(real.columns) * (len(real.columns) - 1) / 2
        )
        closer = closer_to_training(
            matrix(rows), matrix(real.sample(len(test), random_state=0)), matrix(test), is_number
        )
        return [*(100 * (1 - report.get_properties()["Score"])), 100 * closer]

    def ours(seed: int) -> list[float]:
        run, output = folder / f"seed-{seed}", folder / f"seed-{seed}.csv"
        training = command(
            "train", "data.structure=table", f"data.train={train_file}", f"work_dir={run}", f"training.seed={seed}"
        )
        sampling = command("sample", f"work_dir={run}", f"num_samples={len(real)}", f"seed={seed}", f"output={output}")
        return [*scores(pandas.read_csv(output, keep_default_na=False)), training, sampling]

    def copula() -> list[float]:
        started, peer = time.perf_counter(), GaussianCopulaSynthesizer(Metadata.load_from_dict(kinds))
        peer.fit({"table": real})
        fitted, rows = time.perf_counter(), peer.sample(len(real))["table"]
        seconds = [fitted - started, time.perf_counter() - fitted]
        return [*scores(rows), *seconds]

    resampled = [scores(real.sample(len(real), replace=True, random_state=1))]  # not the subsample's seed
    results = {
        "Gaussian copula": [copula()],
        "held-out rows": [scores(test)[:2]],
        "training rows, resampled": resampled,
    }
    results["jumpflow"] = [ours(seed) for seed in range(3)]
    rows = [
        [name, *(mean_and_spread(column, 2) for column in zip(*found, strict=True))] for name, found in results.items()
    ]
    print_table(["", "Shape error, %", "Trend error, %", "closer to training, %", "training, s", "sampling, s"], rows)


def sudoku(folder: Path) -> None:
    from sudoku import COUNTS, write_puzzles

    write_puzzles(data := folder / "data", side=9, clues=30, counts=COUNTS)
    (code := folder / "variants.py").write_text(
        (EXAMPLES / "sudoku.py").read_text().split("if __name__")[0] + WITHOUT_RELATIONS
    )
    rows = []
    for name in ("Sudoku", "Unrelated"):
        files = [f"data.train={data}/train.csv", f"data.valid={data}/valid.csv"]
        seconds = command("train", f"data.structure={code}:{name}", *files, f"work_dir={folder / name}")
        keys = [f"data={data}/test.csv", f"metrics={code}:solved", "sampler=margin", "temperature=0", "trust_code=true"]
        solved = evaluated(folder / name, *keys)["solved"]
        rows.append([name, f"{seconds:.0f}", f"{100 * solved['mean']:.1f} ± {100 * solved['stderr']:.1f}"])
    print_table(["model", "training, s", "solved, %"], [*rows, autoregressive_sudoku(folder)])


def autoregressive_sudoku(folder: Path, steps: int = 1500, batch_size: int = 16) -> list[str]:
    """It reads the puzzle as text, and writes the solution. Its examples are augmented as the flows' are."""
    from sudoku import COUNTS, Sudoku

    def pairs(name: str) -> list[list[str]]:
        return list(csv.reader((folder / f"data/{name}.csv").read_text().splitlines()))[1:]

    structure, rng, lines = Sudoku((9, 9), 1, 9), np.random.default_rng(0), ["puzzle,solution"]
    for puzzle, solution in pairs("train") * (steps * batch_size // COUNTS["train"]):
        tokens, given = structure.augment(np.array([*solution], int) - 1, np.array([*puzzle]) != "0", rng)
        lines.append(",".join("".join(map(str, grid)) for grid in ((tokens + 1) * given, tokens + 1)))
    (folder / "text.csv").write_text("\n".join(lines))
    keys = [f"data.train={folder}/text.csv", f"data.valid={folder}/data/valid.csv", "data.tokenizer=char"]
    keys += ["data.prompt_column=puzzle", "data.text_column=solution", "data.condition_dropout=0", "flow.block_size=1"]
    keys += ["model.hidden_size=64", "model.n_blocks=4", "model.length=163", "training.precision=float32"]
    keys += [f"optim.n_iters={steps}", f"training.batch_size={batch_size}", "training.eval_freq=0"]
    seconds = command("train", *keys, f"work_dir={folder}/autoregressive")
    puzzles, solutions = zip(*pairs("test"), strict=True)
    samples = jumpflow.load(folder / "autoregressive").sample(
        prompt=puzzles, num_samples=1, temperature=0, batch_size=250
    )
    solved = np.mean([sample.response == solution for sample, solution in zip(samples, solutions, strict=True)])
    return ["autoregressive", f"{seconds:.0f}", f"{100 * solved:.1f}"]


def qm9(folder: Path, file: Path) -> None:
    seconds = command("train", "data.structure=molecule", f"data.train={file}", f"work_dir={folder}/run")
    found = evaluated(folder / "run", "metrics=molecule", "num_samples=1000")["molecule"]
    print_table(["training, s", *found], [[f"{seconds:.0f}", *(f"{share:.1%}" for share in found.values())]])


def planar(folder: Path, train_file: Path, test_file: Path) -> None:
    """A valid graph is planar and connected."""
    import networkx

    from jumpflow.evaluation.graph_metrics import graph

    seconds = command("train", "data.structure=graph", f"data.train={train_file}", f"work_dir={folder}/run")
    sampling = command("sample", f"work_dir={folder}/run", "num_samples=20", "steps=32", f"output={folder}/samples.g6")
    samples, test, train = (networkx.read_graph6(file) for file in (folder / "samples.g6", test_file, train_file))
    found = graph(samples, test, train)
    found["valid"] = np.mean([networkx.is_connected(each) and networkx.is_planar(each) for each in samples])
    random = [networkx.gnm_random_graph(len(each), each.size(), seed) for seed, each in enumerate(train[:20])]
    found |= {
        f"random_{name}": graph(random, test, train)[name] for name in ("degree_mmd", "clustering_mmd", "spectrum_mmd")
    }
    found |= {"training, s": seconds, "sampling, s": sampling}
    print_table(["", "value"], [[name, f"{value:.4f}"] for name, value in found.items()])


def main() -> None:
    parts = {"adult": adult, "sudoku": sudoku, "qm9": qm9, "planar": planar}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", nargs="+", type=Path)
    options = parser.parse_args()
    options.paths[0].mkdir(parents=True, exist_ok=True)
    parts[options.part](*options.paths)


if __name__ == "__main__":
    main()
