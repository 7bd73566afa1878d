"""The kinds of a table's columns, each of which is one field: categories, numbers and dates."""

import math
import re
import unicodedata
from bisect import bisect_left
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from ..system.logs import inert
from .structure import CannotEncode

GROUPING = " '"
AFFIXED = re.compile(r"(?P<sign>[-+−]?)(?P<prefix>[$€£¥]\s?)?(?P<digits>.*?)(?P<suffix>\s?[%$€£¥])?")
DIGITS = {  # by the decimal mark. The other mark may group the thousands.
    mark: re.compile(
        rf"[-+]?(?=\{mark}?\d)([1-9]\d{{0,2}}([{other}{GROUPING}]\d{{3}})+|\d*)(\{mark}\d*)?([eE][-+]?\d{{1,2}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")
EPOCH, DAY = datetime(1970, 1, 1), 86_400


def parts_of(text: str) -> re.Match[str] | None:
    """A number's sign, prefix, digits and suffix. In accounts, a negative one is written as (8.5) or 8.5-."""
    plain = unicodedata.normalize("NFKC", text).strip()
    return AFFIXED.fullmatch(re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", plain))


def number_in(cell: Any, mark: str) -> Decimal | None:
    """The finite number that a cell holds, or that it spells with this decimal mark."""
    if not isinstance(cell, str):
        is_number = isinstance(cell, int | float | Decimal) and not isinstance(cell, bool) and math.isfinite(cell)
        return Decimal(str(cell)) if is_number else None
    parts = parts_of(cell)
    if not parts or not DIGITS[mark].fullmatch(digits := parts["sign"].replace("−", "-") + parts["digits"]):
        return None
    return Decimal(re.sub(rf"[^-+eE\d{mark}]", "", digits).replace(",", "."))


def moment_in(cell: Any, form: str | None) -> datetime | None:
    """The time that a cell holds, or that it spells in ISO 8601 or in this format. One with a zone is in UTC."""
    text = cell.isoformat() if isinstance(cell, date) else cell.strip() if isinstance(cell, str) else ""
    try:
        is_iso = ISO_DATE.fullmatch(text) and not (form and form.startswith("%Y-%d"))
        moment = datetime.fromisoformat(text) if is_iso else datetime.strptime(text, form or "%Y-%m-%d")
        return moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def key_of(cell: Any) -> str:
    """Cells with the same key are one category. Whole numbers with a gap among them are often stored as floats."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


@dataclass(frozen=True)
class Column:
    """The base of columns, and one of ids or free text. That is not modelled, and is empty in a sample unless given."""

    kind: ClassVar[str] = "ids or free text"

    name: str
    missing: list[str]
    """The spellings of a missing value, with the most common first."""
    has_missing: bool
    """If so, a missing value is the token 0."""

    @property
    def classes(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return self.has_missing + self.classes

    def is_missing(self, cell: Any) -> bool:
        return cell is None or cell != cell or (isinstance(cell, str) and cell.strip() in self.missing)

    def value(self, cell: Any) -> Any:
        """What a cell that is not missing stands for."""
        return cell

    def class_of(self, value: Any) -> int:
        raise NotImplementedError

    def is_in_range(self, value: Any) -> bool:
        return True

    def drawn(self, number: int, rng: np.random.Generator) -> Any:
        """A value of one class."""
        raise NotImplementedError

    def spelt(self, value: Any) -> str:
        """A value as a CSV file has it."""
        return inert(str(value))

    def summary(self) -> str:
        return f"{self.kind}: not modelled, and empty in samples"


@dataclass(frozen=True)
class Categories(Column):
    kind = "categories"

    values: list[Any]

    @property
    def classes(self) -> int:
        return len(self.values)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """A category is also known as it is written for a spreadsheet."""
        own = {key_of(value): number for number, value in enumerate(self.values)}
        return {inert(key): number for key, number in own.items()} | own

    def value(self, cell: Any) -> Any:
        return self.values[self.class_of(cell)]

    def class_of(self, value: Any) -> int:
        key = key_of(value)
        if (number := self._numbers.get(key)) is not None:
            return number
        alike = {number for known, number in self._numbers.items() if known.casefold() == key.casefold()}
        if len(alike) != 1:
            known = ", ".join(str(each)[:30] for each in self.values[:20]) + ", ..." * (self.classes > 20)
            raise CannotEncode(f"{self.name} has no category {key[:60]!r}. It has {known}.")
        return alike.pop()

    def drawn(self, number: int, rng: np.random.Generator) -> Any:
        return self.values[number]

    def summary(self) -> str:
        return f"{self.classes:,} categories"


@dataclass(frozen=True)
class Binned(Column):
    """Class i has the numbers from `lows[i]` to `highs[i]`, and any others that are nearest to those."""

    lows: list[float]
    highs: list[float]
    decimals: int
    """The precision at which a number is drawn within its bin."""

    @property
    def classes(self) -> int:
        return len(self.lows)

    @cached_property
    def _edges(self) -> list[float]:
        return [(high + low) / 2 for high, low in zip(self.highs, self.lows[1:], strict=False)]

    def number(self, value: Any) -> float:
        return float(value)

    def class_of(self, value: Any) -> int:
        return bisect_left(self._edges, self.number(value))

    def is_in_range(self, value: Any) -> bool:
        return self.lows[0] <= self.number(value) <= self.highs[-1]

    def from_number(self, number: float) -> Any:
        return number if self.decimals else round(number)

    def drawn(self, number: int, rng: np.random.Generator) -> Any:
        low, high, half_step = self.lows[number], self.highs[number], 10.0**-self.decimals / 2
        if low < high:
            low = min(high, max(low, round(rng.uniform(low - half_step, high + half_step), self.decimals)))
        return self.from_number(low)

    def summary(self) -> str:
        first, last = (self.spelt(self.from_number(end)) for end in (self.lows[0], self.highs[-1]))
        return (
            f"{self.kind} from {first} to {last}, in {self.classes} {'values' if self.lows == self.highs else 'bins'}"
        )


@dataclass(frozen=True)
class Numbers(Binned):
    kind = "numbers"

    mark: str = "."
    places: int = 0
    """The digits that are written after the decimal mark."""
    prefix: str = ""
    suffix: str = ""

    def value(self, cell: Any) -> Any:
        """A decimal point is understood too, as on a command line, where the text cannot be read otherwise."""
        number = next((found for mark in (self.mark, ".") if (found := number_in(cell, mark)) is not None), None)
        if number is None:
            raise CannotEncode(f"{self.name} holds numbers, and {str(cell)[:40]!r} is none.")
        return int(number) if not self.decimals and number == number.to_integral() else float(number)

    def spelt(self, value: Any) -> str:
        is_rounded = self.places <= 15 and round(value, self.places) == value
        digits = f"{abs(value):.{self.places}f}" if is_rounded else repr(abs(value))
        return "-" * (value < 0) + self.prefix + digits.replace(".", self.mark) + self.suffix


@dataclass(frozen=True)
class Dates(Binned):
    """A column of dates, as numbers that count units of so many seconds since 1970."""

    kind = "dates"

    unit: int = DAY
    format: str = "%Y-%m-%d"
    is_utc: bool = False

    def value(self, cell: Any) -> Any:
        if (moment := moment_in(cell, self.format)) is None:
            raise CannotEncode(f"{self.name} holds dates as {self.format}, and {str(cell)[:40]!r} is none.")
        return moment.date() if self.unit == DAY and moment.time() == EPOCH.time() else moment

    def number(self, value: Any) -> float:
        return seconds_of(value) // self.unit

    def from_number(self, number: float) -> Any:
        moment = EPOCH + timedelta(seconds=number * self.unit)
        return moment.date() if self.unit == DAY else moment.replace(tzinfo=UTC if self.is_utc else None)

    def spelt(self, value: Any) -> str:
        """A given time may be finer than the format."""
        text = value.strftime(self.format)
        moment = moment_in(text, self.format)
        return str(text if moment and seconds_of(moment) == seconds_of(value) else value.isoformat())


def seconds_of(moment: date) -> float:
    whole = moment if isinstance(moment, datetime) else datetime.combine(moment, EPOCH.time())
    return (whole.replace(tzinfo=None) - EPOCH).total_seconds()


def binned(numbers: np.ndarray, bins: int) -> dict[str, Any]:
    """Every value is a class if they are few and recur. Otherwise the bins hold equal shares of the numbers.

    A frequent value, such as a 0, has a bin to itself, and the bins get finer in both tails, where numbers lie far
    apart. No bin is made for so few numbers that it would give them away.
    """
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) <= min(2 * bins, max(2, len(numbers) / 4)):
        return {"lows": values.tolist(), "highs": values.tolist()}
    bins = max(1, min(bins, len(numbers) // 8))
    tails = 0.5 ** np.arange(1, max(1, math.log2(len(numbers) / bins / 4))) / bins
    shares = np.concatenate([np.arange(1, bins) / bins, tails, 1 - tails])
    frequent = np.flatnonzero(counts >= len(numbers) / bins)
    starts = np.concatenate([[0, len(values)], counts.cumsum().searchsorted(shares * len(numbers)) + 1])
    runs = list(pairwise(np.unique(np.concatenate([starts, frequent, frequent + 1]))))
    return {"lows": [float(values[start]) for start, _ in runs], "highs": [float(values[end - 1]) for _, end in runs]}


KINDS: dict[str, type[Column]] = {kind.kind: kind for kind in (Column, Categories, Numbers, Dates)}
