"""Saving a run while it goes on. The first rank copies the state to its memory, and a thread writes that copy."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..checkpoints.format import Checkpoint
from ..errors import UserError
from ..system.hardware import memory_limit
from .learner import Learner
from .workdir import WorkDir

BYTES_PER_PARAMETER = 16  # the weight, its EMA and two moments


class Saver:
    """Every rank must make each call. What goes wrong on the first is raised on all."""

    def __init__(self, learner: Learner, folder: WorkDir) -> None:
        self.learner, self.folder, self.ranks = learner, folder, learner.ranks
        self.thread = ThreadPoolExecutor(1)
        size = BYTES_PER_PARAMETER * sum(each.numel() for each in learner.parameters.values())
        self.in_background = learner.device.type != "cpu" or size < memory_limit() / 4
        """On a CPU the copy would lie beside the original. A large state is written from where it is."""
        self.writing: Future[None] | None = None
        self.frozen_file: str | None = None
        """It is kept if the frozen weights cannot change, so that they are gathered and hashed only once."""

    def save(self, step: int, data: dict[str, list[str]], history: dict[str, Any], is_best: bool) -> None:
        """A run's first save is waited for: a folder with later metrics and no checkpoint would look damaged."""
        self.wait()
        needs_frozen = self.ranks.on_first(self._lacks_frozen_file)
        checkpoint = self.learner.checkpoint(step, data, history, needs_frozen, self.in_background)

        def start() -> bool:
            assert checkpoint.model is not None
            if not all(checkpoint.model[name].isfinite().all() for name in self.learner.parameters):
                raise UserError(f"Training diverged at step {step}: the weights are not finite, and were not saved.")
            must_wait = not (self.in_background and self.folder.latest.exists())
            self.writing = self.thread.submit(self._write, checkpoint, is_best, needs_frozen)
            return must_wait

        if self.ranks.on_first(start):
            self.wait()

    def _lacks_frozen_file(self) -> bool:
        return not (self.frozen_file and (self.folder.checkpoints / self.frozen_file).exists())

    def _write(self, checkpoint: Checkpoint, is_best: bool, has_frozen: bool) -> None:
        contents = checkpoint.contents() | ({} if has_frozen else {"frozen": self.frozen_file})
        self.folder.save(contents, checkpoint.frozen, is_best, self.learner.config.training.keep_checkpoints)
        self.frozen_file = contents["frozen"] if self.learner.frozen_is_fixed else None

    def wait(self) -> None:
        """Wait until the last save is on the disk."""
        self.ranks.on_first(self._finish)

    def check(self) -> None:
        """Raise the error of a save that has failed meanwhile."""
        self.ranks.on_first(lambda: self._finish() if self.writing and self.writing.done() else None)

    def _finish(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()
