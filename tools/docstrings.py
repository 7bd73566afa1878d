"""Write the quickstart's corpus: the prose in the standard library's docstrings, with a docstring on each line.

python tools/docstrings.py runs/docstrings.txt
"""

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
PROSE = re.compile(r"[A-Z][^>=|]*\.")  # whole sentences, and no example or table


def modules() -> Iterator[Path]:
    for folder, children, names in os.walk(sysconfig.get_path("stdlib")):
        children[:] = sorted(set(children) - LEFT_OUT)
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def prose_of(module: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            paragraphs = (ast.get_docstring(node) or "").split("\n\n")
            if kept := [each for each in paragraphs if PROSE.fullmatch(each.rstrip()) and "\n " not in each]:
                yield " ".join(" ".join(kept).split())


if __name__ == "__main__":
    lines = dict.fromkeys(line for module in modules() for line in prose_of(module))
    output = Path(sys.argv[1])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
