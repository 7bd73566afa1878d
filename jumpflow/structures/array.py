"""Integer arrays of any one shape, such as images or the grids of a puzzle. Each cell is a position."""

import io
import logging
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..config.data import Reading
from ..data.files import DECOMPRESSORS, open_bytes, suffix_of
from ..data.tables import cell_of
from ..errors import UserError, brief
from .structure import GENERATE, CannotEncode, Example, Structure, check_length, panels, without_conditions

log = logging.getLogger(__name__)
MOST_LEVELS = 2**15
MOST_DRAWN = 40


class Array(Structure):
    """An array whose cells have the values from `low` to `high`. In a partial array, −1 marks a cell to generate."""

    suffixes = (".npy", ".npz", ".jsonl")
    default_keys: ClassVar = {"optim.n_iters": 1500, "training.num_samples": 20}

    def __init__(self, shape: Sequence[int], low: int, high: int) -> None:
        self.shape, self.low, self.high = tuple(shape), low, high
        self.whole_shape = self.shape
        self.sizes, self.fields = [high - low + 1], np.zeros(math.prod(shape), np.int64)

    @classmethod
    def read(cls, path: Path, reading: Reading) -> Iterator[Example]:
        """The first axis counts the records. In an .npz file they are `tokens`, and the other names are columns."""
        if suffix_of(path) in (".jsonl", ".json"):
            for example in super().read(path, reading):
                is_a_row = isinstance(example.record, dict) and "tokens" in example.record
                yield example._replace(record=example.record["tokens"]) if is_a_row else example
            return
        columns, name = _arrays_of(path, reading), reading.text_column or "tokens"
        records = cell_of(columns, name, "data.text_column", str(path))
        if records.ndim < 2:
            raise UserError(f"{path} has the shape {list(records.shape)}. It needs a first axis that counts records.")
        labels: Any = reading.label_column and cell_of(columns, reading.label_column, "data.label_column", str(path))
        if unread := columns.keys() - {name, reading.label_column, "given"}:
            log.warning(f"{', '.join(sorted(unread))} in {path} is not read. Set data.label_column or data.conditions.")
        nothing: Any = np.full(len(records), None)
        labels, given = nothing if labels is None else labels, columns.get("given", nothing)
        if np.shape(labels) != (len(records),) or np.shape(given)[:1] != (len(records),):
            raise UserError(f"{path} has {len(records):,} records, and needs one label or given array for each.")
        for number, (record, label, part) in enumerate(zip(records, np.asarray(labels).tolist(), given, strict=True)):
            yield Example(record, f"{path}, record {number + 1}", label, part)

    @classmethod
    def fit(cls, records: Sequence[Any], levels: int | None = None) -> dict[str, Any]:
        """With `levels`, the values are 0 to levels − 1, whichever of them occur."""
        shape = integers(records[0]).shape
        check_length(math.prod(shape), f"An array of shape {list(shape)}")
        if not math.prod(shape) or any(integers(record).shape != shape for record in records):
            raise UserError(f"The arrays must all have one shape, with some cells. The first has {list(shape)}.")
        cells = integers(records)
        low, high = int(cells.min()), int(cells.max())
        if low < 0:
            raise UserError(f"The arrays hold {low}. Shift them to start at 0, since -1 marks a cell to generate.")
        if levels is not None:
            if type(levels) is not int or levels <= high:
                raise UserError(f"data.options.levels must be a whole number above {high}, the data's largest value.")
            low, high = 0, levels - 1
        if high - low >= MOST_LEVELS:
            raise UserError(
                f"The values run from {low:,} to {high:,}. Quantise them to at most {MOST_LEVELS:,} levels."
            )
        return {"shape": list(shape), "low": low, "high": high}

    def encode(self, record: Any) -> np.ndarray:
        if ((tokens := self.encode_partial(record)) == GENERATE).any():
            raise UserError("the array has a cell of -1, which marks a cell to generate. That is only for given.")
        return tokens

    def encode_partial(self, given: Any) -> np.ndarray:
        cells = integers(given)
        if cells.shape != self.shape:
            raise UserError(f"the array has the shape {list(cells.shape)}, and the model's have {list(self.shape)}.")
        return self.tokens_of(cells)

    def tokens_of(self, cells: np.ndarray) -> np.ndarray:
        is_given = cells != GENERATE
        if len(outside := cells[is_given & ((cells < self.low) | (cells > self.high))]):
            raise CannotEncode(
                f"it holds {outside[0]}, and the model knows {self.low} to {self.high}. A cell to generate is -1."
            )
        return np.where(is_given, cells - self.low, GENERATE).ravel()

    def decode(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return tokens.reshape(self.shape) + self.low

    def tidy(self, record: Any) -> np.ndarray:
        return integers(record)

    def is_one(self, records: Any) -> bool:
        if isinstance(records, list | tuple):
            return bool(records) and np.ndim(integers(records[0])) < len(self.whole_shape)
        return np.ndim(records) <= len(self.whole_shape)

    @property
    def positions(self) -> Sequence[np.ndarray]:
        return list(np.indices(self.shape).reshape(len(self.shape), -1))

    @property
    def relations(self) -> Sequence[np.ndarray]:
        """Along each axis: the cell before, the cell after, and the whole line."""
        offsets = [along[None].astype(np.int16) - along[:, None].astype(np.int16) for along in self.positions]
        differing_axes = sum((offset != 0).astype(np.int8) for offset in offsets)
        in_line = [(differing_axes == 1) & (offset != 0) for offset in offsets]
        neighbours = [
            line & (offset == step) for line, offset in zip(in_line, offsets, strict=True) for step in (-1, 1)
        ]
        return [relation for relation in (*in_line, *neighbours) if relation.any()]

    def describe(self) -> str:
        return f"The arrays have the shape {list(self.shape)}, and values from {self.low:,} to {self.high:,}."

    def write(self, records: Sequence[Any], suffix: str) -> bytes:
        file = io.BytesIO()
        if suffix == ".npy":
            np.save(file, np.stack(records))
        elif suffix == ".npz":
            np.savez_compressed(file, tokens=np.stack(records))
        return file.getvalue() or super().write(records, suffix)

    def draw(self, figure: Any, records: Sequence[Any], real: Sequence[Any]) -> None:
        """Three axes with three channels last are colours. Any other axes but the last are stacked as rows."""
        shown, is_colour = records[:MOST_DRAWN], len(self.shape) == 3 and self.shape[2] == 3
        for axes, record in zip(panels(figure, len(shown), 10, (1, 1)), shown, strict=True):
            shades = (record - self.low) / max(1, self.high - self.low)
            picture = shades if is_colour else shades.reshape(-1, self.shape[-1])
            axes.imshow(picture, cmap="gray_r", vmin=0, vmax=1, aspect="auto" if len(self.shape) == 1 else "equal")
            axes.set(xticks=[], yticks=[])


def _arrays_of(path: Path, reading: Reading) -> dict[str, np.ndarray]:
    """A file's arrays, apart from the conditions, which may be far larger and are never read whole."""
    if suffix_of(path) not in (".npy", ".npz"):
        raise UserError(f"data.structure=array reads .npy, .npz and .jsonl files, and not {path}.")
    with open_bytes(path) as stream:
        try:
            loaded = np.load(io.BytesIO(stream.read()) if path.suffix.lower() in DECOMPRESSORS else stream)
            if isinstance(loaded, np.ndarray):
                return {"tokens": loaded}
            return {name: loaded[name] for name in without_conditions(dict.fromkeys(loaded), reading)}
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"Cannot read {path} as NumPy arrays of one shape: {brief(error)}") from None


def integers(values: Any) -> np.ndarray:
    """Whole numbers are often stored as floats."""
    try:
        cells = np.asarray(values)
    except ValueError:
        raise UserError("the array's rows differ in length.") from None
    if cells.dtype.kind not in "biuf" or (
        cells.dtype.kind == "f" and not (np.nan_to_num(cells).round() == cells).all()
    ):
        raise UserError("the arrays must hold whole numbers. Quantise them first, as (x * 15).round() does for 0 to 1.")
    return cells.astype(np.int64, copy=False)
