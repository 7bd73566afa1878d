"""A structure of your own: Sudoku grids, with their rows, columns and boxes as relations.

python examples/sudoku.py runs/sudoku
python eval.py work_dir=runs/sudoku data=runs/sudoku-data/test.csv metrics=examples/sudoku.py:solved \
    sampler=margin temperature=0 trust_code=true
"""

import csv
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from matplotlib.figure import Figure

import jumpflow
from jumpflow.structures import Array, Example

COUNTS = {"train": 1000, "valid": 200, "test": 1000}  # of puzzles


def units(side: int) -> np.ndarray:
    """[3, cells]: the number of each cell's row, column and box."""
    box, (rows, columns) = math.isqrt(side), np.indices((side, side)).reshape(2, -1)
    return np.stack([rows, columns, rows // box * box + columns // box])


class Sudoku(Array):
    """The network is told which cells share a unit, and nothing else: no positions, and no rules."""

    default_keys: ClassVar = {
        "model.n_blocks": 8,  # a deduction takes a layer or two, so depth pays more than width
        "model.hidden_size": 48,
        "model.n_heads": 1,
        "flow.exponent": 2,  # more examples with few cells filled, where the mistakes are made
        "data.condition_dropout": 0,
        "training.batch_size": 16,
        "optim.muon_lr": 0.018,
        "optim.n_iters": 2900,
    }

    @classmethod
    def read(cls, path: Path, reading: Any) -> Iterator[Example]:
        """A header, and then a puzzle and its solution on each line. A blank is written as 0."""
        with path.open(newline="") as file:
            for line, row in enumerate(list(csv.reader(file))[1:], 2):
                puzzle, solution = np.array([[*map(int, digits)] for digits in row]).reshape(
                    2, math.isqrt(len(row[0])), -1
                )
                yield Example(solution, f"{path}, line {line}", given=np.where(puzzle > 0, puzzle, -1))

    @property
    def positions(self) -> list[np.ndarray]:
        return []

    @property
    def relations(self) -> list[np.ndarray]:
        return [(unit[:, None] == unit) & ~np.eye(len(unit), dtype=bool) for unit in units(self.shape[0])]

    def augment(self, tokens: np.ndarray, given: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rename the digits, shuffle the bands and the lines within each, and perhaps transpose."""
        side = self.shape[0]
        box = math.isqrt(side)
        within, bands = rng.random((2, box, box)).argsort(), rng.random((2, box, 1)).argsort(1)
        rows, columns = (bands * box + within).reshape(2, side)
        cells = rows[:, None] * side + columns
        cells = (cells.T if rng.random() < 0.5 else cells).ravel()
        return rng.permutation(side)[tokens[cells]], given[cells]

    def epochs(self, count: int) -> float:
        """The symmetries make every example new."""
        return 1000

    def draw(self, figure: Any, records: Any, real: Any) -> None:
        draw_grids(figure, records, puzzles=records)


def draw_grids(figure: Any, grids: list[np.ndarray], puzzles: list[np.ndarray]) -> None:
    """The first four. A clue is black, a drawn digit blue, and one that recurs in one of its units red."""
    figure.set_size_inches(9, 2.3)
    side = len(grids[0])
    peers, lines = (units(side)[:, None] == units(side)[..., None]).any(0), range(0, side + 1, math.isqrt(side))
    for axes, grid, puzzle in zip(figure.subplots(1, 4), grids, puzzles, strict=False):
        clashes = (peers & (grid.ravel()[:, None] == grid.ravel())).sum(1).reshape(side, side) > 1
        colours = np.select([clashes, puzzle < 0], ["red", "tab:blue"], "black")
        for (row, column), digit in np.ndenumerate(grid):
            axes.text(column + 0.5, row + 0.55, digit, ha="center", va="center", color=colours[row, column])
        axes.set(xticks=lines, yticks=lines, xticklabels=[], yticklabels=[], ylim=(side, 0), aspect="equal")
        axes.grid(color="black")
        axes.tick_params(length=0)


def solved(given: list[np.ndarray], values: list[np.ndarray]) -> list[bool]:
    """The metric. A grid counts if it keeps the clues, and has every digit once in every unit."""
    side = len(values[0])
    return [
        ((puzzle < 0) | (puzzle == grid)).all()
        and all(len(set(unit * side + grid.ravel())) == side**2 for unit in units(side))
        for puzzle, grid in zip(given, values, strict=True)
    ]


def completed(grid: list[int], cell_units: list[list[int]], digits: list[int], barred: tuple[int, int] = (0, 0)) -> Any:
    """A solution by backtracking, or None. It only makes the puzzles. `barred` keeps a digit out of a cell."""
    used, grid = [0] * (3 * len(digits)), list(grid)
    for digit, own in zip(grid, cell_units, strict=True):
        for unit in own:
            used[unit] |= 1 << digit | 1

    def taken(cell: int) -> int:
        row, column, box = cell_units[cell]
        return used[row] | used[column] | used[box] | (cell == barred[0]) << barred[1]

    def search(blanks: list[int]) -> bool:
        if not blanks:
            return True
        cell = max(blanks, key=lambda blank: taken(blank).bit_count())
        for digit in [digit for digit in digits if not taken(cell) >> digit & 1]:
            grid[cell] = digit
            for unit in cell_units[cell]:
                used[unit] ^= 1 << digit
            if search([blank for blank in blanks if blank != cell]):
                return True
            for unit in cell_units[cell]:
                used[unit] ^= 1 << digit
        return False

    return grid if search([cell for cell, digit in enumerate(grid) if not digit]) else None


def new_puzzle(side: int, clues: int, rng: np.random.Generator) -> tuple[list[int], list[int]]:
    """A puzzle with one solution, and that solution, which grows from random boxes on the diagonal."""
    cell_units, boxes = (units(side) + side * np.arange(3)[:, None]).T.tolist(), units(side)[2]
    while True:
        start, digits = np.zeros(side**2, int), (rng.permutation(side) + 1).tolist()
        for box in range(0, side, math.isqrt(side) + 1):
            start[boxes == box] = rng.permutation(side) + 1
        if not (solution := completed(start.tolist(), cell_units, digits)):
            continue
        puzzle = list(solution)
        for cell in rng.permutation(side**2).tolist():
            puzzle[cell] = 0
            if completed(puzzle, cell_units, digits, barred=(cell, solution[cell])):
                puzzle[cell] = solution[cell]
            if side**2 - puzzle.count(0) == clues:
                return puzzle, solution


def write_puzzles(folder: Path, side: int, clues: int, counts: dict[str, int]) -> None:
    """Each puzzle has a grid of its own. Of 9 × 9 grids there are so many that none recurs, even up to symmetry."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (name, count) in enumerate(counts.items()):
        if not (file := folder / f"{name}.csv").exists():
            rng = np.random.default_rng(seed)
            rows = [",".join("".join(map(str, grid)) for grid in new_puzzle(side, clues, rng)) for _ in range(count)]
            file.write_text("\n".join(["puzzle,solution", *rows, ""]))


def trained(folder: Path, data: Path, **keys: Any) -> jumpflow.Run:
    config = {
        "work_dir": folder,
        "data": {"structure": f"{__file__}:Sudoku", "train": data / "train.csv", "valid": data / "valid.csv"},
        "training": {"metrics": f"{__file__}:solved", "metric_samples": 64, "num_samples": 4},
        "training.sampling": {"sampler": "margin", "temperature": 0},
    }
    return jumpflow.train(config | keys)


def solve(run: jumpflow.Run, file: Path, picture: Path) -> float:
    """The share of a file's puzzles that the model solves."""
    puzzles = [example.given for example in Sudoku.read(file, None)]
    grids = [sample.value for sample in run.sample(given=puzzles, num_samples=1, sampler="margin", temperature=0)]
    draw_grids(figure := Figure(layout="constrained"), grids, puzzles)
    figure.savefig(picture, dpi=100)
    return float(np.mean(solved(puzzles, grids)))


def main(folder: str = "runs/sudoku", steps: str | None = None) -> None:
    write_puzzles(data := Path(f"{folder}-data"), side=9, clues=30, counts=COUNTS)
    run = trained(Path(folder), data, **({"optim.n_iters": int(steps)} if steps else {}))
    share = solve(run, data / "test.csv", picture := Path(folder, "solved.png"))
    print(f"It solves {share:.1%} of the test puzzles. {picture} shows the first four.")


if __name__ == "__main__":
    main(*sys.argv[1:])
