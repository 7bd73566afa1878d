"""Aligning a source and a target into columns, and the edits that the columns stand for."""

from typing import NamedTuple

import numpy as np

BLANK = -1  # in a column where one of the two has no token


class Columns(NamedTuple):
    source: np.ndarray
    target: np.ndarray


def aligned(source: np.ndarray, target: np.ndarray) -> Columns:
    """With as few columns that differ as can be: their number is the edit distance."""
    if not len(source):
        return Columns(np.full(len(target), BLANK), target)
    from rapidfuzz.distance import Levenshtein

    above, below = [], []
    for run in Levenshtein.opcodes(source.tolist(), target.tolist()):
        taken, given = source[run.src_start : run.src_end], target[run.dest_start : run.dest_end]
        above.append(taken if len(taken) else np.full(len(given), BLANK))
        below.append(given if len(given) else np.full(len(taken), BLANK))
    return Columns(np.concatenate(above), np.concatenate(below))
