"""Exports: a checkpoint's description in `config.json`, beside one set of weights, the tokenizer and any code."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..config.fields import flatten
from ..config.train import TrainConfig
from ..errors import UserError, brief
from ..model.lora import in_pefts_format
from ..parts import code
from ..parts.weights import State
from ..system.cache import digest
from .format import Checkpoint, Damaged, hash_of, migrated

EMBEDDINGS = "embeddings.safetensors"


def write_export(checkpoint: Checkpoint, which: str | None, dtype: torch.dtype, folder: Path) -> None:
    which, state = checkpoint.weights(which)
    weights = {}
    for name, tensor in state.items():
        keeps_its_type = name in checkpoint.buffers or tensor.dtype == torch.float64 or not tensor.is_floating_point()
        weights[name] = tensor.detach().to(tensor.dtype if keeps_its_type else dtype, copy=True).contiguous()
    try:
        safetensors.torch.save_file(weights, folder / "model.safetensors")
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write the export: {brief(error)}") from None
    _write_adapter(weights, checkpoint.blueprint.config, folder)
    contents = replace(checkpoint, model=None, ema=None, training=None, frozen={}).contents()
    code.write_code(checkpoint.blueprint.code, folder)
    contents["code"] = {key: list(files) for key, files in contents["code"].items()}
    contents |= {"weights": which, "weights_hash": _checksum(weights, contents)}
    contents["config"]["work_dir"] = contents["config"]["data"]["cache_dir"] = None
    if contents["token_counts"] is not None:
        contents["token_counts"] = contents["token_counts"].tolist()
    if (embeddings := contents["embeddings"]) is not None:
        (folder / EMBEDDINGS).write_bytes(safetensors.torch.save({"embeddings": embeddings}))
        contents["embeddings"] = hash_of({"embeddings": embeddings})
    contents["tokenizer"] = spec = dict(contents["tokenizer"])
    if "json" in spec:
        (folder / "tokenizer.json").write_text(spec["json"], encoding="utf-8")
        spec["sha256"] = _vocabulary_hash(spec.pop("json"))
    (folder / "config.json").write_text(json.dumps(contents, indent=2) + "\n")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors lets only the owner read it


def _write_adapter(weights: State, config: TrainConfig, folder: Path) -> None:
    """For peft, if there is one of its kind. We read the adapter from model.safetensors, with all the rest."""
    described, tensors = in_pefts_format(weights, config.model.lora_rank or 0)
    if not tensors:
        return
    published, origin = config.data.tokenizer, (config.init_from or "").removeprefix("hf://").partition("@")[0]
    if Path(published).name == Path(origin).name:  # a run in between may have changed that model's weights
        described["base_model_name_or_path"] = published
    (folder / "adapter_config.json").write_text(json.dumps(described, indent=2) + "\n")
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors))


def read_export(contents: dict[str, Any], need: Callable[[str], Path]) -> Checkpoint:
    contents = migrated(contents)
    spec = contents["tokenizer"]
    if "sha256" in spec:
        spec["json"] = need("tokenizer.json").read_text(encoding="utf-8-sig")
        if _vocabulary_hash(spec["json"]) != spec.pop("sha256"):
            raise UserError("This export's tokenizer.json does not match its weights: it is not the one it came with.")
    if contents["token_counts"] is not None:
        contents["token_counts"] = torch.tensor(contents["token_counts"])
    if contents.get("embeddings"):
        stored = read_weights(file := need(EMBEDDINGS))
        if hash_of(stored) != contents["embeddings"]:
            raise Damaged(f"{file} is damaged, or is not the one that this export came with. Copy it again.")
        contents["embeddings"] = stored["embeddings"]
    weights = read_weights(file := need("model.safetensors"))
    if "weights_hash" in contents and contents["weights_hash"] != _checksum(weights, contents):  # format 1 has none
        raise Damaged(f"{file} is damaged, or its config.json has been changed. Copy it again.")
    contents["ema" if contents["weights"] == "ema" else "model"] = weights
    return Checkpoint.from_contents(contents, _read_code(contents["code"], need), frozen={})


def _checksum(weights: State, contents: dict[str, Any]) -> str:
    """It also covers what says how to read the weights, and cannot be told from their shapes."""
    keys = flatten(contents["config"])
    meaning = [keys[name] for name in ("model.n_heads", "model.time_conditioning", "model.predicts_posterior")]
    return digest(hash_of(weights), meaning, keys["flow.source_distribution"], contents["labels"])


def _read_code(names: dict[str, list[str]], need: Callable[[str], Path]) -> dict[str, code.Code]:
    parts = {}
    for key, files in names.items():
        code.Code(dict.fromkeys(files, ""))  # it refuses names that lead out of the folder
        paths = {name: need(f"{code.FOLDER}/{key}/{name}") for name in files}
        texts = {name: code.read_text(path) for name, path in paths.items()}
        parts[key] = code.Code(texts, code.common_folder(paths))
    return parts


def read_weights(path: Path) -> State:
    try:
        return safetensors.torch.load_file(path, backend="pread")  # not mapped: the file may be written over
    except safetensors.SafetensorError:
        raise Damaged(f"{path} is cut short or damaged. Copy it again.") from None


def _vocabulary_hash(tokenizer_json: str) -> str | None:
    """It does not change if an editor or git reformats the file."""
    try:
        return hashlib.sha256(json.dumps(json.loads(tokenizer_json)["model"], sort_keys=True).encode()).hexdigest()
    except (ValueError, KeyError):
        return None
