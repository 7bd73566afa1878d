"""What is measured while training: the bound, a few samples, and generative perplexity."""

import json
import logging
from pathlib import Path

from ..config.inference import SampleOptions
from ..evaluation.likelihood import AUTOREGRESSIVE, measure, summary_line
from ..evaluation.quality import Judge, quality
from ..parts.blueprint import Blueprint
from ..parts.model import Model
from ..reports.tables import name_of_bound
from ..rows.scoring import ScoredRows
from ..sampling.generate import Sample, Sampling
from ..sampling.prompts import prompts_like
from ..system.atomic import write_text
from ..system.ranks import Ranks
from ..tokens.store import Store

log = logging.getLogger(__name__)


class Validation:
    def __init__(
        self, blueprint: Blueprint, stores: dict[str, Store], folder: Path, ranks: Ranks, batch_size: int
    ) -> None:
        self.training, self.folder, self.ranks, self.batch_size = blueprint.config.training, folder, ranks, batch_size
        self.rows = {
            name: ScoredRows.of(store, blueprint.layout, self.training.eval_tokens) for name, store in stores.items()
        }
        self.judge = Judge(self.training.judge, min(4, batch_size)) if self.training.perplexity_freq else None

    def bounds(self, model: Model, step: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, rows in self.rows.items():
            likelihood = measure(model, rows, self.training.eval_draws, 0, self.batch_size, self.ranks, causal=True)
            summary = likelihood.summary()
            first = summary[likelihood.first]
            log.info(
                f"step {step:,}: {name} {summary_line(first)} ({name_of_bound(likelihood.first, first.get('steps'))})"
            )
            if AUTOREGRESSIVE in summary:
                log.info(f"step {step:,}: {name} {summary_line(summary[AUTOREGRESSIVE])} (autoregressive, exact)")
            values = {key: first[key] for key in ("nats_per_token", "stderr", "bits_per_byte")}
            values |= {bound: figures["nats_per_token"] for bound, figures in summary.items() if bound != "elbo"}
            values["bound_steps"] = first.get("steps")
            values |= {f"loss_at_noise/{noise:.2f}": loss for noise, loss in likelihood.loss_by_noise().items()}
            for prefix in self._prefixes(name):
                metrics |= {f"{prefix}/{key}": value for key, value in values.items() if value is not None}
        return metrics

    def _prefixes(self, name: str) -> list[str]:
        """`valid/...` is the first set's. With several sets, each also has `valid/NAME/...`."""
        prefixes = []
        if name == next(iter(self.rows)):
            prefixes.append("valid")
        if len(self.rows) > 1:
            prefixes.append(f"valid/{name}")
        return prefixes

    def write_samples(self, model: Model, step: int) -> None:
        if samples := self._samples(model, self.training.num_samples):
            lines = "".join(json.dumps(sample.record(), ensure_ascii=False) + "\n" for sample in samples)
            self.ranks.on_first(lambda: write_text(self.folder / f"samples/step_{step:06}.jsonl", lines))

    def generative(self, model: Model, step: int) -> dict[str, float]:
        assert self.judge is not None
        samples = self._samples(model, self.training.perplexity_samples)
        figures = quality([sample.generated for sample in samples], model, self.judge, self.ranks)
        names = ("generative_perplexity", "entropy", "repetition")
        log.info(f"step {step:,}: " + ", ".join(f"{name} {figures[name] or 0:.3f}" for name in names))
        return {f"samples/{name}": figures[name] for name in names if figures[name] is not None}

    def _samples(self, model: Model, count: int) -> list[Sample]:
        prompts = prompts_like(next(iter(self.rows.values())).store, model.layout, count)
        return list(Sampling(model, SampleOptions(num_samples=1, batch_size=self.batch_size), prompts, self.ranks))
