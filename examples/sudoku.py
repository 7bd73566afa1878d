"""A task: Sudoku from generated puzzles. The held-out ones are cut from grids that training never sees.

python examples/sudoku.py runs/sudoku
python eval.py work_dir=runs/sudoku metrics=examples/sudoku.py:solved sampler=margin temperature=0
"""

import csv
import math
import random
import sys
from pathlib import Path
from typing import Any

import jumpflow

DIGITS = "123456789"


def units(side: int) -> list[list[int]]:
    """The cells of each row, column and box."""
    box, cells = math.isqrt(side), range(side * side)
    kinds = [lambda c: c // side, lambda c: c % side, lambda c: c // side // box * box + c % side // box]
    return [[cell for cell in cells if kind(cell) == number] for kind in kinds for number in range(side)]


def solved(prompts: list[str], responses: list[str]) -> list[bool]:
    """The metric. Any full grid that keeps the rules and the clues counts, since a puzzle may have several."""
    side = math.isqrt(len(prompts[0]))
    all_units, digits = units(side), set(DIGITS[:side])
    return [
        len(grid) == len(puzzle)
        and all(clue in ("0", digit) for clue, digit in zip(puzzle, grid, strict=True))
        and all({grid[cell] for cell in unit} == digits for unit in all_units)
        for puzzle, grid in zip(prompts, responses, strict=True)
    ]


def random_grids(side: int, tries: int, rng: random.Random) -> list[str]:
    """Distinct ones, by backtracking."""
    all_units = units(side)
    peers = [{other for unit in all_units if cell in unit for other in unit if other < cell} for cell in range(side**2)]

    def completed(grid: str) -> str | None:
        if len(grid) == side**2:
            return grid
        allowed = sorted(set(DIGITS[:side]) - {grid[other] for other in peers[len(grid)]})
        return next(filter(None, (completed(grid + digit) for digit in rng.sample(allowed, len(allowed)))), None)

    return sorted({completed("") or "" for _ in range(tries)})


def write_puzzles(path: Path, grids: list[str], count: int, rng: random.Random) -> None:
    """Half of the cells are blank."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["puzzle", "solution"])
        for grid in rng.choices(grids, k=count):
            blanks = set(rng.sample(range(len(grid)), len(grid) // 2))
            writer.writerow(["".join("0" if cell in blanks else digit for cell, digit in enumerate(grid)), grid])


def trained(folder: Path, side: int, steps: int, **keys: Any) -> jumpflow.Run:
    """Of 4 × 4's 288 grids, 240 are for training, 24 for valid.csv and 24 for test.csv."""
    rng, data = random.Random(0), folder.with_name(f"{folder.name}-data")
    grids = random_grids(side, 12_000, rng)
    rng.shuffle(grids)
    cut = len(grids) // 12
    data.mkdir(parents=True, exist_ok=True)
    write_puzzles(data / "train.csv", grids[2 * cut :], min(100_000, 64 * steps), rng)
    write_puzzles(data / "valid.csv", grids[:cut], 500, rng)
    write_puzzles(data / "test.csv", grids[cut : 2 * cut], 1000, rng)
    config = {
        "work_dir": folder,
        "data": {"train": data / "train.csv", "valid": data / "valid.csv", "tokenizer": "char", "condition_dropout": 0},
        "data.prompt_column": "puzzle",
        "data.text_column": "solution",
        "model": {"length": 2 * side**2 + 1, "hidden_size": 96, "n_blocks": 4},  # a puzzle, an EOS and a solution
        "training": {"batch_size": 64, "metrics": [solved, "exact_match"], "best": "valid/solved"},
        "training.sampling": {"sampler": "margin", "temperature": 0},
        "optim.n_iters": steps,
    }
    return jumpflow.train(config | keys)


def main(folder: str = "runs/sudoku", steps: int | str = 1200, side: int | str = 4) -> None:
    trained(Path(folder), int(side), int(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
