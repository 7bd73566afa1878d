"""A picture of records, as their structure draws them."""

import io
from collections.abc import Sequence
from typing import Any

from ..errors import extra
from .structure import Structure

PICTURES = (".png", ".svg", ".pdf")


def picture(structure: Structure, records: Sequence[Any], real: Sequence[Any], suffix: str = ".png") -> bytes | None:
    """A picture of the records, or None if the structure draws nothing."""
    figure = extra("plots", "matplotlib.figure").Figure(layout="constrained")
    structure.draw(figure, records, real)
    if not figure.axes:
        return None
    figure.savefig(file := io.BytesIO(), format=suffix[1:], dpi=100)
    return file.getvalue()
