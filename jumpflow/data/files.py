"""Opening users' files: their format by name, their compression and their encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..errors import Misread, UserError, brief

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".npy": "npy",
    ".bin": "bin",
}


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def format_of(path: Path) -> str:
    """A value of `FORMATS`, or `text`."""
    inner = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    if inner.suffix.lower() in (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".docx", ".pdf"):
        raise UserError(f"{path} is a {inner.suffix} file. Unpack it, or save it as text, CSV or JSON Lines.")
    return FORMATS.get(inner.suffix.lower(), "text")


@contextmanager
def explained(path: Path, encoding: str | None = None) -> Iterator[None]:
    """Turn what goes wrong in reading a file into a message that names it."""
    try:
        yield
    except UnicodeError:
        cause = f"{path} is not {encoding or 'utf-8'} text. Save it as {encoding or 'UTF-8'}."
        raise Misread(cause, "Or set data.encoding (cp1252 or utf-16, say) to match.") from None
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
        yield io.TextIOWrapper(stream, encoding="utf-8-sig" if name == "utf-8" else name)
