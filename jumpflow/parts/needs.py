"""What combines with what: the one table of what a key or a part may need of a model, and of who needs it.

A sampler or an objective states its own needs, with `flow.needs`. docs/choosing.md shows the outcome for the built-ins.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import nn

from ..errors import UserError
from ..flow import BlockDenoiser, Path
from ..flow.adapters import as_network
from ..flow.network import STATE, heads_of
from ..flow.requirements import needs_of
from ..structures import Graph
from ..structures.molecule import Molecule
from ..structures.table import Table
from .blueprint import Blueprint
from .checks import layers_of
from .resolver import Part
from .selection import NETWORK, PATH


class Need(NamedTuple):
    is_met: Callable[[Blueprint, nn.Module], Any]
    message: str
    """It follows "X needs". {path} and {network} stand for the names of those parts."""


NEEDS = {
    "masks": Need(lambda model, _: model.path.masks, "the mask source; this model has {path}."),
    "elbo": Need(lambda model, _: "elbo" in model.path.bounds, "elbo among the path's bounds, and {path} has none."),
    "mends": Need(
        lambda model, _: model.path.mends,
        "a model that was trained on wrong tokens in all but clean text, as with flow.source_distribution=hybrid.",
    ),
    "causal": Need(
        lambda model, network: getattr(network, "causal", False),
        "a model that is autoregressive too: one trained with flow.ar_weight, on a network that can be causal.",
    ),
    "fixed positions": Need(
        lambda model, _: isinstance(model.path, Path), "positions that stay in place, and {path} moves them."
    ),
    "a source": Need(
        lambda model, _: model.parts[PATH].takes("has_source"), "flow.path=edit. With {path}, use data.prompt_column."
    ),
    "whole sequences": Need(
        lambda model, _: not model.path.block_size,
        "a full-sequence model. One with flow.block_size has an exact cache.",
    ),
    "no time": Need(
        lambda model, _: not model.config.model.time_conditioning,
        "a network that takes no time. Leave out model.time_conditioning.",
    ),
    "any view": Need(
        lambda model, network: isinstance(as_network(network, model.path), BlockDenoiser),
        "a network that can hide positions and keep a KV cache, as transformer and dit can. {network} cannot.",
    ),
    "no inputs": Need(
        lambda model, network: not as_network(network, model.path).input_names,
        "a network without named inputs, and {network} has some.",
    ),
    "no sampler's inputs": Need(
        lambda model, network: (
            set(as_network(network, model.path).input_names) <= {STATE, *model.config.data.conditions}
        ),
        "a network that takes no input from its sampler, and {network} does.",
    ),
    "optional conditions": Need(
        lambda model, _: model.config.data.condition_dropout or not model.conditions,
        "a model that can do without its conditions, and this one was trained with data.condition_dropout=0.",
    ),
    "no conditions": Need(lambda model, _: not model.conditions, "a model without data.conditions."),
    "no tracks": Need(
        lambda model, _: all(each.kind != "aligned" for each in model.conditions),
        "conditions that are not aligned, since the output that predicts a token would not see that token's vector.",
    ),
    "codebooks": Need(lambda model, _: model.config.data.codebooks, "a model with data.codebooks=true."),
    "frames": Need(
        lambda model, _: model.network_takes("structure"),
        "a network that joins the tokens of a frame, as relational does. {network} takes no argument structure.",
    ),
    "state": Need(
        lambda model, network: as_network(network, model.path).carries_state,
        "a network that takes an input named state, and {network} does not.",
    ),
    "own head": Need(
        lambda model, _: model.network_takes("output_size"),
        "a head of its own width, and {network} has no argument output_size.",
    ),
    "time": Need(
        lambda model, _: model.config.model.time_conditioning and not model.config.model.predicts_posterior,
        "to set model.predicts_posterior and model.time_conditioning itself: leave them out.",
    ),
    "any length": Need(
        lambda model, _: not model.parts[NETWORK].takes("length"),
        "sequences of any length, and {network} takes a fixed one.",
    ),
    "whole documents": Need(
        lambda model, _: model.config.data.rows == "document" and model.config.data.crop != "random",
        "data.rows=document, and no data.crop=random, since it draws where a text ends.",
    ),
    "labels": Need(
        lambda model, _: any(map(model.network_takes, ("input_size", "n_labels"))),
        "an argument input_size, which counts their ids. {network} takes no labels.",
    ),
    "text": Need(lambda model, _: not model.structure, "a model of text. One of records takes given=."),
    "records": Need(lambda model, _: model.structure, "a model of records, which is trained with data.structure."),
    "a table": Need(lambda model, _: isinstance(model.structure, Table), "a model with data.structure=table."),
    "graphs": Need(
        lambda model, _: isinstance(model.structure, Graph) and not isinstance(model.structure, Molecule),
        "a model with data.structure=graph.",
    ),
    "molecules": Need(lambda model, _: isinstance(model.structure, Molecule), "a model with data.structure=molecule."),
    "one vocabulary": Need(
        lambda model, _: len(model.path.fields) == 1, "one vocabulary at all positions, as text and arrays have."
    ),
    "fits_a_graph": Need(
        lambda _, network: getattr(network, "fits_a_graph", False),
        "a network with fits_a_graph = True, such as transformer or dit.",
    ),
    "layers": Need(
        lambda _, network: layers_of(network), "a network that keeps its layers in `blocks`, and {network} has none."
    ),
}
ONLY_FOR_TEXT = (
    *("prompt", "length", "max_new_tokens", "stop", "stop_at_eos", "ban", "chat", "system", "template_options"),
    *("live", "replay", "training.perplexity_freq"),
)
OF_KEYS = {
    "flow.block_size": ["any view", "no inputs"],
    "flow.ar_weight": ["masks", "causal", "no time", "no tracks"],
    "data.codebooks": ["frames"],
    "data.source_column": ["a source"],
    "model.compile": ["layers"],
    "model.activation_checkpointing": ["layers"],
    "compile": ["layers"],
    "approximate_cache": ["text", "whole sequences", "masks", "any view", "no inputs"],
    "corrections": ["mends", "no sampler's inputs"],
    "regex": ["text", "fixed positions"],
    "given": ["records"],
    **{key: ["text"] for key in ONLY_FOR_TEXT},
    "cuda_graph": ["fixed positions", "whole sequences", "fits_a_graph", "no inputs", "no conditions"],
    "predictor": ["masks"],
}


def check_keys(values: Mapping[str, Any], model: Blueprint, network: nn.Module) -> None:
    """Reject a key that is set, if the model lacks what it needs."""
    for key, needs in OF_KEYS.items():
        if values.get(key) not in (None, False, {}):  # an empty regex is set too
            require(key, needs, model, network)


def check_part(part: Part, options: Collection[str], model: Blueprint, network: nn.Module) -> None:
    require(str(part), needs_of(part.target, options), model, network)


def require(who: str, needs: Collection[str], model: Blueprint, network: nn.Module) -> None:
    for name in needs:
        is_met, message = NEEDS.get(name) or _attribute(name)
        if not is_met(model, network):
            path = f"the {model.parts.source_name} source" if model.parts.source_name else model.parts[PATH]
            raise UserError(f"{who} needs {message.format(path=path, network=model.parts[NETWORK])}")


def _attribute(name: str) -> Need:
    """Any other need is one of the path's bounds, or of the network's heads, or an attribute of either."""

    def is_met(model: Blueprint, network: nn.Module) -> bool:
        value = getattr(model.path if hasattr(model.path, name) else network, name, None)
        return name in (*model.path.bounds, *heads_of(network)) or (value is not None and value is not False)

    return Need(is_met, f"{name}, which neither {{path}} nor the network has.")
