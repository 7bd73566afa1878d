"""What `eval` and `frontier` share: a model with its data and its ranks, and the record that reproduces a result."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..checkpoints.loading import load_checkpoint
from ..checkpoints.outputs import check_outputs, named_files
from ..config.fields import subset
from ..config.inference import MEASURES, EvalConfig, Judging, SampleOptions
from ..data.corpora import data_files
from ..parts.model import Model
from ..parts.needs import require
from ..sampling.generate import Sampling
from ..sampling.prompts import has_prompts, prompts_like
from ..system.cache import digest
from ..system.console import progress
from ..system.hardware import keep_freed_memory, memory_advice, name_of
from ..system.provenance import environment
from ..system.ranks import Ranks, joined
from .datasets import DataSet, find_data
from .metrics import Metric
from .quality import Judge, quality, real_samples
from .tasks import Task

MOST_RECORDS = 2048


@dataclass(frozen=True)
class Evaluation:
    """A model, its data and its ranks."""

    config: Judging
    model: Model
    weights_hash: str
    sets: list[DataSet]
    ranks: Ranks

    def record(self) -> dict[str, Any]:
        """All that a result depends on, but for the data, which each set describes."""
        trained = self.model.config
        model = {
            "path": self.config.work_dir,
            "step": self.model.step,
            "weights": self.model.weights,
            "weights_hash": self.weights_hash,
            "dtype": name_of(self.model.dtype),
            "flow_path": trained.flow.path,
            "source": self.model.blueprint.parts.source_name,
            "tokenizer": trained.data.structure if trained.data.has_records else trained.data.tokenizer,
            "tokenizer_hash": digest(self.model.tokenizer.spec),
            "packing": trained.data.rows,
            "prompt_format": self.model.prompt_format(self.config).style,
            "length": trained.model.length,
            "block_size": trained.flow.block_size,
            "sampling_steps": trained.flow.sampling_steps,
        }
        around = environment(self.model.device, self.ranks.size)
        return {"model": model, "seed": self.config.seed, "config": asdict(self.config), "environment": around}

    def sampling(self, **changes: Any) -> Sampling:
        """Samples under the config's prompt and label, or else under those of the first set's documents."""
        require("Judging samples by a language model", ["text"], self.model.blueprint, self.model.network)
        options = replace(subset(SampleOptions, self.config), num_samples=1, **changes)
        prompts = prompts_like(self.sets[0].store, self.config.num_samples, self.model, options)
        return Sampling(self.model, options, prompts, self.ranks)

    def task(self, metrics: Sequence[Metric], data: DataSet, every_prompt: bool) -> Task:
        options, store = subset(SampleOptions, self.config), data.store
        if every_prompt and has_prompts(store, options):
            options = replace(options, num_samples=len(store.documents))
        elif every_prompt and self.model.blueprint.structure:  # so that the held-out records' own values compare
            options = replace(options, num_samples=max(options.num_samples, min(len(store.documents), MOST_RECORDS)))
        task = Task(metrics, self.model, options, store, data.trained_on, self.ranks)
        task.warn_of_long_documents()
        return task

    def judged(self, sampling: Sampling, judge: Judge) -> tuple[list[list[int]], dict[str, Any]]:
        """The samples' drawn tokens, and their quality and cost."""
        samples = []
        with progress("Sampling", len(sampling), "samples") as bar:
            for sample in sampling:
                samples.append(sample.generated)
                bar.advance()
        calls = {"network_calls": sampling.total_cost().passes / len(samples), "sampler": sampling.sampler_name}
        return samples, quality(samples, self.model, judge, self.ranks) | calls

    def real(self, sampling: Sampling, judge: Judge) -> tuple[list[list[int]], dict[str, Any]]:
        """Real text from the first data set, in runs as long as the samples, and its quality."""
        real = real_samples(self.sets[0].store, self.model, len(sampling), sampling.most_drawn)
        return real, quality(real, self.model, judge, self.ranks)


@contextmanager
def evaluating_each(configs: Sequence[Judging], outputs: Mapping[str, str | None]) -> Iterator[list[Evaluation]]:
    """An evaluation for each config, on the same ranks. Their data is prepared before those join, as in training."""
    keep_freed_memory()
    jobs = [_alone(config, outputs) for config in configs]
    with joined(jobs[0].model.device) as ranks, memory_advice("batch_size or judge_batch_size"):
        yield [replace(job, ranks=ranks) for job in jobs]


def _alone(config: Judging, outputs: Mapping[str, str | None]) -> Evaluation:
    checkpoint = load_checkpoint(config.path(), config.cache_dir, config.block_size, config.row_length)
    reports_a_bound = isinstance(config, EvalConfig) and "elbo" in config.wanted
    dtype = config.dtype or ("float32" if reports_a_bound else None)
    model = checkpoint.ready(config.weights, config.device, dtype, config.compile, config.trust_code)
    only_samples = isinstance(config, EvalConfig) and config.wanted.isdisjoint(MEASURES)
    sets = find_data(config, checkpoint, model, needs_replies=not only_samples)
    inputs: list[Any] = [*named_files(asdict(config)), *data_files(model.config.data)]
    check_outputs(outputs, inputs + [file for data in sets for file in data.files])
    return Evaluation(config, model, checkpoint.weights_hash(config.weights), sets, Ranks())
