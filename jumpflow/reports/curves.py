"""A study's curves, fit to print: a line for each group, in a band of one standard deviation over its seeds."""

import io
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from ..errors import UserError
from ..system.logs import printable
from .study import Column, Group, Study

MOST_POINTS = 200  # on a curve; more are averaged
COLOURS = [  # Okabe and Ito's, and then three of Tol's
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#888888"),
]
LEGEND_WIDTH = 110  # characters
LONGEST_LABEL = 96
MOST_NOTES = 4  # lines
DASHES = ["-", "--", "-.", ":"]  # for print in grey
STYLE = {
    "font.family": "STIXGeneral",
    "font.size": 9,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "legend.labelspacing": 0.35,
}


def curves(study: Study, suffix: str) -> bytes:
    in_bytes = all(Column("bits per byte") in run.results for run in study.runs if run.results)
    bound, unit = ("valid/bits_per_byte", "bits per byte") if in_bytes else ("valid/nats_per_token", "nats per token")
    name = " or ".join(dict.fromkeys(run.bound_name for run in study.runs))
    has_one_loss = not any(key.startswith("flow.") for key in study.keys)
    loss = "training loss" if has_one_loss else "training loss\n(each method's own)"
    panels = {"train/loss": loss, bound: f"validation {name}\n({unit})"}
    panels = {key: label for key, label in panels.items() if any(len(mean_curve(g.logs, key)[0]) for g in study.groups)}
    if not panels:
        raise UserError("These runs have logged nothing to draw yet.")

    with matplotlib.rc_context(STYLE):
        title, labels = _legend(study)
        columns = min(len(labels), 4, max(2, LEGEND_WIDTH // (max(map(len, labels)) + 10)))
        labels = [textwrap.fill(label, LEGEND_WIDTH // columns - 7) for label in labels]
        notes = [line for note in study.warnings() for line in textwrap.wrap(printable(note), 140)]
        if len(notes) > MOST_NOTES:
            notes[MOST_NOTES - 1 :] = ["The table of these runs has further notes."]
        tallest = max(sum(label.count("\n") + 1 for label in part) for part in np.array_split(labels, columns))
        height = 2.6 + 0.17 * (tallest + title.count("\n") + 1) + 0.12 * len(notes)
        picture = Figure(figsize=(6.5, height), layout=ConstrainedLayoutEngine(wspace=0.06))
        all_axes = picture.subplots(1, len(panels), squeeze=False)[0]
        for axes, (key, label) in zip(all_axes, panels.items(), strict=True):
            lines = [_draw(axes, group, key, number) for number, group in enumerate(study.groups)]
            axes.set(xlabel="step", ylabel=label)
            axes.grid(alpha=0.25, linewidth=0.5)
        picture.legend(lines, labels, loc="outside upper center", ncols=columns, title=title, handlelength=3)
        if notes:
            picture.supxlabel("\n".join(notes), fontsize=7)
        picture.savefig(file := io.BytesIO(), format=suffix.removeprefix("."), dpi=300)
    return file.getvalue()


def _legend(study: Study) -> tuple[str, list[str]]:
    """A title with what the groups share, and for each a label with what sets it apart."""
    shared, labels = ("", [group.name or "" for group in study.groups]) if study.is_named else _differences(study)
    if not study.is_named and (len(set(labels)) < len(labels) or max(map(len, labels)) > LONGEST_LABEL):
        shared, labels = "", [group.runs[0].folder.resolve().name for group in study.groups]
    seeds = [f"{len(group.runs)} seeds, ±1 s.d." if len(group.runs) > 1 else "1 seed" for group in study.groups]
    for number, group in enumerate(study.groups):
        remarks = [seeds[number]] * (len(set(seeds)) > 1) + ["unfinished"] * (not group.runs[0].is_finished)
        labels[number] += f" ({', '.join(remarks)})" if remarks else ""
    title = "; ".join(filter(None, [shared, seeds[0] if len(set(seeds)) == 1 else ""]))
    return textwrap.fill(printable(title), LEGEND_WIDTH), [printable(label) for label in labels]


def _differences(study: Study) -> tuple[str, list[str]]:
    """With several keys, a label has only those in which its group departs from the most common value."""
    cells = {key: [study.cell(group, key) for group in study.groups] for key in study.keys}
    if len(cells) <= 1:
        return next(iter(cells.items()), ("", [study.groups[0].runs[0].folder.resolve().name]))
    endings = Counter(key.rpartition(".")[2] for key in cells)
    short = {key: key.rpartition(".")[2] for key in cells}
    cells = {key if endings[short[key]] > 1 else short[key]: own for key, own in cells.items()}
    most_common = {key: Counter(own).most_common(1)[0] for key, own in cells.items()}
    usual = {key: value for key, (value, count) in most_common.items() if 2 * count > len(study.groups)}
    labels = [
        ", ".join(f"{key}={own[number]}" for key, own in cells.items() if own[number] != usual.get(key)) or "base"
        for number in range(len(study.groups))
    ]
    return "base: " * bool(usual) + ", ".join(f"{key}={value}" for key, value in usual.items()), labels


def mean_curve(logs: Sequence[list[dict[str, Any]]], key: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which all the runs have logged `key`, and its values there, [runs, steps]."""
    logged = [{line["step"]: line[key] for line in lines if key in line} for lines in logs]
    steps = sorted(set(logged[0]).intersection(*logged))
    bins = np.array_split(steps, min(len(steps), MOST_POINTS)) if steps else []
    values = [[np.mean([own[step] for step in steps]) for steps in bins] for own in logged]
    return np.array([steps[-1] for steps in bins]), np.array(values)


def _draw(axes: Axes, group: Group, key: str, number: int) -> Line2D:
    steps, values = mean_curve(group.logs, key)
    mean, colour = values.mean(0), COLOURS[number % len(COLOURS)]
    marker = "osD^v"[number % 5] if len(steps) < 15 else None
    (line,) = axes.plot(steps, mean, DASHES[number % len(DASHES)], color=colour, marker=marker, ms=3, linewidth=1.1)
    if len(values) > 1:
        deviation = values.std(0, ddof=1)
        if len(steps) == 1:  # a band needs two points
            axes.errorbar(steps, mean, deviation, color=colour, capsize=2)
        axes.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.22, linewidth=0)
    return line
