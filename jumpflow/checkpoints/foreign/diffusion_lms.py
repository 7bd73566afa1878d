"""The published diffusion language models. Each is a stock decoder under another attention mask.

A config is read strictly: a switch that is on, and that is not known here, may change what the model computes.
"""

import re
from collections.abc import Callable
from typing import Any

from ...errors import UserError
from ...tokens.pretrained import from_wrapper, load_wrapper
from ..format import Checkpoint, well_formed
from .causal_lm import as_decoder
from .published import Published

SDAR_BLOCK, A2D_BLOCK = 4, 32  # where a config does not say
# Keys that say nothing of the function that the weights compute.
IDLE = re.compile(
    r"_.*|.*_token_id|.*dropout|init.*|(torch_)?dtype|precision|transformers_version|auto_map|model_type|use_cache"
    r"|attn_implementation|flash_attention|block_size|debug|fuse_cross_entropy|micro_forward|skip_checkpoint|ep_size"
)
QWEN_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_act", "attention_bias", "rms_norm_eps", "vocab_size", "tie_word_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings"),
    *("layer_types", "use_sliding_window", "sliding_window", "max_window_layers"),
)
LLADA_KEYS = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "mlp_hidden_size": "intermediate_size",
    "embedding_size": "vocab_size",
    "max_sequence_length": "max_position_embeddings",
    "weight_tying": "tie_word_embeddings",
    "rms_norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
LLADA_SWITCHES = {  # under which it is a Llama
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "rope": True,
    "block_group_size": 1,
}
LLADA_IDLE = ("vocab_size", "mlp_ratio", "alibi_bias_max", "attention_layer_norm_with_affine", "rope_full_precision")
LLADA_NAMES = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"}
LLADA_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}


def read_llada(published: Published) -> Checkpoint:
    _check(published, "LLaDAModelLM", [*LLADA_KEYS, *LLADA_IDLE], LLADA_SWITCHES)
    with well_formed(f"The config.json of {published.name}"):
        theirs = {ours: published.config[key] for key, ours in LLADA_KEYS.items()} | {"model_type": "llama"}
    return _read(published, theirs, "PreTrainedTokenizerFast", renamed=_llamas_name)


def _llamas_name(name: str) -> str:
    match name.removeprefix("model.transformer.").split("."):
        case ["blocks", number, part, "weight"] if part in LLADA_BLOCK_NAMES:
            return f"model.layers.{number}.{LLADA_BLOCK_NAMES[part]}.weight"
        case [part, "weight"] if part in LLADA_NAMES:
            return f"{LLADA_NAMES[part]}.weight"
    return name


def read_dream(published: Published) -> Checkpoint:
    return _read(published, _as_qwen(published, "DreamModel", "qwen2"), shifts=True)


def read_sdar(published: Published) -> Checkpoint:
    theirs = _as_qwen(published, "SDARForCausalLM", "qwen3")
    return _read(published, theirs, block_size=published.config.get("block_size") or SDAR_BLOCK)


def read_a2d(published: Published) -> Checkpoint:
    """Only its name tells the release with blocks from the one without."""
    by_name = A2D_BLOCK if "bd3lm" in published.name.lower().rpartition("/")[2] else None
    theirs = _as_qwen(published, "A2DQwen3LMHeadModel", "qwen3")
    return _read(published, theirs, block_size=published.config.get("block_size") or by_name)


def _as_qwen(published: Published, architecture: str, stock: str) -> dict[str, Any]:
    _check(published, architecture, list(QWEN_KEYS), {})
    return {key: value for key, value in published.config.items() if key in QWEN_KEYS} | {"model_type": stock}


def _check(published: Published, architecture: str, known: list[str], switches: dict[str, Any]) -> None:
    switches = switches | {"architectures": [architecture]}
    for key, value in (dict.fromkeys(switches) | published.config).items():
        is_unknown = key not in known and not IDLE.fullmatch(key) and value
        if value != switches[key] if key in switches else is_unknown:
            raise UserError(
                f"{published.name} has {key}: {value} in its config, a variant that jumpflow cannot compute."
            )


def _read(
    published: Published,
    theirs: dict[str, Any],
    tokenizer_class: str = "Qwen2Tokenizer",
    shifts: bool = False,
    block_size: int | None = None,
    renamed: Callable[[str], str] = str,
) -> Checkpoint:
    """The tokenizer's class is named, as theirs would be remote code."""
    wrapper = load_wrapper(published.name, tokenizer_class, **published.hub_options)
    tokenizer, mask = from_wrapper(wrapper, False), published.config.get("mask_token_id") or wrapper.mask_token_id
    if not isinstance(mask, int) or not 0 <= mask < tokenizer.vocab_size:
        raise UserError(f"Neither the config of {published.name} nor its tokenizer says which token is the mask.")
    theirs = theirs | {"shifts": shifts, "mask_token_id": mask}
    return as_decoder(published, theirs, tokenizer, {"flow.block_size": block_size}, renamed)
