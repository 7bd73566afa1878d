"""A corpus as a stream of documents. A long document comes in pieces, so that none has to fit in memory."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..config.data import Reading
from ..errors import UserError, brief
from .cleaning import clean
from .corpora import Located
from .files import explained, format_of, open_bytes, open_text
from .tables import READERS, Record, read_dataset

PIECE = 16384  # characters or ids
# Before the last single space between two words. The usual tokenizers split there anyway.
SEAM = re.compile(r".*\w(?= \w)", re.DOTALL)
LAST_BLANK = re.compile(r".*\S(?=\s)", re.DOTALL)
Piece = str | np.ndarray


class Document(NamedTuple):
    where: str
    pieces: Iterable[Piece]
    """It can be read once, and only before the next document is asked for."""
    prompt: Piece | None = None
    label: str | None = None


def documents(corpus: Located) -> Iterator[Document]:
    return islice(_documents(corpus), corpus.reading.max_documents)


def _documents(corpus: Located) -> Iterator[Document]:
    reading = corpus.reading
    named = {"text": reading.text_column or "text", "prompt": reading.prompt_column, "label": reading.label_column}
    columns = {f"data.{role}_column": name for role, name in named.items() if name}
    if corpus.kind != "files":
        yield from _from_records(read_dataset(corpus.path, corpus.kind == "saved", columns, reading), reading)
        return
    for file in corpus.files:
        form = format_of(file)
        if form in READERS:
            yield from _from_records(READERS[form](file, columns, reading), reading)
        elif len(columns) > 1:
            raise UserError(f"{file} has no columns for prompts or labels. Use JSON Lines, CSV or Parquet.")
        else:
            yield from _from_text(file, reading) if form == "text" else _from_array(file, form)


def _from_text(path: Path, reading: Reading) -> Iterator[Document]:
    def checked(chunks: Iterable[str]) -> Iterator[str]:
        with explained(path, reading.encoding):  # pieces are read later, outside the `with` below
            for chunk in chunks:
                if "\0" in chunk:  # UTF-16 and binary files can pass for UTF-8
                    raise UnicodeError
                yield chunk

    with open_text(path, reading.encoding) as file:
        if reading.split_by != "line":
            chunks = checked(iter(lambda: file.read(PIECE), ""))
            if (first := next(chunks, "")).strip() or len(first) == PIECE or reading.keep_blank:
                yield Document(str(path), _pieces(chain([first], chunks), reading))
            return
        for number, line in enumerate(checked(iter(lambda: file.readline(PIECE), "")), 1):
            if line.endswith("\n") or len(line) < PIECE:
                if not line.isspace() or reading.keep_blank:
                    yield Document(f"{path}, line {number}", _cut(line.removesuffix("\n"), reading))
            else:
                chunks = checked(_rest_of_line(line, file))
                yield Document(f"{path}, line {number}", _pieces(chunks, reading))
                for _ in chunks:  # whatever the reader left
                    pass


def _rest_of_line(chunk: str, file: TextIO) -> Iterator[str]:
    while chunk and not chunk.endswith("\n"):
        yield chunk
        chunk = file.readline(PIECE)
    yield chunk.removesuffix("\n")


def _pieces(chunks: Iterable[str], reading: Reading) -> Iterator[str]:
    """The same text, cut at seams. Failing that, at a blank; and where there is none, as in DNA, at the limit."""
    text = ""
    for chunk in chain(chunks, [None]):
        text += chunk or ""
        while len(text) > PIECE or (chunk is None and text):
            seam = SEAM.match(text, 0, PIECE) or LAST_BLANK.match(text, 0, PIECE) if len(text) > PIECE else None
            end = seam.end() if seam else PIECE
            yield clean(text[:end], reading.clean) if reading.clean else text[:end]
            text = text[end:]


def _cut(whole: Piece, reading: Reading) -> Iterable[Piece]:
    if isinstance(whole, str) and reading.clean:
        whole, reading = clean(whole, reading.clean), Reading()
    if len(whole) <= PIECE:
        return (whole,)
    if isinstance(whole, str):
        return _pieces((whole[start : start + PIECE] for start in range(0, len(whole), PIECE)), reading)
    return np.split(whole, range(PIECE, len(whole), PIECE))


def _from_records(records: Iterable[Record], reading: Reading) -> Iterator[Document]:
    for where, cells in records:
        text = _content(cells[0], where)
        prompt = _content(cells[1], where) if reading.prompt_column else None
        label = _label(cells[-1], where) if reading.label_column else None
        if reading.keep_blank or not _blank(text) or (prompt is not None and not _blank(prompt)):
            yield Document(where, _cut(text, reading), prompt, label)


def _blank(content: Piece) -> bool:
    return not len(content) or (isinstance(content, str) and content.isspace())


def _content(cell: Any, where: str) -> Piece:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list) and set(map(type, cell)) <= {int}:
        return np.array(cell, dtype=None if cell else np.int64)
    raise UserError(f"{where}: expected text or a list of token ids, not {'null' if cell is None else str(cell)[:40]}.")


def _label(cell: Any, where: str) -> str:
    if not isinstance(cell, str | int | float) or not str(cell).strip():
        raise UserError(f"{where}: the label is missing, or is not a single value.")
    return str(cell).strip()


def _from_array(path: Path, form: str) -> Iterator[Document]:
    """A flat array is one document, and each row of a matrix is one. `.bin` is nanoGPT's flat uint16."""
    with open_bytes(path) as stream:
        shape, dtype = _array_header(stream, path) if form == "npy" else ((-1,), np.dtype("<u2"))

        def read(count: int) -> np.ndarray:
            with explained(path):
                data = stream.read(count * dtype.itemsize)
            if len(data) % dtype.itemsize or (form == "npy" and len(data) < count * dtype.itemsize):
                raise UserError(f"{path} is cut short, or does not hold {dtype.name} values.")
            return np.frombuffer(data, dtype)

        if len(shape) == 2:
            yield from (Document(f"{path}, row {i + 1}", _cut(read(shape[1]), Reading())) for i in range(shape[0]))
        elif form == "npy":
            yield Document(str(path), (read(min(PIECE, shape[0] - start)) for start in range(0, shape[0], PIECE)))
        else:
            yield Document(str(path), takewhile(len, map(read, repeat(PIECE))))


def _array_header(stream: Any, path: Path) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    try:
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = header(stream)
    except ValueError as error:
        raise UserError(f"Cannot read {path} as a NumPy array: {brief(error)}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise UserError(f"{path} holds {dtype.name} of shape {shape}. Token ids are integers, in 1 or 2 dimensions.")
    if by_columns:
        raise UserError(f"{path} is stored by columns. Save np.ascontiguousarray(array) instead.")
    return shape, dtype
