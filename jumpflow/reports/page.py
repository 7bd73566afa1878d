"""One self-contained HTML page about runs. It has no script, and whatever comes from a run is escaped."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..checkpoints.records import best_validation, metric_names, read_lines, read_results
from ..system.logs import printable
from .curves import COLOURS, mean_curve
from .paper import study_table
from .results import Table, bound_name, formatted, result_tables
from .study import Study

MOST_RECORDS, LONGEST_RECORD = 5, 400  # that are shown as text, and the characters of each
NOISE = "valid/loss_at_noise/"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
h2 { margin-top: 2rem; border-bottom: 1px solid #ddd; } h3 { font-size: 1rem; margin-bottom: .3rem; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(22rem, 1fr)); } img { width: 100%; }
img.samples { width: auto; max-width: 100%; }
.table { overflow-x: auto; margin-bottom: .7rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #eee; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f5f5f5; padding: .8rem; border-radius: 6px; }
"""


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    folder: Path
    config: dict[str, Any]
    metrics: list[dict[str, Any]]

    def curve(self, metric: str) -> tuple[list[float], list[float]]:
        steps, (values,) = mean_curve([self.metrics], metric)
        return steps.tolist(), values.tolist()

    def by_noise(self) -> tuple[list[float], list[float]]:
        last: dict[str, Any] = next((line for line in reversed(self.metrics) if "valid/nats_per_token" in line), {})
        names = [name for name in last if name.startswith(NOISE)]
        return [float(name.removeprefix(NOISE)) for name in names], [last[name] for name in names]


def page(study: Study) -> str:
    runs, names = [], [record.folder.resolve().name for record in study.runs]
    for number, (record, name) in enumerate(zip(study.runs, names, strict=True)):
        name = name if names.count(name) == 1 else str(record.folder)
        if given := next((group.name for group in study.groups if record in group.runs), None):
            name = f"{given} ({name})"
        runs.append(_Run(name, COLOURS[number % len(COLOURS)], record.folder, record.config, record.metrics))
    legend = " &ensp; ".join(f'<span style="color: {run.colour}">■</span> {_text(run.name)}' for run in runs)
    sections = {
        "Summary": _table(study_table(study)) + "".join(f"<p>{_text(note)}</p>" for note in study.notes()),
        "Runs": _table(_overview(runs)),
        "Curves": f'<p>{legend}</p><div class="plots">{_plots(runs)}</div>',
        "Config keys that differ": _table(_differences(runs)),
        "Results": "".join(map(_results, runs)),
        "Latest samples": "".join(map(_samples, runs)),
    }
    body = "".join(f"<h2>{title}</h2>{content}" for title, content in sections.items() if content)
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>jumpflow report</title>'
    return f'<!doctype html><html lang="en">{head}<style>{STYLE}</style><h1>jumpflow report</h1>{body}</html>\n'


def _text(value: Any) -> str:
    return escape(printable(str(value)))


def _table(table: Table | None) -> str:
    if not table or not table[1]:
        return ""
    rows = [("th", table[0]), *(("td", row) for row in table[1])]
    cells = "".join("<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row) + "</tr>" for tag, row in rows)
    return f'<div class="table"><table>{cells}</table></div>'


def _bound_names(runs: Sequence[_Run]) -> str:
    return " or ".join(dict.fromkeys(bound_name(run.config.get("flow.path"), run.metrics) for run in runs))


def _overview(runs: Sequence[_Run]) -> Table:
    rows = []
    for run in runs:
        best, step = best_validation(run.metrics, run.config), run.metrics[-1]["step"] if run.metrics else 0
        bound = formatted(best.get("valid/nats_per_token"), 3, best.get("valid/stderr"))
        steps = f"{step:,} of {run.config['optim.n_iters']:,}"
        bits, at_step = formatted(best.get("valid/bits_per_byte"), 3), formatted(best.get("step"), 0)
        rows.append([run.name, steps, _bound_names([run]), bound, bits, at_step])
    return ["run", "step", "validated by", "best (nats per token)", "bits per byte", "at step"], rows


def _differences(runs: Sequence[_Run]) -> Table:
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "work_dir")
    rows = [[key, *(str(run.config.get(key)) for run in runs)] for key in keys]
    return ["key", *(run.name for run in runs)], [row for row in rows if len(set(row[1:])) > 1]


def _plots(runs: Sequence[_Run]) -> str:
    in_bytes = all(run.curve("valid/bits_per_byte")[0] for run in runs)
    bound, unit = ("valid/bits_per_byte", "bits per byte") if in_bytes else ("valid/nats_per_token", "nats per token")
    plots = [
        ("Training loss", "step", [run.curve("train/loss") for run in runs]),
        (f"Validation {_bound_names(runs)} ({unit})", "step", [run.curve(bound) for run in runs]),
        ("Cross-entropy by noise level (nats)", "share of tokens that are noise", [run.by_noise() for run in runs]),
        ("Throughput (tokens/s)", "step", [run.curve("train/tokens_per_second") for run in runs]),
        ("Generative perplexity", "step", [run.curve("samples/generative_perplexity") for run in runs]),
        ("Sample entropy (nats)", "step", [run.curve("samples/entropy") for run in runs]),
    ]
    logged = (name for run in runs for name in metric_names(run.metrics, run.config))
    plots += [(printable(name), "step", [run.curve(name) for run in runs]) for name in dict.fromkeys(logged)]
    images = []
    for title, x_label, curves in (plot for plot in plots if any(x for x, _ in plot[2])):
        picture = Figure(figsize=(5.5, 3.3), layout="constrained")
        axes = picture.subplots()
        for run, (x, y) in zip(runs, curves, strict=True):
            axes.plot(x, y, color=run.colour, marker="o" if len(x) < 30 else None, markersize=3)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel(x_label)
        axes.grid(alpha=0.25)
        picture.savefig(svg := io.BytesIO(), format="svg")
        images.append(
            f'<img alt="{_text(title)}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'
        )
    return "".join(images)


def _results(run: _Run) -> str:
    return "".join(
        f"<h3>{_text(run.name)}, step {result['model']['step']:,}, {_text(result['model']['weights'])} weights"
        f" {_text(result['model'].get('weights_hash', ''))}</h3>" + "".join(map(_table, result_tables(result)))
        for result in read_results(run.folder)
    )


def _samples(run: _Run) -> str:
    latest = max(run.folder.glob("samples/step_*.jsonl"), key=lambda file: (len(file.name), file.name), default=None)
    if latest is None:
        return ""
    samples = [sample["text"] for sample in read_lines(latest, "text")]
    if run.config["data.structure"] != "text":  # a record takes one line
        samples = ["\n".join(text[:LONGEST_RECORD] for text in samples[:MOST_RECORDS])]
    texts = "".join(f"<pre>\n{_text(text)}</pre>" for text in samples)
    if (picture := latest.with_suffix(".png")).is_file():
        encoded = base64.b64encode(picture.read_bytes()).decode()
        texts = f'<img class="samples" alt="Samples" src="data:image/png;base64,{encoded}">{texts}'
    return f"<h3>{_text(run.name)}, step {_text(latest.stem.removeprefix('step_').lstrip('0') or 0)}</h3>{texts}"
