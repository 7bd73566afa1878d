"""The training loop."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from ..batches.examples import Examples
from ..checkpoints.history import History
from ..checkpoints.loading import load_checkpoint
from ..checkpoints.records import MEASURED_ANEW, read_metrics
from ..config.criterion import BOUND
from ..errors import StepRejected, UserError
from ..parts.model import Model
from ..system.console import progress
from ..system.hardware import resumed_precision
from ..system.ranks import Ranks
from .learner import Learner, Tally
from .logbook import MetricsLog
from .optim import rate_factor
from .plan import Plan
from .rollouts import RolloutSampler
from .saving import Saver
from .settings import earlier_step_keys
from .signals import stop_requests
from .validation import Validation
from .workdir import WorkDir

log = logging.getLogger(__name__)
SHORT_JOB = 600  # seconds
Callback = Callable[[dict[str, Any]], object]


class Training:
    def __init__(
        self, plan: Plan, folder: WorkDir, device: torch.device, ranks: Ranks, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.plan, self.config, self.folder, self.ranks = plan, plan.blueprint.config, folder, ranks
        examples = Examples(plan.data.train, plan.blueprint.layout, self.config.data, self.config.training.seed)
        precision = None
        if plan.resumed and plan.resumed.training:
            precision = resumed_precision(plan.resumed.training.get("precision"), device)
        self.learner = Learner(
            plan.blueprint, examples, plan.weights, device, ranks, precision, {"rollouts": RolloutSampler}
        )
        sequences_at_once = self.config.training.micro_batch_size or math.ceil(
            self.config.training.batch_size / ranks.size
        )
        self.validation = Validation(plan.blueprint, plan.data, folder.path, ranks, sequences_at_once)
        if self.config.training.metrics or self.config.training.sampling:
            self.validation.check_sampling(self.learner.ema_model())
        self.criterion, self.callbacks = self.config.training.criterion, callbacks
        self.step, self.history = 0, History()
        if resumed := plan.resumed:
            assert resumed.ema is not None and resumed.training is not None
            self.learner.restore(resumed.ema, resumed.training)
            self.step, self.history = resumed.step, History(**resumed.training["history"])
            if self.step and (earlier := earlier_step_keys(resumed.blueprint.config, self.config, self.step)):
                self.history.earlier_keys.append(f"{earlier} until step {self.step}")
        self.plan, self.saver = plan.without_weights(), Saver(self.learner, folder)
        self.seconds = {"training": 0.0, "between steps": 0.0}
        self.on_device: list[Tally] = []  # results of steps that the host has not waited for
        self.clock = (self.step, time.perf_counter())

    @property
    def finished(self) -> bool:
        return self.history.ends(self.step, self.config)

    def run(self, metrics: MetricsLog | None) -> int:
        """Train to the end or to a stop. Returns the number of the signal that stopped it, or 0."""
        with stop_requests(self.ranks) as stop_requested, self.saver.thread:  # an error too waits for the last save
            signalled = self._steps(metrics, stop_requested)
            self.saver.wait()
        return signalled

    def share_between_steps(self) -> float:
        """The share of this job's time that passed between steps, or 0 if the job was too short for it to matter."""
        total = sum(self.seconds.values())
        return self.seconds["between steps"] / total if total > SHORT_JOB else 0

    def _steps(self, metrics: MetricsLog | None, stop_requested: Callable[[], int]) -> int:
        training, n_iters = self.config.training, self.config.optim.n_iters
        stop_at, signalled = training.stop_at or n_iters, 0
        with progress("Training", n_iters, "steps", self.step) as bar:
            if self.config.init_from and not self.plan.resumed and training.eval_freq:
                self._conclude(self.validation.bounds(self.learner.ema_model(torch.float32), 0), metrics, save=True)
            elif self._measure_has_changed():
                self._measure_best_anew(metrics)
            while not (self.finished or signalled or self.step >= stop_at):
                began = time.perf_counter()
                self._take_step(metrics)
                signalled = stop_requested()

                line: dict[str, Any] = {}
                if self._due(self.config.logging.log_freq) or self._due(training.eval_freq):
                    line |= self._training_metrics()
                    bar.note = f"loss {line['train/loss']:.3f}  {line['train/tokens_per_second']:,.0f} tokens/s  "
                paused = time.perf_counter()
                if self._due(training.eval_freq):
                    line |= self.validation.bounds(self.learner.ema_model(torch.float32), self.step)
                if self._due(training.perplexity_freq):
                    line |= self.validation.generative(self.learner.ema_model(), self.step)
                stopping = self.finished or bool(signalled) or self.step >= stop_at
                self._conclude(line, metrics, save=stopping or self._due(training.snapshot))
                self.seconds["training"] += paused - began
                self.seconds["between steps"] += time.perf_counter() - paused
                bar.advance()
        return signalled

    def _take_step(self, metrics: MetricsLog | None) -> None:
        try:
            self.on_device.append(self.learner.step(self.step + 1))
        except StepRejected as error:
            if not self.step:
                raise
            self._save(False, metrics)
            self.saver.wait()
            raise self._saved_after(error) from None
        self.step += 1

    def _saved_after(self, error: UserError) -> UserError:
        return UserError(f"{error}\nThe run is saved at step {self.step:,}. Fix that, and give this command again.")

    def _due(self, period: int) -> bool:
        return period > 0 and (self.step % period == 0 or self.step == self.config.optim.n_iters)

    def _collect(self) -> None:
        """Wait for the steps in flight, and stop if one went wrong. Nothing is logged or saved before this."""
        if not self.on_device:
            return
        by_rank = self.ranks.gathered([tally.read() for tally in self.on_device])
        first_step = self.step - len(self.on_device) + 1
        self.on_device = []
        for step, shares in enumerate(zip(*by_rank, strict=True), first_step):
            values = _pooled(shares)
            loss, norm = values["loss"], values["grad_norm"]
            if not math.isfinite(loss + norm):
                advice = (
                    "Any checkpoints from before it are whole. Try lower learning rates."
                    if step > 1
                    else "No weight has moved yet, so look for the cause in the loss, the path or the network."
                )
                raise UserError(
                    f"Training diverged at step {step}: loss {loss:.4g}, gradient norm {norm:.4g}.\n{advice}"
                )
            self.history.unlogged.append(values)

    def _training_metrics(self) -> dict[str, float]:
        """The training metrics, as means over the steps since the last line."""
        self._collect()
        means = _pooled({name: (value, 1) for name, value in values.items()} for values in self.history.unlogged)
        self.history.unlogged = []
        since_step, since_time = self.clock
        tokens = self.config.training.batch_size * self.plan.blueprint.layout.mean_length(self.plan.data.train)
        return {f"train/{name}": mean for name, mean in means.items()} | {
            "train/lr": self.config.optim.rates()["rest"] * rate_factor(self.config.optim, self.step),
            "train/tokens": self.step * tokens,
            "train/tokens_per_second": (self.step - since_step) * tokens / (time.perf_counter() - since_time),
        }

    def _measure_has_changed(self) -> bool:
        """Whether a resume validates otherwise than the best so far was validated."""
        if not self.plan.resumed or self.history.best == math.inf or self.finished:
            return False
        before = self.plan.resumed.blueprint
        then, now = before.config.training, self.config.training
        if self.plan.blueprint.path.bound_steps and before.config.flow != self.config.flow:
            return True  # flow.sampling_steps is the one key there that may change
        is_of_an_earlier_format = "tokens" not in (self.plan.resumed.data or {})
        if is_of_an_earlier_format and self.config.model.predicts_posterior and not before.path.masks:
            return True  # its bound had no last draw, and so was unstable
        keys = ["eval_tokens", "eval_draws", "criterion"]
        if self.criterion.name != BOUND:
            keys += ["sampling", "metric_samples"]
            code = self.plan.blueprint.code
            if not all(code.get(key, own).has_files_of(own) for key, own in before.code.items()):
                return True
        return any(getattr(then, key) != getattr(now, key) for key in keys)

    def _measure_best_anew(self, metrics: MetricsLog | None) -> None:
        self.history.best = math.inf
        try:
            best = load_checkpoint(self.folder.best)
        except UserError as error:
            log.warning(f"The best so far cannot be measured anew, and is forgotten: {error}")
            return
        weights, device = best.weights("ema")[1], self.learner.device
        log.info("Validation has changed, so the best checkpoint is measured anew.")
        values = self.validation.bounds(
            Model(self.plan.blueprint, weights, device, torch.float32, packs=False), best.step
        )
        model = Model(self.plan.blueprint, weights, device, self.learner.dtype, packs=False)
        values |= self.validation.task_metrics(model, best.step)
        if self.criterion.name.startswith("samples/") and self.config.training.perplexity_freq:
            values |= self.validation.generative(model, best.step)
        logged = next((line for line in read_metrics(self.folder.path) if line["step"] == best.step), {})
        cost = self.ranks.gathered(self.criterion.cost(logged | values))[0]
        self.history.best = math.inf if cost is None else cost
        if metrics:
            metrics.revise(best.step, values | {MEASURED_ANEW: self.step})
        self._save(False, metrics)  # so that the checkpoint's config is the one that the metrics now follow

    def _conclude(self, line: dict[str, Any], metrics: MetricsLog | None, save: bool) -> None:
        """Write the step's line, and then its checkpoint: a resume drops the lines past the checkpoint."""
        validated = BOUND in line
        error = self._add_task_metrics(line) if validated else None
        is_best = self._is_new_best(line)
        if line and metrics:
            metrics.write({"step": self.step} | line)
        if line and self.callbacks:
            error = self._call_back({"step": self.step} | line) or error
        if save or is_best or error or self.finished:
            self._save(is_best, metrics)
        if error:
            self.saver.wait()
            raise error
        if validated:  # last, since they are slow and can be done without
            self.validation.write_samples(self.learner.ema_model(), self.step)
        if line:  # throughput leaves out the time spent validating
            self.saver.check()
            self.clock = (self.step, time.perf_counter())

    def _add_task_metrics(self, line: dict[str, Any]) -> BaseException | None:
        """Returns what went wrong, which is raised once the step is saved."""
        name = self.criterion.name
        try:
            if self.validation.metrics:
                line |= self.validation.task_metrics(self.learner.ema_model(), self.step)
            if name not in line and self.step and not name.startswith("samples/"):
                raise UserError(f"training.best={name} is not among the logged metrics: {', '.join(line)}.")
        except UserError as error:
            return self._saved_after(error)
        return None

    def _is_new_best(self, line: dict[str, Any]) -> bool:
        cost = self.criterion.cost(line)
        if cost is None:
            return False
        self.history.validations_since_best += 1
        if cost < self.history.best:
            self.history.best, self.history.validations_since_best = cost, 0
        return self.history.validations_since_best == 0

    def _call_back(self, line: dict[str, Any]) -> BaseException | None:
        """What a callback raised, if any did. The other ranks learn of it, since all must save."""
        self.saver.wait()  # a callback may open the checkpoint
        error = None
        try:
            for callback in self.callbacks if self.ranks.is_first else ():
                callback(dict(line))
        except BaseException as raised:
            error = raised
        if self.ranks.gathered(error is not None)[0]:
            return error or UserError("A callback failed on the first rank.")
        return None

    def _save(self, is_best: bool, metrics: MetricsLog | None) -> None:
        self._collect()
        if metrics:
            metrics.sync()
        self.saver.save(self.step, self.plan.data.fingerprints, asdict(self.history), is_best)


def _pooled(shares: Iterable[Mapping[str, tuple[float, float]]]) -> dict[str, float]:
    """Σ total / Σ count, for each name that any share has."""
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for share in shares:
        for name, (total, count) in share.items():
            totals[name] += total
            counts[name] += count
    return {name: total / (counts[name] or 1) for name, total in totals.items()}
