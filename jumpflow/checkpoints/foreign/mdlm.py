"""MDLM's published checkpoints."""

from ...errors import UserError
from ..exports import read_weights
from ..format import Checkpoint
from .gpt2_dit import read_dit
from .published import Published


def read(published: Published) -> Checkpoint:
    theirs = published.config
    if theirs.get("time_conditioning"):
        raise UserError("This MDLM takes its noise level as an input. Only time_conditioning: false is supported.")
    names = {"length": "model_length", "hidden_size": "hidden_dim", "cond_dim": "cond_dim"}
    names |= {"n_blocks": "n_blocks", "n_heads": "n_heads", "dropout": "dropout"}
    keys = {f"model.{ours}": theirs[name] for ours, name in names.items() if name in theirs}
    keys |= {"data.train": "openwebtext", "data.rows": "wrapped", "flow.loss_function": "elbo"}
    return read_dit(keys, read_weights(published.need("model.safetensors")), 0, published.cache_dir)
