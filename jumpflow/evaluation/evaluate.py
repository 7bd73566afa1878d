"""An evaluation from start to finish: its measures, its tables, and its file."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from ..batches.layout import Layout
from ..batches.scoring import ScoredSequences
from ..checkpoints.outputs import named_files
from ..checkpoints.records import run_folder
from ..config.fields import subset
from ..config.inference import EvalConfig, SampleOptions
from ..config.parts import is_users
from ..errors import UserError, extra
from ..parts.code import Code
from ..reports.results import bounds_in, result_tables
from ..system.atomic import write_text
from ..system.cache import digest, file_hash
from ..system.console import print_table
from ..tokens.record_store import RecordStore
from .job import Evaluation, evaluating_each
from .likelihood import DEFAULT_DRAWS, Likelihood, measure, measure_until, require_bounds
from .metrics import Metric, distinct
from .quality import Judge, mauve_score
from .tasks import Outcome

log = logging.getLogger(__name__)


def evaluate(config: EvalConfig, every_prompt: bool = True) -> None:
    """Without `every_prompt`, a task has `config.num_samples` of its prompts."""
    metrics = config.wanted
    if "mauve" in metrics:
        extra("mauve", "mauve")
    task_metrics = distinct([_metric(name) for name in config.task_metrics])
    with evaluating_each([config], {"output": config.output, "scores": config.scores}) as (job,):
        # Whatever can be rejected is set up before the long work starts.
        if config.scores and "elbo" in metrics:
            require_bounds(job.model)
        if "elbo" in metrics and not job.model.path.bounds:
            log.warning(f"This model has no bound, so its loss is reported. {job.model.path.why_no_bounds}".strip())
        if config.steps and metrics == {"elbo"} and not job.model.path.bound_steps:
            raise UserError("steps would have no effect. Add generative to metrics, as in metrics=[elbo,generative].")
        if metrics == {"elbo"} and (config.conditions or config.predictor):
            raise UserError("conditions and predictor act on samples. The bound takes the data's own conditions.")
        is_for_chat = config.chat or config.system is not None or config.template_options
        if metrics == {"elbo"} and is_for_chat and not any(data.store.summary["chat"] for data in job.sets):
            raise UserError("The chat template needs prompts, and the data has none. Set prompt_column.")
        if config.chat is False and any(data.store.summary["chat"] for data in job.sets):
            raise UserError("A conversation always goes through the chat template. Leave out chat=false.")
        tasks = {data.name: job.task(task_metrics, data, every_prompt) for data in job.sets if task_metrics}
        is_judged = metrics & {"generative", "mauve"}
        judging = (job.sampling(), Judge(config.judge, config.judge_batch_size)) if is_judged else None
        result: dict[str, Any] = {"datasets": {data.name: dict(data.description) for data in job.sets}}
        if "elbo" in metrics:
            for data in job.sets:
                if data.store.summary["prompted"] and job.model.layout.rows != "document":
                    log.info(
                        "This model was not trained on whole responses, so the token that ends each is not scored."
                    )
                likelihood = _bounds(job, config, ScoredSequences.of(data.store, _layout(job, config)), data.name)
                result["datasets"][data.name] |= likelihood.summary() | {"loss_by_noise": likelihood.loss_by_noise()}
            first = result["datasets"][job.sets[0].name]
            result = dict(bounds_in(first)) | result
        outcomes = {name: task.run(f"Sampling for {name}") for name, task in tasks.items()}
        for name, outcome in outcomes.items():
            sampling = tasks[name].sampling
            task: dict[str, Any] = {"metrics": list(outcome.verdicts), "samples": len(outcome.samples)}
            task |= {"sampler": sampling.sampler_name, "cut_off": sampling.cut_off if sampling.ends else 0}
            task["code"] = {metric.name: digest(metric.files, _sampling_code(config)) for metric in task_metrics}
            result["datasets"][name] |= outcome.summary() | {"task": task}
            result = outcome.summary() | result  # the first set's stay
        if config.scores:
            _write_scores(job, config, outcomes, Path(config.scores).expanduser())
        if judging:
            (samples, ours), (real, theirs) = job.judged(*judging), job.real(*judging)
            result["generative"] = {"judge": config.judge, "samples": ours, "real": theirs}
            if "mauve" in metrics and job.ranks.is_first:
                ours["mauve"] = mauve_score(samples, real, job.model, judging[1], config.seed)
        if job.ranks.is_first:
            result |= job.record()
            for header, rows in result_tables(result):
                print_table(header, rows)
            _save(result, config)


def _metric(name: str) -> Metric:
    return Metric("metrics", name, Code.named("metrics", name) if is_users(name) else None)


def _sampling_code(config: EvalConfig) -> list[str]:
    """Hashes of the user's files that say how samples are drawn."""
    return [file_hash(Path(name).expanduser()) for name in named_files(asdict(subset(SampleOptions, config)))]


def _layout(job: Evaluation, config: EvalConfig) -> Layout:
    if config.score_frame is None:
        return job.model.layout
    if job.model.layout.rows != "wrapped":
        raise UserError("score_frame has no effect unless the model's sequences are wrapped.")
    return replace(job.model.layout, score_frame=config.score_frame)


def _bounds(
    job: Evaluation, config: EvalConfig, sequences: ScoredSequences, name: str, each_alone: bool = False
) -> Likelihood:
    def turn(draws: int, number: int) -> Likelihood:
        return measure(
            job.model,
            sequences,
            draws,
            config.seed,
            config.batch_size,
            job.ranks,
            title=f"Scoring {name}",
            turn=number,
            each_alone=each_alone,
            steps=config.steps,
            causal=not each_alone and not number,
        )

    if not config.target_stderr:
        return turn(config.draws or DEFAULT_DRAWS, 0)
    likelihood = measure_until(config.target_stderr, turn)
    if likelihood.stderr > config.target_stderr:
        log.warning(f"{name} did not reach target_stderr in {likelihood.draws:,} passes, which is the most.")
    return likelihood


def _write_scores(job: Evaluation, config: EvalConfig, outcomes: dict[str, Outcome], path: Path) -> None:
    """A line for each sample, with the bound of the document that it answers; then one for each other document.

    A document is scored in sequences of its own, as `Run.score` does.
    """
    layout = _layout(job, config)
    lines: list[str] = []
    for data in job.sets:
        bounds: dict[Any, dict[str, Any]] = {}
        if "elbo" in config.wanted:
            sequences = ScoredSequences.by_document(data.store, layout, ends=layout.rows == "document")
            scores = _bounds(job, config, sequences, f"the documents of {data.name}", each_alone=True).scores()
            bounds = {number: asdict(score) for number, score in enumerate(scores)}
        records = list(outcomes[data.name].records()) if outcomes else []
        answered = {record.get("document") for record in records}
        records += [{"document": number} for number in bounds if number not in answered]
        records = [record | bounds.get(record.get("document"), {}) for record in records]
        if isinstance(data.store, RecordStore):
            records = _numbered_as_in_the_file(records, data.store)
        lines += [json.dumps({"data": data.name} | record) + "\n" for record in records]
    job.ranks.on_first(lambda: write_text(path, "".join(lines)))


def _numbered_as_in_the_file(records: list[dict[str, Any]], store: RecordStore) -> list[dict[str, Any]]:
    """A record that the model cannot encode is the greatest outlier of all. It has no `nats`, and says why."""
    numbers = store.documents["record"]
    records = [each | {"document": int(numbers[each["document"]])} if "document" in each else each for each in records]
    left_out = store.summary["left_out"].items()
    records += [{"document": int(number), "nats": None, "impossible": why} for number, why in left_out]
    return sorted(records, key=lambda record: record.get("document", -1))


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
