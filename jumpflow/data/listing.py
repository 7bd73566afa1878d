"""The files that a path, a folder or a glob stands for."""

import glob
import logging
import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from ..errors import UserError
from ..system.atomic import is_stream

log = logging.getLogger(__name__)
# What editors and file managers leave beside one's files.
STRAYS = ("*~", "*.bak", "*.orig", "*.swp", "*.tmp", "#*#", "~$*", "desktop.ini", "thumbs.db", "icon\r")


def list_files(path: str) -> tuple[list[Path], bool]:
    """The files in order, and whether anything matched at all. A folder stands for all that is not hidden in it."""
    matches = [Path(path)] if os.path.exists(path) else list(_glob(path))
    found = {file for match in matches for file in (_files_in(match) if match.is_dir() else [match])}
    files = _without_strays(_each_once(found))
    if pipe := next((file for file in files if is_stream(file) and not file.is_file()), None):
        raise UserError(f"{pipe} is a pipe or a device, and data is read more than once. Save it as a file first.")
    return files, bool(matches)


def _files_in(folder: Path) -> list[Path]:
    names = [within / name for within in _folders(folder) for name in glob.glob("*", root_dir=within)]
    return [file for file in names if file.is_file() and "__pycache__" not in str(file.relative_to(folder))]


def _folders(root: Path) -> Iterator[Path]:
    """`root` and the folders under it. Links are followed, but to each folder once."""
    seen = set()
    for folder, children, _ in os.walk(root, followlinks=True, onerror=_raise):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not name.startswith(".") and name != "__MACOSX")
        yield Path(folder)


def _raise(error: OSError) -> None:
    raise error


def _glob(pattern: str) -> Iterator[Path]:
    """`glob.glob`, whose own `**` never comes out of two links that lead back."""
    before, stars, after = f"/{pattern}/".partition("/**/")
    if not stars:
        yield from map(Path, glob.glob(pattern))
        return
    for root in filter(os.path.isdir, glob.glob(before[1:] or ".")):
        for folder in _folders(Path(root)):
            yield from _glob(os.path.join(glob.escape(str(folder)), after[:-1] or "*"))


def _each_once(files: set[Path]) -> list[Path]:
    """A file that links lead to as well keeps the name that is no link."""
    by_identity: dict[tuple[int, int], Path] = {}
    for file in sorted(files, key=lambda file: (file.is_symlink(), file)):
        by_identity.setdefault((file.stat().st_dev, file.stat().st_ino), file)
    return sorted(by_identity.values())


def _without_strays(files: list[Path]) -> list[Path]:
    """If there is nothing else, they are what was asked for."""
    strays = [file for file in files if any(fnmatch(file.name.lower(), pattern) for pattern in STRAYS)]
    if len(strays) in (0, len(files)):
        return files
    log.warning(f"Leaving out {len(strays):,} backup or system file(s): {some_of(strays)}.")
    return sorted(set(files) - set(strays))


def some_of(files: list[Path]) -> str:
    return ", ".join(map(str, files[:3])) + (" and more" if len(files) > 3 else "")
