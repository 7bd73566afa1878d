"""A run's folder: choosing it, holding it, and keeping its checkpoints."""

import json
import logging
import math
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..checkpoints.format import FORMAT, Checkpoint, Damaged, read_file, stored_keys, well_formed
from ..checkpoints.loading import LATEST, files_in, from_contents
from ..checkpoints.records import read_config, read_metrics
from ..config.arguments import Request
from ..config.fields import flatten
from ..config.showing import as_yaml
from ..errors import UserError, brief
from ..parts import code
from ..parts.selection import BUILT_IN, is_code_key
from ..parts.weights import State
from ..system.atomic import append_text, replacing, sync, write_text
from ..system.cache import digest

log = logging.getLogger(__name__)
RUNS = Path("runs")
SAID_AFTER_A_SAVE = re.compile(rb" (Saved and stopped at|Stopped early at|Finished at|Resuming from) step ")


def _job_tag(request: Request) -> str:
    """A tag that all ranks and restarts of one job share. Slurm and torchrun keep a job's id when they restart it."""
    return digest(os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID"), request.stated)[:6]


def earlier_folder(request: Request) -> Path | None:
    """The folder that this job had before it was restarted."""
    restarted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))
    # torchrun does not count a restart that another node caused, so that the job has an id must do.
    named = "TORCHELASTIC_RUN_ID" in os.environ and (
        os.environ["TORCHELASTIC_RUN_ID"] != "none" or "SLURM_JOB_ID" in os.environ
    )
    return max(RUNS.glob(f"*-{_job_tag(request)}"), default=None) if restarted or named else None


def new_folder(request: Request) -> Path:
    RUNS.mkdir(exist_ok=True)
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count():
        with suppress(FileExistsError):
            (folder := RUNS / f"{stamp}{f'.{attempt}' if attempt else ''}-{_job_tag(request)}").mkdir()
            break
    return folder


class WorkDir:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / "checkpoints"
        self.latest, self.lock_file = path / LATEST, path / ".lock"
        self.best = self.checkpoints / "best.pth"
        self._lock = FileLock(self.lock_file, timeout=0)
        self._made: list[Path] = []  # what `hold` added to the file system, innermost first

    def hold(self) -> None:
        """Take the folder for this process. The system lets go of it when the process ends, however it ends."""
        if self._lock.is_locked:
            return
        self._check_is_no_file()
        made = [path for path in (self.lock_file, *self.lock_file.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another job is training in {self.path}. Stop it, or choose another work_dir.") from None
        except (OSError, NotImplementedError) as error:
            log.warning(f"{self.path} cannot be locked ({brief(error)}): take care that no second job uses it.")
        self._made = made

    def is_held(self) -> bool:
        """Whether a job is training in the folder now."""
        try:
            with FileLock(self.lock_file, timeout=0) if self.lock_file.exists() else nullcontext():
                return False
        except (OSError, NotImplementedError) as error:
            return isinstance(error, Timeout)

    def release(self) -> None:
        """Let go of the folder. A job that ends before it has recorded a run leaves nothing behind."""
        with suppress(OSError):  # a folder that is not empty stays
            for path in self._made:
                (path.rmdir if path.is_dir() else path.unlink)()
        self._lock.release()
        self._made = []

    def _check_is_no_file(self) -> None:
        if self.path.is_file():
            raise UserError(
                f"work_dir={self.path} is a file. Give a folder; to start from a checkpoint, use init_from."
            )

    def stored_config(self) -> dict[str, Any] | None:
        self._check_is_no_file()
        if (self.path / "config.json").exists():
            raise UserError(f"{self.path} holds an export or another model. Use it as init_from, with a new work_dir.")
        if (stored := read_config(self.path)) is None:
            return None
        if "jumpflow_format" not in stored:
            raise UserError(
                f"{self.path} is another program's run. To go on from it, use init_from and a new work_dir."
            )
        with well_formed(self.path / ".hydra/config.yaml"):
            return stored_keys(stored)

    def logged_token_count(self) -> int | None:
        """How many training tokens the run had at its last start, if its log is still there."""
        log_file = self.path / "train.log"
        counts = re.findall(rb"([\d,]+) training tokens; ", log_file.read_bytes()) if log_file.exists() else []
        return int(counts[-1].replace(b",", b"")) if counts else None

    def stored_code(self) -> dict[str, code.Code]:
        return {folder.name: code.Code.lying_in(folder) for folder in self._code_folders()}

    def _code_folders(self) -> list[Path]:
        return [folder for folder in (self.path / code.FOLDER).glob("*") if is_code_key(folder.name)]

    def keep_code(self, own: Mapping[str, code.Code], afresh: bool) -> None:
        """A start at step 0 replaces the copies that an earlier try left. Any other may replace a metric's."""
        for folder in self._code_folders():
            if afresh or (folder.name not in BUILT_IN and folder.name in own):
                shutil.rmtree(folder, ignore_errors=True)
        code.write_code(own, self.path)

    def record(self, config: dict[str, Any], request: Request, environment: dict[str, Any]) -> None:
        self._made = []
        files = {
            "config": {"jumpflow_format": FORMAT} | config,
            "overrides": list(request.overrides),
            "hydra": request.hydra,
        }
        for name, values in files.items():
            write_text(self.path / f".hydra/{name}.yaml", as_yaml(values))
        append_text(self.path / "environment.jsonl", json.dumps(environment) + "\n")

    def separate_links(self) -> None:
        """Make copies of the latest and the best. With links, writing over one name would change the others."""
        for file in (self.latest, self.best):
            if file.exists() and file.stat().st_nlink > 1:
                with replacing(file) as aside:
                    shutil.copyfile(file, aside)

    def numbered(self) -> list[Path]:
        """The numbered checkpoints, oldest first."""
        return sorted(self.checkpoints.glob("step_[0-9]*[0-9].pth"), key=lambda file: (len(file.name), file.name))

    def resumable(self) -> Checkpoint | None:
        """The latest checkpoint that is whole."""
        files = [file for file in (self.latest, *reversed(self.numbered()), self.best) if file.exists()]
        for file in files:
            try:
                contents = read_file(file, for_resuming=True)
            except Damaged:
                continue
            if "jumpflow_format" not in contents:
                raise UserError(f"{file} is another program's. To go on from it, use init_from and a new work_dir.")
            if file != self.latest:
                fault = "damaged" if self.latest.exists() else "missing"
                log.warning(f"{self.latest} is {fault}. Resuming from {file.name} instead.")
            return from_contents(contents, files_in(self.path))
        if files:
            raise UserError(
                f"Every checkpoint in {self.checkpoints} is damaged. Restore one, or choose a new work_dir."
            )
        self._check_nothing_is_lost()
        return None

    def _check_nothing_is_lost(self) -> None:
        """With no checkpoint, a run starts at step 0 and writes its metrics anew. That is for one that never saved."""
        config = flatten(self.stored_config() or {})
        if not config:
            if theirs := [name for name in ("metrics.jsonl", ".hydra/overrides.yaml") if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds a {theirs[0]}, but no run that can go on. Choose a new work_dir.")
            return
        first_save = min(config.get("training.snapshot", 1), config.get("training.eval_freq") or math.inf)
        went_past_it = any(line["step"] > first_save for line in read_metrics(self.path))
        has_results = any(self.path.glob("samples/step_*")) or any(self.path.glob("evals/*"))
        log_file = self.path / "train.log"
        said_so = log_file.exists() and SAID_AFTER_A_SAVE.search(log_file.read_bytes())
        if went_past_it or has_results or said_so:
            raise UserError(
                f"The checkpoints of the run in {self.path} are gone, and starting it again would wipe its metrics.\n"
                "Restore them, or choose a new work_dir, or delete that folder."
            )

    def save(self, contents: dict[str, Any], frozen: State, best: bool, keep: int) -> None:
        """The latest is replaced last, and old files go only then. So a kill at any point leaves a whole run.

        The latest and the best start as hard links, so that one write is enough to make the step safe.
        """
        step = contents["step"]
        file = self.checkpoints / f"step_{step:06}.pth"
        try:
            if frozen and not (self.checkpoints / contents["frozen"]).exists():
                _write({"model": frozen}, self.checkpoints / contents["frozen"])
            _write(contents, file)
            for other in [self.best, self.latest] if best else [self.latest]:
                with replacing(other) as aside:
                    _link(file, aside)
            sync(self.checkpoints)
            numbered = self.numbered()
            for old in [*numbered[: numbered.index(file) + 1][:-keep], *self.checkpoints.glob(".*.partial")]:
                old.unlink()
            self.separate_links()
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(
                f"Cannot save step {step} in {self.checkpoints}: {brief(cause)}.\n"
                "The earlier checkpoints are whole. Free some space, and resume."
            ) from None


def _link(file: Path, name: Path) -> None:
    try:
        name.hardlink_to(file)
    except OSError:  # the file system has no links
        shutil.copyfile(file, name)


def _write(contents: dict[str, Any], file: Path) -> None:
    with replacing(file) as aside, aside.open("wb") as stream:
        torch.save(contents, stream)
