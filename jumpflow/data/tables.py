"""Reading the wanted columns of JSON, CSV, Parquet and `datasets` data. A cell of text is never retyped."""

import csv
import io
import json
import logging
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ..config.data import Reading
from ..errors import UserError, brief, extra
from .files import DECOMPRESSORS, FORMATS, open_bytes, open_text, suffix_of

log = logging.getLogger(__name__)
JSON_ARRAY_LIMIT = 256_000_000  # characters: an array must be parsed whole
OVER_SEVERAL_LINES = re.compile(r"\[|\{([^\n]*[,\[{])?[^\S\n]*\n")  # an array, or an object left open
DELIMITERS = ["\t", ";", "|", ","]  # if a header has several, the first: a column's name often has a comma
NO_DELIMITER = "\x1f"
BLANK_ROW = re.compile(r"""[\s,;|"]*|"?sep=.\W*""", re.IGNORECASE)  # Excel's hint is one too
MOST_TITLE_LINES = 100
MOST_ONE_CELL_TITLES = 4  # above a table of one column, where more such lines are its rows
OF_A_CONVERSATION = ("system", "system_prompt", "history", "tools", "messages", "kto_tag")
WAITS = (10, 60, 300, 900, 1800)  # seconds before each new try of a stream
ROWS_PER_MARK = 10_000  # at most so many are read twice
AS_CHAT = "data.conversations=true"
Record = tuple[str, list[Any]]  # where a row is, for messages, and its wanted cells
Columns = dict[str, str]  # config key -> column name. With none, a row's only cell is a dict of all that it has.


class MissingColumn(UserError):
    pass


def _find(name: str, header: Sequence[str]) -> list[int]:
    """Where a column is. Case and outer spaces count only if they tell two columns apart."""
    exact = [i for i, column in enumerate(header) if column == name]
    return exact or [i for i, column in enumerate(header) if column.strip().casefold() == name.strip().casefold()]


def _names(columns: Columns, header: Sequence[str], where: str) -> list[str]:
    """The wanted columns, as the header spells them."""
    found = []
    for key, name in columns.items():
        matches = _find(name, header)
        if len(matches) > 1:
            raise UserError(f"{where} has {len(matches)} columns named {name!r}. Rename all but one.")
        if not matches:
            has = ", ".join(repr(column[:60]) for column in header[:30])
            others = f", and data.prompt_column; or for chat data {AS_CHAT}" if _find("completion", header) else ""
            raise MissingColumn(
                f"{where} has no column {name!r}; it has {has}. Set {key}{others * key.startswith('data.text')}."
            )
        found.append(header[matches[0]])
    if any(key.endswith("prompt_column") for key in columns):
        of_a_chat = [*OF_A_CONVERSATION, *(["label"] if _find("completion", header) else [])]
        if unread := [header[i] for name in of_a_chat for i in _find(name, header) if header[i] not in found]:
            advice = f"For chat data, name no column and set {AS_CHAT}; a prompt_file then has only `messages`."
            log.warning(f"Beside a column of prompts, {', '.join(unread)} is not read. {advice}")
    return found


def cell_of(row: dict[str, Any], name: str, key: str, where: str) -> Any:
    """One cell of a whole row. `key` is the config key that names its column."""
    return row[name] if name in row else row[_names({key: name}, list(row), where)[0]]


def _cells(row: dict[str, Any], names: Sequence[str]) -> list[Any]:
    return [row[name] for name in names] or [row]


def read_json(path: Path, columns: Columns, reading: Reading) -> Iterator[Record]:
    """The rows of a file with one object per line, or one array of objects, or one object."""
    header: list[str] = []
    names: list[str] = []
    for where, row in json_values(path, reading.encoding):
        if not isinstance(row, dict):
            raise UserError(f'{where}: expected an object, such as {{"text": "..."}}, not {str(row)[:40]}.')
        if not header or list(row) != header:
            header = list(row)
            names = _names(columns, header, where)
        yield where, _cells(row, names)


def json_values(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    with open_text(path, encoding) as file:
        start = file.read(4096).lstrip()
    is_one_value = bool(OVER_SEVERAL_LINES.match(start))
    number = 1
    try:
        with open_text(path, encoding) as file:
            if is_one_value:
                is_far_too_large = path.stat().st_size > 4 * JSON_ARRAY_LIMIT
                if is_far_too_large or len(text := file.read(JSON_ARRAY_LIMIT + 1)) > JSON_ARRAY_LIMIT:
                    raise UserError(f"{path} is one JSON value of over 256 MB. Save it as JSON Lines.")
                value = json.loads(text)
                rows = value if isinstance(value, list) else [value]
                yield from ((f"{path}, item {i}", row) for i, row in enumerate(rows, 1))
                return
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    yield f"{path}, line {number}", json.loads(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {number + error.lineno - 1}: broken JSON ({error.msg}, at column {error.colno}). "
            "The file must hold one object per line, or one array of objects."
        ) from None
    except RecursionError:
        raise UserError(f"{path}, line {number}: the JSON is nested too deeply.") from None


class _Line(NamedTuple):
    """A line of a table, as if it were the header."""

    number: int
    delimiter: str
    is_spaced: bool  # as in "id, text"
    cells: list[str]

    @classmethod
    def of(cls, number: int, text: str, next_text: str) -> "_Line":
        """A sign that the next line lacks is more likely part of a name, as in P(a|b)."""
        sniffer = csv.Sniffer()
        sniffer.preferred = sorted(DELIMITERS, key=lambda delimiter: delimiter not in next_text)
        try:
            dialect = sniffer.sniff(text[:1000], "".join(DELIMITERS))
            delimiter, is_spaced = dialect.delimiter, dialect.skipinitialspace
        except csv.Error:  # the table has one column
            delimiter, is_spaced = NO_DELIMITER, False
        return cls(number, delimiter, is_spaced, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))

    @property
    def shape(self) -> tuple[str, bool, int]:
        return self.delimiter, self.is_spaced, sum(bool(cell.strip()) for cell in self.cells)

    def is_title_of(self, below: "_Line") -> bool:
        names_its_cells = self.shape == (below.delimiter, below.is_spaced, len(below.cells))
        is_unlike = self.shape != below.shape and not names_its_cells
        is_comment = self.cells[0].startswith("#") and not below.cells[0].startswith("#") and is_unlike
        is_alone = self.cells[0].strip() and self.shape[2] == 1 < below.shape[2]  # a spreadsheet pads a title
        return is_comment or bool(is_alone) or len(self.cells) == 1 < len(below.cells)


def _header(start: Sequence[str], columns: Columns) -> _Line | None:
    """The first line that has a wanted column, or else the first of the most common shape.

    A line of the same shape as one above it is a row of that one's table, in which a cell happens to say `text`. A
    title may name the columns too, and is then followed by the header.
    """
    texts = [(number, text) for number, text in enumerate(start, 1) if not BLANK_ROW.fullmatch(text)]
    lines = [_Line.of(number, text, below) for (number, text), (_, below) in pairwise([*texts, (0, "")])]
    has_column = [not columns or any(_find(name, line.cells) for name in columns.values()) for line in lines]
    for place, line in enumerate(lines):
        if has_column[place]:
            below = lines[place + 1 : place + (2 if columns else 2 + MOST_ONE_CELL_TITLES)]
            if any(has_column[place + 1 : place + 2]) and any(map(line.is_title_of, below)):
                continue
            alike = [other for other in lines[:place] if other.shape == line.shape]
            return alike[0] if alike and (len(line.cells) > 1 or len(alike) > MOST_ONE_CELL_TITLES) else line
    usual = Counter(line.shape for line in lines).most_common(1)
    return next((line for line in lines if line.shape == usual[0][0]), None)


def read_csv(path: Path, columns: Columns, reading: Reading) -> Iterator[Record]:
    """Titles above the header are skipped. So is the header where it comes again, as in files that were joined."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path, reading.encoding) as file:
        start: list[str] = []
        while all(map(BLANK_ROW.fullmatch, start[-MOST_TITLE_LINES:])) and (more := [*islice(file, MOST_TITLE_LINES)]):
            start += more
        if not (first := _header(start, columns)):
            return
        skipped = first.number - 1
        is_tsv = first.delimiter == "\t" or ".tsv" in path.name.lower()  # they are seldom quoted
        reader = csv.reader(
            chain(start[skipped:], file),
            delimiter="\t" if is_tsv and first.delimiter == NO_DELIMITER else first.delimiter,
            quotechar=None if reading.unquoted else '"',
            skipinitialspace=first.is_spaced,
            strict=True,
        )
        doubts_quotes, has_warned = is_tsv and reading.unquoted is None, False
        line = skipped + 1
        try:
            header = next(reader)
            wanted = _names(columns, header, f"{path}, line {line},")
            width = max(i for i, name in enumerate(header) if name.strip()) + 1
            if twice := [name for name, count in Counter(header[:width]).items() if count > 1 and not columns]:
                raise UserError(f"{path}, line {line}, has several columns named {twice[0]!r}. Rename all but one.")
            line += 1
            for row in reader:
                is_header = width > 1 and [cell.lstrip("\ufeff") for cell in row[:1]] + row[1:] == header
                is_kept = "".join(row).strip() or (row and reading.keep_blank and not columns)
                if is_kept and not is_header:
                    if not width <= len(row) <= len(header) or "".join(row[width:]).strip():
                        raise csv.Error(f"{len(row)} cells, where the header has {width}")
                    several_lines = [cell for cell in row if "\n" in cell] if doubts_quotes else []
                    if any("\t" in cell for cell in several_lines):
                        raise csv.Error("a quote seems to swallow the next rows; if not, set data.unquoted=false")
                    if several_lines and not has_warned:
                        has_warned = True
                        log.warning(
                            f"{path}, line {line}: a quote makes one cell of several lines. If quotes are plain text "
                            "in this file, set data.unquoted=true, and if not, data.unquoted=false."
                        )
                    yield f"{path}, line {line}", _cells(dict(zip(header[:width], row, strict=False)), wanted)
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f'{path}, line {line}: broken row ({error}). Put "quotes" around a cell that holds a separator, '
                "a quote or a line break, and double the quotes inside it. "
                "If quotes are plain text in this file, set data.unquoted=true."
            ) from None


def read_parquet(path: Path, columns: Columns, reading: Reading, keeps_nulls: bool = False) -> Iterator[Record]:
    pyarrow, parquet = extra("datasets", "pyarrow"), extra("datasets", "pyarrow.parquet")
    try:
        with open_bytes(path) as stream:
            seekable = io.BytesIO(stream.read()) if path.suffix.lower() in DECOMPRESSORS else stream
            file = parquet.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
            header = file.schema_arrow.names
            names = _names(columns, header, str(path))
            batches = file.iter_batches(batch_size=256, columns=list(set(names)) or None)
            yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()), names, keeps_nulls)
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {path} as Parquet: {brief(error)}") from None


def read_dataset(path: str, saved: bool, columns: Columns, reading: Reading) -> Iterator[Record]:
    """A folder from `save_to_disk`, or a hub data set, which is streamed so that a slice costs only its own size."""
    datasets, split = extra("datasets", "datasets"), reading.split or "train"
    try:
        if saved:
            rows = datasets.load_from_disk(path)
        else:
            rows = datasets.load_dataset(path, reading.config, revision=reading.revision, streaming=True)
        if isinstance(rows, dict):
            if split not in rows:
                advice = "Set data.split or data.valid_split (split, in evaluation)."
                raise UserError(f"{path} has no split {split!r}; it has {', '.join(map(str, rows))}. {advice}")
            rows = rows[split]
        stream = iter(rows) if saved else _through_faults(rows, path)
        if (first := next(stream, None)) is not None:
            header = list(first)
            yield from _numbered(path, chain([first], stream), _names(columns, header, path))
    except UserError:
        raise
    except Exception as error:  # datasets raises many kinds, and its transports more
        what = f"Cannot read {path}" if saved else f"{path} is no local path, and reading it from the hub failed"
        raise UserError(f"{what}: {brief(error)}") from None


def _through_faults(rows: Any, path: str) -> Iterator[dict[str, Any]]:
    """A stream's rows. After a fault of the network it goes on where it was, so that hours of work are not lost."""
    done, waits = 0, iter(WAITS)
    mark, state = 0, rows.state_dict()
    while True:
        try:
            for number, row in enumerate(rows, mark + 1):
                if number > done:
                    done, waits = number, iter(WAITS)
                    yield row
                if number % ROWS_PER_MARK == 0:
                    mark, state = number, rows.state_dict()
            return
        except Exception as error:
            is_of_the_network = isinstance(error, OSError) or type(error).__module__.startswith("httpx")
            if not (done and is_of_the_network and (wait := next(waits, None))):
                raise
            log.info(f"Reading {path} failed after {done:,} rows ({brief(error)}). It goes on in {wait} seconds.")
            time.sleep(wait)
            rows.load_state_dict(state)


def _numbered(
    name: str, rows: Iterable[dict[str, Any]], names: Sequence[str], keeps_nulls: bool = False
) -> Iterator[Record]:
    return (
        (f"{name}, row {number}", _cells(row if names or keeps_nulls else _without_nulls(row), names))
        for number, row in enumerate(rows, 1)
    )


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the fields that any other in its column has, such as another tool's arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


READERS = {"json": read_json, "csv": read_csv, "parquet": read_parquet}


def rows_of(path: Path, reading: Reading) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a table with all its cells, and where it is. A .txt or .data file is taken for CSV."""
    form = "csv" if suffix_of(path) in (".txt", ".data") else FORMATS.get(suffix_of(path))
    if form not in READERS:
        raise UserError(f"{path} is not read as a table. Save it as CSV, Parquet or JSON Lines.")
    rows = read_parquet(path, {}, reading, keeps_nulls=True) if form == "parquet" else READERS[form](path, {}, reading)
    return ((where, row) for where, (row,) in rows)
