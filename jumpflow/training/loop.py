"""The training loop."""

import logging
import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ..checkpoints.format import Checkpoint
from ..config.train import TrainConfig
from ..errors import UserError
from ..rows.examples import Examples
from ..system.console import progress
from ..system.ranks import Ranks
from .learner import Learner
from .metrics import MetricsLog
from .optim import rate_factor
from .plan import Plan
from .signals import stop_requests
from .validation import Validation
from .workdir import WorkDir

log = logging.getLogger(__name__)


@dataclass
class History:
    """What the loop remembers across a resume."""

    best: float = math.inf
    validations_since_best: int = 0
    unlogged: list[list[float]] = field(default_factory=list)
    """The loss and the gradient's norm at each step since the last line of metrics."""

    def ends(self, step: int, config: TrainConfig) -> bool:
        return step >= config.optim.n_iters or self.validations_since_best >= (config.training.patience or math.inf)


class Training:
    def __init__(self, plan: Plan, folder: WorkDir, device: torch.device, ranks: Ranks) -> None:
        self.plan, self.config, self.folder, self.ranks = plan, plan.blueprint.config, folder, ranks
        examples = Examples(plan.data.train, plan.blueprint.layout, self.config.data, self.config.training.seed)
        self.learner = Learner(plan.blueprint, examples, plan.weights, device, ranks)
        rows_at_once = self.config.training.micro_batch_size or math.ceil(self.config.training.batch_size / ranks.size)
        self.validation = Validation(plan.blueprint, plan.data.valid, folder.path, ranks, rows_at_once)
        self.step, self.history = 0, History()
        if resumed := plan.resumed:
            assert resumed.ema is not None and resumed.training is not None
            self.learner.restore(resumed.ema, resumed.training)
            self.step, self.history = resumed.step, History(**resumed.training["history"])
        self.on_device: list[torch.Tensor] = []  # results of steps that the host has not waited for
        self.clock = (self.step, time.perf_counter())

    @property
    def finished(self) -> bool:
        return self.history.ends(self.step, self.config)

    def run(self, metrics: MetricsLog | None) -> int:
        """Train to the end or to a stop. Returns the number of the signal that stopped it, or 0."""
        training, n_iters = self.config.training, self.config.optim.n_iters
        stop_at, signalled = training.stop_at or n_iters, 0
        with stop_requests(self.ranks) as stop_requested, progress("Training", n_iters, "steps", self.step) as bar:
            if self.config.init_from and not self.plan.resumed and training.eval_freq:
                self._conclude(self._validate(), metrics, save=True)
            while not (self.finished or signalled or self.step >= stop_at):
                self.step += 1
                self.on_device.append(self.learner.step(self.step))
                signalled = stop_requested()

                line: dict[str, Any] = {}
                if any(map(self._due, (self.config.logging.log_freq, training.eval_freq))):
                    line |= self._training_metrics()
                    bar.note = f"loss {line['train/loss']:.3f}  {line['train/tokens_per_second']:,.0f} tokens/s  "
                if self._due(training.eval_freq):
                    line |= self._validate()
                if self._due(training.perplexity_freq):
                    line |= self.validation.generative(self.learner.ema_model(), self.step)
                stopping = self.finished or bool(signalled) or self.step >= stop_at
                self._conclude(line, metrics, save=stopping or self._due(training.snapshot))
                bar.advance()
        return signalled

    def _due(self, period: int) -> bool:
        return period > 0 and (self.step % period == 0 or self.step == self.config.optim.n_iters)

    def _collect(self) -> None:
        """Wait for the steps in flight, and stop if one went wrong. Nothing is logged or saved before this."""
        if self.on_device:
            results = self.ranks.summed(torch.stack(self.on_device)).tolist()
            for step, (loss, norm) in enumerate(results, self.step - len(results) + 1):
                if not math.isfinite(loss + norm):
                    raise UserError(
                        f"Training diverged at step {step}: loss {loss:.4g}, gradient norm {norm:.4g}.\n"
                        "The checkpoints from before it are whole. Resume with lower learning rates."
                    )
            self.history.unlogged += results
            self.on_device = []

    def _training_metrics(self) -> dict[str, float]:
        """Means over the steps since the last line."""
        self._collect()
        loss, norm = torch.tensor(self.history.unlogged, dtype=torch.float64).mean(0).tolist()
        self.history.unlogged = []
        (since, then), now = self.clock, time.perf_counter()
        tokens = self.config.training.batch_size * self.config.model.length
        return {
            "train/loss": loss,
            "train/grad_norm": norm,
            "train/lr": self.config.optim.rates()["rest"] * rate_factor(self.config.optim, self.step),
            "train/tokens": self.step * tokens,
            "train/tokens_per_second": (self.step - since) * tokens / (now - then),
        }

    def _validate(self) -> dict[str, float]:
        line = self.validation.bounds(self.learner.ema_model(), self.step)
        self.history.validations_since_best += 1
        if line["valid/nats_per_token"] < self.history.best:
            self.history.best, self.history.validations_since_best = line["valid/nats_per_token"], 0
        return line

    def _conclude(self, line: dict[str, Any], metrics: MetricsLog | None, save: bool) -> None:
        """Write the step's line, and then its checkpoint: a resume drops the lines past the checkpoint."""
        if line and metrics:
            metrics.write({"step": self.step} | line)
        best = "valid/nats_per_token" in line and self.history.validations_since_best == 0
        if save or best:
            self._collect()
            model, ema, rest = self.learner.state()
            if not all(weights.isfinite().all() for weights in model.values()):
                raise UserError(
                    f"Training diverged at step {self.step}: the weights are not finite, and were not saved."
                )
            rest["history"] = asdict(self.history)
            checkpoint = Checkpoint(self.plan.blueprint, self.step, model, ema, self.plan.data.fingerprints, rest)
            if metrics:
                metrics.sync()
            self.ranks.on_first(lambda: self.folder.save(checkpoint, best, self.config.training.keep_checkpoints))
        if "valid/nats_per_token" in line:  # last, since they are slow and can be done without
            self.validation.write_samples(self.learner.ema_model(), self.step)
        if line:  # throughput leaves out the time spent validating
            self.clock = (self.step, time.perf_counter())
