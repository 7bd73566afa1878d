"""A Hugging Face causal language model. As it stands it is autoregressive, and fine-tuning makes it a flow."""

import json
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...config.fields import as_flat, build, listed
from ...config.train import TrainConfig
from ...data.conversations import Conversation
from ...errors import UserError, brief
from ...parts.blueprint import Blueprint
from ...parts.weights import State, misfits, tensors_of
from ...system.stock import load_stock
from ...tokens.chat import chat_of
from ...tokens.pretrained import load_tokenizer
from ...tokens.tokenizers import Subwords
from ..exports import read_weights
from ..format import Checkpoint, well_formed
from .published import Published

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "gpt2": "GPT-2"}
LENGTH = 1024
INDEX = "model.safetensors.index.json"
DROPOUTS = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop")
NO_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # older releases stored them
HEAD = "body.lm_head.weight"
AS_IT_STANDS = {"flow.block_size": 1, "flow.ar_weight": 1.0}


def read(published: Published) -> Checkpoint:
    tokenizer = load_tokenizer(published.name, False, **published.hub_options)
    theirs = published.config | {"shifts": True, "mask_token_id": None}
    checkpoint = as_decoder(published, theirs, tokenizer, AS_IT_STANDS, _with_gpt2s_prefix)
    return replace(checkpoint, not_carried=(*checkpoint.not_carried, *AS_IT_STANDS))


def _with_gpt2s_prefix(name: str) -> str:
    return f"transformer.{name}" if name.startswith(("h.", "wte.", "wpe.", "ln_f.")) else name


def as_decoder(
    published: Published,
    theirs: dict[str, Any],
    tokenizer: Subwords,
    keys: dict[str, Any],
    renamed: Callable[[str], str],
) -> Checkpoint:
    """`theirs` is the config of a stock class. Rows of the output that pad it beyond the tokenizer are left out."""
    config = _stock_config(published.name, theirs, tokenizer.vocab_size)
    stored = (_adapted_weights(published) if published.has_adapter else _stored_weights(published)).items()
    state = {f"body.{renamed(name)}": tensor for name, tensor in stored if not name.endswith(NO_WEIGHTS)}
    if config.tie_word_embeddings and HEAD in state:
        embedding = "transformer.wte" if config.model_type == "gpt2" else "model.embed_tokens"
        config.tie_word_embeddings = _tie(state, f"body.{embedding}.weight")
    config.starts_texts = tokenizer.backend.encode("").ids[:1] == [tokenizer.bos]
    config.starts_chats = config.starts_texts and _template_has_bos(tokenizer)
    config.eos_token_id = _stop_tokens(published)
    keys = keys | {
        "model.architecture": "decoder",
        "model.length": min(LENGTH, config.max_position_embeddings),
        "model.hidden_size": config.hidden_size,
        "model.n_blocks": config.num_hidden_layers,
        "model.n_heads": config.num_attention_heads,
        "model.time_conditioning": False,
        "data.tokenizer": published.name,
    }
    blueprint = Blueprint(build(TrainConfig, keys), tokenizer, pretrained=config.to_json_string(use_diff=False))
    network: Any = blueprint.skeleton()
    wanted = tensors_of(network)
    table = next(name for name, tensor in wanted.items() if tensor is network.embedding.weight)
    for name in {table, HEAD} & state.keys():
        state[name] = state[name][: tokenizer.vocab_size]
    if "mask" in wanted and table in state:
        state["mask"] = state[table].mean(0).float()
    if odd := misfits(network, state):
        names = ", ".join(name.removeprefix("body.") for name in odd[:3])
        raise UserError(f"The weights of {published.name} do not fit its config: {len(odd)} differ, such as {names}.")
    return Checkpoint(blueprint, model=state, not_carried=("model.length",))


def _template_has_bos(tokenizer: Subwords) -> bool:
    with suppress(UserError):  # it has no template, or one that takes no plain conversation
        return chat_of(tokenizer).prompt(Conversation.of("a"))[:1] == [tokenizer.bos]
    return True


def _stop_tokens(published: Published) -> list[int]:
    """The tokens that `generate` stops at: the ids in generation_config.json, or else those in config.json."""
    stops = published.config.get("eos_token_id")
    if file := published.fetch("generation_config.json"):
        with well_formed(file):
            stops = json.loads(file.read_text(encoding="utf-8-sig")).get("eos_token_id", stops)
    with well_formed(f"The eos_token_id of {published.name}"):
        return [operator.index(token) for token in listed(stops)]


def _tie(state: State, table: str) -> bool:
    """Keep a tied head once, as the table. As in transformers, one that differs from the table stays untied."""
    if not state.setdefault(table, state[HEAD]).equal(state[HEAD]):
        return False
    del state[HEAD]
    return True


def _stock_config(name: str, theirs: dict[str, Any], vocab_size: int) -> Any:
    from transformers import AutoConfig

    if "quantization_config" in theirs:
        raise UserError(f"{name} is quantized. Use the model that it was made from.")
    with well_formed(f"The config.json of {name}"):
        try:
            config = AutoConfig.for_model(**{key: value for key, value in theirs.items() if key != "auto_map"})
        except Exception as error:  # its validators raise many kinds
            raise ValueError(brief(error)) from None
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()) or theirs.get("add_cross_attention"):
        raise UserError(f"{name} has sliding-window or cross attention, which jumpflow does not compute.")
    if theirs.get("is_causal") is False and theirs["mask_token_id"] is None:
        raise UserError(f"{name} has is_causal false, and so is no causal language model.")
    if config.vocab_size < vocab_size:
        raise UserError(f"The tokenizer of {name} has {vocab_size:,} tokens, and its weights {config.vocab_size:,}.")
    config.vocab_size, config.pad_token_id = vocab_size, None  # the pad's embedding would get no gradient
    config.return_dict = True
    for key in filter(lambda key: hasattr(config, key), DROPOUTS):
        setattr(config, key, 0.0)
    return config


def _adapted_weights(published: Published) -> State:
    try:
        return dict(load_stock("AutoModelForCausalLM", published.name, 0, **published.hub_options).state_dict())
    except Exception as error:  # the libraries raise many kinds
        raise UserError(f"Cannot apply the adapter beside the weights of {published.name}: {brief(error)}") from None


def _stored_weights(published: Published) -> State:
    """The files are read and not mapped, so the weights stay as they are if a file is written over."""
    files = ["model.safetensors"]
    if not published.fetch(files[0]) and (index := published.fetch(INDEX)):
        with well_formed(index):
            files = sorted(set(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values()))
            if any("/" in file for file in files):
                raise ValueError("it names a file in another folder")
    return {name: tensor for file in files for name, tensor in read_weights(published.need(file)).items()}


def resized(checkpoint: Checkpoint, block_size: int | None, row_length: int | None) -> Checkpoint:
    """A pretrained decoder, with the sizes that its config leaves open."""
    blueprint = checkpoint.blueprint
    theirs = blueprint.theirs if checkpoint.not_carried else {}
    if block_size and not (theirs.get("model_type") == "qwen3" and theirs["mask_token_id"] is not None):
        raise UserError(
            "block_size is for SDAR and A2D, whose releases differ in it. "
            "To draw a full-sequence model in blocks, use approximate_cache."
        )
    if not theirs and not blueprint.context:
        raise UserError("row_length is for a pretrained decoder. This run has the length that it was trained at.")
    block_size = block_size or blueprint.config.flow.block_size
    length = row_length or blueprint.config.model.length
    keys = {"flow.block_size": block_size, "model.length": length - length % (block_size or 1)}
    config = build(TrainConfig, as_flat(blueprint.config) | keys)
    return replace(checkpoint, blueprint=replace(blueprint, config=config), row_length=row_length)
