"""The frontier: generative perplexity against entropy and against cost, over samplers, steps and temperatures."""

import io
import json
import logging
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..config.fields import listed
from ..config.inference import SAMPLER_KEYS, FrontierConfig
from ..errors import UserError
from ..reports.results import QUALITY_HEADER, quality_cells
from ..sampling.choice import takes
from ..system.atomic import write_bytes, write_text
from ..system.cache import digest
from ..system.console import print_table
from ..system.logs import printable
from .job import Evaluation, evaluating_each
from .quality import Judge

log = logging.getLogger(__name__)


def _points(config: FrontierConfig) -> list[dict[str, Any]]:
    """Each sampler gets the keys that it can use. One that takes no steps has a single point for each temperature."""
    samplers = listed(config.sampler)
    stated = [key for key in SAMPLER_KEYS if key != "steps" and getattr(config, key) is not None]
    if idle := [key for key in stated if not any(takes(sampler, key) for sampler in samplers)]:
        raise UserError(f"None of these samplers has any use for {', '.join(idle)}.")
    return [
        {"sampler": sampler, "steps": steps, "temperature": temperature}
        | {key: None for key in stated if not takes(sampler, key)}
        for sampler in samplers
        for steps, temperature in product(
            listed(config.steps) if takes(sampler, "steps") else [None], listed(config.temperature)
        )
    ]


def frontier(config: FrontierConfig) -> None:
    points, output = _points(config), Path(config.output).expanduser()
    points_file = output.with_suffix(".points.json")
    locations = list(dict.fromkeys(listed(config.work_dir)))
    outputs = {"output": config.output, "output's .points.json": str(points_file)}
    names = [Path(location).name for location in locations]
    names = names if len(set(names)) == len(names) else locations

    with evaluating_each([replace(config, work_dir=location) for location in locations], outputs) as jobs:
        samplings = [[job.sampling(**point) for point in points] for job in jobs]  # every rejection comes first
        judge, results = Judge(config.judge, config.judge_batch_size), []
        for name, job, own in zip(names, jobs, samplings, strict=True):
            for point, sampling in zip(points, own, strict=True):
                results.append({"run": name} | point | job.judged(sampling, judge)[1])
        first = jobs[0]
        real = first.real(samplings[0][0], judge)[1]
        if not first.ranks.is_first:
            return
        notes = _notes(jobs)
        for note in notes:
            log.warning(note)
        _print(results, real, config.judge, with_runs=len(jobs) > 1)
        record = {"points": results, "real": real, "data": first.sets[0].description} | first.record()
        record |= {
            "models": {name: job.record()["model"] for name, job in zip(names, jobs, strict=True)},
            "notes": notes,
        }
        write_text(points_file, json.dumps(record, indent=2) + "\n")
        _plot(results, real, config.judge, notes).savefig(picture := io.BytesIO(), format=output.suffix[1:], dpi=110)
        write_bytes(output, picture.getvalue())


def _notes(jobs: list[Evaluation]) -> list[str]:
    notes = []
    if len({digest(job.model.tokenizer.spec) for job in jobs}) > 1:
        notes.append("The runs differ in their tokenizer, so their entropies cannot be compared.")
    elif len({job.sets[0].description["tokens_sha256"] for job in jobs}) > 1:
        notes.append("The runs differ in their data. The real text is that of the first.")
    if len({job.config.length or job.config.max_new_tokens or job.model.layout.width for job in jobs}) > 1:
        notes.append("The runs' samples differ in length, which entropy depends on. Set length.")
    return notes


def _print(results: list[dict[str, Any]], real: dict[str, Any], judge: str, with_runs: bool) -> None:
    header = ["run", "sampler", "steps", "temperature", f"generative perplexity ({judge})", *QUALITY_HEADER]
    rows = [
        [r["run"], r["sampler"], str(r["steps"] or "–"), f"{r['temperature']:g}", *quality_cells(r)] for r in results
    ]
    rows.append(["", "real text", "", "", *quality_cells(real)])
    first_column = 0 if with_runs else 1
    print_table(header[first_column:], [row[first_column:] for row in rows])


def _plot(results: list[dict[str, Any]], real: dict[str, Any], judge: str, notes: list[str]) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_entropy, by_calls = figure.subplots(1, 2, sharey=True)
    families = list(dict.fromkeys((result["run"], result["sampler"]) for result in results))
    with_runs = len({run for run, _ in families}) > 1
    for axes, x, fixed in ((by_entropy, "entropy", "steps"), (by_calls, "network_calls", "temperature")):
        values = list(dict.fromkeys(result[fixed] for result in results))
        for (run, sampler), value in product(families, values):
            if line := [r for r in results if (r["run"], r["sampler"], r[fixed]) == (run, sampler, value)]:
                label = Path(sampler).name.removesuffix(".yaml") + ("" if value is None else f", {fixed} {value:g}")
                axes.plot(
                    [r[x] for r in line],
                    [r["generative_perplexity"] for r in line],
                    color=f"C{families.index((run, sampler))}",
                    marker="os^Dv<>"[values.index(value) % 7],
                    label=printable(f"run {run}: {label}" if with_runs else label),
                )
        axes.grid(alpha=0.25, which="both")
    if notes:
        figure.supxlabel(" ".join(notes), fontsize=8)
    by_entropy.plot(real["entropy"], real["generative_perplexity"], "k*", markersize=13, label="real text")
    by_calls.axhline(real["generative_perplexity"] or float("nan"), color="k", linestyle=":", label="real text")
    by_entropy.set(xlabel="sample entropy (nats); temperature varies along a line", yscale="log")
    by_entropy.set_ylabel(f"generative perplexity\n({judge})", parse_math=False)
    by_calls.set_xlabel("network calls per sample")
    by_calls.set_xscale("log", base=2)
    by_calls.xaxis.set_major_formatter("{x:g}")
    for axes in (by_entropy, by_calls):
        for text in axes.legend(fontsize=7).get_texts():
            text.set_parse_math(False)
    return figure
