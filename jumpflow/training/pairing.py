"""Whether a run's parts can work with each other, with its data and with its settings."""

import logging
import os
from collections.abc import Collection

from torch import nn

from ..config.parts import is_users
from ..errors import UserError, extra
from ..evaluation.metrics import Metric
from ..flow import Objective
from ..flow.adapters import as_network
from ..flow.objectives.objective import PerPosition
from ..parts.blueprint import Blueprint
from ..parts.needs import check_keys, check_part, require
from ..parts.scorers import Scorer
from ..parts.selection import METRICS, NETWORK, OBJECTIVE, PATH, REWARD, STRUCTURE, Selection
from ..parts.weights import State, tensors_of
from ..structures import Structure
from ..structures.table import Table
from ..system.hardware import memory_limit
from .optim import muon_matrices
from .parallel import trainable
from .validation import sample_options

log = logging.getLogger(__name__)
BYTES_PER_PARAMETER = 12  # at least
SIZES = ("hidden_size", "n_blocks", "n_heads", "cond_dim", "dropout", "time_conditioning")


def check_before_reading(selection: Selection) -> None:
    """What can be rejected without the vocabulary is rejected before any data is read."""
    config = selection.config
    sample_options(selection, config.training.batch_size)
    Metric.all_of(METRICS, selection)
    Scorer.all_of(REWARD, selection)
    if config.data.conditions and config.model.architecture in ("encoder", "decoder"):
        raise UserError(
            "A pretrained model from the hub has no place for data.conditions to enter. "
            "Put the condition into a prompt, with data.prompt_column, or train one of our networks."
        )
    if config.logging.enable_wandb:
        extra("wandb", "wandb")


def check_parts(blueprint: Blueprint, weights: State | None, stated: Collection[str]) -> Objective:
    """Make every part once, and reject what cannot work. Warn of the `stated` keys that the network ignores.

    The objective that it returns is for asking what it needs.
    """
    config, parts, path = blueprint.config, blueprint.parts, blueprint.path
    network = blueprint.skeleton()
    require("A model with labels", ["labels"] if blueprint.labels else [], blueprint, network)
    if blueprint.structure:
        require(str(parts[STRUCTURE]), ["fixed positions", *["own head"] * (len(path.fields) > 1)], blueprint, network)
    check_part(parts[PATH], config.flow.options, blueprint, network)
    _check_conditions(blueprint, network)
    check_keys(parts.values, blueprint, network)
    check_part(parts[OBJECTIVE], config.flow.options, blueprint, network)
    if weights is not None:
        network = blueprint.network(weights)
    _check_network(blueprint, network)
    _check_size(blueprint, network)
    _warn_of_idle_keys(blueprint, network, stated)
    objective = blueprint.objective(reference=blueprint.skeleton, rollouts=lambda: None)
    tensors_of(objective)
    _check_state(blueprint, network, objective)

    if config.training.eval_freq and not path.bounds:
        log.info(f"{parts[PATH]} gives no bound here, so validation reports the loss. {path.why_no_bounds}".strip())
    draws_samples = config.training.perplexity_freq or (config.training.eval_freq and config.training.num_samples)
    if draws_samples and config.training.sampling.get("sampler", "flow") == "flow" and not hasattr(path, "flow_step"):
        raise UserError(
            f"{parts[PATH]} has no flow_step to draw samples with in training. "
            "Set training.num_samples=0 and training.perplexity_freq=0."
        )
    return objective


def _check_network(blueprint: Blueprint, network: nn.Module) -> None:
    part, model = blueprint.parts[NETWORK], blueprint.config.model
    if not trainable(network):
        raise UserError(f"{part} has no parameter that is not frozen.")
    if model.predicts_posterior and not network.predicts_posterior:
        raise UserError(f"model.predicts_posterior would have no effect: {part} sets it for itself.")


def _check_conditions(blueprint: Blueprint, network: nn.Module) -> None:
    adapted, structure = as_network(network, blueprint.path), blueprint.structure
    for name, kind, _ in (each.shape for each in blueprint.conditions):
        who = f"data.conditions.{name}"
        if name not in (*adapted.input_names, *adapted.condition_names):
            raise UserError(
                f"{who} needs an argument {name}=None in the forward or encode of {blueprint.parts[NETWORK]}."
            )
        if isinstance(structure, Table) and name in structure.columns:
            raise UserError(f"{who} is a column that the model of init_from generates. Sample with given.{name}=VALUE.")
        if kind == "aligned":
            require(who, ["fixed positions", *["any length"] * (not structure)], blueprint, network)
            if structure and type(structure).augment is not Structure.augment:
                raise UserError(
                    f"{who} cannot be aligned, since {blueprint.parts[STRUCTURE]} puts a record's positions in another "
                    "order, as a graph's nodes are. Make it a vector or a sequence."
                )


def _check_state(blueprint: Blueprint, network: nn.Module, objective: Objective) -> None:
    """Every sampler gives the network its state, so it must be trained with one."""
    if not as_network(network, blueprint.path).carries_state:
        return
    who = f"{blueprint.parts[NETWORK]} takes a state, so it"
    require(who, ["fixed positions"], blueprint, network)
    if isinstance(objective, PerPosition) or not is_users(blueprint.config.flow.loss_function):
        raise UserError(
            f"{who} needs an objective that gives it one, with noised.with_inputs(state=...). "
            f"{blueprint.parts[OBJECTIVE]} never does."
        )


def _check_size(blueprint: Blueprint, network: nn.Module) -> None:
    """A checkpoint passes through the first rank's main memory whole, on any device.

    At the start, each rank of the node also has the weights there.
    """
    count = sum(parameter.numel() for parameter in trainable(network).values())
    per_parameter = max(BYTES_PER_PARAMETER, 4 * int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    needed, there = count * per_parameter, memory_limit()
    if needed > there:
        model = blueprint.config.model
        raise UserError(
            f"model.hidden_size={model.hidden_size}, model.n_blocks={model.n_blocks}, model.cond_dim={model.cond_dim} "
            f"and {blueprint.tokenizer.vocab_size:,} ids (data.vocab_size) give {count:,} parameters. "
            f"They need {needed / 1e9:,.0f} GB of memory, and there are {there / 1e9:,.0f}."
        )


def _warn_of_idle_keys(blueprint: Blueprint, network: nn.Module, stated: Collection[str]) -> None:
    """Warn of keys that the network ignores. They are no errors, as one preset of sizes may serve several networks."""
    part = blueprint.parts[NETWORK]
    idle = [f"model.{name}" for name in SIZES if f"model.{name}" in stated and not blueprint.network_takes(name)]
    if idle:
        log.warning(f"{part} has no argument for {', '.join(idle)}, which will have no effect.")
    optim = blueprint.config.optim
    if optim.optimizer == "muon" and not muon_matrices(network):
        log.info(f"{part} has no linear layers in `blocks` for Muon, so AdamW trains it all, at optim.lr={optim.lr}.")
