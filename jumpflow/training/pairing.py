"""Whether a run's parts can work with each other, with its data and with its settings."""

import logging
from collections.abc import Collection

from torch import nn

from ..errors import UserError, extra
from ..flow import Objective
from ..parts.blueprint import Blueprint
from ..parts.checks import check_needs, require_blocks
from ..parts.scorers import Scorer
from ..parts.selection import NETWORK, OBJECTIVE, PATH, SCORERS, Selection
from ..parts.weights import State, tensors_of
from ..system.hardware import memory_limit
from .optim import muon_matrices
from .parallel import trainable
from .validation import sample_options

log = logging.getLogger(__name__)
BYTES_A_PARAMETER = 12  # at least
SIZES = ("hidden_size", "n_blocks", "n_heads", "cond_dim", "dropout", "time_conditioning")


def check_before_reading(selection: Selection) -> None:
    """What can be refused without the vocabulary is refused before any data is read."""
    config = selection.config
    sample_options(config.training.sampling, config.training.batch_size)
    for key in SCORERS:
        Scorer.all_of(key, selection)
    if config.logging.enable_wandb:
        extra("wandb", "wandb")


def check_parts(blueprint: Blueprint, weights: State | None, stated: Collection[str]) -> Objective:
    """Make every part once, and refuse what cannot work. Warn of the `stated` keys that the network ignores.

    The objective that it returns is for asking what it needs.
    """
    config, parts, path = blueprint.config, blueprint.parts, blueprint.path
    if blueprint.labels and not any(map(blueprint.network_takes, ("input_size", "n_labels"))):
        raise UserError(f"{parts[NETWORK]} takes no labels: it has no argument input_size, which counts their ids.")
    _check_edits(blueprint)
    network = blueprint.skeleton() if weights is None else blueprint.network(weights)
    _check_network(blueprint, network)
    _check_size(blueprint, network)
    _warn_of_idle_keys(blueprint, network, stated)

    _check_causal(blueprint, network)
    check_needs(parts[OBJECTIVE], config.flow.options, path, network, parts)
    objective = blueprint.objective(reference=blueprint.skeleton)
    tensors_of(objective)

    if config.training.eval_freq and not path.bounds:
        log.info(f"{parts[PATH]} gives no bound here, so validation reports the loss. {path.why_no_bounds}".strip())
    draws_samples = config.training.perplexity_freq or (config.training.eval_freq and config.training.num_samples)
    if draws_samples and config.training.sampling.get("sampler", "flow") == "flow" and not hasattr(path, "flow_step"):
        raise UserError(
            f"{parts[PATH]} has no flow_step to draw samples with in training. "
            "Set training.num_samples=0 and training.perplexity_freq=0."
        )
    return objective


def _check_edits(blueprint: Blueprint) -> None:
    """What a path needs if it resizes rows, or has a head of its own."""
    data, model, path = blueprint.config.data, blueprint.config.model, blueprint.path
    path_part, network = blueprint.parts[PATH], blueprint.parts[NETWORK]
    if data.source_column and not path_part.takes("has_source"):
        raise UserError(f"data.source_column needs flow.path=edit. With {path_part}, use data.prompt_column.")
    if path.output_size and not blueprint.network_takes("output_size"):
        raise UserError(f"{path_part} needs a head of its own width, and {network} has no argument output_size.")
    if path.output_size and (model.predicts_posterior or not model.time_conditioning):
        raise UserError(
            f"{path_part} sets model.predicts_posterior and model.time_conditioning itself: leave them out."
        )
    if path.resizes and network.takes("length"):
        raise UserError(f"{path_part} makes rows of any length, and {network} takes a fixed one.")
    if path.resizes and (data.rows != "document" or data.crop == "random"):
        raise UserError(
            f"{path_part} draws where a text ends, so it needs data.rows=document, and no data.crop=random."
        )


def _check_causal(blueprint: Blueprint, network: nn.Module) -> None:
    if not blueprint.config.flow.ar_weight:
        return
    if not blueprint.path.masks:
        raise UserError("flow.ar_weight needs the mask source: only a mask tells the network which token to predict.")
    if not getattr(network, "causal", False) or not hasattr(network, "encode_both"):
        raise UserError(f"flow.ar_weight needs a network that can be causal, and {blueprint.parts[NETWORK]} cannot.")
    if blueprint.config.training.eval_freq and not hasattr(network, "causal_cache"):
        raise UserError(f"With flow.ar_weight, validation needs causal_cache, which {blueprint.parts[NETWORK]} lacks.")
    if blueprint.config.model.time_conditioning:
        raise UserError("With flow.ar_weight, drafts come from a network that takes no time: drop time_conditioning.")


def _check_network(blueprint: Blueprint, network: nn.Module) -> None:
    part, model = blueprint.parts[NETWORK], blueprint.config.model
    if blueprint.path.block_size and not (hasattr(network, "encode_blocks") and hasattr(network, "cache")):
        raise UserError(
            f"flow.block_size needs a network with encode_blocks and cache, which hide the later blocks. "
            f"In {part}, attention sees whole rows. Leave out flow.block_size."
        )
    if not trainable(network):
        raise UserError(f"{part} has no parameter that is not frozen.")
    for key in ("compile", "activation_checkpointing"):
        if getattr(model, key):
            require_blocks(network, f"model.{key}")
    if model.predicts_posterior and not network.predicts_posterior:
        raise UserError(f"model.predicts_posterior would have no effect: {part} sets it for itself.")


def _check_size(blueprint: Blueprint, network: nn.Module) -> None:
    """A checkpoint passes through main memory whole, on any device: the weights, their EMA and the optimizers'."""
    count = sum(parameter.numel() for parameter in trainable(network).values())
    needed, there = count * BYTES_A_PARAMETER, memory_limit()
    if needed > there:
        model = blueprint.config.model
        raise UserError(
            f"model.hidden_size={model.hidden_size}, model.n_blocks={model.n_blocks}, model.cond_dim={model.cond_dim} "
            f"and {blueprint.tokenizer.vocab_size:,} ids (data.vocab_size) give {count:,} parameters. "
            f"They need {needed / 1e9:,.0f} GB of memory, and there are {there / 1e9:,.0f}."
        )


def _warn_of_idle_keys(blueprint: Blueprint, network: nn.Module, stated: Collection[str]) -> None:
    """These are no errors, as one command or one bundle of sizes may serve several networks."""
    part = blueprint.parts[NETWORK]
    idle = [f"model.{name}" for name in SIZES if f"model.{name}" in stated and not blueprint.network_takes(name)]
    if idle:
        log.warning(f"{part} has no argument for {', '.join(idle)}, which will have no effect.")
    optim = blueprint.config.optim
    if optim.optimizer == "muon" and not muon_matrices(network):
        log.info(f"{part} has no linear layers in `blocks` for Muon, so AdamW trains it all, at optim.lr={optim.lr}.")
