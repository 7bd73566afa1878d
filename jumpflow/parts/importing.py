"""Importing a user's files from their text, as a package of their own.

Within it, `import helpers` always finds the file that came with them: never that of another run, nor whatever lies in
the current folder by now. Nothing is added to `sys.path`, and no bytecode is read or written.
"""

import builtins
import importlib
import linecache
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from ..system.cache import digest

_users_files: set[str] = set()


def import_from(files: Mapping[str, str], folder: Path, location: str) -> ModuleType:
    """`FILE.py` or `package.module`, from among `files` if there are any. They are said to lie in `folder`."""
    if not files:
        module = importlib.import_module(location)
        _users_files.add(str(getattr(module, "__file__", "")))
        return module
    package = f"jumpflow_user_{digest(files, str(folder))}"
    if package not in sys.modules:
        sys.meta_path.insert(0, _Importer(package, files, folder))
    name = _module_name(Path(location).name) if location.endswith(".py") else location
    return importlib.import_module(f"{package}.{name}")


def came_through_users_code(error: BaseException) -> bool:
    return any(frame.f_code.co_filename in _users_files for frame, _ in traceback.walk_tb(error.__traceback__))


def _module_name(file: str) -> str:
    """`a/b.py` is a.b, and `a/__init__.py` is a. A dot in a file's own name would make it a package."""
    return file.removesuffix(".py").removesuffix("/__init__").replace(".", "-").replace("/", ".")


class _Importer(MetaPathFinder, Loader):
    def __init__(self, package: str, files: Mapping[str, str], folder: Path) -> None:
        self.package, self.files, self.folder = package, files, folder
        self.modules = {f"{package}.{_module_name(file)}": file for file in files}
        self.top_names = {_module_name(file).partition(".")[0] for file in files}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self.modules)
        is_package |= self.modules.get(name, "").endswith("/__init__.py")
        return ModuleSpec(name, self, is_package=is_package) if is_package or name in self.modules else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in self.modules:
            return  # a folder with no __init__.py
        file = self.modules[module.__name__]
        source, path = self.files[file].encode(errors="surrogateescape"), str(self.folder / file)
        _users_files.add(path)
        linecache.cache[path] = (len(source), None, decode_source(source).splitlines(True), path)  # for tracebacks
        vars(module).update(__file__=path, __builtins__=vars(builtins) | {"__import__": self._import})
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """What an import statement in the user's files calls."""
        top, own_file = name.partition(".")[0], self.modules.get((globals or {}).get("__name__", ""))
        imports_its_namesake = own_file == f"{top}.py"  # as a file peft.py may import peft
        if level or top not in self.top_names or imports_its_namesake:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]
