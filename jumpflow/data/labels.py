"""From a table's cell to a class label, and whether a set of labels looks like classes at all."""

import logging
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from ..errors import UserError

log = logging.getLogger(__name__)
MANY = 100
FEW = 10
FEW_DOCUMENTS_EACH = 5
WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0)?")
FRACTION = re.compile(r"[-+]?(\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?|\d+[eE]-\d+)")


def label_of(cell: Any) -> str | None:
    """A cell's label, or None. Whole numbers with a gap among them are often saved as floats, with NaN for the gap."""
    if isinstance(cell, float):
        if math.isnan(cell):
            return None
        cell = int(cell) if cell.is_integer() else cell
    return (str(cell).strip() or None) if isinstance(cell, str | int | float) else None


def stated_label(value: Any) -> str | None:
    """A label that is given from Python, where it may be one of NumPy's or torch's numbers."""
    if value is None:
        return None
    if (label := label_of(value.tolist() if hasattr(value, "tolist") else value)) is None:
        raise UserError(f"A label is one text or one number, not {value!r}.")
    return label


def known_as(label: str, known: Collection[str]) -> str:
    """The labels `1` and `1.0` are one class: a table of whole numbers with a gap among them is saved as floats."""
    if label in known or not (whole := WHOLE_NUMBER.fullmatch(label)):
        return label
    return next((spelling for spelling in (whole[1], f"{whole[1]}.0") if spelling in known), label)


def classes_among(labels: Collection[str]) -> tuple[str, ...]:
    """Sorted, and each in its shortest spelling."""
    floats = {label: whole[1] for label in labels if (whole := WHOLE_NUMBER.fullmatch(label)) and whole[1] != label}
    return tuple(sorted(label for label in labels if floats.get(label) not in labels))


def check_labels(labels: Sequence[str], documents: int) -> None:
    """Reject a column of measurements, and warn of other labels that may not be the classes that were meant."""
    are_rare = documents < FEW_DOCUMENTS_EACH * len(labels)
    fractions = [label for label in labels if FRACTION.fullmatch(label)]
    if 2 * len(fractions) > len(labels) > (FEW if are_rare else MANY):
        raise UserError(
            f"data.label_column has {len(labels):,} different numbers, such as {fractions[0]}, and each would be a "
            "class. Set data.label_bins=10, say. If they are codes of classes, put a letter before each."
        )
    if len(labels) > MANY and are_rare:
        log.warning(
            f"data.label_column has {len(labels):,} classes in {documents:,} documents. "
            "Each value is a class of its own, so numbers are better put into a few, with data.label_bins."
        )
    if missing := next((label for label in labels if label.casefold() in ("nan", "na", "n/a", "null")), None):
        log.warning(f"data.label_column has {missing!r}, which is taken as a class, and not as a missing label.")
    spellings: dict[Any, str] = {}
    for label in labels:
        meaning: Any = label.casefold()
        with suppress(ValueError):
            meaning = repr(float(label))
        if (other := spellings.setdefault(meaning, label)) != label:
            log.warning(f"data.label_column has both {other!r} and {label!r}, which are two classes.")
            return
