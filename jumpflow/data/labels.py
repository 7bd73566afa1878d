"""From a table's cell to a class label, and whether a set of labels looks like classes at all."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)
MANY = 100
FEW_DOCUMENTS_EACH = 5


def label_of(cell: Any, rules: int = 2) -> str | None:
    """None if it is missing. Whole numbers with a gap among them are often saved as floats, with NaN for the gap."""
    if isinstance(cell, float) and rules > 1:
        if math.isnan(cell):
            return None
        cell = int(cell) if cell.is_integer() else cell
    return (str(cell).strip() or None) if isinstance(cell, str | int | float) else None


def warn_of_odd_labels(labels: Sequence[str], documents: int) -> None:
    if len(labels) > MANY and documents < FEW_DOCUMENTS_EACH * len(labels):
        log.warning(
            f"data.label_column has {len(labels):,} classes in {documents:,} documents. "
            "Each value is a class of its own, so a number is better put into a few bins."
        )
    spellings: dict[Any, str] = {}
    for label in labels:
        meaning: Any = label.casefold()
        with suppress(ValueError):
            meaning = repr(float(label))
        if (other := spellings.setdefault(meaning, label)) != label:
            log.warning(f"data.label_column has both {other!r} and {label!r}, which are two classes.")
            return
