"""Reading the plain files of a work directory. It needs no torch."""

import json
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError, brief


def read_lines(file: Path) -> list[dict[str, Any]]:
    """One of our JSON Lines files. A last line that is not whole was cut by a kill, or is still being written."""
    lines = file.read_text(encoding="utf-8-sig").split("\n") if file.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError:
            if number < len(lines):
                raise UserError(f"{file}, line {number}, is broken. Delete that line.") from None
    return records


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_lines(folder / "metrics.jsonl")


def read_config(folder: Path) -> dict[str, Any] | None:
    if not (file := folder / ".hydra/config.yaml").is_file():
        return None
    try:
        return dict(yaml.safe_load(file.read_text(encoding="utf-8-sig")))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{file} is broken ({brief(error)}). Mend it, or delete it.") from None


def read_results(folder: Path) -> list[dict[str, Any]]:
    """The evaluations that were saved in it, oldest first."""
    files = (json.loads(file.read_text(encoding="utf-8-sig")) for file in sorted(folder.glob("evals/*.json")))
    return [result for result in files if "datasets" in result]  # a frontier's points may lie there too


def best_validation(metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """The line with the lowest bound, or an empty one."""
    lines = [line for line in metrics if "valid/nats_per_token" in line]
    return min(lines, key=lambda line: line["valid/nats_per_token"], default={})


def run_folder(location: str) -> Path | None:
    """The work directory that a location is, or whose checkpoint it is."""
    path = Path(location).expanduser().absolute()
    candidates = [
        path,
        *(
            part.parent
            for part in (path, path.parent)
            if part.name == "checkpoints" and not (path / "config.json").exists()
        ),
    ]
    return next((folder for folder in candidates if (folder / "metrics.jsonl").is_file()), None)
