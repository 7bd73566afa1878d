"""The DiT over GPT-2's tokens that Meta's text example and MDLM both store, under our names."""

import re
from typing import Any

import torch
import torch.nn.functional as F

from ...config.fields import build
from ...config.train import TrainConfig
from ...parts.blueprint import Blueprint
from ...parts.weights import State
from ...tokens.pretrained import hub_tokenizer
from ..format import Checkpoint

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


def read_dit(keys: dict[str, Any], theirs: State, step: int, cache_dir: str | None) -> Checkpoint:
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
