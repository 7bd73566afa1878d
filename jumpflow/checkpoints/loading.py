"""The one loader behind `work_dir=`, `init_from=` and `jumpflow.load`."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

from torch.hub import download_url_to_file

from ..data.corpora import HUB_ID
from ..errors import UserError, brief
from ..parts import code
from ..parts.weights import State
from ..system.atomic import is_stream
from ..system.cache import cache_root, cached, digest
from . import exports, foreign, stock_export
from .foreign.gpt2_dit import read_metas_run
from .format import Checkpoint, Damaged, hash_of, migrated, read_file, well_formed

log = logging.getLogger(__name__)
FROZEN = re.compile(r"frozen_[0-9a-f]+\.pth")
LATEST = "checkpoints/checkpoint.pth"
HUB_PATH = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>.+))?")
Fetch = Callable[[str], Path | None]  # the local copy of a file of a folder or repository, if it has that file
HYDRA_CONFIG = ".hydra/config.yaml"


def load_checkpoint(
    location: str | os.PathLike[str],
    cache_dir: str | None = None,
    block_size: int | None = None,
    row_length: int | None = None,
) -> Checkpoint:
    checkpoint = _load(os.fspath(location), cache_dir)
    return foreign.causal_lm.resized(checkpoint, block_size, row_length) if block_size or row_length else checkpoint


def _load(location: str, cache_dir: str | None) -> Checkpoint:
    if location.startswith("hf://"):
        if not (match := HUB_PATH.fullmatch(location)):
            raise UserError(f"Expected hf://owner/name or hf://owner/name@revision, not {location}.")
        options = {"revision": match["revision"], "cache_dir": cache_dir}
        return _from_folder(location, _hub_fetch(match["repo"], options), match["repo"], options, cache_dir)
    if location.startswith(("https://", "http://")):
        return _from_file(_download(location, cache_dir), lambda file: None, cache_dir)
    path = Path(location).expanduser().absolute()
    if not path.exists():
        may_be_on_the_hub = HUB_ID.fullmatch(location) and not path.parent.exists()
        hint = f" For a model on the hub, write hf://{location}." if may_be_on_the_hub else ""
        raise UserError(f"There is no run or checkpoint at {location}.{hint}")
    if is_stream(path):
        raise UserError(f"{location} is a pipe or a device. Save the checkpoint as a file first.")
    if path.is_file() and path.name != "model.safetensors":
        return _from_file(path, _files_around(path), cache_dir)
    is_checkpoints_folder = path.name == "checkpoints" and (path / "checkpoint.pth").exists()
    folder = path.parent if path.is_file() or is_checkpoints_folder else path
    return _from_folder(location, files_in(folder), str(folder), {}, cache_dir)


def _from_file(path: Path, fetch: Fetch, cache_dir: str | None) -> Checkpoint:
    contents = read_file(path)
    if "jumpflow_format" in contents:
        with well_formed(path):
            return from_contents(contents, fetch)
    if not (hydra_config := fetch(HYDRA_CONFIG)):
        raise UserError(f"{path} is not a jumpflow checkpoint. One of Meta's needs its folder, with {HYDRA_CONFIG}.")
    with well_formed(f"{path}, or its {HYDRA_CONFIG},"):
        return read_metas_run(contents, hydra_config, cache_dir)


def from_contents(contents: dict[str, Any], fetch: Fetch) -> Checkpoint:
    """A checkpoint of ours. `fetch` finds the files of its work directory."""
    contents = migrated(contents)
    own = {key: _stored_code(key, files, fetch) for key, files in contents["code"].items()}
    return Checkpoint.from_contents(contents, own, _frozen_weights(contents["frozen"], fetch))


def _stored_code(key: str, files: dict[str, str], fetch: Fetch) -> code.Code:
    """The checkpoint's own text is what runs. So the copies are offered for reading only if they are that text."""
    stored = code.Code(files)
    copies = {name: copy for name in files if (copy := fetch(f"{code.FOLDER}/{key}/{name}"))}
    edited = [str(copy) for name, copy in copies.items() if code.read_text(copy) != files[name]]
    if edited:
        log.warning(f"{', '.join(edited)} differs from the code in the checkpoint, and is not used.")
    if edited or len(copies) < len(files):
        return stored
    return code.Code(files, code.common_folder(copies))


def _frozen_weights(name: str | None, fetch: Fetch) -> State:
    if name is None:
        return {}
    if not FROZEN.fullmatch(name) or not (file := fetch(f"checkpoints/{name}")):
        raise UserError(f"This checkpoint needs its frozen weights, {name}, beside it. An export holds them all.")
    frozen = read_file(file)["model"]
    if hash_of(frozen) not in name:
        raise Damaged(f"{file} holds other weights than its name says. Copy it again.")
    return frozen


def _from_folder(
    location: str, fetch: Fetch, name: str, options: dict[str, str | None], cache_dir: str | None
) -> Checkpoint:
    def need(file: str) -> Path:
        if (path := fetch(file)) is None:
            raise UserError(f"{location} lacks its {file}.")
        return path

    if description := fetch("config.json"):
        config = _json_object(description, location)
        if "jumpflow_format" in config:
            with well_formed(description):
                return exports.read_export(config, need)
        if config.get(stock_export.MARK):
            if description := fetch(stock_export.DESCRIPTION):
                with well_formed(description):
                    return exports.read_export(_json_object(description, location), need, is_stock=True)
            log.warning(
                f"{location} has no {stock_export.DESCRIPTION}, so it opens as a causal model and not as a flow."
            )
        return foreign.read(foreign.Published(name, config, need, fetch, options, cache_dir))
    if latest := fetch(LATEST):
        return _from_file(latest, fetch, cache_dir)
    raise UserError(f"{location} holds no {LATEST} and no config.json. Is it a run that has saved, or an export?")


def _json_object(file: Path, location: str) -> dict[str, Any]:
    try:
        value = json.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"The {file.name} of {location} is broken: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"The {file.name} of {location} is broken: it is no JSON object.")
    return value


def files_in(folder: Path) -> Fetch:
    return lambda file: folder / file if (folder / file).is_file() else None


def _files_around(checkpoint: Path) -> Fetch:
    """The files of a checkpoint's work directory. Its own folder stands for checkpoints/, whatever the name."""
    in_run = files_in(checkpoint.parent.parent)
    return lambda file: in_run(file.replace("checkpoints/", f"{checkpoint.parent.name}/", 1))


def _hub_fetch(repo: str, options: dict[str, str | None]) -> Fetch:
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repo, file, revision=options["revision"], cache_dir=options["cache_dir"]))
        except Exception as error:  # its transports raise many kinds
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            if file != "config.json" and getattr(getattr(error.__cause__, "response", None), "status_code", 0) == 404:
                return None  # a mirror of the hub may not say what it is that was not found
            if not isinstance(try_to_load_from_cache(repo, file, **options), str | None):
                return None  # offline, and the cache knows that there is no such file
            if file != LATEST and isinstance(try_to_load_from_cache(repo, LATEST, **options), str):
                return None  # offline, with a run's folder in the cache
            if file != "config.json" and is_offline_mode() and fetch("config.json"):
                return None  # HF_HUB_OFFLINE asks for the model as it is in the cache
            raise UserError(f"Cannot get hf://{repo}: {brief(error)}") from None

    return fetch


def _download(url: str, cache_dir: str | None) -> Path:
    def fill(folder: Path) -> None:
        try:
            download_url_to_file(url, str(folder / "checkpoint.pth"), progress=sys.stderr.isatty())
            read_file(folder / "checkpoint.pth")  # so that a bad download is not cached
        except (OSError, HTTPException, UserError) as error:
            raise UserError(f"Cannot get {url}: {brief(error).replace(str(folder / 'checkpoint.pth'), 'it')}") from None

    return cached(cache_root(cache_dir) / "downloads" / digest(url), fill) / "checkpoint.pth"
