"""Runs as a study: those that differ only in their seed form a group, and groups are told apart by their keys."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.format import hash_of, migrated, read_file, stored_keys
from ..checkpoints.history import History
from ..checkpoints.loading import LATEST
from ..checkpoints.records import best_validation, metric_names, read_config, read_metrics, read_results
from ..config.fields import ADDED, Binds, as_flat, build, declared, listed
from ..config.parts import bare_name, is_users
from ..config.train import TrainConfig
from ..errors import UserError
from ..system.cache import digest
from .results import OF_THE_LOADING, bound_name, bounds_in, name_of_bound, sampling_settings, task_values

SEED = "training.seed"
CONTENTS = " (contents)"
OF_THE_BOUND = ("chat", "system", "template_options", "score_frame", *OF_THE_LOADING)  # keys of eval


class Column(NamedTuple):
    """A kind of result. An evaluation's data and a metric's code go by hashes of their contents."""

    what: str
    data: str | None = None
    code: str | None = None


@dataclass(frozen=True)
class Record:
    """What a work directory says of its run."""

    folder: Path
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    saved: dict[str, Any]
    """The description in its latest checkpoint, if it has one."""
    step: int
    is_finished: bool

    @classmethod
    def read(cls, folder: Path) -> "Record":
        tree = read_config(folder) or {}
        if "jumpflow_format" not in tree:
            raise UserError(f"{folder} is another program's run.")
        contents = migrated(read_file(folder / LATEST)) if (folder / LATEST).exists() else {}
        saved: dict[str, Any] = {key: contents[key] for key in ("data", "tokenizer", "code") if key in contents}
        if "metric" in contents.get("tensors", {}):
            saved["metric"] = hash_of({"metric": contents["tensors"]["metric"]})
        config, history = build(TrainConfig, stored_keys(tree)), (contents.get("training") or {}).get("history", {})
        step, saved["earlier_keys"] = contents.get("step", 0), history.get("earlier_keys")
        return cls(folder, as_flat(config), read_metrics(folder), saved, step, History(**history).ends(step, config))

    @cached_property
    def bound_name(self) -> str:
        return bound_name(self.config["flow.path"], self.metrics)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides what it learns, but for the seed. Data and code count by their contents too."""
        incidental = (Binds.NOTHING, Binds.COMMAND)
        keys = {key: value for key, value in self.config.items() if declared(TrainConfig, key).binds not in incidental}
        del keys[SEED]
        if earlier := self.saved["earlier_keys"]:
            keys["before a resume"] = earlier
        data = self.saved.get("data") or {}
        files = {f"data.{role}": data.get(role) for role in ("train", "valid")} | self.saved.get("code", {})
        files |= {"init_from": data.get("init_from"), "flow.metric": self.saved.get("metric")}
        files |= {"data.tokenizer": self.saved.get("tokenizer"), "training tokens": data.get("tokens")}
        contents = {key + CONTENTS: digest(own)[:6] for key, own in files.items() if own}
        return {key.removeprefix(f"{ADDED}."): value for key, value in keys.items()} | contents

    @property
    def identity(self) -> str:
        """The run's settings, in which a file whose contents are known counts wherever it lies."""
        settings = dict(self.settings)
        for key in [key for key in settings if key + CONTENTS in settings]:
            settings[key] = [bare_name(name) for name in listed(settings[key]) if is_users(name)]
        return digest(settings, self.is_finished)

    @property
    def measure(self) -> dict[str, Any]:
        """What must be the same for two runs' bounds to compare, by what it is called in a note."""
        data = self.saved.get("data") or {}
        return {
            "validation data": digest(data.get("valid") or data.get("train")),
            "tokenizer (only bits per byte then compare)": digest(self.saved.get("tokenizer")),
            "bound": self.bound_name,
            "choice of the best checkpoint": self.config["training.best"],
            "rows that are validated on": [
                self.config[key] for key in ("training.eval_tokens", "data.rows", "data.score_frame")
            ],
        }

    @cached_property
    def evaluations(self) -> list[tuple[str, str, dict[str, Any], dict[str, Any]]]:
        """The last step's evaluations, oldest first: a data set's contents, name and part, and the whole result."""
        found = []
        for result in filter(self.is_of_last_step, self.records):
            if result["config"].get("chat") == (self.config["data.prompt_format"] == "chat"):
                result["config"]["chat"] = None  # it states the default
            for name, data in result["datasets"].items():
                found.append((data.get("contents") or data.get("tokens_sha256", name), name, data, result))
        return found

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return read_results(self.folder)

    def is_of_last_step(self, result: dict[str, Any]) -> bool:
        return (result["model"]["step"], result["model"]["weights"]) == (self.step, "ema")

    @cached_property
    def results(self) -> dict[Column, float]:
        """The best validation, and the latest evaluation of each data set at the last step."""
        best = best_validation(self.metrics, self.config)
        is_usual = self.bound_name == name_of_bound("elbo")
        found = {
            Column(f"{'bound' if is_usual else self.bound_name} (nats per token)"): best.get("valid/nats_per_token"),
            Column("bits per byte"): best.get("valid/bits_per_byte"),
        }
        found |= {Column(name.removeprefix("valid/")): best[name] for name in metric_names([best], self.config)}
        for contents, _, data, result in self.evaluations:
            key, bound = next(bounds_in(data), ("", None))
            if bound:
                which = "" if (name := name_of_bound(key, bound)) == name_of_bound("elbo") else f", {name}"
                stated = {name: result["config"].get(name) for name in OF_THE_BOUND}
                which += "".join(f", {name}={value}" for name, value in stated.items() if value not in (None, {}))
                found[Column(f"{bound['tokens']:,} tokens{which} (nats per token)", contents)] = bound["nats_per_token"]
            for metric, value, _ in task_values(data):
                samples = f"{data['task']['samples']:,} samples{sampling_settings(result)}"
                code = data["task"].get("code", {}).get(metric.partition("/")[0])
                found[Column(f"{metric}, {samples}", contents, code)] = value
        return {column: value for column, value in found.items() if value is not None}


@dataclass(frozen=True)
class Group:
    runs: list[Record]
    name: str | None = None
    """What the user calls it."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def logs(self) -> list[list[dict[str, Any]]]:
        return [run.metrics for run in self.runs]

    def result(self, column: Column) -> tuple[float, float | None] | None:
        """The mean over the runs and its sample standard deviation, if all of them have that result."""
        if not all(column in run.results for run in self.runs):
            return None
        values = [run.results[column] for run in self.runs]
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


class Study:
    def __init__(self, folders: Sequence[Path], names: Sequence[str] = ()) -> None:
        """Each folder is a run, or a sweep or a multirun whose folders are. `names` has one for each group or run."""
        self.unstarted: list[Path] = []
        found = {run.resolve(): run for folder in folders for run in self._runs_in(folder)}
        self.runs = [Record.read(folder) for folder in found.values()]
        identities = [run.identity for run in self.runs]
        kinds = list(dict.fromkeys(identities))
        if len(names) == len(kinds):
            names = [names[kinds.index(identity)] for identity in identities]
        elif names and len(names) != len(self.runs):
            order = ", ".join(self.runs[identities.index(kind)].folder.name for kind in kinds)
            raise UserError(f"names needs one name for each of the table's {len(kinds)} rows, in this order: {order}.")
        members: dict[tuple[str, str | None], list[Record]] = {}
        for number, run in enumerate(self.runs):
            members.setdefault((identities[number], names[number] if names else None), []).append(run)
        self.groups = [Group(runs, name) for (_, name), runs in members.items()]
        self.is_named = bool(names)
        if names and len(set(names)) < len(self.groups):
            raise UserError("names gives one name to runs that differ in more than their seed. Tell them apart.")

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
        """The keys that differ between the groups. Contents are shown only where no other key tells them apart."""
        every = dict.fromkeys(key for group in self.groups for key in group.settings)
        differing = [key for key in every if self._kinds(key) > 1]
        keys = [key for key in differing if not key.endswith(CONTENTS)]
        for key in differing:
            if self._kinds(*keys, key) > self._kinds(*keys):
                keys.append(key)
        return keys

    def _kinds(self, *keys: str) -> int:
        return len({repr([group.settings.get(key) for key in keys]) for group in self.groups})

    def cell(self, group: Group, key: str) -> str:
        """A path goes without its folder, unless that is what differs."""
        short = {repr(each.settings.get(key)): _short(each.settings.get(key)) for each in self.groups}
        value = group.settings.get(key)
        return _short(value) if len(set(short.values())) == len(short) else str(value)

    @cached_property
    def results(self) -> dict[Column, str]:
        """Each column of results, with its title."""
        columns = list(dict.fromkeys(column for run in self.runs for column in run.results))
        versions, names, titles = Counter(column[:2] for column in columns), self._data_names(), {}
        for column in columns:
            title = f"eval, {names[column.data]}, {column.what}" if column.data else column.what
            titles[column] = f"{title}, code {str(column.code)[:6]}" if versions[column[:2]] > 1 else title
        return titles

    def _data_names(self) -> dict[str, str]:
        """For each data set's contents, the shortest unique one of its name, its path, and its name with its hash."""
        spellings: dict[str, list[str]] = {}
        for contents, name, data, _ in (each for run in self.runs for each in run.evaluations):
            path = str(Path(*Path(data.get("path", name)).parts[-2:]))
            spellings.setdefault(contents, [name, path, f"{name} {contents[:6]}"])
        uses = Counter(spelling for own in spellings.values() for spelling in set(own))
        return {contents: min(own, key=uses.__getitem__) for contents, own in spellings.items()}

    def notes(self) -> Iterator[str]:
        """What the results are, and whatever a reader must know before comparing them."""
        bounds = " or the ".join(dict.fromkeys(run.bound_name for run in self.runs))
        yield f"Mean ± standard deviation over seeds. The result is the {bounds}, at each run's best validation."
        if any(run.evaluations for run in self.runs):
            yield "The columns of eval are for each run's last step, with its averaged weights."
        yield from self.warnings()

    def warnings(self) -> Iterator[str]:
        saved = [run for run in self.runs if run.saved.get("data")]
        for what in saved[0].measure if saved else ():
            if len({repr(run.measure[what]) for run in saved}) > 1:
                yield f"These results cannot all be compared: the runs differ in their {what}."
        for run in self.runs:
            if not run.is_finished:
                yield f"{run.folder.name} is unfinished, at step {run.step:,} of {run.config['optim.n_iters']:,}."
            if others := sum(not run.is_of_last_step(result) for result in run.records):
                yield f"{run.folder.name} has {others} result(s) of other steps or raw weights, which are left out."
        for folder in self.unstarted:
            yield f"{folder.name} failed before it started, and is left out."
        for group in self.groups:
            if len({frozenset(run.results) for run in group.runs}) > 1:
                names = ", ".join(run.folder.name for run in group.runs)
                yield f"{names} were not all evaluated alike. A result that only some of them have is left out."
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
