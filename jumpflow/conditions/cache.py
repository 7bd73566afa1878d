"""An encoded column on disk, in shards of consecutive records. Each is a folder of the cache:

vectors.bin     the records' vectors end to end, in float32. Records with equal texts share theirs.
index.npy       for each record: where its vectors start, how many they are, and their width
cells.json      what an encoder was given for each record
errors.json     what is wrong with a record's cell. It counts only if the record is used.

Any number of processes that want a column share its encoding: each skips the shards that another one is at.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import UserError
from ..structures.structure import plain
from ..system.cache import cached, try_to_cache
from ..system.console import progress
from .condition import Value
from .encoders import Encoder, Function

SHARD = 4096  # records
AT_ONCE = 256  # records that are in memory, as they are encoded and as they are summarised
Cells = Callable[[], Iterator[tuple[str, Any]]]
"""Reads a column from its start: where each cell is, and the cell."""
Entry = tuple[int, ...] | str
"""A row of the index, or an error."""


@dataclass(frozen=True)
class Shard:
    folder: Path

    @cached_property
    def index(self) -> np.ndarray:
        return np.load(self.folder / "index.npy")

    @cached_property
    def cells(self) -> list[Any]:
        return json.loads((self.folder / "cells.json").read_text())

    @property
    def errors(self) -> dict[int, str]:
        return dict(json.loads((self.folder / "errors.json").read_text()))

    def vectors(self, number: int) -> np.ndarray:
        """The records' vectors. They are read from the file each time, so that no page of it stays in memory."""
        start, count, width = self.index[number].tolist()
        return np.fromfile(self.folder / "vectors.bin", np.float32, count * width, offset=4 * start).reshape(-1, width)


class Column:
    """A condition's values by the numbers of a corpus's records, as far as `records` need them."""

    def __init__(self, name: str, folder: Path, cells: Cells, encoder: Encoder, records: np.ndarray) -> None:
        self.name, self.folder, self.encoder = name, folder, encoder
        self._shard = lru_cache(maxsize=64)(lambda number: Shard(folder / str(number)))
        needed = np.unique(records // SHARD).tolist()
        with progress(f"Encoding {name}", len(needed) * SHARD, "records") as bar:
            for build in (try_to_cache, cached):  # the second round waits for the shards that others were at
                stream = _Stream(cells)
                fills = {number: partial(self._fill, stream, number, bar.advance) for number in needed}
                needed = [number for number in fills if not build(folder / str(number), fills[number], thorough=False)]

    def _fill(self, stream: "_Stream", number: int, advance: Callable[[int], None], folder: Path) -> None:
        index, kept, errors, known = [], [], [], dict[Any, Entry]()
        with (folder / "vectors.bin").open("wb") as file:
            for first in range(number * SHARD, (number + 1) * SHARD, AT_ONCE):
                rows = stream.read(first, AT_ONCE)
                entries = self._written([cell for _, cell in rows], file, known)
                for record, ((where, cell), entry) in enumerate(zip(rows, entries, strict=True), first):
                    if isinstance(entry, str):
                        errors.append((record % SHARD, f"{where} (record {record + 1}): {self.name} {entry}"))
                    index.append((0, 0, 0) if isinstance(entry, str) else entry)
                    # A function may be given a whole waveform, which is not worth a second copy.
                    kept.append(cell if np.isscalar(cell) and not self.encoder.takes_numbers else None)
                if errors and isinstance(self.encoder, Function):  # its cause may pass, so it is not to be cached
                    raise UserError(errors[0][1])
                advance(AT_ONCE)
        np.save(folder / "index.npy", np.array(index, np.int64).reshape(-1, 3))
        (folder / "cells.json").write_text(json.dumps(kept, default=plain))
        (folder / "errors.json").write_text(json.dumps(errors))

    def _written(self, cells: list[Any], file: IO[bytes], known: dict[Any, Entry]) -> list[Entry]:
        """Encode and write the cells, but for the texts that are `known` already."""
        keys = [cell if isinstance(cell, str) else object() for cell in cells]
        new = {key: cell for key, cell in zip(keys, cells, strict=True) if key not in known}
        for key, vectors in zip(new, self.encoder.encoded(list(new.values())), strict=True):
            if isinstance(vectors, str):
                known[key] = vectors
            else:
                known[key] = (file.tell() // 4, *vectors.shape)
                file.write(vectors.tobytes())
        return [known[key] for key in keys]

    def __getitem__(self, record: int) -> Value:
        shard, number = self._shard(record // SHARD), record % SHARD
        vectors = shard.vectors(number)
        return Value(vectors, self.encoder.shown(None if self.encoder.takes_numbers else shard.cells[number], vectors))

    def shapes(self, records: np.ndarray, path: str) -> np.ndarray:
        """How many vectors each of these rising records has, and their width: [n, 2]. A bad cell is an error."""
        shapes = []
        for own in np.split(records, np.flatnonzero(np.diff(records // SHARD)) + 1):
            shard, numbers = self._shard(int(own[0]) // SHARD), own % SHARD
            if numbers[-1] >= len(shard.index):
                raise UserError(f"{path} has fewer rows with {self.name} than records. Each record needs its own.")
            if len(bad := numbers[shard.index[numbers, 1] == 0]):
                raise UserError(shard.errors[bad[0]])
            shapes.append(shard.index[numbers, 1:])
        return np.concatenate(shapes)

    def parts(self, records: Sequence[int]) -> Iterator[np.ndarray]:
        """The vectors of these records, some at a time."""
        for first in range(0, len(records), AT_ONCE):
            own = records[first : first + AT_ONCE]
            yield np.concatenate([self._shard(record // SHARD).vectors(record % SHARD) for record in own])


class _Stream:
    """A column that is read forwards, and not at all unless a shard must be made."""

    def __init__(self, cells: Cells) -> None:
        self.cells, self.done = cells, 0

    @cached_property
    def _rows(self) -> Iterator[tuple[str, Any]]:
        return self.cells()

    def read(self, first: int, count: int) -> list[tuple[str, Any]]:
        deque(islice(self._rows, first - self.done), maxlen=0)
        self.done = first + count
        return list(islice(self._rows, count))
