"""Records as a Python program holds them: a DataFrame, an array, a dict of arrays, or a list."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import UserError
from .structure import json_lines


def is_frame(records: Any) -> bool:
    return hasattr(records, "notna") and hasattr(records, "columns")


def as_list(records: Any) -> list[Any]:
    """A DataFrame gives its rows as dicts, with None for a missing value. Its index is no column."""
    if is_frame(records):
        if not records.columns.is_unique:
            raise UserError("The DataFrame has two columns of one name. Rename one.")
        return list(records.astype(object).where(records.notna(), None).to_dict("records"))
    is_one_record = isinstance(records, str | bytes | Mapping) or hasattr(records, "is_directed")
    if is_one_record or not isinstance(records, Iterable):
        raise UserError("Give several records: a DataFrame, an array whose first axis counts them, or a list.")
    return list(records)


def as_file(records: Any) -> tuple[str, bytes]:
    """The suffix and the contents of a file that has these records. Equal records give equal contents."""
    if isinstance(records, Mapping):
        return _of_columns(records)
    if not (items := as_list(records)):
        raise UserError("records is empty.")
    if hasattr(items[0], "shape") and len(items[0].shape):
        return _of_columns({"tokens": items})
    return ".jsonl", json_lines([*map(_as_object, items)])


def _of_columns(columns: Mapping[str, Any]) -> tuple[str, bytes]:
    """An archive of arrays, or JSON Lines if a column's values differ in shape, as clips and tracks may."""
    if any(isinstance(own, list | tuple) and len({_length(each) for each in own}) > 1 for own in columns.values()):
        if len({len(own) for own in columns.values()}) > 1:
            raise UserError("Each of the lists and arrays in records must have one entry for each record.")
        return ".jsonl", json_lines(
            [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        )
    try:
        arrays: dict[str, Any] = {name: np.asarray(values) for name, values in columns.items()}
        if any(array.dtype.hasobject for array in arrays.values()):
            raise ValueError("it would be pickled")
    except (ValueError, TypeError):
        raise UserError("Each of the arrays in records must have one shape, and hold numbers or texts.") from None
    np.savez(file := io.BytesIO(), **arrays)
    return ".npz", file.getvalue()


def _length(value: Any) -> Any:
    return len(value) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def _as_object(record: Any) -> Any:
    if hasattr(record, "is_directed"):
        import networkx

        return networkx.node_link_data(networkx.convert_node_labels_to_integers(record), edges="edges")
    return dict(record) if isinstance(record, Mapping) else {"value": record}
