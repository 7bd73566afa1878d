"""A study's curves, fit to print: a line for each group, in a band of one standard deviation over its seeds."""

import io
import textwrap

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from ..errors import UserError
from ..system.logs import printable
from .study import Group, Study

MOST_POINTS = 200  # on a curve; more are averaged
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's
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
}


def curves(study: Study, suffix: str) -> bytes:
    in_bytes = all("bits a byte" in run.figures for run in study.runs if run.figures)
    bound, unit = ("valid/bits_per_byte", "bits a byte") if in_bytes else ("valid/nats_per_token", "nats a token")
    name = " or ".join(dict.fromkeys(run.bound_name for run in study.runs))
    has_one_loss = not any(key.startswith("flow.") for key in study.keys)
    loss = "training loss" if has_one_loss else "training loss\n(each method's own)"
    panels = {"train/loss": loss, bound: f"validation {name}\n({unit})"}
    panels = {key: label for key, label in panels.items() if any(len(_mean_curve(g, key)[0]) for g in study.groups)}
    if not panels:
        raise UserError("These runs have logged nothing to draw yet.")

    with matplotlib.rc_context(STYLE):
        columns = 2 if len(study.keys) <= 1 else 1
        warnings = [line for note in study.warnings() for line in textwrap.wrap(printable(note), 140)]
        height = 2.5 + 0.17 * (len(study.groups) / columns + len(warnings))
        picture = Figure(figsize=(6.5, height), layout=ConstrainedLayoutEngine(wspace=0.06))
        all_axes = picture.subplots(1, len(panels), squeeze=False)[0]
        for axes, (key, label) in zip(all_axes, panels.items(), strict=True):
            lines = [_draw(axes, group, key, number) for number, group in enumerate(study.groups)]
            axes.set(xlabel="step", ylabel=label)
            axes.grid(alpha=0.25, linewidth=0.5)
        labels = [_label(study, group) for group in study.groups]
        title = printable(study.keys[0]) if len(study.keys) == 1 else None
        picture.legend(lines, labels, loc="outside upper center", ncols=columns, title=title, handlelength=3)
        if warnings:
            picture.supxlabel("\n".join(warnings), fontsize=7)
        picture.savefig(file := io.BytesIO(), format=suffix.removeprefix("."), dpi=300)
    return file.getvalue()


def _label(study: Study, group: Group) -> str:
    cells = [
        study.cell(group, key) if len(study.keys) == 1 else f"{key}={study.cell(group, key)}" for key in study.keys
    ]
    count = f"{len(group.runs)} seeds, ±1 s.d." if len(group.runs) > 1 else "1 seed"
    unfinished = "" if group.runs[0].is_finished else ", unfinished"
    return textwrap.fill(printable(f"{', '.join(cells)} ({count}{unfinished})").strip(), 110)


def _mean_curve(group: Group, key: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which all the group's runs have logged `key`, and its values there, [runs, steps]."""
    logged = [{line["step"]: line[key] for line in run.metrics if key in line} for run in group.runs]
    steps = sorted(set(logged[0]).intersection(*logged))
    bins = np.array_split(steps, min(len(steps), MOST_POINTS)) if steps else []
    values = [[np.mean([own[step] for step in steps]) for steps in bins] for own in logged]
    return np.array([steps[-1] for steps in bins]), np.array(values)


def _draw(axes: Axes, group: Group, key: str, number: int) -> Line2D:
    steps, values = _mean_curve(group, key)
    mean, colour = values.mean(0), COLOURS[number % len(COLOURS)]
    marker = "osD^v"[number % 5] if len(steps) < 15 else None
    (line,) = axes.plot(steps, mean, DASHES[number % len(DASHES)], color=colour, marker=marker, ms=3, linewidth=1.1)
    if len(values) > 1:
        deviation = values.std(0, ddof=1)
        if len(steps) == 1:  # a band needs two points
            axes.errorbar(steps, mean, deviation, color=colour, capsize=2)
        axes.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.22, linewidth=0)
    return line
