"""A Hugging Face model in transformers' own class, with no code of its publisher's."""

from typing import Any

import torch

from ...errors import extra


def load_stock(kind: str, name: str, vocab_size: int, **hub_options: Any) -> Any:
    """`kind` names an auto class. transformers would give a missing head random weights, and only warn."""
    transformers = extra("pretrained", "transformers")
    no_code = {"trust_remote_code": False, **hub_options}
    config = transformers.AutoConfig.from_pretrained(name, return_dict=True, **no_code)
    config._attn_implementation = None  # it may name a kernel on the hub, which is code too
    model, report = getattr(transformers, kind).from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True, **no_code
    )
    if report["missing_keys"]:
        raise ValueError("it has no trained head of that kind. Use the pretrained model that it came from")
    if (rows := len(model.get_input_embeddings().weight)) < vocab_size:
        raise ValueError(f"its tokenizer has {vocab_size:,} tokens, and its weights {rows:,}")
    return model
