"""Opening users' files: their format by name, their compression and their encoding."""

import bz2
import codecs
import gzip
import io
import json
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..config.data import Reading
from ..errors import UserError, brief, extra

log = logging.getLogger(__name__)
SHARD_NUMBER = re.compile(r"[.-]\d+(-of-\d+)?$")  # as in a.jsonl.00
FASTA_RECORDS = re.compile(rb"(\xef\xbb\xbf)?\s*(>[^\n]*+\n([A-Za-z][A-Za-z*-]*+([\r\n]++|$))++)++(>[^\n]*+\n?|\0)?")
SEQUENCE_FORMATS = {
    **dict.fromkeys((".fasta", ".fa", ".fas", ".fsa", ".faa", ".fna", ".ffn", ".frn", ".pep", ".afa", ".mfa"), "fasta"),
    **dict.fromkeys((".a3m", ".a2m"), "a3m"),
    **dict.fromkeys((".smi", ".smiles", ".ism", ".can", ".cxsmiles"), "smi"),
}
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **{".npy": "npy", ".bin": "bin"},
    **SEQUENCE_FORMATS,
}
# What to do with the files that would otherwise pass for plain text, or be blamed on their encoding.
UNREAD = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "Unpack it"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".docx", ".pdf"), "Save it as text, CSV or JSON Lines"),
    **dict.fromkeys((".fastq", ".fq", ".sto", ".stockholm", ".aln", ".gb", ".gbk", ".pir"), "Convert it to FASTA"),
    **dict.fromkeys((".sdf", ".sd", ".mol2"), "Convert it to a .smi file"),
    ".feather": "Save it as Parquet",
    ".fai": "It is an index: name the FASTA file alone",
    **dict.fromkeys((".pt", ".pkl", ".h5"), "Save its array as a .npy file"),
    ".npz": "Set data.structure=array, or save its ids as a .npy file",
    **dict.fromkeys((".g6", ".graph6"), "Set data.structure=graph"),
}


def _open_zstandard(path: Path) -> Any:
    return extra("datasets", "pyarrow").input_stream(path, compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def suffix_of(path: Path) -> str:
    """The suffix that names a file's format, before that of its compression and a shard's number."""
    name = path.stem if path.suffix.lower() in DECOMPRESSORS else path.name
    return Path(SHARD_NUMBER.sub("", name.lower())).suffix


def format_of(path: Path, reading: Reading) -> str:
    """A value of `FORMATS`, or `text`. FASTA has too many names to list, and is known by its first records too.

    JSON Lines under another name is read as such if a column is named.
    """
    suffix = suffix_of(path)
    if suffix in UNREAD:
        raise UserError(f"{path} is a {suffix} file, which jumpflow does not read. {UNREAD[suffix]}.")
    if suffix in FORMATS:
        return FORMATS[suffix]
    with open_bytes(path) as stream:
        start = stream.read(1 << 20)
    if FASTA_RECORDS.fullmatch(start):
        return "fasta"
    if not _starts_with_an_object(start):
        return "text"
    if reading.text_column or reading.prompt_column or reading.label_column or reading.conversations:
        return "json"
    log.warning(f"{path} looks like JSON Lines, and is read as plain text. For one field of it, name the column.")
    return "text"


def _starts_with_an_object(start: bytes) -> bool:
    line, ended, _ = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    if not ended and len(start) == 1 << 20:  # the line is too long to parse here
        return line.startswith(b'{"')
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


@contextmanager
def explained(path: Path, encoding: str | None = None) -> Iterator[None]:
    """Turn what goes wrong in reading a file into a message that names it."""
    try:
        yield
    except UnicodeError:
        cause = f"{path} is not {encoding or 'utf-8'} text. Save it as {encoding or 'UTF-8'}."
        raise UserError(f"{cause} Or set data.encoding (cp1252 or utf-16, say) to match.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {brief(error)}") from None


@contextmanager
def open_bytes(path: Path, encoding: str | None = None) -> Iterator[Any]:
    opener = DECOMPRESSORS.get(path.suffix.lower())
    with explained(path, encoding), opener(path) if opener else path.open("rb") as stream:
        yield stream


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Line ends become \\n, and a UTF-8 byte order mark is dropped."""
    name = codecs.lookup(encoding or "utf-8").name
    with open_bytes(path, encoding) as stream:
        start = stream.read(4096)
        if name == "utf-8" and start.count(b"\0") > len(start) / 4:  # UTF-16 can pass for UTF-8
            raise UnicodeError
    with open_bytes(path, encoding) as stream:
        yield io.TextIOWrapper(stream, encoding="utf-8-sig" if name == "utf-8" else name)
