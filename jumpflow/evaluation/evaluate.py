"""An evaluation from start to finish: its measures, its tables, and the record that reproduces it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from ..atomic import check_writable, write_text
from ..cache import digest
from ..checkpoints.loading import load_checkpoint
from ..config.inference import EvalConfig, Judging, SampleOptions
from ..console import print_table, progress
from ..data.scoring import ScoredRows
from ..hardware import memory_advice
from ..provenance import environment
from ..ranks import Ranks, joined
from ..records import run_folder
from ..run import Run
from ..sampling.generate import Sampling
from ..sampling.prompts import Prompt, prompts_like
from .datasets import DataSet, find_data
from .likelihood import DEFAULT_DRAWS, Likelihood, measure, measure_until
from .quality import Judge, mauve_score, quality, real_samples, require_mauve
from .tables import bound_table, quality_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """A model, its data and its ranks."""

    config: Judging
    run: Run
    sets: list[DataSet]
    ranks: Ranks

    def record(self) -> dict[str, Any]:
        """All that a result depends on, but for the data, which each set describes."""
        trained = self.run.config
        model = {
            "path": self.config.work_dir,
            "step": self.run.step,
            "weights": self.run.weights,
            "dtype": str(self.run.dtype).removeprefix("torch."),
            "source": trained.flow.source_distribution,
            "tokenizer": trained.data.tokenizer,
            "tokenizer_hash": digest(self.run.tokenizer.spec),
            "packing": trained.data.rows,
            "length": trained.model.length,
        }
        around = environment(self.run.device, self.ranks.size)
        return {"model": model, "seed": self.config.seed, "config": asdict(self.config), "environment": around}

    def sampling(self, **changes: Any) -> Sampling:
        """Samples under the config's prompt and label, or else under those of the first set's documents."""
        options = SampleOptions(
            **{field.name: getattr(self.config, field.name) for field in fields(SampleOptions)} | changes
        )
        prompts = prompts_like(self.sets[0].store, self.run._model.layout, options.num_samples)
        if options.prompt is not None:
            prompts = [Prompt(options.prompt, prompt.label) for prompt in prompts]
        prompts = [replace(prompt, label=options.label or prompt.label) for prompt in prompts]
        return Sampling(self.run._model, replace(options, num_samples=1), prompts, self.ranks)

    def judged(self, sampling: Sampling, judge: Judge) -> tuple[list[list[int]], dict[str, Any]]:
        """The samples' drawn tokens, and their quality and cost."""
        samples = []
        with progress("Sampling", len(sampling), "samples") as bar:
            for sample in sampling:
                samples.append(sample.generated)
                bar.advance()
        calls = {"network_calls": sampling.total_cost().rows / len(samples)}
        return samples, quality(samples, self.run._model, judge, self.ranks) | calls

    def real(self, sampling: Sampling, judge: Judge) -> tuple[list[list[int]], dict[str, Any]]:
        """The same for real text, from the first set, in runs as long as what is drawn."""
        length = max(int(canvas.free.sum()) for canvas in sampling.canvases)
        real = real_samples(self.sets[0].store, self.run._model, self.config.num_samples, length)
        return real, quality(real, self.run._model, judge, self.ranks)


@contextmanager
def evaluating(config: Judging) -> Iterator[Evaluation]:
    checkpoint = load_checkpoint(config.path(), config.cache_dir)
    run = Run(checkpoint, config.weights, config.device, config.dtype)
    sets = find_data(config, checkpoint)  # before the ranks join, as in training
    with joined(run.device) as ranks, memory_advice("batch_size or judge_batch_size"):
        yield Evaluation(config, run, sets, ranks)


def evaluate(config: EvalConfig) -> None:
    metrics = config.wanted
    if "mauve" in metrics:
        require_mauve()
    with evaluating(config) as job:
        # Whatever can be refused is set up before the long work starts.
        judging = (job.sampling(), Judge(config.judge, config.judge_batch_size)) if metrics - {"elbo"} else None
        for name in filter(None, (config.output, config.scores)):
            job.ranks.on_first(partial(check_writable, Path(name).expanduser()))
        result: dict[str, Any] = {"datasets": {data.name: dict(data.description) for data in job.sets}}
        if "elbo" in metrics:
            for data in job.sets:
                likelihood = _bounds(job, config, ScoredRows.of(data.store, job.run._model.layout), data.name)
                result["datasets"][data.name] |= likelihood.summary() | {"loss_by_noise": likelihood.loss_by_noise()}
            first = result["datasets"][job.sets[0].name]
            result = {name: first[name] for name in ("elbo", "flow_bound") if name in first} | result
        if config.scores:
            _write_scores(job, config, Path(config.scores).expanduser())
        if judging:
            (samples, ours), (real, theirs) = job.judged(*judging), job.real(*judging)
            result["generative"] = {"judge": config.judge, "samples": ours, "real": theirs}
            if "mauve" in metrics and job.ranks.is_first:
                ours["mauve"] = mauve_score(samples, real, job.run._model, judging[1], config.seed)
        if job.ranks.is_first:
            result |= job.record()
            for header, rows in filter(None, (bound_table(result), quality_table(result))):
                print_table(header, rows)
            _save(result, config)


def _bounds(job: Evaluation, config: EvalConfig, rows: ScoredRows, name: str) -> Likelihood:
    def turn(draws: int, number: int) -> Likelihood:
        return measure(
            job.run._model, rows, draws, config.seed, config.batch_size, job.ranks, title=f"Scoring {name}", turn=number
        )

    if not config.target_stderr:
        return turn(config.draws or DEFAULT_DRAWS, 0)
    likelihood = measure_until(config.target_stderr, turn)
    if likelihood.summary()["elbo"]["stderr"] > config.target_stderr:
        log.warning(f"{name} did not reach target_stderr in {likelihood.draws:,} passes, which is the most.")
    return likelihood


def _write_scores(job: Evaluation, config: EvalConfig, path: Path) -> None:
    """Each document is scored in rows of its own, as `Run.score` does."""
    layout = job.run._model.layout
    lines: list[str] = []
    for data in job.sets:
        rows = ScoredRows.by_document(data.store, layout, ends=layout.rows == "document")
        scores = _bounds(job, config, rows, f"the documents of {data.name}").scores()
        lines += (
            json.dumps({"data": data.name, "document": i} | asdict(score)) + "\n" for i, score in enumerate(scores)
        )
    job.ranks.on_first(lambda: write_text(path, "".join(lines)))


def _save(result: dict[str, Any], config: EvalConfig) -> None:
    text, folder = json.dumps(result, indent=2) + "\n", run_folder(config.path())
    if config.output:
        write_text(Path(config.output).expanduser(), text)
        log.info(f"Saved to {config.output}")
        return
    if folder:
        with suppress(OSError):  # a work directory may be read-only
            write_text(path := folder / f"evals/{datetime.now():%Y%m%d-%H%M%S-%f}.json", text)
            log.info(f"Saved to {path}")
            return
    log.info("Not saved, as there is no work directory to write to. Give output=FILE.json to save the results.")
