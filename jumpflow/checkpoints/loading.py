"""The one loader behind `work_dir=`, `init_from=` and `jumpflow.load`."""

import json
import os
import re
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

from ..data.corpora import HUB_ID
from ..errors import UserError, brief
from ..system.cache import cache_root, cached, digest
from ..system.console import progress
from . import exports, foreign
from .format import Checkpoint, read_file

LATEST = "checkpoints/checkpoint.pth"
HUB_PATH = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>.+))?")
Fetch = Callable[[str], Path | None]  # the local copy of a file of a folder or repository, if it has that file


def load_checkpoint(location: str | os.PathLike[str], cache_dir: str | None = None) -> Checkpoint:
    location = os.fspath(location)
    if location.startswith("hf://"):
        if not (match := HUB_PATH.fullmatch(location)):
            raise UserError(f"Expected hf://owner/name or hf://owner/name@revision, not {location}.")
        options = {"revision": match["revision"], "cache_dir": cache_dir}
        return _from_folder(location, _hub_fetch(match["repo"], options), match["repo"], options, cache_dir)
    if location.startswith(("https://", "http://")):
        return _from_file(_download(location, cache_dir), None, cache_dir)
    path = Path(location).expanduser().absolute()
    if not path.exists():
        hint = f" For a model on the hub, write hf://{location}." if HUB_ID.fullmatch(location) else ""
        raise UserError(f"There is no run or checkpoint at {location}.{hint}")
    if path.is_file() and path.name != "model.safetensors":
        return _from_file(path, _local_fetch(path.parent.parent)(foreign.META_CONFIG), cache_dir)
    folder = (
        path.parent if path.is_file() or ((path / "checkpoint.pth").exists() and path.name == "checkpoints") else path
    )
    return _from_folder(location, _local_fetch(folder), str(folder), {}, cache_dir)


def _from_file(path: Path, hydra_config: Path | None, cache_dir: str | None) -> Checkpoint:
    contents = read_file(path)
    if "jumpflow_format" in contents:
        return Checkpoint.from_contents(contents)
    if hydra_config is None:
        raise UserError(
            f"{path} is not a jumpflow checkpoint. One of Meta's needs its folder, with .hydra/config.yaml."
        )
    return foreign.from_meta(contents, hydra_config, cache_dir)


def _from_folder(
    location: str, fetch: Fetch, name: str, options: dict[str, str | None], cache_dir: str | None
) -> Checkpoint:
    def need(file: str) -> Path:
        if (path := fetch(file)) is None:
            raise UserError(f"{location} lacks its {file}.")
        return path

    if description := fetch("config.json"):
        try:
            config = json.loads(description.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise UserError(f"The config.json of {location} is broken: {error}") from None
        if "jumpflow_format" in config:
            return exports.read_export(config, need)
        if config.get("model_type") == "mdlm":
            return foreign.from_mdlm(config, exports.read_weights(need("model.safetensors")), cache_dir)
        return foreign.from_encoder(name, options)
    if latest := fetch(LATEST):
        return _from_file(latest, fetch(foreign.META_CONFIG), cache_dir)
    raise UserError(f"{location} holds no {LATEST} and no config.json. Is it a run that has saved, or an export?")


def _local_fetch(folder: Path) -> Fetch:
    return lambda file: folder / file if (folder / file).is_file() else None


def _hub_fetch(repo: str, options: dict[str, str | None]) -> Fetch:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repo, file, revision=options["revision"], cache_dir=options["cache_dir"]))
        except Exception as error:  # its transports raise many kinds
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            if file != LATEST and isinstance(try_to_load_from_cache(repo, LATEST, **options), str):
                return None  # offline, with a run's folder in the cache
            raise UserError(f"Cannot get hf://{repo}: {brief(error)}") from None

    return fetch


def _download(url: str, cache_dir: str | None) -> Path:
    def fill(folder: Path) -> None:
        try:
            with (
                urllib.request.urlopen(url, timeout=60) as response,
                (folder / "checkpoint.pth").open("wb") as file,
                progress("Downloading", response.length, "bytes") as bar,
            ):
                while block := response.read(1 << 20):
                    bar.advance(file.write(block))
            read_file(folder / "checkpoint.pth", verify=True)  # so that a bad download is not cached
        except (OSError, HTTPException, UserError) as error:
            raise UserError(f"Cannot get {url}: {brief(error).replace(str(folder / 'checkpoint.pth'), 'it')}") from None

    return cached(cache_root(cache_dir) / "downloads" / digest(url), fill) / "checkpoint.pth"
