"""The frontier: generative perplexity against entropy and against cost, over samplers, steps and temperatures."""

import io
import json
from itertools import product
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..config.fields import listed
from ..config.inference import SAMPLER_KEYS, FrontierConfig
from ..errors import UserError
from ..reports.tables import QUALITY_HEADER, quality_cells
from ..sampling.choice import takes
from ..system.atomic import write_bytes, write_text
from ..system.console import print_table
from .job import evaluating
from .quality import Judge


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
    with evaluating(config, {"output": config.output, "output's .points.json": str(points_file)}) as job:
        samplings = [job.sampling(**point) for point in points]
        judge = Judge(config.judge, config.judge_batch_size)
        results = [point | job.judged(sampling, judge)[1] for point, sampling in zip(points, samplings, strict=True)]
        real = job.real(samplings[0], judge)[1]
        if job.ranks.is_first:
            rows = [[r["sampler"], str(r["steps"] or "–"), f"{r['temperature']:g}", *quality_cells(r)] for r in results]
            header = ["sampler", "steps", "temperature", f"generative perplexity ({config.judge})", *QUALITY_HEADER]
            print_table(header, [*rows, ["real text", "", "", *quality_cells(real)]])
            record = {"points": results, "real": real, "data": job.sets[0].description} | job.record()
            write_text(points_file, json.dumps(record, indent=2) + "\n")
            _plot(results, real, config.judge).savefig(picture := io.BytesIO(), format=output.suffix[1:], dpi=110)
            write_bytes(output, picture.getvalue())


def _plot(results: list[dict[str, Any]], real: dict[str, Any], judge: str) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_entropy, by_calls = figure.subplots(1, 2, sharey=True)
    samplers = list(dict.fromkeys(result["sampler"] for result in results))
    for axes, x, fixed in ((by_entropy, "entropy", "steps"), (by_calls, "network_calls", "temperature")):
        values = list(dict.fromkeys(result[fixed] for result in results))
        for sampler, value in product(samplers, values):
            if line := [r for r in results if (r["sampler"], r[fixed]) == (sampler, value)]:
                axes.plot(
                    [r[x] for r in line],
                    [r["generative_perplexity"] for r in line],
                    color=f"C{samplers.index(sampler)}",
                    marker="os^Dv<>"[values.index(value) % 7],
                    label=Path(sampler).stem + ("" if value is None else f", {fixed} {value:g}"),
                )
        axes.grid(alpha=0.25, which="both")
    by_entropy.plot(real["entropy"], real["generative_perplexity"], "k*", markersize=13, label="real text")
    by_calls.axhline(real["generative_perplexity"] or float("nan"), color="k", linestyle=":", label="real text")
    by_entropy.set(xlabel="sample entropy (nats); temperature varies along a line", yscale="log")
    by_entropy.set_ylabel(f"generative perplexity\n({judge})", parse_math=False)
    by_calls.set_xlabel("network calls a sample")
    by_calls.set_xscale("log", base=2)
    by_calls.xaxis.set_major_formatter("{x:g}")
    for axes in (by_entropy, by_calls):
        axes.legend(fontsize=7)
    return figure
