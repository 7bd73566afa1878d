"""A Hugging Face model in transformers' own class, with no code of its publisher's."""

from typing import Any

import torch

from ..errors import extra


def quiet_transformers() -> Any:
    """Import transformers, and turn off its warnings and its progress bars."""
    transformers = extra("pretrained", "transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_stock(kind: str, name: str, vocab_size: int, **hub_options: Any) -> Any:
    """`kind` names an auto class. transformers would give a missing head random weights, and only warn."""
    transformers = extra("pretrained", "transformers")
    no_code = {"trust_remote_code": False, **hub_options}
    config = transformers.AutoConfig.from_pretrained(name, return_dict=True, **no_code)
    config._attn_implementation = None  # it may name a kernel on the hub, which is code too
    model, report = getattr(transformers, kind).from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True, **no_code
    )
    if any("pooler" not in name for name in report["missing_keys"]):  # nothing here reads BERT's pooler
        raise ValueError("it has no trained head of that kind, or lacks other weights. Use the model that it came from")
    if (rows := len(model.get_input_embeddings().weight)) < vocab_size:
        raise ValueError(f"its tokenizer has {vocab_size:,} tokens, and its weights {rows:,}")
    for parameter in model.parameters():  # they may be mapped from a file, which could be written over
        parameter.data = parameter.data.clone()
    _merge_adapter(model)
    return model


def _merge_adapter(model: Any) -> None:
    """transformers applies a peft adapter that lies beside the weights. Merge it, so that plain layers remain."""
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "unload_and_optionally_merge_module"):  # the adapter has a whole copy of this layer
            model.set_submodule(name, layer.unload_and_optionally_merge_module(True, False, None))
        elif hasattr(layer, "base_layer"):
            layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.clone())  # it may be a tied one
            layer.merge()
            model.set_submodule(name, layer.base_layer)
