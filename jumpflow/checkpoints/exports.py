"""Exports: a checkpoint's description in `config.json`, beside one set of weights, the tokenizer and any code.

That of a converted causal model is laid out for transformers too: see `stock_export.py`.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..config.fields import flatten
from ..errors import UserError, brief
from ..model.lora import in_pefts_format
from ..parts import code
from ..parts.blueprint import Blueprint
from ..parts.weights import State
from ..system.cache import digest
from . import stock_export
from .format import Checkpoint, Damaged, hash_of, migrated

WEIGHTS, TENSORS, ADAPTER_FOLDER = "model.safetensors", "tensors.safetensors", "adapter"


def write_export(checkpoint: Checkpoint, which: str | None, dtype: torch.dtype, folder: Path) -> None:
    (which, state), blueprint = checkpoint.weights(which), checkpoint.blueprint
    files, description, adapter_folder = {WEIGHTS: state}, "config.json", folder
    if blueprint.is_causal_lm:
        theirs, own = stock_export.split_weights(state, stock_export.is_merged(asdict(blueprint.config.model)))
        files, description = {WEIGHTS: theirs, stock_export.OWN_WEIGHTS: own}, stock_export.DESCRIPTION
        stock_export.write_configs(blueprint, dtype, folder)
        adapter_folder = folder / ADAPTER_FOLDER  # transformers would apply one beside the weights a second time
    weights: State = {}
    for name, tensors in files.items():
        weights |= _write_weights(tensors, dtype, checkpoint.buffers, folder / name)
    _write_adapter(weights, blueprint, adapter_folder)
    contents = replace(checkpoint, model=None, ema=None, training=None, frozen={}).contents()
    code.write_code(checkpoint.blueprint.code, folder)
    contents["code"] = {key: list(files) for key, files in contents["code"].items()}
    contents |= {"weights": which, "weights_hash": _checksum(weights, contents)}
    contents["config"]["work_dir"] = contents["config"]["data"]["cache_dir"] = None
    if tensors := contents["tensors"]:
        (folder / TENSORS).write_bytes(safetensors.torch.save(tensors))
        contents["tensors"] = hash_of(tensors)
    contents["tokenizer"] = spec = dict(contents["tokenizer"])
    if "json" in spec:
        (folder / "tokenizer.json").write_text(spec["json"], encoding="utf-8")
        spec["sha256"] = _vocabulary_hash(spec.pop("json"))
    (folder / description).write_text(json.dumps(contents, indent=2) + "\n")
    for name in files:
        shutil.copymode(folder / description, folder / name)  # safetensors lets only the owner read its files


def _write_weights(state: State, dtype: torch.dtype, buffers: Collection[str], file: Path) -> State:
    weights = {}
    for name, tensor in state.items():
        keeps_its_type = name in buffers or tensor.dtype == torch.float64 or not tensor.is_floating_point()
        weights[name] = tensor.detach().to(tensor.dtype if keeps_its_type else dtype, copy=True).contiguous()
    try:
        safetensors.torch.save_file(weights, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write the export: {brief(error)}") from None
    return weights


def _write_adapter(weights: State, blueprint: Blueprint, folder: Path) -> None:
    """Write the adapter for peft, if it is of peft's kind. We read it with all the other weights."""
    config = blueprint.config
    described, tensors = in_pefts_format(weights, config.model.lora_rank or 0)
    if not tensors:
        return
    published, origin = config.data.tokenizer, (config.init_from or "").removeprefix("hf://").partition("@")[0]
    if Path(published).name == Path(origin).name:  # a run in between may have changed that model's weights
        described["base_model_name_or_path"] = published
    if blueprint.is_causal_lm:
        described["task_type"] = "CAUSAL_LM"
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(described, indent=2) + "\n")
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors))


def read_export(contents: dict[str, Any], need: Callable[[str], Path], is_stock: bool = False) -> Checkpoint:
    """`contents` is its description. If it `is_stock`, the weights are under transformers' names."""
    contents = migrated(contents)
    spec = contents["tokenizer"]
    if "sha256" in spec:
        spec["json"] = need("tokenizer.json").read_text(encoding="utf-8-sig")
        if _vocabulary_hash(spec["json"]) != spec.pop("sha256"):
            raise UserError("This export's tokenizer.json does not match its weights: it is not the one it came with.")
    contents["tensors"] = _read_tensors(contents["tensors"], need)
    weights = read_weights(file := need(WEIGHTS))
    own = read_weights(need(stock_export.OWN_WEIGHTS)) if is_stock else {}
    has_checksum = "weights_hash" in contents  # format 1 has none
    if has_checksum and contents["weights_hash"] != _checksum(weights | own, contents):
        raise Damaged(f"{file} is damaged, or a file that describes it has been changed. Copy it again.")
    if is_stock:
        weights = stock_export.joined_weights(weights, own, stock_export.is_merged(contents["config"]["model"]))
    contents["ema" if contents["weights"] == "ema" else "model"] = weights
    return Checkpoint.from_contents(contents, _read_code(contents["code"], need), frozen={})


def _read_tensors(described: str | dict[str, Any], need: Callable[[str], Path]) -> State:
    """The description has their hash. Up to format 2, it had the counts themselves, and a hash of the embeddings."""

    def checked(name: str, expected: str) -> State:
        if hash_of(stored := read_weights(file := need(name))) != expected:
            raise Damaged(f"{file} is damaged, or is not the one that this export came with. Copy it again.")
        return stored

    if isinstance(described, str):
        return checked(TENSORS, described)
    return {
        name: checked("embeddings.safetensors", value)["embeddings"] if name == "metric" else torch.tensor(value)
        for name, value in described.items()
    }


def _checksum(weights: State, contents: dict[str, Any]) -> str:
    """A hash of the weights, and of whatever says how to read them and cannot be told from their shapes."""
    keys = flatten(contents["config"])
    meaning = [keys[name] for name in ("model.n_heads", "model.time_conditioning", "model.predicts_posterior")]
    meaning += contents.get("conditions", [])
    return digest(hash_of(weights), meaning, keys["flow.source_distribution"], contents["labels"])


def _read_code(names: dict[str, list[str]], need: Callable[[str], Path]) -> dict[str, code.Code]:
    parts = {}
    for key, files in names.items():
        code.Code(dict.fromkeys(files, ""))  # it rejects names that lead out of the folder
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
    """A hash of the vocabulary that does not change if an editor or git reformats its file."""
    try:
        return hashlib.sha256(json.dumps(json.loads(tokenizer_json)["model"], sort_keys=True).encode()).hexdigest()
    except (ValueError, KeyError):
        return None
