"""Tables. A record is a row, as a dict, and each column that is modelled is one position with a field of its own."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..config.data import Reading
from ..config.fields import listed
from ..data.tables import rows_of
from ..errors import UserError, extra
from ..system.logs import inert, printable
from .column_types import Inference
from .columns import KINDS, Binned, Categories, Column, Dates, Numbers, number_in
from .structure import (
    GENERATE,
    GENERATE_PRESENT,
    CannotEncode,
    Example,
    Structure,
    check_length,
    panels,
    plain,
    without_conditions,
)

MARKS = {None: None, "point": ".", "comma": ","}
MOST_DRAWN = 24
MOST_BARS = 12
HISTOGRAM_BARS = 30
TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)
Row = dict[str, Any]


class Table(Structure):
    """In a row, a number is an int or a float, a date is a date or a datetime, and a missing value is None."""

    suffixes = (".csv", ".tsv", ".parquet", ".jsonl")
    default_keys: ClassVar = {
        "model.n_blocks": 2,
        "optim.n_iters": 2400,
        "training.batch_size": 256,
        "training.num_samples": 1000,
    }

    def __init__(self, columns: list[dict[str, Any]]) -> None:
        self.columns: dict[str, Column] = {}
        for stored in columns:
            self.columns[stored["name"]] = KINDS[stored["kind"]](**{k: v for k, v in stored.items() if k != "kind"})
        self.modelled = [column for column in self.columns.values() if type(column) is not Column]
        self.sizes, self.fields = [column.size for column in self.modelled], np.arange(len(self.modelled))

    @classmethod
    def read(cls, path: Path, reading: Reading) -> Iterator[Example]:
        if reading.text_column or reading.label_column:
            raise UserError(
                "All of a table's columns are modelled, and any can be given. Name no text or label column."
            )
        rows = [
            Example({name.strip(): cell for name, cell in without_conditions(row, reading).items()}, where)
            for where, row in rows_of(path, reading)
        ]
        for name, cell in rows[-1].record.items() if rows else ():
            if TOTAL.fullmatch(str(cell)) and all(row.record.get(name) != cell for row in rows[:-1]):
                raise UserError(f"{rows[-1].where} seems to hold the table's totals. Remove it, or move it further up.")
        return iter(rows)

    @classmethod
    def fit(
        cls,
        records: Sequence[Row],
        categories: Sequence[str] = (),
        numbers: Sequence[str] = (),
        dates: Sequence[str] = (),
        ids: Sequence[str] = (),
        bins: int = 64,
        decimal: str | None = None,
        date_format: str | None = None,
        missing: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """The first four options name columns whose type is not to be inferred."""
        names = list(dict.fromkeys(chain.from_iterable(records)))
        check_length(len(names), "A row of this table")
        stated = {"categories": categories, "numbers": numbers, "dates": dates, "ids": ids}
        types = [(str(name), kind) for kind, own in stated.items() for name in listed(own or None)]
        for name, kind in types:
            if name not in names or dict(types)[name] != kind:
                raise UserError(f"data.options.{kind} names {name!r}, which is no column, or is given two types.")
        if decimal not in MARKS or type(bins) is not int or not 1 <= bins <= 4096:
            raise UserError("data.options.decimal is point or comma, and data.options.bins is from 1 to 4,096.")
        spellings = None if missing is None else [str(each) for each in listed(missing)]
        cells = {name: [row.get(name) for row in records] for name in names}
        _check_has_header(cells)
        columns = Inference(dict(types), bins, MARKS[decimal], date_format, spellings).columns(cells)
        if all(type(column) is Column for column in columns):
            raise UserError("Every column holds ids or free text. To model one, name it in data.options.categories.")
        return {"columns": [{"kind": column.kind, **asdict(column)} for column in columns]}

    def tidy(self, record: Any) -> Row:
        """The record as a row that has only the record's own columns."""
        if not isinstance(record, Mapping):
            raise UserError(f"a row is a dict from columns to values, and not a {type(record).__name__}.")
        row = {}
        for name, cell in record.items():
            column = self._column(str(name).strip())
            cell = cell.item() if isinstance(cell, np.generic) else cell
            row[column.name] = None if column.is_missing(cell) else column.value(cell)
        return row

    def _column(self, name: str) -> Column:
        """A name is also known as it is written for a spreadsheet."""
        if column := self.columns.get(name) or self.columns.get(name.removeprefix("'")):
            return column
        near = get_close_matches(name, self.columns, n=1)
        hint = f"Did you mean {near[0]!r}?" if near else f"It has {', '.join(list(self.columns)[:30])}."
        raise UserError(f"the model has no column {name[:60]!r}. {hint}")

    def encode(self, record: Row) -> np.ndarray:
        row, tokens = self.tidy(record), []
        for column in self.modelled:
            value = row.get(column.name)
            if value is None and not column.has_missing:
                raise CannotEncode(f"{column.name} is missing, which it never was in training.")
            if value is not None and not column.is_in_range(value):
                raise CannotEncode(f"{column.name} is {value}, and the model knows {column.summary()}.")
            tokens.append(0 if value is None else column.has_missing + column.class_of(value))
        return np.array(tokens)

    def encode_partial(self, given: Row) -> np.ndarray:
        """A cell that is there, and empty, gets a value. A column that is left out may come out as missing."""
        row, tokens = self.tidy(given), []
        for column in self.modelled:
            if (value := row.get(column.name)) is not None:
                tokens.append(column.has_missing + column.class_of(value))
            else:
                is_to_be_filled = column.name in row and column.has_missing and column.classes
                tokens.append(GENERATE_PRESENT if is_to_be_filled else GENERATE)
        return np.array(tokens)

    def decode(self, tokens: np.ndarray, rng: np.random.Generator) -> Row:
        row = dict.fromkeys(self.columns)
        for column, token in zip(self.modelled, tokens.tolist(), strict=True):
            if token >= column.has_missing:
                row[column.name] = column.drawn(token - column.has_missing, rng)
        return row

    def with_given(self, record: Row, given: Row) -> Row:
        """A given number stays what it was, whatever its bin."""
        return record | {name: value for name, value in self.tidy(given).items() if value is not None}

    def epochs(self, count: int) -> float:
        """The default number of epochs. With more, a small table's samples come closer to its rows than to new ones."""
        return min(40, count**0.5 / 4)

    def describe(self) -> str:
        width = min(40, max(map(len, self.columns)))
        lines = [
            f"  {printable(name):{width}}  {column.summary()}"
            + (f"; missing as {column.missing[0]!r}" if column.has_missing and column in self.modelled else "")
            for name, column in self.columns.items()
        ]
        advice = "To change one, list it in data.options.categories, numbers, dates or ids."
        return "\n".join([f"The columns have these types. {advice}", *lines])

    def write(self, records: Sequence[Row], suffix: str) -> bytes:
        if suffix == ".jsonl":
            return super().write(records, suffix)
        if suffix == ".parquet":
            return self._parquet(records)
        has_commas = any(isinstance(column, Numbers) and column.mark == "," for column in self.modelled)
        file = io.StringIO()
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ";" if has_commas else ",")
        writer.writerow(map(inert, self.columns))
        for row in records:
            writer.writerow(_spelt(column, row[name]) for name, column in self.columns.items())
        return file.getvalue().encode()

    def _parquet(self, records: Sequence[Row]) -> bytes:
        """A column has one type there, so one that mixes them is written as text."""
        pyarrow, file, columns = extra("datasets", "pyarrow"), io.BytesIO(), {}
        for name in self.columns:
            values = [row[name] for row in records]
            try:
                columns[name] = pyarrow.array(values)
            except (pyarrow.ArrowException, TypeError):
                columns[name] = pyarrow.array([None if value is None else str(value) for value in values])
        extra("datasets", "pyarrow.parquet").write_table(pyarrow.table(columns), file)
        return file.getvalue()

    def draw(self, figure: Any, records: Sequence[Row], real: Sequence[Row]) -> None:
        """Each column's marginal distribution, beside that of the real rows."""
        columns = self.modelled[:MOST_DRAWN]
        sets = {name: rows for name, rows in (("real", real), ("samples", records)) if rows}
        for axes, column in zip(panels(figure, len(columns), 5, (2.5, 2.1)), columns, strict=True):
            values = {name: [row.get(column.name) for row in rows] for name, rows in sets.items()}
            (_histograms if isinstance(column, Binned) else _bars)(axes, column, values)
            axes.set_title(printable(column.name)[:30], fontsize=9, parse_math=False)
            axes.tick_params(labelsize=7)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)


def _spelt(column: Column, value: Any) -> str:
    if value is None:
        return column.missing[0] if column.has_missing else ""
    return column.spelt(plain(value) if isinstance(column, Categories) and hasattr(value, "isoformat") else value)


def _check_has_header(cells: Mapping[str, Sequence[Any]]) -> None:
    """The first row of a file without a header is like its others: fractions, or cells that recur below."""
    like_cells = [name for name, own in cells.items() if name in own or (number_in(name, ".") or 0) % 1]
    if 2 * len(like_cells) > len(cells):
        raise UserError(f"The table seems to have no header, as a column is called {like_cells[0]!r}. Add the names.")


def _histograms(axes: Any, column: Any, sets: Mapping[str, Sequence[Any]]) -> None:
    """Each bar spans equally many of the column's possible values, or else some would stand out for no reason."""
    low, high = column.lows[0], column.highs[-1]
    step = max(10.0**-column.decimals, (high - low) / 1e6)
    width = step * np.ceil((high - low + step) / step / HISTOGRAM_BARS)
    edges = low - step / 2 + width * np.arange((high - low + step / 2) // width + 2)
    axes.locator_params(axis="x", nbins=4)
    for name, values in sets.items():
        counts, _ = np.histogram([column.number(value) for value in values if value is not None], edges)
        axes.stairs(counts / len(values), edges, label=name, fill=name == "real", color=_colour(name), linewidth=1.3)
    if isinstance(column, Dates):
        axes.set_xticks([low, high], [column.spelt(column.from_number(end))[:10] for end in (low, high)])


def _bars(axes: Any, column: Any, sets: Mapping[str, Sequence[Any]]) -> None:
    counts = {name: Counter(values) for name, values in sets.items()}
    shown = [value for value, _ in sum(counts.values(), Counter()).most_common(MOST_BARS)][::-1]
    for number, (name, own) in enumerate(counts.items()):
        places = np.arange(len(shown)) + 0.4 * ((len(sets) - 1) / 2 - number)
        axes.barh(places, [own[value] / own.total() for value in shown], 0.4, label=name, color=_colour(name))
    names = ["(missing)" if value is None else printable(str(value))[:16] for value in shown]
    axes.set_yticks(range(len(shown)), names, parse_math=False)


def _colour(name: str) -> str:
    return "silver" if name == "real" else "tab:blue"
