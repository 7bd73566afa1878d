"""Runs as a study: those that differ only in their seed form a group, and groups are told apart by their keys."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..checkpoints.format import migrated, read_file, stored_keys
from ..checkpoints.loading import LATEST
from ..checkpoints.records import best_validation, metric_names, read_config, read_metrics, read_results
from ..config.fields import ADDED, Binds, as_flat, build, declared, listed
from ..config.parts import is_users
from ..config.train import TrainConfig
from ..errors import UserError
from ..system.cache import digest
from .tables import bound_name, bounds_in, name_of_bound, sampling_settings, task_figures

SEED = "training.seed"


@dataclass(frozen=True)
class Record:
    """What a work directory says of its run."""

    folder: Path
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    saved: dict[str, Any]
    """The description in its latest checkpoint, if it has one."""

    @classmethod
    def read(cls, folder: Path) -> "Record":
        tree = read_config(folder) or {}
        if "jumpflow_format" not in tree:
            raise UserError(f"{folder} is another program's run.")
        contents = migrated(read_file(folder / LATEST)) if (folder / LATEST).exists() else {}
        saved: dict[str, Any] = {key: contents[key] for key in ("step", "data", "tokenizer", "code") if key in contents}
        saved["history"] = (contents.get("training") or {}).get("history", {})
        return cls(folder, as_flat(build(TrainConfig, stored_keys(tree))), read_metrics(folder), saved)

    @property
    def step(self) -> int:
        return self.saved.get("step", 0)

    @property
    def is_finished(self) -> bool:
        patience = self.config["training.patience"]
        stopped_early = patience and self.saved["history"].get("validations_since_best", 0) >= patience
        return self.step >= self.config["optim.n_iters"] or bool(stopped_early)

    @cached_property
    def bound_name(self) -> str:
        return bound_name(self.config["flow.path"], self.metrics)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides what it learns, but for the seed. Data and code count by their contents too."""
        incidental = (Binds.NOTHING, Binds.COMMAND)
        keys = {key: value for key, value in self.config.items() if declared(TrainConfig, key).binds not in incidental}
        del keys[SEED]
        contents = {f"{key} (contents)": digest(files)[:6] for key, files in self.saved.get("code", {}).items()}
        contents |= {f"data.{role} (contents)": digest(own)[:6] for role, own in (self.saved.get("data") or {}).items()}
        return {key.removeprefix(f"{ADDED}."): value for key, value in keys.items()} | contents

    @property
    def measure(self) -> dict[str, Any]:
        """What must be the same for two runs' bounds to compare, by what it is called in a note."""
        data = self.saved.get("data") or {}
        return {
            "validation data": digest(data.get("valid") or data.get("train")),
            "tokenizer (only bits a byte then compare)": digest(self.saved.get("tokenizer")),
            "bound": self.bound_name,
            "choice of the best checkpoint": self.config["training.best"],
            "rows that are validated on": [
                self.config[key] for key in ("training.eval_tokens", "data.rows", "data.score_frame")
            ],
        }

    @cached_property
    def figures(self) -> dict[str, float]:
        """The best validation, and the latest evaluation of each data set at the last step."""
        best = best_validation(self.metrics, self.config)
        is_usual = self.bound_name == name_of_bound("elbo")
        found = {
            f"{'bound' if is_usual else self.bound_name} (nats a token)": best.get("valid/nats_per_token"),
            "bits a byte": best.get("valid/bits_per_byte"),
        }
        found |= {name.removeprefix("valid/"): best[name] for name in metric_names([best], self.config)}
        for result in read_results(self.folder):
            if (result["model"]["step"], result["model"]["weights"]) != (self.step, "ema"):
                continue
            for name, data in result["datasets"].items():
                key, bound = next(bounds_in(data), ("", None))
                if bound:
                    which = "" if key == "elbo" else f", {name_of_bound(key, bound.get('steps'))}"
                    found[f"eval, {name}, {bound['tokens']:,} tokens{which} (nats a token)"] = bound["nats_per_token"]
                for metric, value, _ in task_figures(data):
                    samples = f"{data['task']['samples']:,} samples{sampling_settings(result)}"
                    found[f"eval, {name}, {metric}, {samples}"] = value
        return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class Group:
    runs: list[Record]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    def figure(self, name: str) -> tuple[float, float | None] | None:
        """The mean over the runs and its sample standard deviation, if all of them have that figure."""
        if not all(name in run.figures for run in self.runs):
            return None
        values = [run.figures[name] for run in self.runs]
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


class Study:
    def __init__(self, folders: Sequence[Path]) -> None:
        """Each folder is a run, or a sweep or a multirun whose folders are."""
        self.unstarted: list[Path] = []
        found = {run.resolve(): run for folder in folders for run in self._runs_in(folder)}
        self.runs = [Record.read(folder) for folder in found.values()]
        by_settings: dict[str, list[Record]] = {}
        for run in self.runs:
            by_settings.setdefault(digest(run.settings, run.is_finished), []).append(run)
        self.groups = [Group(runs) for runs in by_settings.values()]

    def _runs_in(self, folder: Path) -> list[Path]:
        def is_run(path: Path) -> bool:
            return (path / ".hydra/config.yaml").is_file() and (path / "metrics.jsonl").is_file()

        if is_run(folder):
            return [folder]
        children = sorted(folder.iterdir(), key=_in_natural_order) if folder.is_dir() else []
        if not (runs := list(filter(is_run, children))):
            raise UserError(f"{folder} is no work directory, and holds none.")
        self.unstarted += [child for child in children if child not in runs and (child / "failed").exists()]
        return runs

    @cached_property
    def keys(self) -> list[str]:
        """Those that differ between the groups. Contents are shown only where no other key tells them apart."""
        every = dict.fromkeys(key for group in self.groups for key in group.settings)
        differing = [key for key in every if self._kinds(key) > 1]
        plain = [key for key in differing if not key.endswith("(contents)")]
        return plain + [key for key in differing if key not in plain and self._kinds(*plain, key) > self._kinds(*plain)]

    def _kinds(self, *keys: str) -> int:
        return len({repr([group.settings.get(key) for key in keys]) for group in self.groups})

    def cell(self, group: Group, key: str) -> str:
        """A path goes without its folder, unless that is what differs."""
        short = {repr(each.settings.get(key)): _short(each.settings.get(key)) for each in self.groups}
        value = group.settings.get(key)
        return _short(value) if len(set(short.values())) == len(short) else str(value)

    @property
    def figures(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.figures))

    def notes(self) -> Iterator[str]:
        """What the figures are, and whatever a reader must know before comparing them."""
        bounds = " or the ".join(dict.fromkeys(run.bound_name for run in self.runs))
        yield f"Mean ± standard deviation over seeds. The figure is the {bounds}, at each run's best validation."
        yield from self.warnings()

    def warnings(self) -> Iterator[str]:
        saved = [run for run in self.runs if run.saved.get("data")]
        for what in saved[0].measure if saved else ():
            if len({repr(run.measure[what]) for run in saved}) > 1:
                yield f"These figures cannot all be compared: the runs differ in their {what}."
        for run in self.runs:
            if not run.is_finished:
                yield f"{run.folder.name} is unfinished, at step {run.step:,} of {run.config['optim.n_iters']:,}."
        for folder in self.unstarted:
            yield f"{folder.name} failed before it started, and is left out."
        for group in self.groups:
            if len({run.config[SEED] for run in group.runs}) < len(group.runs):
                names = ", ".join(run.folder.name for run in group.runs)
                yield f"Some of {names} have the same seed, so their deviation is too small."


def _short(value: Any) -> str:
    if value is None:
        return "–"
    items = map(str, listed(value))
    return ", ".join(Path(item).name if item.startswith("/") or is_users(item) else item for item in items)


def _in_natural_order(path: Path) -> tuple[int, str]:
    return int(path.name) if path.name.isdecimal() else 0, path.name
