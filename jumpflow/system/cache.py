"""A cache of folders that are whole or absent, each built by one process however many ask for it."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .atomic import creating_folder
from .logs import recording

log = logging.getLogger(__name__)
VERSION = 5  # raise it when the same files would give other tokens
MANIFEST = ".manifest.json"
ALWAYS_HASHED = 1 << 28  # bytes. A larger file is read again only if it was touched.


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def file_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cache_root(stated: str | None) -> Path:
    return Path(stated or os.environ.get("JUMPFLOW_CACHE") or "~/.cache/jumpflow").expanduser()


def cached(folder: Path, fill: Callable[[Path], None], thorough: bool = True, timeout: float = -1) -> Path:
    """`folder`, made by `fill` if it is not there or not whole. Other processes wait on a lock, by default for ever.

    What `fill` warned of is said again at every later use. Unless the check is `thorough`, no file is read again that
    has not been touched.
    """
    manifest = _checked_manifest(folder, thorough)
    if manifest is None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock", timeout):
            manifest = _checked_manifest(folder, thorough)
            if manifest is None:
                _build(folder, fill)
                return folder
    for warning in manifest["warnings"]:
        log.warning(warning)
    return folder


def try_to_cache(folder: Path, fill: Callable[[Path], None], thorough: bool = True) -> Path | None:
    """As `cached`, but None at once if another process is making the folder."""
    try:
        return cached(folder, fill, thorough, timeout=0)
    except Timeout:
        return None


def _checked_manifest(folder: Path, thorough: bool) -> dict[str, Any] | None:
    """A cached folder's manifest, or None unless every file is as it was written."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        for name, (size, modified, sha256) in manifest["files"].items():
            status = (folder / name).stat()
            is_trusted = (size > ALWAYS_HASHED or not thorough) and status.st_mtime_ns == modified
            if status.st_size != size or not (is_trusted or file_hash(folder / name) == sha256):
                return None
        return manifest if isinstance(manifest["warnings"], list) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _build(folder: Path, fill: Callable[[Path], None]) -> None:
    if folder.exists():
        log.warning(f"The cache in {folder} is damaged, and is built anew.")
        shutil.rmtree(folder)
    try:
        with creating_folder(folder) as aside, recording() as records:
            fill(aside)
            files = {
                str(file.relative_to(aside)): (file.stat().st_size, file.stat().st_mtime_ns, file_hash(file))
                for file in aside.rglob("*")
                if file.is_file()
            }
            warnings = dict.fromkeys(record.getMessage() for record in records if record.levelno >= logging.WARNING)
            (aside / MANIFEST).write_text(json.dumps({"files": files, "warnings": list(warnings)}))
    except OSError as error:
        error.filename = error.filename or (str(folder) if error.errno else None)  # a failed write names no file
        raise
