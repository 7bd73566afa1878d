"""Where a run's numbers go: `metrics.jsonl`, always, and wandb if it is on."""

import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..checkpoints.records import read_metrics
from ..config.train import TrainConfig
from ..errors import brief
from ..system.atomic import append_text, sync, write_text

log = logging.getLogger(__name__)


class MetricsLog:
    def __init__(self, folder: Path, config: TrainConfig, resumed_step: int | None) -> None:
        """Lines past the checkpoint are dropped, since those steps will be taken again."""
        self.file = folder / "metrics.jsonl"
        kept = [line for line in read_metrics(folder) if resumed_step is not None and line["step"] <= resumed_step]
        write_text(self.file, "".join(json.dumps(line) + "\n" for line in kept))
        self.wandb: Any = None
        if config.logging.enable_wandb:
            with self._optional():
                self.wandb = _start_wandb(folder, config)

    def write(self, line: dict[str, Any]) -> None:
        append_text(self.file, json.dumps(line) + "\n")
        if self.wandb:
            with self._optional():
                self.wandb.log(line)

    def revise(self, step: int, values: dict[str, Any]) -> None:
        """Replace values in the line of an earlier step."""
        lines = [line | values if line["step"] == step else line for line in read_metrics(self.file.parent)]
        write_text(self.file, "".join(json.dumps(line) + "\n" for line in lines))

    def sync(self) -> None:
        sync(self.file)

    def __enter__(self) -> "MetricsLog":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if self.wandb:
            with self._optional():
                self.wandb.finish(exit_code=int(error_type is not None))

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever befalls wandb, training goes on
            log.warning(f"wandb failed, and is off for the rest of this job: {brief(error)}")
            self.wandb = None


def _start_wandb(folder: Path, config: TrainConfig) -> Any:
    import wandb

    if not (saved := folder / "wandb/id").exists():
        write_text(saved, secrets.token_hex(6))
    run = wandb.init(
        id=saved.read_text(),
        resume="allow",
        dir=folder,
        name=folder.resolve().name,
        entity=config.logging.entity,
        project=config.logging.project,
        group=config.logging.group,
        config=asdict(config),
    )
    # Our step is the x axis. wandb's own may only rise, so it would drop the steps that a resume takes again.
    run.define_metric("*", step_metric="step")
    return run
