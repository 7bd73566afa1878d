"""A user's Python files: finding those that a part needs, and keeping copies of them."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from ..errors import UserError
from ..system.cache import file_hash
from .importing import import_from
from .recording import record_of

FOLDER = "code"  # of a work directory or an export. It has a folder for each key.
FROM_PYTHON = "(python)"
NEVER_COPIED = {"jumpflow", *sys.stdlib_module_names}


class Given(str):
    """A part that was given from Python as the function or the class itself. It reads as its name in a config."""

    target: Callable[..., Any]

    def __new__(cls, target: Callable[..., Any], name: str | None = None) -> "Given":
        own_name = re.sub(r"\W", "", getattr(target, "__name__", type(target).__name__))
        given = super().__new__(cls, name or f"{FROM_PYTHON}:{own_name}")
        given.target = target
        return given


@dataclass(frozen=True)
class Code:
    """The files of one part. An installed module has none."""

    files: Mapping[str, str] = field(default_factory=dict)
    """Texts, by their paths under `folder`."""
    folder: Path | None = None
    """Where these very files lie, if anywhere."""
    is_trusted: bool = False
    given: Callable[..., Any] | None = None
    """The part itself. Its source and its values are kept as a record, and cannot run without the program around it."""

    def __post_init__(self) -> None:
        for name in map(PurePosixPath, self.files):
            if name.is_absolute() or ".." in name.parts or name.suffix != ".py":
                raise UserError(f"The stored code is damaged: {name} is no Python file within its folder.")

    @classmethod
    def named(cls, key: str, name: str) -> "Code":
        """The code of `FILE.py:NAME` or `package.module:NAME`. To name it is to trust it."""
        location = name.rpartition(":")[0]
        if isinstance(name, Given):
            return cls(record_of(name.target), is_trusted=True, given=name.target)
        if location.endswith(".py"):
            file = Path(location).expanduser().absolute()
            if not file.is_file():
                raise UserError(f"{key}={name}: there is no file {location}.")
            folder, entries = file.parent, [file.name]
        elif all(word.isidentifier() for word in location.split(".")):
            folder = Path.cwd()
            entries = _module_files(folder, location)
        else:
            raise UserError(f"{key}={name}: {location} is neither a .py file nor a module's name.")
        return cls(_with_imports(folder, entries), folder, is_trusted=True)

    @classmethod
    def lying_in(cls, folder: Path) -> "Code":
        files = {file.relative_to(folder).as_posix(): read_text(file) for file in sorted(folder.rglob("*.py"))}
        return cls(files, folder)

    def has_files_of(self, stored: "Code") -> bool:
        """Format 2 recorded less of a part from Python, so only what is stored is compared."""
        return stored.files.items() <= self.files.items() if self.given else stored.files == self.files

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode(errors="surrogateescape"))

    def module(self, location: str) -> ModuleType:
        """Import `FILE.py` or `package.module`."""
        assert self.is_trusted
        if location.endswith(".py") and Path(location).name not in self.files:
            raise UserError(f"The stored code lacks {Path(location).name}.")
        return import_from(self.files, self.folder or Path("(checkpoint)"), location)


def installed_hash(target: Any) -> str | None:
    """The hash of the file that defines a function or a class, if that file is on the disk."""
    file = getattr(inspect.getmodule(target), "__file__", None)
    return file_hash(Path(file)) if file and Path(file).is_file() else None


def read_text(file: Path) -> str:
    """The text that gives back the file's very bytes, whatever its encoding: Python decodes them when it runs them."""
    return file.read_bytes().decode(errors="surrogateescape")


def common_folder(paths: Mapping[str, Path]) -> Path | None:
    """The folder that these files lie under, by these names."""
    return next((path.parents[name.count("/")] for name, path in paths.items()), None)


def write_code(code: Mapping[str, Code], root: Path) -> None:
    """Copy each part's files into a work directory or an export. Files that are there already are left as they are."""
    for key, own in code.items():
        folder = root / FOLDER / key
        missing = {name: text for name, text in own.files.items() if not (folder / name).exists()}
        Code(missing).write(folder)


def _with_imports(folder: Path, entries: list[str]) -> dict[str, str]:
    """These files of `folder`, and the others in it that their import statements reach."""
    files: dict[str, str] = {}
    pending = list(entries)
    while pending:
        name = pending.pop()
        if name not in files:
            files[name] = read_text(folder / name)
            pending += [file for module in _imports(folder, name) for file in _module_files(folder, module)]
    return dict(sorted(files.items()))


def _imports(folder: Path, name: str) -> Iterator[str]:
    """The absolute names of what a file may import, without running it."""
    package = PurePosixPath(name).parts[:-1]
    for node in ast.walk(ast.parse((folder / name).read_bytes(), folder / name)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def _module_files(folder: Path, module: str) -> list[str]:
    """The files of `folder` that `import a.b` would run."""
    words = module.split(".")
    if words[0] in NEVER_COPIED:
        return []
    stems = ["/".join(words[:count]) for count in range(1, len(words) + 1)]
    return [name for stem in stems for name in (f"{stem}/__init__.py", f"{stem}.py") if (folder / name).is_file()]
