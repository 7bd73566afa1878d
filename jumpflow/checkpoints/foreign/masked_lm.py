"""A Hugging Face masked language model."""

from ...config.fields import build
from ...config.train import TrainConfig
from ...errors import UserError, brief
from ...parts.blueprint import Blueprint
from ...parts.weights import tensors_of
from ...system.stock import load_stock
from ...tokens.pretrained import from_wrapper, load_wrapper
from ..format import Checkpoint
from .published import Published

ENCODER_LENGTH = 128


def read(published: Published) -> Checkpoint:
    """Read a masked language model. Its sequences are wrapped, as in its pretraining."""
    from ...model.encoder import Encoder

    name, options = published.name, published.hub_options
    special = load_wrapper(name, "AutoTokenizer", **options)
    tokenizer = from_wrapper(special, allow_unknown=False)
    try:
        masked_lm = load_stock("AutoModelForMaskedLM", name, tokenizer.vocab_size, **options)
    except Exception as error:  # the library raises many kinds
        raise UserError(f"{name} is no jumpflow export, MDLM or masked language model: {brief(error)}") from None
    if special.mask_token_id is None:
        raise UserError(f"The tokenizer of {name} has no mask token. Use the pretrained model that it came from.")
    theirs = masked_lm.config
    theirs.mask_token_id = special.mask_token_id
    # RoBERTa counts its positions from after the padding's id.
    before_the_first = getattr(getattr(masked_lm.base_model, "embeddings", None), "padding_idx", -1) + 1
    theirs.longest_row = min(theirs.max_position_embeddings - before_the_first, special.model_max_length)
    is_protein = theirs.model_type == "esm"
    if is_protein:  # its tokenizer states no limit, and in its training every protein came right after the BOS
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
