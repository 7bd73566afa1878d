"""A corpus as a stream of documents. A long document comes in pieces, so that none has to fit in memory."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..config.data import Reading
from ..errors import UserError, blamed, brief
from ..system.logs import quiet
from .cleaning import clean, clean_line
from .conversations import Conversation, is_chat_record, read_conversation
from .corpora import Located
from .files import DECOMPRESSORS, SEQUENCE_FORMATS, explained, open_bytes, open_text
from .labels import label_of
from .scientific import molecule_in, read_fasta, read_smi
from .tables import READERS, Columns, MissingColumn, Record, read_dataset

PIECE = 16384  # characters or ids
LONGEST_LINE = 64 * PIECE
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
    conversation: Conversation | None = None
    """A document that is one has no pieces."""
    record: int = -1
    """Its number among all the rows of the corpus's tables, by which its conditions are found."""


def documents(corpus: Located) -> Iterator[Document]:
    found = islice(_documents(corpus), corpus.reading.max_documents)
    return _without_lines(found, corpus.lines_left_out) if corpus.lines_left_out else found


def lines_of(pieces: Iterable[Piece]) -> Iterator[str]:
    """A text's lines, each with its line break. One of more than `LONGEST_LINE` characters comes in parts."""
    rest = ""
    for piece in pieces:
        *whole, rest = f"{rest}{piece}".split("\n")
        yield from (f"{line}\n" for line in whole)
        if len(rest) > LONGEST_LINE:
            yield rest
            rest = ""
    yield rest


def _without_lines(stream: Iterable[Document], left_out: frozenset[str]) -> Iterator[Document]:
    for document in stream:
        pieces = _pieces(line for line in lines_of(document.pieces) if line.strip() not in left_out)
        start = list(islice(pieces, 2))
        if "".join(start).strip():
            yield document._replace(pieces=chain(start, pieces))


def holds_conversations(corpus: Located) -> bool:
    """A hub data set may be in the cache and out of reach, so it is not opened to see."""
    has_tables = corpus.kind == "saved" or (corpus.kind == "files" and set(corpus.formats) & set(READERS))
    if corpus.reading.conversations is not None or not has_tables:
        return bool(corpus.reading.conversations)
    files = [replace(corpus, files=(file,)) for file in corpus.files] if corpus.kind == "files" else [corpus]
    with quiet():
        return any(document.conversation for each in files for document in islice(documents(each), 1))


def _documents(corpus: Located) -> Iterator[Document]:
    reading = corpus.reading
    named = {
        "text": reading.text_column or "text",
        corpus.prompt_key: reading.prompt_column,
        "label": reading.label_column,
    }
    columns = {f"data.{role}_column": name for role, name in named.items() if name}
    numbers = count()
    if corpus.kind != "files":
        yield from _from_table(partial(read_dataset, corpus.path, corpus.kind == "saved"), columns, corpus, numbers)
        return
    for file, form in zip(corpus.files, corpus.formats, strict=True):
        if form in READERS:
            yield from _from_table(partial(READERS[form], file), columns, corpus, numbers)
        elif reading.conversations:
            raise UserError(f"{file} has no columns for conversations. Use JSON, JSON Lines, CSV or Parquet.")
        elif len(columns) > 1:
            raise UserError(f"{file} has no columns for prompts or labels. Use JSON Lines, CSV or Parquet.")
        elif form in SEQUENCE_FORMATS.values():
            yield from _from_sequences(file, form, reading)
        elif form != "text":
            yield from _from_array(file, form)
        elif corpus.molecules and reading.split_by == "line":
            yield from _from_sequences(file, "smi", reading)
        elif reading.clean:
            yield from _from_benchmark_lines(file, reading, reading.clean)
        else:
            yield from _from_text(file, reading)


def _checked(chunks: Iterable[str], path: Path, reading: Reading) -> Iterator[str]:
    with explained(path, reading.encoding):  # pieces are read later, outside the `with` that opened the file
        for chunk in chunks:
            if "\0" in chunk:  # UTF-16 and binary files can pass for UTF-8
                raise UnicodeError
            yield chunk


def _from_sequences(path: Path, form: str, reading: Reading) -> Iterator[Document]:
    with open_text(path, reading.encoding) as file:
        if form == "smi":
            records = read_smi(_checked(file, path, reading), path)
        else:  # a chromosome may be one line, and MMseqs2 ends its alignments with a NUL
            lines = _checked(iter(lambda: file.readline(PIECE).lstrip("\0"), ""), path, reading)
            records = read_fasta(lines, path, has_insertions=form == "a3m")
        yield from (Document(where, _pieces(chunks)) for where, chunks in records)


def _from_benchmark_lines(path: Path, reading: Reading, benchmark: str) -> Iterator[Document]:
    """The papers clean each line on its own: a quote in one never pairs with a quote in the next."""
    with open_text(path, reading.encoding) as file:
        lines = (line.removesuffix("\n") for line in _checked(file, path, reading))
        if reading.split_by != "line":
            cleaned = (clean_line(line, benchmark).removesuffix("\n") + "\n" for line in lines)
            yield Document(str(path), _pieces(cleaned))
            return
        for number, line in enumerate(lines, 1):
            if line.strip() or reading.keep_blank:
                yield Document(f"{path}, line {number}", _cut(clean_line(line, benchmark)))


def _from_text(path: Path, reading: Reading) -> Iterator[Document]:
    with open_text(path, reading.encoding) as file:
        if reading.split_by != "line":
            chunks = _checked(iter(lambda: file.read(PIECE), ""), path, reading)
            first = next(chunks, "")
            if first.strip() or len(first) == PIECE or reading.keep_blank:
                yield Document(str(path), _pieces(chain([first], chunks)))
            return
        for number, line in enumerate(_checked(iter(lambda: file.readline(PIECE), ""), path, reading), 1):
            if line.endswith("\n") or len(line) < PIECE:
                if not line.isspace() or reading.keep_blank:
                    yield Document(f"{path}, line {number}", _cut(line.removesuffix("\n")))
            else:
                chunks = _checked(_rest_of_line(line, file), path, reading)
                yield Document(f"{path}, line {number}", _pieces(chunks))
                for _ in chunks:  # whatever the reader left
                    pass


def _rest_of_line(chunk: str, file: TextIO) -> Iterator[str]:
    while chunk and not chunk.endswith("\n"):
        yield chunk
        chunk = file.readline(PIECE)
    yield chunk.removesuffix("\n")


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cut a text at seams. Failing that, cut at a blank; and where there is none, as in DNA, at the limit."""
    text = ""
    for chunk in chain(chunks, [None]):
        text += chunk or ""
        while len(text) > PIECE or (chunk is None and text):
            seam = SEAM.match(text, 0, PIECE) or LAST_BLANK.match(text, 0, PIECE) if len(text) > PIECE else None
            end = seam.end() if seam else PIECE
            yield text[:end]
            text = text[end:]


def _cut(whole: Piece) -> Iterable[Piece]:
    if len(whole) <= PIECE:
        return (whole,)
    if isinstance(whole, str):
        return _pieces(whole[start : start + PIECE] for start in range(0, len(whole), PIECE))
    return (whole[start : start + PIECE] for start in range(0, len(whole), PIECE))


def _from_table(
    read: Callable[[Columns, Reading], Iterator[Record]], columns: Columns, corpus: Located, numbers: Iterator[int]
) -> Iterator[Document]:
    """A table's documents. It is read as conversations if it has their columns, and not the one for text."""
    reading = corpus.reading
    is_named = len(columns) > 1 or reading.text_column
    if reading.conversations:
        if is_named:
            raise UserError("data.conversations reads whole records, so no other column can be named.")
        return _from_chat_records(read({}, reading), numbers)
    records = read(columns, reading)
    try:
        first = list(islice(records, 1))
    except MissingColumn as missing:
        try:
            is_chat = any(is_chat_record(cells[0]) for _, cells in islice(read({}, reading), 1))
        except UserError:
            is_chat = False
        if not is_chat or is_named or reading.conversations is False:
            raise missing from None
        if corpus.kind == "hub":
            raise UserError(f"{corpus.path} holds chat data. Set data.conversations=true to read it as that.") from None
        return _from_chat_records(read({}, reading), numbers)
    return _from_records(chain(first, records), corpus, numbers)


def _from_chat_records(records: Iterable[Record], numbers: Iterator[int]) -> Iterator[Document]:
    for where, (record,) in records:
        with blamed(where):
            conversation = read_conversation(record)
        yield Document(where, (), conversation=conversation, record=next(numbers))


def _from_records(records: Iterable[Record], corpus: Located, numbers: Iterator[int]) -> Iterator[Document]:
    reading = corpus.reading
    for where, cells in records:
        text, number = content_of(cells[0], where), next(numbers)
        prompt = content_of(cells[1], where) if reading.prompt_column else None
        label = label_of(cells[-1]) if reading.label_column else None
        if reading.label_column and label is None:
            raise UserError(f"{where}: the label is missing, or is not a single value.")
        has_prompt = prompt is not None and not _blank(prompt)
        if not (reading.keep_blank or has_prompt or not _blank(text)):
            continue
        if isinstance(text, str) and reading.clean:
            text = clean(text, benchmark=reading.clean)
        if isinstance(text, str) and corpus.molecules:
            text, prompt = molecule_in(text, where), prompt.strip() if isinstance(prompt, str) else prompt
        yield Document(where, _cut(text), prompt, label, record=number)


def _blank(content: Piece) -> bool:
    return not len(content) or (isinstance(content, str) and content.isspace())


def content_of(cell: Any, where: str) -> Piece:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list) and set(map(type, cell)) <= {int}:
        return np.array(cell, dtype=None if cell else np.int64)
    shown = "null" if cell is None else str(cell)[:40]
    advice = " To read it as chat data, name no column." if is_chat_record({"prompt": cell}) else ""
    raise UserError(f"{where}: expected text or a list of token ids, not {shown}.{advice}")


def _from_array(path: Path, form: str) -> Iterator[Document]:
    """A flat array is one document, and each row of a matrix is one. `.bin` is nanoGPT's flat uint16."""
    is_compressed = path.suffix.lower() in DECOMPRESSORS  # it is then read whole, and otherwise mapped
    try:
        with open_bytes(path) as stream:
            if form == "npy":
                array = np.load(BytesIO(stream.read())) if is_compressed else np.load(path, mmap_mode="r")
            else:
                array = np.frombuffer(stream.read(), "<u2") if is_compressed else np.memmap(path, "<u2", "r")
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"Cannot read {path} as a NumPy array. It may be cut short: {brief(error)}") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise UserError(
            f"{path} holds {array.dtype.name} of shape {array.shape}. Token ids are integers, in 1 or 2 dimensions."
        )
    if array.ndim == 1:
        yield Document(str(path), _cut(np.asarray(array)))
    else:
        yield from (Document(f"{path}, row {number}", _cut(row)) for number, row in enumerate(np.asarray(array), 1))
