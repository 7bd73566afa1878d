"""An evaluation's results as tables of text, for the terminal, the report and the model card."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..config.inference import SampleOptions
from ..config.parts import is_users
from ..system.logs import printable

Table = tuple[list[str], list[list[str]]]
BOUNDS = {"elbo": "ELBO", "flow_bound": "generalized-KL bound", "step_bound": "step bound"}
LOSSES = {"cross_entropy": "cross-entropy", "edit_loss": "edit loss"}
QUALITY_HEADER = ["entropy (nats)", "repeated 4-grams", "network calls"]

OF_THE_LOADING = ("row_length", "block_size", "dtype")  # the keys that change what a stored model computes


def formatted(value: float | None, digits: int, error: float | None = None) -> str:
    return "–" if value is None else f"{value:,.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")


def markdown_text(value: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", printable(value).replace("\n", " "))


def as_markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in (table[0], *table[1]))
    return "\n".join([header, "|---" * len(table[0]) + "|", *rows])


def name_of_bound(key: str, bound: Mapping[str, Any] | None = None) -> str:
    """A bound's name in words, from its key and its entry in a result."""
    steps, network = ((bound or {}).get(name) for name in ("steps", "network"))
    of_the_network = f" of the network {network}" if network else ""
    if key in LOSSES:
        return f"{LOSSES[key]}{of_the_network}, which is no bound"
    return BOUNDS.get(key, f"{key} bound") + (f" at {steps:,} steps" if steps else "") + of_the_network


def bound_name(path: str | None, metrics: Sequence[Mapping[str, Any]]) -> str:
    """What a run's validation reports. Its lines of metrics name anything but the ELBO of a plain network."""
    line: Mapping[str, Any] = next((line for line in reversed(metrics) if "valid/nats_per_token" in line), {})
    network = next((key.removeprefix("valid/network/") for key in line if key.startswith("valid/network/")), None)
    usual = "path's own" if is_users(path or "") else "elbo"
    key = next((key for key in ("step_bound", *LOSSES) if f"valid/{key}" in line), usual)
    return name_of_bound(key, {"steps": line.get("valid/bound_steps") if key != usual else None, "network": network})


def bounds_in(data: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The bounds in one data set's result, by key. The first is the one that is reported."""
    return ((key, bound) for key, bound in data.items() if isinstance(bound, dict) and "nats_per_token" in bound)


def _kind(key: str, bound: Mapping[str, Any]) -> str:
    if bound["draws"] == 1:
        return "none: exact, autoregressive" if key == "autoregressive" else "none: exact"
    if key in LOSSES:
        return f"none: {LOSSES[key]}"
    return name_of_bound(key, bound).replace(" bound", "")


def bound_table(result: dict[str, Any]) -> Table | None:
    rows = [
        [
            name,
            _kind(key, bound),
            formatted(bound["nats_per_token"], 4, bound["stderr"]),
            formatted(bound["perplexity_bound"], 2),
            formatted(bound["bits_per_byte"], 4, bound["bits_per_byte_stderr"]),
            f"{bound['tokens']:,}",
            str(bound["draws"]),
        ]
        for name, data in result["datasets"].items()
        for key, bound in bounds_in(data)
    ]
    header = ["data", "bound", "nats per token", "perplexity bound", "bits per byte", "tokens", "passes"]
    return (header, rows) if rows else None


def quality_cells(measured: dict[str, Any]) -> list[str]:
    return [
        formatted(measured["generative_perplexity"], 1, measured["generative_perplexity_stderr"]),
        formatted(measured["entropy"], 3),
        f"{measured['repetition']:.1%}",
        formatted(measured.get("network_calls"), 1),
    ]


def quality_table(result: dict[str, Any]) -> Table | None:
    if not (generative := result.get("generative")):
        return None
    mauve = "mauve" in generative["samples"]
    header = ["text", f"generative perplexity ({generative['judge']})", *QUALITY_HEADER, *["MAUVE"] * mauve]
    settings = sampling_settings(result)
    rows = [
        [f"{measured['samples']} {name}", *quality_cells(measured), *[formatted(measured.get("mauve"), 3)] * mauve]
        for name, measured in ((f"samples{settings}", generative["samples"]), ("real", generative["real"]))
    ]
    return header, rows


def sampling_settings(result: dict[str, Any]) -> str:
    """The sampling settings that are not the defaults, in brackets."""
    defaults, config = asdict(SampleOptions()) | dict.fromkeys(OF_THE_LOADING), result["config"]
    shown = [
        key
        for key in defaults
        if key not in ("num_samples", "seed", "batch_size") and config.get(key, defaults[key]) != defaults[key]
    ]
    return f" ({', '.join(f'{key}={config[key]}' for key in shown)})" if shown else ""


def metric_values(name: str, summary: Mapping[str, Any]) -> Iterator[tuple[str, float, float | None]]:
    """A task metric's values, each with its name and any standard error."""
    if summary.keys() == {"mean", "stderr"}:
        yield name, summary["mean"], summary["stderr"]
    else:
        yield from ((f"{name}/{key}", value, None) for key, value in summary.items())


def task_values(data: Mapping[str, Any]) -> list[tuple[str, float, float | None]]:
    """The task metrics in one data set's result."""
    return [each for name in data.get("task", {}).get("metrics", ()) for each in metric_values(name, data[name])]


def _samples_of(task: Mapping[str, Any]) -> str:
    return f"{task['samples']:,}" + (f", {task['cut_off']:,} of them cut off" if task.get("cut_off") else "")


def task_table(result: dict[str, Any]) -> Table | None:
    rows = [
        [name, metric, formatted(value, 4, error), _samples_of(data["task"])]
        for name, data in result["datasets"].items()
        for metric, value, error in task_values(data)
    ]
    return (["data", "metric", "value", f"samples{sampling_settings(result)}"], rows) if rows else None


def result_tables(result: dict[str, Any]) -> list[Table]:
    return [table for table in (bound_table(result), task_table(result), quality_table(result)) if table]
