"""Running a sweep's points, each as an ordinary training command."""

import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.loading import load_checkpoint
from ..errors import UserError, blamed, brief, extra
from ..system.logs import quiet
from ..system.ranks import Ranks
from ..tokens.prepare import Corpora
from ..training.learner import micro_batches
from ..training.plan import make_plan
from ..training.settings import Stated
from ..training.signals import SIGNALS
from ..training.workdir import WorkDir
from .grid import Point
from .status import FAILED_FILE, JOB_FILE, state

log = logging.getLogger(__name__)
SECONDS_TO_SAVE = 80  # submitit has Slurm give 90 s of warning
# The folder's path is written into a batch script, and into the pattern of the logs' names.
MEANS_MORE_TO_SLURM = re.compile(r"[%\\\x00-\x1f\x7f]")
TORCHRUN = ("-m", "torch.distributed.run", "--signals-to-handle=" + ",".join(number.name for number in SIGNALS))


def launch(points: Sequence[Point], launcher: str) -> int:
    """Start whatever is neither finished nor under way. Returns an exit status."""
    if launcher == "slurm" and (odd := MEANS_MORE_TO_SLURM.search(str(points[0].folder.parent))):
        raise UserError(f"The sweep's folder has {odd[0]!r} in its path, which Slurm would obey. Give another folder=.")
    pending = [point for point in points if state(point)[0] not in ("finished", "running", "queued")]
    for point in points:  # every point is checked, and its data prepared, before any starts
        with blamed(f"Point {point.name}"):
            if point in pending:
                _check(point, launcher)
            else:
                _check_is_unchanged(point)
    if launcher == "slurm":
        _submit(pending)
        return 0
    status = 0
    for number, point in enumerate(pending, 1):
        log.info(f"Point {number} of {len(pending)}: {point.name}")
        job = Job(point)
        status = int(job.run(SIGNALS) != 0) or status
        if job.signalled:
            return 128 + job.signalled
    return status


def _check(point: Point, launcher: str) -> None:
    if launcher == "local" and point.resources.nodes > 1:
        raise UserError("it asks for several nodes, which needs launcher=slurm.")
    config = make_plan(point.stated, WorkDir(point.folder)).blueprint.config
    micro_batches(config.training, Ranks(0, point.resources.ranks * point.resources.nodes))


def _check_is_unchanged(point: Point) -> None:
    """A point's results must not pass for those of code or data that has been edited since."""
    if not (latest := WorkDir(point.folder).latest).exists():
        return
    checkpoint = load_checkpoint(latest)
    edited = Stated(point.stated).edited_since(checkpoint.blueprint.code)
    with suppress(UserError), quiet():  # data that is gone has not changed
        changed = Corpora.find(checkpoint.blueprint.config.data).changed_since(checkpoint.data or {})
        edited += [f"data.{role} (its contents)" for role in changed]
    if edited:
        raise UserError(
            f"it was trained with a different {', '.join(edited)}. To train it anew, move {point.folder}, and those "
            "of other points that share it. Or start the whole sweep anew, with folder=."
        )


@dataclass
class Job:
    """One point's training process, on one node. Signals to this process are passed on to it."""

    point: Point
    child: subprocess.Popen[bytes] | None = None
    signalled: int = 0

    def run(self, forwarded: Sequence[int], rendezvous: Sequence[str] = ("--standalone",)) -> int:
        point, ranks, nodes = self.point, self.point.resources.ranks, self.point.resources.nodes
        torchrun = [*TORCHRUN, *rendezvous, f"--nproc_per_node={ranks}"] if ranks * nodes > 1 else []
        command = [sys.executable, *torchrun, "-m", "jumpflow", "train", *point.overrides, f"work_dir={point.folder}"]
        point.folder.mkdir(parents=True, exist_ok=True)
        (point.folder / FAILED_FILE).unlink(missing_ok=True)
        previous = {number: signal.signal(number, self._forward) for number in forwarded}
        try:
            patient = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SECONDS_TO_SAVE)} | os.environ
            self.child = subprocess.Popen(command, env=patient, stdout=subprocess.DEVNULL, start_new_session=True)
            while (status := self.child.poll()) is None:
                time.sleep(0.1)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if status and not self.signalled:
            (point.folder / FAILED_FILE).write_text(f"exit status {status}\n")
        return status

    def _forward(self, number: int, frame: Any = None) -> None:
        self.signalled = number
        if self.child:
            self.child.terminate()

    def __call__(self) -> None:
        """What Slurm runs, once on each node."""
        import submitit

        rendezvous, forwarded = ["--standalone"], [signal.SIGTERM]
        if self.point.resources.nodes > 1:
            environment, job = submitit.JobEnvironment(), os.environ["SLURM_JOB_ID"]
            rendezvous = [f"--nnodes={self.point.resources.nodes}", "--rdzv-backend=c10d", f"--rdzv-id={job}"]
            rendezvous.append(f"--rdzv-endpoint={environment.hostnames[0]}:{20000 + int(job) % 10000}")
            if environment.global_rank:  # submitit calls `checkpoint`, and requeues the job, on the first node alone
                forwarded.append(environment._usr_sig())
        # A node that was asked to stop has not failed. If it said so, Slurm might end the job before its requeue.
        if (status := self.run(forwarded, rendezvous)) and not self.signalled:
            raise RuntimeError(f"training ended with exit status {status}")

    def checkpoint(self) -> Any:
        """submitit calls this at a preemption or near the time limit, and requeues what it returns."""
        import submitit

        self._forward(signal.SIGTERM)
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while self.child and self.child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        return submitit.helpers.DelayedSubmission(Job(self.point))


def _submit(points: Sequence[Point]) -> None:
    """One job array for each group of resources."""
    submitit, arrays = extra("slurm", "submitit"), []
    try:
        for group in dict.fromkeys(point.group for point in points):
            members = [point for point in points if point.group == group]
            resources, root = members[0].resources, members[0].folder.parent
            executor = submitit.SlurmExecutor(Path(root, "slurm"), max_num_timeout=1000)
            fixed = {"nodes": resources.nodes, "ntasks_per_node": 1}
            executor.update_parameters(**{"job_name": root.name, "time": 24 * 60} | resources.slurm | fixed)
            arrays.append((executor, members))
        for executor, members in arrays:
            for point, job in zip(members, executor.submit_array([Job(point) for point in members]), strict=True):
                point.folder.mkdir(parents=True, exist_ok=True)
                (point.folder / JOB_FILE).write_text(f"{job.job_id}\n")
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Cannot submit to Slurm: {brief(error)}") from None
