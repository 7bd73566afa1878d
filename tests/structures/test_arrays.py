"""Arrays, and the two examples that build on them."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT

import jumpflow
from jumpflow import UserError
from jumpflow.structures import Array

QUICK = {"data.structure": "array", "optim.n_iters": 2, "training.num_samples": 0, "model.n_blocks": 1}


def test_an_array_of_any_shape_is_learned_and_inpainted(cli):
    levels = np.random.default_rng(0).integers(3, 6, size=200)
    arrays = np.broadcast_to(levels[:, None, None, None], (200, 2, 1, 3)).astype(np.float32)
    run = jumpflow.train(QUICK | {"optim.n_iters": 60, "work_dir": "run"}, records=torch.from_numpy(arrays))
    given = np.full((2, 1, 3), -1)
    given[1, 0, 2] = 4
    values = np.array([sample.value for sample in run.sample(given=given, num_samples=20)])
    assert values.shape == (20, 2, 1, 3) and (values[:, 1, 0, 2] == 4).all() and (values == 4).mean() > 0.95
    assert [len(run.sample(given=each, num_samples=1)) for each in (given.tolist(), [given] * 2, given[None])] == [
        1,
        2,
        1,
    ]

    np.save("given.npy", given[None])
    for output in ("new.npy", "new.npz", "new.png"):
        cli("sample", "work_dir=run", "prompt_file=given.npy", "num_samples=20", f"output={output}")
    assert (np.load("new.npy") == values).all() and (np.load("new.npz")["tokens"] == values).all()
    assert Path("new.png").read_bytes().startswith(b"\x89PNG")
    assert "must end in one of .npy" in cli.error("sample", "work_dir=run", "output=new.csv")
    for wrong, message in ((given[0], "has the shape"), (given.clip(0), "A cell to generate is -1")):
        with pytest.raises(UserError, match=message):
            run.sample(given=wrong)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (np.full((9, 4), 0.5), "whole numbers"),
        (np.full((9, 4), np.nan), "whole numbers"),
        (np.full((9, 4), -2), "Shift them"),
        (np.zeros((9, 65, 64), int), "at most 4,096"),
        (np.arange(36).reshape(9, 4) * 10**6, "Quantise"),
        ([np.zeros(3), np.zeros(4)], "one shape"),
        ({"images": np.zeros((9, 4))}, "no column 'tokens'"),
        ({"tokens": np.zeros((9, 4)), "given": np.ones((9, 4))}, "given"),
        (np.zeros((1, 4)), "too few"),
    ],
)
def test_arrays_that_cannot_be_modelled_are_rejected_with_the_cause(records, message):
    with pytest.raises(UserError, match=message):
        jumpflow.train(QUICK | {"data.options.levels": 2} if message == "given" else QUICK, records=records)


def test_relations_are_the_lines_and_the_neighbours_along_each_axis():
    of_the_centre = [relation[4].nonzero()[0].tolist() for relation in Array((3, 3), 0, 1).relations]
    assert of_the_centre == [[1, 7], [3, 5], [1], [7], [3], [5]]


def test_the_sudoku_example_has_unique_solutions_valid_symmetries_and_runs_as_the_manual_says(cli):
    example = runpy.run_path(str(ROOT / "examples/sudoku.py"))
    rng, sudoku = np.random.default_rng(0), example["Sudoku"]((9, 9), 1, 9)
    puzzle, solution = map(np.array, example["new_puzzle"](9, 30, rng))

    def count_solutions(grid):
        peers = np.any(sudoku.relations, axis=0)
        options = {cell: set(range(1, 10)) - set(grid[peers[cell]]) for cell in np.flatnonzero(grid == 0)}
        cell = min(options, key=lambda each: len(options[each]), default=None)
        return (
            1 if cell is None else sum(count_solutions(np.where(np.arange(81) == cell, d, grid)) for d in options[cell])
        )

    assert np.count_nonzero(puzzle) == 30 and count_solutions(puzzle) == 1
    tokens, given = sudoku.augment(solution - 1, puzzle > 0, rng)
    assert (tokens + 1 != solution).any() and count_solutions((tokens + 1) * given) == 1
    clues, grid = np.where(given, tokens + 1, -1).reshape(9, 9), sudoku.decode(tokens, rng)
    grids = [grid, grid % 9 + 1, grid[[3, 1, 2, 0, 4, 5, 6, 7, 8]]]
    assert example["solved"]([clues, clues, clues * 0 - 1], grids) == [True, False, False]

    example["write_puzzles"](Path("data"), 4, 8, {"train": 200, "valid": 8, "test": 40})
    run = example["trained"](
        "run", Path("data"), **{"optim.n_iters": 120, "training.eval_freq": 1000, "model.n_blocks": 2}
    )
    keys = [
        "work_dir=run",
        "data=data/test.csv",
        f"metrics={ROOT}/examples/sudoku.py:solved",
        "sampler=margin",
        "temperature=0",
    ]
    assert "trust_code=true" in cli.error("eval", *keys)
    cli("eval", *keys, "trust_code=true", "output=result.json")
    share = example["solve"](run, Path("data/test.csv"), Path("solved.png"))
    assert json.loads(Path("result.json").read_text())["solved"]["mean"] == pytest.approx(share) and share > 0.8
    assert Path("solved.png").stat().st_size


def test_the_digits_example_writes_its_picture():
    example = runpy.run_path(str(ROOT / "examples/digits.py"))
    run = example["trained"](np.arange(30 * 64).reshape(30, 8, 8) % 17, np.arange(30) % 10, {"path": "metric"}, **QUICK)
    assert example["as_picture"](example["drawn"](run, count=1, steps=2)).shape == (10, 100)
