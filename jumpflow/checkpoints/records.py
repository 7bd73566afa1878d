"""Reading the plain files of a work directory. It needs no torch."""

import json
import logging
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError, brief

log = logging.getLogger(__name__)
MEASURED_ANEW = "valid/measured_anew_at"


def read_lines(file: Path, key: str) -> list[dict[str, Any]]:
    """Objects that have `key`, one a line. A last line that is not whole was cut by a kill, or is being written."""
    lines = file.read_bytes().split(b"\n") if file.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and key in record:
            records.append(record)
        elif number < len(lines):
            raise UserError(f"{file}, line {number}, is broken. Delete that line.")
    return records


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_lines(folder / "metrics.jsonl", "step")


def read_config(folder: Path) -> dict[str, Any] | None:
    if not (file := folder / ".hydra/config.yaml").is_file():
        return None
    try:
        return dict(yaml.safe_load(file.read_text(encoding="utf-8-sig")))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{file} is broken ({brief(error)}). Mend it, or delete it.") from None


def read_results(folder: Path) -> list[dict[str, Any]]:
    """The evaluations that were saved in it, oldest first."""
    results = []
    for file in sorted(folder.glob("evals/*.json")):
        try:
            result = json.loads(file.read_bytes())
        except ValueError as error:
            log.warning(f"{file} is broken ({brief(error)}), and is left out.")
            continue
        match result:  # a frontier's points may lie there too
            case {"datasets": dict(), "model": {"step": int(), "weights": str()}, "environment": {"time": str()}}:
                results.append(result)
            case {"datasets": _}:
                log.warning(f"{file} is not a whole result, and is left out.")
    return results


def best_validation(metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """The line with the lowest bound, or an empty one. Lines from before a resume changed the measure do not count."""
    changed_at = max(line.get(MEASURED_ANEW, -1) for line in [{}, *metrics])
    comparable = [line for line in metrics if line["step"] > changed_at or line.get(MEASURED_ANEW) == changed_at]
    lines = [line for line in comparable if "valid/nats_per_token" in line]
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
