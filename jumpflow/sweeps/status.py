"""How far each point of a sweep has come."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from ..checkpoints.history import is_finished
from ..checkpoints.loading import load_checkpoint
from ..checkpoints.records import best_validation, metric_names, read_config, read_metrics
from ..config.fields import flatten
from ..errors import UserError
from ..reports.results import Table, bound_name, formatted
from ..training.workdir import WorkDir
from .grid import Point

JOB_FILE = "slurm_job"
FAILED_FILE = "failed"


def state(point: Point) -> tuple[str, int]:
    """A point's state (finished, running, queued, failed, stopped or new), and the step that is saved."""
    step, latest = 0, WorkDir(point.folder).latest
    if latest.exists():
        try:
            checkpoint = load_checkpoint(latest)
        except UserError:
            return "failed", 0
        step = checkpoint.step
        if is_finished(checkpoint, checkpoint.blueprint.config):
            return "finished", step
    if WorkDir(point.folder).is_held():
        return "running", step
    if _queued(point):
        return "queued", step
    if (point.folder / FAILED_FILE).exists():
        return "failed", step
    return "stopped" if (point.folder / ".hydra").exists() else "new", step


def _queued(point: Point) -> bool:
    if not (file := point.folder / JOB_FILE).exists() or not shutil.which("squeue"):
        return False
    query = ["squeue", "--noheader", "--jobs", file.read_text().strip()]
    return bool(subprocess.run(query, capture_output=True, check=False).stdout.strip())


def table(points: Sequence[Point]) -> Table:
    rows = []
    for point in points:
        config = flatten(read_config(point.folder) or {})
        (word, step), best = state(point), best_validation(read_metrics(point.folder), config)
        bound = formatted(best.get("valid/nats_per_token"), 3, best.get("valid/stderr"))
        bits = formatted(best.get("valid/bits_per_byte"), 3)
        which = bound_name(config.get("flow.path"), [best]) if best else "–"
        scores = [f"{name.removeprefix('valid/')} {best[name]:.3f}" for name in metric_names([best], config)]
        which = ", ".join([which, *scores])
        rows.append([point.name, word, f"{step:,}", bound, bits, which, os.path.relpath(point.folder)])
    return ["point", "state", "step", "best (nats per token)", "bits per byte", "validated by", "folder"], rows
