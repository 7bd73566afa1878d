"""Reading the plain files of a work directory. It needs no torch."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..config.criterion import BOUND, Criterion, is_of_a_metric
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
        raise UserError(f"{file} is broken ({brief(error)}). Fix it, or delete it.") from None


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


def best_validation(metrics: list[dict[str, Any]], config: Mapping[str, Any]) -> dict[str, Any]:
    """The best line by the dotted `config`, or an empty one. Those from before the measure changed do not count."""
    criterion = Criterion.of(config.get("training.best", BOUND), config.get("training.metrics"))
    changed_at = max(line.get(MEASURED_ANEW, -1) for line in [{}, *metrics])
    comparable = [line for line in metrics if line["step"] > changed_at or line.get(MEASURED_ANEW) == changed_at]
    costs = {number: cost for number, line in enumerate(comparable) if (cost := criterion.cost(line)) is not None}
    return comparable[min(costs, key=costs.__getitem__)] if costs else {}


def metric_names(metrics: list[dict[str, Any]], config: Mapping[str, Any]) -> list[str]:
    """What the task metrics have logged."""
    names = dict.fromkeys(name for line in metrics for name in line)
    return [name for name in names if is_of_a_metric(name, config.get("training.metrics"))]


def run_folder(location: str) -> Path | None:
    """The work directory that a location is, or whose checkpoint it is."""
    path = Path(location).expanduser().absolute()
    is_export = (path / "config.json").exists()
    candidates = [path, *(part.parent for part in (path, path.parent) if part.name == "checkpoints" and not is_export)]
    return next((folder for folder in candidates if (folder / "metrics.jsonl").is_file()), None)
