"""MDLM's checkpoints, and runs of Meta's flow_matching text example. Both are a DiT over GPT-2's tokens."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml

from ...config.fields import build, flatten, leaves
from ...config.train import TrainConfig
from ...errors import UserError
from ...parts.blueprint import Blueprint
from ...parts.weights import State
from ...tokens.pretrained import hub_tokenizer
from ..exports import read_weights
from ..format import Checkpoint
from .published import Published

GPT2 = "openai-community/gpt2"
DIT_NAMES = [  # applied in this order
    (r"^(module\.|_orig_mod\.|backbone\.)+", ""),
    (r"^vocab_embed\.(weight|embedding)", "embedding.weight"),
    (r"^(time_embedding|sigma_map)\.mlp", "time"),
    (r"^output_layer\.linear", "head"),
    (r"^output_layer\.norm_final\.weight", "gain"),
    (r"^output_layer\.", ""),
    (r"adaLN_modulation", "modulation"),
    (r"norm1\.weight", "attention_gain"),
    (r"norm2\.weight", "mlp_gain"),
    (r"attn_qkv", "qkv"),
    (r"attn_out", "out"),
    (r"mlp\.0", "up"),
    (r"mlp\.2", "down"),
]


def read_mdlm(published: Published) -> Checkpoint:
    theirs = published.config
    if theirs.get("time_conditioning"):
        raise UserError("This MDLM takes its noise level as an input. Only time_conditioning: false is supported.")
    names = {"length": "model_length", "hidden_size": "hidden_dim", "cond_dim": "cond_dim"}
    names |= {"n_blocks": "n_blocks", "n_heads": "n_heads", "dropout": "dropout"}
    keys = {f"model.{ours}": theirs[name] for ours, name in names.items() if name in theirs}
    keys |= {"data.train": "openwebtext", "data.rows": "wrapped", "flow.loss_function": "elbo"}
    return _under_our_names(keys, read_weights(published.need("model.safetensors")), 0, published.cache_dir)


def read_metas_run(contents: dict[str, Any], config_file: Path, cache_dir: str | None) -> Checkpoint:
    theirs = flatten(yaml.safe_load(config_file.read_text(encoding="utf-8-sig")))
    if "compute.ngpus" not in theirs:
        raise UserError(f"{config_file.parents[1]} is not a run of jumpflow, nor of Meta's text example.")
    ours = {name for name, _, _ in leaves(TrainConfig)}
    keys = {name: value for name, value in theirs.items() if name in ours and name.startswith(("model.", "flow."))}
    keys |= {name: theirs[name] for name in ("data.train", "data.valid")}
    keys |= {"model.time_conditioning": True, "model.predicts_posterior": True, "model.compile": None}
    return _under_our_names(keys, contents["model"], int(contents.get("step", 0)), cache_dir)


def _under_our_names(keys: dict[str, Any], theirs: State, step: int, cache_dir: str | None) -> Checkpoint:
    config = build(TrainConfig, keys | {"model.architecture": "dit", "data.tokenizer": GPT2})
    tokenizer = hub_tokenizer(GPT2, False, cache_dir)
    state = {}
    for name, tensor in theirs.items():
        for pattern, replacement in DIT_NAMES:
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    state.pop("rotary_emb.inv_freq", None)
    for block in (name.removesuffix("qw.weight") for name in list(state) if name.endswith("qw.weight")):
        state[f"{block}qkv.weight"] = torch.cat([state.pop(f"{block}{part}w.weight") for part in "qkv"])
    size = tokenizer.vocab_size
    if len(state.get("head.bias", ())) in (size, size + 1):
        # Their mask has a logit, which ours lacks; their uniform source has no mask to embed, where ours has a blank.
        state["head.weight"], state["head.bias"] = state["head.weight"][:size], state["head.bias"][:size]
        missing_rows = size + 1 - len(state["embedding.weight"])
        state["embedding.weight"] = F.pad(state["embedding.weight"], (0, 0, 0, missing_rows))
    return Checkpoint(Blueprint(config, tokenizer), step, model=state)
