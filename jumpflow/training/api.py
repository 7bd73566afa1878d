"""`jumpflow.train`: the training command, from Python."""

import hashlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.loading import load_checkpoint
from ..config.arguments import Arguments, Request, stated_keys
from ..config.composing import compose
from ..config.fields import ADDED, flatten, is_key
from ..config.train import TrainConfig
from ..data.conversations import is_chat_record
from ..errors import UserError
from ..parts.code import Given
from ..parts.selection import CONDITIONS, FOR_INFERENCE, WITH_CODE
from ..run import Run, load
from ..structures.from_python import as_file
from ..system import console
from ..system.cache import cache_root, cached
from .job import train as run_job
from .loop import Callback


def train(
    config: Mapping[str, Any] | None = None,
    *,
    texts: Iterable[Any] | None = None,
    records: Any = None,
    callbacks: Sequence[Callback] | Callable[[dict[str, Any]], object] = (),
) -> Run:
    """Train or resume a run, as `jumpflow train` does, and return what `load` would.

    `config` has the command's keys, nested or dotted. A loss, a metric or a reward may be the function itself.
    `texts` takes the place of `data.train`: strings, dicts with the columns that the keys name, or a
    `datasets.Dataset`. With a `data.structure`, `records` does: a DataFrame, an array, a dict of arrays, or a list of
    graphs or of SMILES strings. Each callback gets every new line of `metrics.jsonl`, on the first rank.

    An interrupt, or an error in a callback, is raised once the step that it fell in is saved.
    """
    hooks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, hooks)):
        raise UserError("callbacks is a list of functions, each of which takes a dict.")
    with console.shown(), torch.random.fork_rng(devices=[]):
        folder, signalled = run_job(_request({} if config is None else config, texts, records), hooks)
    if signalled == signal.SIGINT:
        raise KeyboardInterrupt
    if signalled:
        sys.exit(128 + signalled)
    return load(folder.absolute(), trust_code=True)  # training has had consent for all that this runs


def _request(config: Mapping[str, Any], texts: Iterable[Any] | None, records: Any) -> Request:
    if not isinstance(config, Mapping):
        raise UserError('config is a dict of keys, as in {"optim.n_iters": 300}.')
    arguments = Arguments()
    for typed, value in flatten(config).items():
        key = typed.lstrip("+")
        if key in TrainConfig.GROUPS:
            arguments.groups[key] = str(value or "")
        else:
            is_added = key != typed and not is_key(TrainConfig, key)
            arguments.verbatim[f"{ADDED}.{key}" if is_added else key] = _plain(key, value)
    overrides = [f"{key}={value}" for key, value in (arguments.groups | arguments.verbatim).items()]
    if texts is not None or records is not None:
        if "data.train" in arguments.verbatim or (texts is not None and records is not None):
            raise UserError("Give only one of texts, records and data.train.")
        arguments.verbatim["data.train"] = "(texts)"  # an experiment may ask for it; the file's path follows

    ((values, settings),) = compose(TrainConfig, arguments)
    stated = stated_keys(TrainConfig, values, arguments, settings)
    if texts is not None:
        stated["data.train"] = str(_as_file(texts, stated))
    elif records is not None:
        has_structure = stated.get("data.structure", "text") != "text" or stated.get("data.codebooks")
        if not has_structure and not stated.get("init_from"):
            raise UserError("records needs a data.structure: table, array, graph or molecule.")
        suffix, contents = as_file(records)
        stated["data.train"] = str(_cached_file(f"records{suffix}", contents, stated))
    return Request(stated, overrides, {"hydra": settings})


def _plain(key: str, value: Any) -> Any:
    """A value as a config file could hold it."""
    if callable(value) and (key in WITH_CODE or key.startswith(CONDITIONS)):
        if key in FOR_INFERENCE or key not in WITH_CODE:
            raise UserError(f"{key} is needed to open the run again, so it must be in a file. Give FILE.py:NAME.")
        if isinstance(value, torch.nn.Module):
            raise UserError(f"{key} takes the class, and its arguments as flow.options: a resume makes it anew.")
        return Given(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is not None and not isinstance(value, str | int | float):
        raise UserError(f"{key} must be a number, a text or a list, to be stored: not {type(value).__name__}.")
    return value


def _as_file(texts: Iterable[Any], stated: dict[str, Any]) -> Path:
    """Write data from Python into the cache as JSON Lines, so that it is read as any file is."""
    gives_no_rows = isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns")  # a data frame gives names
    if gives_no_rows or not isinstance(texts, Iterable):
        raise UserError("texts is a list of texts or of dicts, or one datasets.Dataset, such as a split of several.")
    text_column = stated.get("data.text_column") or "text"
    named = filter(None, (text_column, *(stated.get(f"data.{role}_column") for role in ("prompt", "source", "label"))))
    conditions = (key.removeprefix(f"{CONDITIONS}.") for key in stated if key.startswith(CONDITIONS))
    wanted = {name.strip().casefold() for name in (*named, *conditions)}
    lines, origin = [], stated.get("init_from")
    for item in texts:
        row = item if isinstance(item, Mapping) else {text_column: item}
        has_text = text_column.strip().casefold() in (str(name).strip().casefold() for name in row)
        if not stated.get("data.conversations") and (has_text or not is_chat_record(row)):
            if origin and len(row) > len(wanted):  # the model's own conditions need not be stated again
                config = load_checkpoint(origin, stated.get("data.cache_dir")).blueprint.config
                wanted, origin = wanted | {name.casefold() for name in config.data.conditions}, None
            # Other columns keep their names alone, for the reader's message if a wanted one is missing.
            row = {name: cell if str(name).strip().casefold() in wanted else None for name, cell in row.items()}
        lines.append(json.dumps(dict(row), default=_as_list) + "\n")
    return _cached_file("texts.jsonl", "".join(lines).encode(), stated)


def _cached_file(name: str, contents: bytes, stated: dict[str, Any]) -> Path:
    folder = cache_root(stated.get("data.cache_dir")) / "texts" / hashlib.sha256(contents).hexdigest()[:24]

    def fill(aside: Path) -> None:
        (aside / name).write_bytes(contents)

    return cached(folder, fill).absolute() / name


def _as_list(cell: Any) -> Any:
    if not hasattr(cell, "tolist"):
        raise UserError(f"texts holds a {type(cell).__name__}, which is neither text nor token ids.")
    return cell.tolist()
