"""Other projects' checkpoints, read as ours: Meta's flow_matching text example, MDLM, and pretrained encoders."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml

from ..config.fields import build, flatten, leaves
from ..config.train import TrainConfig
from ..errors import UserError, brief
from ..parts.blueprint import Blueprint, State
from ..tokens.pretrained import hub_tokenizer, load_tokenizer
from .format import Checkpoint

META_CONFIG = ".hydra/config.yaml"
GPT2 = "openai-community/gpt2"
ENCODER_LENGTH = 128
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


def from_meta(contents: dict[str, Any], config_file: Path, cache_dir: str | None) -> Checkpoint:
    theirs = flatten(yaml.safe_load(config_file.read_text(encoding="utf-8-sig")))
    if "compute.ngpus" not in theirs:
        raise UserError(f"{config_file.parents[1]} is not a run of jumpflow, nor of Meta's text example.")
    ours = {name for name, _, _ in leaves(TrainConfig)}
    keys = {name: value for name, value in theirs.items() if name in ours and name.startswith(("model.", "flow."))}
    keys |= {name: theirs[name] for name in ("data.train", "data.valid")}
    keys |= {"model.time_conditioning": True, "model.predicts_posterior": True, "model.compile": None}
    return _dit(keys, contents["model"], int(contents.get("step", 0)), cache_dir)


def from_mdlm(theirs: dict[str, Any], state: State, cache_dir: str | None) -> Checkpoint:
    if theirs.get("time_conditioning"):
        raise UserError("This MDLM takes its noise level as an input. Only time_conditioning: false is supported.")
    names = {"length": "model_length", "hidden_size": "hidden_dim", "cond_dim": "cond_dim"}
    names |= {"n_blocks": "n_blocks", "n_heads": "n_heads", "dropout": "dropout"}
    keys = {f"model.{ours}": theirs[name] for ours, name in names.items() if name in theirs}
    keys |= {"data.train": "openwebtext", "data.rows": "wrapped", "flow.loss_function": "elbo"}
    return _dit(keys, state, 0, cache_dir)


def _dit(keys: dict[str, Any], theirs: State, step: int, cache_dir: str | None) -> Checkpoint:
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
        state["embedding.weight"] = F.pad(
            state["embedding.weight"], (0, 0, 0, size + 1 - len(state["embedding.weight"]))
        )
    return Checkpoint(Blueprint(config, tokenizer), step, model=state)


def from_encoder(name: str, options: dict[str, Any]) -> Checkpoint:
    """A masked language model from a folder or the hub. Its rows are wrapped, as in its pretraining."""
    import transformers

    from ..model.encoder import Encoder

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        masked_lm, report = transformers.AutoModelForMaskedLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
        )
        special = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the library raises many kinds
        raise UserError(f"{name} is no jumpflow export, MDLM or masked language model: {brief(error)}") from None
    if report["missing_keys"] or special.mask_token_id is None:
        raise UserError(f"{name} has no trained head for masked tokens. Use the pretrained model that it came from.")
    tokenizer, theirs = load_tokenizer(name, False, **options), masked_lm.config
    theirs.mask_token_id = special.mask_token_id
    theirs.longest_row = min(theirs.max_position_embeddings, special.model_max_length)
    try:
        network = Encoder.checked(masked_lm, tokenizer.vocab_size)
    except ValueError as error:
        raise UserError(f"{name} cannot be used as a denoiser: {error}.") from None
    unused = [i for i in (special.mask_token_id, special.pad_token_id) if i not in (None, tokenizer.eos)]
    network.head.bias.data[unused] = -100.0  # no text holds them, so no sample may
    keys = {
        "model.architecture": "encoder",
        "model.length": min(ENCODER_LENGTH, theirs.longest_row),
        "model.hidden_size": theirs.hidden_size,
        "model.n_blocks": theirs.num_hidden_layers,
        "model.n_heads": theirs.num_attention_heads,
        "data.tokenizer": name,
        "data.rows": "wrapped",
    }
    blueprint = Blueprint(build(TrainConfig, keys), tokenizer, encoder=theirs.to_json_string(use_diff=False))
    return Checkpoint(blueprint, model=network.state_dict())
