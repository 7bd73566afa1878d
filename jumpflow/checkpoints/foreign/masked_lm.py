"""A Hugging Face masked language model."""

import torch

from ...config.fields import build
from ...config.train import TrainConfig
from ...errors import UserError, brief
from ...parts.blueprint import Blueprint
from ...parts.weights import tensors_of
from ...tokens.pretrained import load_tokenizer
from ..format import Checkpoint
from .published import Published

ENCODER_LENGTH = 128


def read(published: Published) -> Checkpoint:
    """Its rows are wrapped, as in its pretraining."""
    import transformers

    from ...model.encoder import Encoder

    name, options = published.name, published.hub_options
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
    is_protein = theirs.model_type == "esm"
    if is_protein:  # its tokenizer states no limit, and it has only ever met a protein that starts its row
        theirs.longest_row, theirs.starts_texts = theirs.max_position_embeddings - 2, True
    try:
        network = Encoder.checked(masked_lm, tokenizer.vocab_size)
    except ValueError as error:
        raise UserError(f"{name} cannot be used as a denoiser: {error}.") from None
    unused = [i for i in (special.mask_token_id, special.pad_token_id) if i not in (None, tokenizer.eos)]
    network.head.bias.data[unused] = -100.0  # no text holds them, so no sample may
    keys = {
        "model.architecture": "encoder",
        "model.length": theirs.longest_row if is_protein else min(ENCODER_LENGTH, theirs.longest_row),
        "model.hidden_size": theirs.hidden_size,
        "model.n_blocks": theirs.num_hidden_layers,
        "model.n_heads": theirs.num_attention_heads,
        "model.time_conditioning": False,
        "data.tokenizer": name,
        "data.rows": "wrapped",
    }
    blueprint = Blueprint(build(TrainConfig, keys), tokenizer, pretrained=theirs.to_json_string(use_diff=False))
    return Checkpoint(blueprint, model=tensors_of(network), not_carried=("model.length",) if is_protein else ())
