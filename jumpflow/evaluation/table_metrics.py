"""`metrics=table`: how well samples match the training rows, and how close they come to copying them."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch

from ..flow import needs
from ..structures.columns import Binned
from ..structures.table import Table

TREND_BINS = 10  # of equal width, for a number that is paired with a category
DISTANCES = 2**21  # that exist at once


@needs("a table")
def table(
    values: list[Any], reference_values: list[Any], training_values: list[Any], structure: Table
) -> dict[str, float]:
    """Copying the training rows would win both errors. So they stand beside those of the held-out rows."""
    is_number = np.array([isinstance(column, Binned) for column in structure.modelled])
    samples, held_out, training = (_matrix(rows, structure) for rows in (values, reference_values, training_values))
    return {
        "shape_error": shape_error(samples, training, is_number),
        "trend_error": trend_error(samples, training, is_number),
        "held_out_shape_error": shape_error(held_out, training, is_number),
        "held_out_trend_error": trend_error(held_out, training, is_number),
        "closer_to_training": closer_to_training(samples, training, held_out, is_number),
        "copies": _copies(samples, training),
        "held_out_copies": _copies(held_out, training),
    }


def _matrix(rows: Sequence[dict[str, Any]], structure: Table) -> np.ndarray:
    """A table as a matrix [rows, columns], which has a number itself or NaN, and a category's index or −1."""
    matrix = np.empty((len(rows), len(structure.modelled)))
    for place, column in enumerate(structure.modelled):
        convert, absent = (column.number, np.nan) if isinstance(column, Binned) else (column.class_of, -1)
        matrix[:, place] = [absent if (value := row.get(column.name)) is None else convert(value) for row in rows]
    return matrix


def shape_error(ours: np.ndarray, real: np.ndarray, is_number: np.ndarray) -> float:
    """The mean over columns of the Kolmogorov–Smirnov statistic, or of the total variation for categories."""
    errors = [
        _kolmogorov_smirnov(a, b) if numeric else _total_variation(a[:, None], b[:, None])
        for a, b, numeric in zip(ours.T, real.T, is_number, strict=True)
    ]
    return float(np.mean(errors))


def trend_error(ours: np.ndarray, real: np.ndarray, is_number: np.ndarray) -> float:
    """The mean over pairs of columns of |ρ − ρ′|/2 for two numbers, and else of the contingency tables' distance."""
    classes = [ours.copy(), real.copy()]
    for place in np.flatnonzero(is_number):
        edges = np.histogram_bin_edges(_known(real[:, place]), TREND_BINS)[1:-1]
        for own in classes:
            own[:, place] = np.where(np.isnan(own[:, place]), -1, edges.searchsorted(own[:, place], side="right"))
    errors = [
        abs(_correlation(ours[:, pair]) - _correlation(real[:, pair])) / 2
        if is_number[pair].all()
        else _total_variation(classes[0][:, pair], classes[1][:, pair])
        for pair in map(list, combinations(range(len(is_number)), 2))
    ]
    return float(np.mean(errors or [0]))


def closer_to_training(ours: np.ndarray, training: np.ndarray, held_out: np.ndarray, is_number: np.ndarray) -> float:
    """The share of samples whose nearest real row is a training one, as if there were equally many held-out ones.

    It is 1/2 for new rows, and 1 for copies. With a share p of the real rows in training, new rows would give p. So the
    range from p to 1 is stretched to that from 1/2 to 1: leaving training rows out instead would hide their copies.
    The distance is L1, over numbers that are scaled by their range and one-hot categories.
    Rows that are equally near share a sample evenly.
    """
    chance = len(training) / (len(training) + len(held_out))
    numbers = np.nan_to_num(training[:, is_number], nan=0.0)
    low, span = numbers.min(0), np.ptp(numbers, axis=0).clip(1e-30)

    def points(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        scaled = (rows[:, is_number] - low) / span
        classes = np.hstack([rows[:, ~is_number], np.isnan(scaled)])
        return torch.tensor(np.nan_to_num(scaled), dtype=torch.float32), torch.tensor(classes, dtype=torch.float32)

    their_numbers, their_classes = points(np.vstack([training, held_out]))

    def shares_of_training(numbers: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        distances = torch.cdist(numbers, their_numbers, p=1) + 2 * torch.cdist(classes, their_classes, p=0)
        is_nearest = distances == distances.amin(1, keepdim=True)
        return is_nearest[:, : len(training)].sum(1).double() / is_nearest.sum(1)

    chunks = (part.split(DISTANCES // len(their_numbers) + 1) for part in points(ours))
    share = float(torch.cat([*map(shares_of_training, *chunks)]).mean())
    return max(0.0, 0.5 + (share - chance) / (1 - chance) / 2)


def _copies(ours: np.ndarray, training: np.ndarray) -> float:
    """The share of rows that equal a training row in every column."""
    known = {row.tobytes() for row in training}
    return float(np.mean([row.tobytes() in known for row in ours]))


def _known(numbers: np.ndarray) -> np.ndarray:
    return np.sort(numbers[~np.isnan(numbers)])


def _kolmogorov_smirnov(a: np.ndarray, b: np.ndarray) -> float:
    a, b = _known(a), _known(b)
    if not len(a) or not len(b):
        return float(len(a) != len(b))
    both = np.concatenate([a, b])
    return float(
        np.abs(a.searchsorted(both, side="right") / len(a) - b.searchsorted(both, side="right") / len(b)).max()
    )


def _total_variation(a: np.ndarray, b: np.ndarray) -> float:
    """Between the shares of the distinct rows of two matrices of classes."""
    both = np.concatenate([a, b]).astype(np.int64) + 1
    _, cells = np.unique(np.ravel_multi_index(tuple(both.T), both.max(0) + 1), return_inverse=True)
    shares = np.bincount(cells, np.repeat([1 / len(a), -1 / len(b)], [len(a), len(b)]))
    return float(np.abs(shares).sum() / 2)


def _correlation(pair: np.ndarray) -> float:
    """Pearson's, over the rows that have both numbers. It is 0 where one of them is constant."""
    pair = pair[~np.isnan(pair).any(1)]
    return float(np.corrcoef(pair.T)[0, 1]) if len(pair) > 1 and np.ptp(pair, axis=0).all() else 0.0
