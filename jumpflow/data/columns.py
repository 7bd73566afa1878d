"""A file's rows with all their cells, and one column of a corpus, for conditions. Neither holds a file in memory."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..config.data import Reading
from ..errors import UserError, brief
from .corpora import Located
from .files import open_bytes, suffix_of
from .tables import READERS, MissingColumn, read_dataset, rows_of

Rows = Iterator[tuple[str, dict[str, Any]]]


def rows_in(path: Path, reading: Reading) -> Rows:
    """The rows of a table, or of the arrays of an .npz file, whose first axes count the records."""
    if suffix_of(path) == ".npz":
        return _rows_of_arrays(path)
    try:
        return rows_of(path, reading)
    except UserError:
        raise MissingColumn(f"{path} has no columns for conditions. Use CSV, JSON Lines, Parquet or .npz.") from None


def rows_of_text(corpus: Located, name: str) -> Rows:
    """Every row of a corpus's tables, be its text blank or not. Only JSON is read with more than this column."""
    column = {f"data.conditions.{name}": name}
    if corpus.kind != "files":
        rows = read_dataset(corpus.path, corpus.kind == "saved", column, corpus.reading)
        yield from ((where, {name: cell}) for where, (cell,) in rows)
        return
    for file, form in zip(corpus.files, corpus.formats, strict=True):
        for where, (cell,) in READERS[form](file, {} if form == "json" else column, corpus.reading):
            yield where, cell if form == "json" else {name: cell}


def _rows_of_arrays(path: Path) -> Rows:
    with open_bytes(path) as stream, ExitStack() as stack:
        try:
            archive = zipfile.ZipFile(stream)
            members = {
                name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()
            }
            arrays = {name: _entries(member) for name, member in members.items()}
            counts = {name: count for name, (count, _) in arrays.items()}
            most = counts.get("tokens", max(counts.values(), default=0))
            columns = {name: entries for name, (count, entries) in arrays.items() if count == most}
            for _ in range(most):
                yield str(path), {name: next(entries) for name, entries in columns.items()}
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"Cannot read {path} as NumPy arrays of one shape: {brief(error)}") from None


def _entries(file: IO[bytes]) -> tuple[int, Iterator[Any]]:
    """The length of a saved array's first axis, and its entries along that. NumPy cannot map an archive's array."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_by_column, dtype = read_header(file)
    if not shape or is_by_column or dtype.hasobject:
        file.seek(0)
        entries: Any = np.atleast_1d(np.load(file))
    else:
        size = math.prod(shape[1:]) * dtype.itemsize
        entries = (np.frombuffer(file.read(size), dtype).reshape(shape[1:]) for _ in range(shape[0]))
    return math.prod(shape[:1]), (entry if entry.ndim else entry.item() for entry in entries)
