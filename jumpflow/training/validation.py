"""What is measured while training: the bound, task metrics, a few samples, and generative perplexity."""

import importlib.util
import json
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..batches.scoring import ScoredSequences
from ..config.criterion import BOUND, is_of_a_metric
from ..config.fields import build
from ..config.inference import SampleOptions
from ..config.parts import SCHEDULES, is_users
from ..errors import UserError, blamed
from ..evaluation.likelihood import AUTOREGRESSIVE, distinct_bounds, measure, summary_line
from ..evaluation.metrics import Metric, distinct
from ..evaluation.quality import Judge, quality
from ..evaluation.tasks import Task
from ..parts.blueprint import Blueprint
from ..parts.code import Given
from ..parts.model import Model
from ..parts.resolver import resolve
from ..parts.selection import METRICS, SAMPLER, Selection
from ..reports.results import LOSSES, formatted, metric_values, name_of_bound
from ..sampling.choice import built_in_samplers
from ..sampling.generate import Sampling
from ..sampling.prompts import has_prompts, prompts_like
from ..structures.pictures import picture
from ..system.atomic import write_bytes, write_text
from ..system.ranks import Ranks
from ..tokens.prepare import Prepared
from ..tokens.record_store import RecordStore

log = logging.getLogger(__name__)
QUALITIES = ("generative_perplexity", "entropy", "repetition")


class Validation:
    def __init__(self, blueprint: Blueprint, data: Prepared, folder: Path, ranks: Ranks, batch_size: int) -> None:
        self.training, self.folder, self.ranks, self.batch_size = blueprint.config.training, folder, ranks, batch_size
        stores, self.trained_on = data.valid, data.train
        unanswered = sum(store.summary.get("unanswered", 0) == len(store.documents) for store in stores.values())
        if unanswered and self.training.eval_freq:
            raise UserError("The validation data has prompts alone, and so no bound. Set training.eval_freq=0.")
        self.sequences = {
            name: ScoredSequences.of(store, blueprint.layout, self.training.eval_tokens)
            for name, store in stores.items()
        }
        self.judge = Judge(self.training.judge, min(4, batch_size)) if self.training.perplexity_freq else None
        self.options = sample_options(blueprint.parts, batch_size)
        self.metrics = distinct(Metric.all_of(METRICS, blueprint.parts))
        self._check_best(blueprint)

    def _check_best(self, blueprint: Blueprint) -> None:
        """Check the criterion before anything is logged. The values of objectives and metrics are not known yet."""
        name = self.training.criterion.name
        measured = list(distinct_bounds(blueprint.path) or LOSSES)
        if blueprint.config.flow.ar_weight:
            measured.append(AUTOREGRESSIVE)
        of_bounds = {"nats_per_token", "bits_per_byte", "stderr", *measured} - {"elbo"}  # that is nats_per_token
        known = [f"{prefix}/{key}" for data in self.sequences for prefix in self._prefixes(data) for key in of_bounds]
        known += [f"samples/{key}" for key in QUALITIES if self.judge]
        is_open = name.startswith("train/") or "/loss_at_noise/" in name or is_of_a_metric(name, self.training.metrics)
        if name not in known and not is_open and name != BOUND:
            examples = ", ".join([BOUND, *(f"valid/{metric.name}" for metric in self.metrics)])
            raise UserError(
                f"training.best={name} is no metric that this run logs, such as {examples}. "
                "A task's metric needs training.metrics, and those under samples/ need training.perplexity_freq."
            )

    def check_sampling(self, model: Model) -> None:
        """What cannot be sampled or scored is rejected before the first step."""
        self._sampling(model, 1)
        for task in self._tasks(model).values():
            task.warn_of_long_documents()

    def _tasks(self, model: Model) -> dict[str, Task]:
        tasks = {}
        for name, sequences in self.sequences.items() if self.metrics else ():
            count = self.training.metric_samples
            if has_prompts(sequences.store, self.options):
                count = min(count, len(sequences.store.documents))
            options = replace(self.options, num_samples=count)
            tasks[name] = Task(self.metrics, model, options, sequences.store, self.trained_on, self.ranks)
        return tasks

    def task_metrics(self, model: Model, step: int) -> dict[str, float]:
        line = {}
        for name, task in self._tasks(model).items():
            summaries = task.run().summary().items()
            for key, value, error in (each for summary in summaries for each in metric_values(*summary)):
                log.info(f"step {step:,}: {name} {key} {formatted(value, 4, error)}")
                for prefix in self._prefixes(name):
                    line[f"{prefix}/{key}"] = value
                    if error is not None:
                        line[f"{prefix}/{key}_stderr"] = error
        return line

    def bounds(self, model: Model, step: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, sequences in self.sequences.items():
            likelihood = measure(
                model, sequences, self.training.eval_draws, 0, self.batch_size, self.ranks, causal=True
            )
            summary = likelihood.summary()
            first = summary[likelihood.first]
            log.info(f"step {step:,}: {name} {summary_line(first)} ({name_of_bound(likelihood.first, first)})")
            guessing = math.log(model.tokenizer.vocab_size)
            if step and model.path.masks and first["nats_per_token"] > 2 * guessing:
                log.warning(f"Blind guesses would score {guessing:.1f}. Check the loss's sign and the learning rates.")
            if AUTOREGRESSIVE in summary:
                log.info(f"step {step:,}: {name} {summary_line(summary[AUTOREGRESSIVE])} (autoregressive, exact)")
            values = {key: first[key] for key in ("nats_per_token", "stderr", "bits_per_byte")}
            values |= {bound: measured["nats_per_token"] for bound, measured in summary.items() if bound != "elbo"}
            values["bound_steps"] = first.get("steps")
            if likelihood.network:
                values[f"network/{likelihood.network}"] = first["nats_per_token"]
            values |= {f"loss_at_noise/{noise:.2f}": loss for noise, loss in likelihood.loss_by_noise().items()}
            for prefix in self._prefixes(name):
                metrics |= {f"{prefix}/{key}": value for key, value in values.items() if value is not None}
        return metrics

    def _prefixes(self, name: str) -> list[str]:
        """`valid/...` is the first set's. With several sets, each also has `valid/NAME/...`."""
        prefixes = []
        if name == next(iter(self.sequences)):
            prefixes.append("valid")
        if len(self.sequences) > 1:
            prefixes.append(f"valid/{name}")
        return prefixes

    def write_samples(self, model: Model, step: int) -> None:
        if samples := list(self._sampling(model, self.training.num_samples)):
            lines = "".join(json.dumps(sample.record(), ensure_ascii=False) + "\n" for sample in samples)
            self.ranks.on_first(lambda: write_text(self.folder / f"samples/step_{step:06}.jsonl", lines))
            self.ranks.on_first(lambda: self._draw(model, [sample.value for sample in samples], step))

    def _draw(self, model: Model, records: list[Any], step: int) -> None:
        """The report shows this picture, and so need not run a structure's code."""
        structure, store = model.blueprint.structure, self.trained_on[0]
        if not (structure and isinstance(store, RecordStore) and importlib.util.find_spec("matplotlib")):
            return
        if drawn := picture(structure, records, store.records(structure, most=len(records) * 4)):
            write_bytes(self.folder / f"samples/step_{step:06}.png", drawn)

    def generative(self, model: Model, step: int) -> dict[str, float]:
        assert self.judge is not None
        samples = self._sampling(model, self.training.perplexity_samples)
        measured = quality([sample.generated for sample in samples], model, self.judge, self.ranks)
        log.info(f"step {step:,}: " + ", ".join(f"{name} {measured[name] or 0:.3f}" for name in QUALITIES))
        return {f"samples/{name}": measured[name] for name in QUALITIES if measured[name] is not None}

    def _sampling(self, model: Model, count: int) -> Sampling:
        prompts = prompts_like(next(iter(self.sequences.values())).store, count, model, self.options)
        return Sampling(model, self.options, prompts, self.ranks)


def sample_options(selection: Selection, batch_size: int) -> SampleOptions:
    """A user's sampler is the run's stored copy. They name no other code: a resume would run it without consent."""
    keys = selection.config.training.sampling
    if "num_samples" in keys:
        raise UserError("training.sampling takes no num_samples. Set training.metric_samples or training.num_samples.")
    with blamed("In training.sampling"):
        options = build(SampleOptions, {"num_samples": 1, "batch_size": batch_size} | keys)
    if options.reward:
        raise UserError("training.sampling takes no reward. To learn from one, use experiment=rl.")
    if options.predictor:
        raise UserError("training.sampling takes no predictor. Use it when you sample or evaluate.")
    if options.scheduler_type not in (None, *SCHEDULES):
        raise UserError(f"training.sampling takes only built-in schedules: {', '.join(SCHEDULES)}.")
    if options.sampler is None or options.sampler in built_in_samplers():
        return options
    if not is_users(options.sampler):
        raise UserError(f"{SAMPLER} must be FILE.py:NAME, or one of {', '.join(built_in_samplers())}.")
    sampler = resolve(SAMPLER, options.sampler, {}, selection.code.get(SAMPLER))
    return replace(options, sampler=Given(sampler, options.sampler))
