"""What the training loop remembers across a resume, and when a run is over."""

import math
from dataclasses import dataclass, field

from ..config.train import TrainConfig
from .format import Checkpoint


@dataclass
class History:
    best: float = math.inf
    """The lowest cost so far, by the `Criterion`."""
    validations_since_best: int = 0
    unlogged: list[dict[str, float]] = field(default_factory=list)
    """The loss, the gradient's norm and the objective's metrics, at each step since the last line of metrics."""
    earlier_keys: list[str] = field(default_factory=list)
    """For each resume that changed how steps are taken: its step, and what those keys had been until then."""

    def ends(self, step: int, config: TrainConfig) -> bool:
        out_of_patience = self.validations_since_best >= (config.training.patience or math.inf)
        return step >= config.optim.n_iters or out_of_patience


def is_finished(checkpoint: Checkpoint, config: TrainConfig) -> bool:
    """Whether a resume from it, with this config, would take no step."""
    if not checkpoint.training:
        return False
    return History(**checkpoint.training["history"]).ends(checkpoint.step, config)
