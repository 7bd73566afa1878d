"""A cache of folders that are whole or absent, each built by one process however many ask for it."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from .atomic import sync

VERSION = 1  # raise it when the same files would give other tokens


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def cache_root(stated: str | None) -> Path:
    return Path(stated or os.environ.get("JUMPFLOW_CACHE") or "~/.cache/jumpflow").expanduser()


def cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    """`folder`, made by `fill` if it is not there. Other processes wait on a lock, which has no timeout."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                partial = Path(f"{folder}.partial")
                shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
                partial.mkdir()
                try:
                    fill(partial)
                    for file in partial.rglob("*"):
                        sync(file)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder
