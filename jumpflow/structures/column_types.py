"""Inferring each column's type from its cells. Where they allow two readings, it asks the user."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import product
from typing import Any

import numpy as np

from ..errors import UserError
from .columns import (
    DAY,
    Categories,
    Column,
    Dates,
    Numbers,
    binned,
    key_of,
    moment_in,
    number_in,
    parts_of,
    seconds_of,
)

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "\\N")
# Among categories, these may well mean something.
MISSING_NUMBERS = ("-", "--", "–", ".", "None", "none", "na", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!")
MOST_CATEGORIES = 1000
MOSTLY = 0.9  # of the distinct cells. If so many are numbers or dates, the others are probably mistakes.
CODE = re.compile(r"[-+]?0\d+|\+?\d{16,}")  # a number would lose its leading zeros, or its last digits
NAME_OF_AN_ID = re.compile(r"(^|[\W_])(?i:id|key|index|no|nr)\.?$|[a-z]I[dD]$|^$|^Unnamed")
DAYS = [
    *(
        sign.join(order)
        for sign, year in product("/-", ("%Y", "%y"))
        for order in (("%d", "%m", year), ("%m", "%d", year))
    ),
    *("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
]
DATE_FORMATS = [day + time for day in DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]


@dataclass(frozen=True)
class Inference:
    """What the user has said of a table, in `data.options`."""

    types: Mapping[str, str]
    """By column: `categories`, `numbers`, `dates` or `ids`."""
    bins: int
    decimal: str | None
    date_format: str | None
    missing: Sequence[str] | None

    def columns(self, cells: Mapping[str, Sequence[Any]]) -> list[Column]:
        distinct = {name: Counter(_stripped(cell, name) for cell in own) for name, own in cells.items()}
        certain = {marks[0] for own in distinct.values() if len(marks := _marks(self._present(own, True))) == 1}
        mark = self.decimal or (certain.pop() if len(certain) == 1 else None)
        return [self._column(name, own, mark) for name, own in distinct.items()]

    def _spellings(self, cells: Counter[Any], of_numbers: bool) -> list[str]:
        """The spellings of a missing value. Among codes of two capitals, NA is a code."""
        if self.missing is not None:
            return ["", *self.missing]
        others = [cell for cell in cells if cell not in MISSING]
        are_codes = others and all(isinstance(cell, str) and re.fullmatch("[A-Z]{2}", cell) for cell in others)
        return [each for each in (*MISSING, *MISSING_NUMBERS * of_numbers) if not (are_codes and each == "NA")]

    def _present(self, cells: Counter[Any], of_numbers: bool) -> Counter[Any]:
        spellings = self._spellings(cells, of_numbers)
        return Counter({cell: count for cell, count in cells.items() if cell not in spellings})

    def _common(self, name: str, cells: Counter[Any], of_numbers: bool) -> dict[str, Any]:
        spellings = sorted(self._spellings(cells, of_numbers), key=lambda spelling: -cells[spelling])
        return {"name": name, "missing": spellings, "has_missing": cells[spellings[0]] > 0}

    def _column(self, name: str, cells: Counter[Any], mark: str | None) -> Column:
        kind, present = self.types.get(name), self._present(cells, of_numbers=True)
        as_text, as_number = self._common(name, cells, False), self._common(name, cells, True)
        are_codes = any(isinstance(cell, str) and CODE.fullmatch(cell) for cell in present)
        if kind == "numbers" or (not kind and not are_codes and _mostly(present, lambda cell: _marks([cell]))):
            column = self._numbers(as_number, present, mark)
            return Column(**as_text) if not kind and _are_numeric_ids(column, present) else column
        if kind == "dates" or (not kind and _mostly(present, self._is_a_date)):
            return self._dates(as_number, present)
        counts = Counter[str]()
        values = {key_of(cell): cell for cell in self._present(cells, of_numbers=False)}
        for cell, count in self._present(cells, of_numbers=False).items():
            counts[key_of(cell)] += count
        if kind == "ids" or (not kind and _are_ids(counts)):
            return Column(**as_text)
        return Categories(**as_text, values=[values[key] for key in sorted(values)])

    def _numbers(self, common: dict[str, Any], cells: Counter[Any], table_mark: str | None) -> Numbers:
        """A column such as 1,250 and 3,400 is read as the table's other columns are."""
        name, marks = common["name"], [mark for mark in _marks(cells) if mark == (self.decimal or mark)]
        texts = [cell for cell in cells if isinstance(cell, str)]
        if not marks or not cells:
            readings = [[cell for cell in cells if number_in(cell, mark) is None] for mark in self.decimal or ".,"]
            raise _odd_cell(name, "number", min(readings, key=len))
        mark = table_mark if table_mark in marks else marks[0]
        if len(marks) > 1 and not table_mark and (doubtful := next((cell for cell in texts if "," in cell), None)):
            raise UserError(
                f"In the column {name!r}, the comma of {doubtful} may be a decimal comma, or group the thousands. "
                "Set data.options.decimal=comma or point."
            )
        affixes = {(parts["prefix"] or "", parts["suffix"] or "") for cell in texts if (parts := parts_of(cell))}
        if len({(prefix.strip(), suffix.strip()) for prefix, suffix in affixes} - {("", "")}) > 1:
            raise UserError(f"The column {name!r} mixes units, such as currencies. Convert it to one of them.")
        prefix, suffix = max(affixes, default=("", ""))
        numbers = [number_in(cell, mark) or Decimal(0) for cell in cells]
        decimals = max(_places(number.normalize()) for number in numbers)
        bins = binned(np.repeat([*map(float, numbers)], list(cells.values())), self.bins)
        places = max(map(_places, numbers)) if texts else decimals
        return Numbers(**common, **bins, decimals=decimals, mark=mark, places=places, prefix=prefix, suffix=suffix)

    def _is_a_date(self, cell: Any) -> bool:
        forms = [self.date_format] if self.date_format else DATE_FORMATS
        has_digits = not isinstance(cell, str) or re.search(r"\d\D+\d|\d{6}", cell)
        return bool(has_digits) and any(moment_in(cell, form) for form in forms)

    def _dates(self, common: dict[str, Any], cells: Counter[Any]) -> Dates:
        name, are_iso = common["name"], all(moment_in(cell, None) for cell in cells)
        tried: Sequence[str | None] = [self.date_format] if self.date_format or are_iso else DATE_FORMATS
        forms = [form for form in tried if all(moment_in(cell, form) for cell in cells)]
        if not forms or not cells:
            first = [form for form in tried if any(moment_in(cell, form) for cell in list(cells)[:5])] or tried[:1]
            raise _odd_cell(
                name, "date", min(([c for c in cells if not moment_in(c, form)] for form in first), key=len)
            )
        moments, *others = ([moment_in(cell, form) or datetime.min for cell in cells] for form in forms)
        if any(other != moments for other in others):
            raise UserError(
                f"The dates of the column {name!r} may have the day or the month first. "
                f"Set data.options.date_format={' or '.join(map(repr, forms))}."
            )
        seconds, is_utc = np.repeat([*map(seconds_of, moments)], list(cells.values())), bool(moments[0].tzinfo)
        unit = next((unit for unit in (DAY, 60) if not (seconds % unit).any()), 1)
        between = "T" if "T" in str(next(iter(cells))) else " "
        iso = "%Y-%m-%d" + (f"{between}%H:%M:%S" + "Z" * is_utc) * (unit < DAY)
        bins = binned(seconds // unit, self.bins)
        return Dates(**common, **bins, decimals=0, unit=unit, format=iso if are_iso else str(forms[0]), is_utc=is_utc)


def _stripped(cell: Any, name: str) -> Any:
    """A cell that has no value is the empty text."""
    if isinstance(cell, list | dict | bytes):
        raise UserError(f"The column {name!r} holds a {type(cell).__name__}. A cell is one text, number or date.")
    return "" if cell is None or cell != cell else cell.strip() if isinstance(cell, str) else cell


def _marks(cells: Any) -> list[str]:
    """The decimal marks with which all of these cells are numbers."""
    return [mark for mark in ".," if all(number_in(cell, mark) is not None for cell in cells)]


def _mostly(cells: Counter[Any], holds: Any) -> bool:
    """Whether most cells pass a test, as judged by 200 of the distinct ones."""
    some = list(cells)[:: len(cells) // 200 + 1]
    return bool(some) and sum(bool(holds(cell)) for cell in some) >= MOSTLY * len(some)


def _places(number: Decimal) -> int:
    return max(0, -int(number.as_tuple().exponent))


def _are_ids(counts: Counter[str]) -> bool:
    """The share of cells that occur once estimates how often a further row would have a new value (Good–Turing)."""
    once = sum(count == 1 for count in counts.values())
    return len(counts) > MOST_CATEGORIES or 1 < once == len(counts) or once >= max(10, counts.total() / 10)


def _are_numeric_ids(column: Numbers, cells: Counter[Any]) -> bool:
    """Whole numbers that never recur, and that count the rows, or are named so, or are long and of one length."""
    if column.decimals or column.prefix or column.suffix or not 1 < len(cells) == cells.total():
        return False
    low, high = column.lows[0], column.highs[-1]
    are_long = low >= 10**6 and len(f"{low:.0f}") == len(f"{high:.0f}")
    return bool(NAME_OF_AN_ID.search(column.name)) or (len(cells) >= 20 and (high - low < 2 * len(cells) or are_long))


def _odd_cell(name: str, kind: str, cells: Sequence[Any]) -> UserError:
    shown = str(cells[0])[:40] if cells else ""
    return UserError(
        f"The column {name!r} is read as {kind}s, and {shown!r} is not a {kind} like the others. Correct it, "
        "or list all the spellings of a missing value in data.options.missing, or add the column to "
        "data.options.categories."
    )
