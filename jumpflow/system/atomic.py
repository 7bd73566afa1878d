"""Writing a file so that a kill or a full disk leaves either the old one or the new one."""

import bz2
import gzip
import lzma
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import extra


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write aside. What is written there is synced, and then renamed to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.partial")
    aside.unlink(missing_ok=True)
    try:
        yield aside
        sync(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """As `replacing`, for a folder that is new or empty. What a killed process left aside goes at the next try."""
    path = Path(os.path.realpath(path))
    aside = path.with_name(f".{path.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        yield aside
        for file in aside.rglob("*"):
            sync(file)
        aside.rename(path)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor, which is written to and never replaced."""
    is_descriptor = str(path) in ("/dev/stdout", "/dev/stderr") or str(path).startswith(("/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


def compressed(path: Path, contents: bytes) -> bytes:
    """The contents as the file's suffix says that they are."""
    if path.suffix.lower() == ".zst":
        return bytes(extra("datasets", "pyarrow").compress(contents, "zstd"))
    library = {".gz": gzip, ".bgz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix.lower())
    return library.compress(contents) if library else contents


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A write that fails, as on a full disk, names no file by itself."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def append_text(path: Path, text: str) -> None:
    with naming(path), path.open("a") as file:
        file.write(text)


def write_bytes(path: Path, contents: bytes) -> None:
    """Write a file atomically, also through a symbolic link. A file that is replaced keeps its permissions."""
    contents, target = compressed(path, contents), Path(os.path.realpath(path))
    if is_stream(path):
        with naming(path), path.open("ab") as stream:
            stream.write(contents)
        return
    with naming(path), replacing(target) as aside:
        aside.write_bytes(contents)
        if target.exists():
            shutil.copymode(target, aside)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))
