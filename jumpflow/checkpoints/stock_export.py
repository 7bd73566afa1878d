"""The export of a converted causal model, which is also an ordinary folder of transformers.

model.safetensors, config.json, generation_config.json, tokenizer_config.json, chat_template.jinja
    the causal model, under transformers' names and with its adapter merged
jumpflow.json, jumpflow.safetensors
    the description that any export has, and the weights that only the flow has: the mask's and the adapter's
"""

import json
from pathlib import Path
from typing import Any

import torch

from ..model.lora import ADAPTER, merged, unmerged
from ..parts.blueprint import Blueprint
from ..parts.weights import State

DESCRIPTION, OWN_WEIGHTS = "jumpflow.json", "jumpflow.safetensors"
MARK = "jumpflow_export"  # the key of config.json that says that there is a description
OUR_ENTRIES = ("shifts", "starts_texts", "starts_chats", "mask_token_id")
BODY = "body."


def is_merged(model_config: dict[str, Any]) -> bool:
    """A drafter's adapter acts at masks alone, so merging it would change the model that it drafts for."""
    return not model_config["options"].get("frozen_causal")


def split_weights(state: State, merge: bool) -> tuple[State, State]:
    """The weights that transformers reads, and the others."""
    own = {name: tensor for name, tensor in state.items() if ADAPTER.fullmatch(name) or not name.startswith(BODY)}
    plain = merged(state, scale=1.0 if merge else 0.0)
    return {name.removeprefix(BODY): tensor for name, tensor in plain.items() if name not in own}, own


def joined_weights(theirs: State, own: State, was_merged: bool) -> State:
    """The opposite of `split_weights`, so that the adapter can go on training."""
    return unmerged({BODY + name: tensor for name, tensor in theirs.items()} | own, scale=1.0 if was_merged else 0.0)


def write_configs(blueprint: Blueprint, dtype: torch.dtype, folder: Path) -> None:
    tokenizer: Any = blueprint.tokenizer
    name_of = tokenizer.backend.id_to_token
    chat = tokenizer.spec.get("chat") or {"tokens": {"bos_token": name_of(tokenizer.bos)}}
    special = {"pad_token": name_of(tokenizer.eos)} | chat["tokens"] | {"eos_token": name_of(tokenizer.eos)}
    ids = {"bos_token_id": tokenizer.bos, "pad_token_id": tokenizer.backend.token_to_id(special["pad_token"])}
    network: Any = blueprint.skeleton()
    config = {name: value for name, value in blueprint.theirs.items() if name not in (*OUR_ENTRIES, "_name_or_path")}
    config |= {"architectures": [type(network.body).__name__], "dtype": str(dtype).removeprefix("torch.")}
    files = {
        "config.json": config | {"eos_token_id": tokenizer.eos, MARK: True},
        "generation_config.json": ids | {"eos_token_id": blueprint.layout.stop_tokens},
        "tokenizer_config.json": special
        | {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": network.context},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
    if "template" in chat:
        (folder / "chat_template.jinja").write_text(chat["template"], encoding="utf-8")
