"""Named inputs and outputs in sampling: what a sampler gives the network, and what it gets back beside its draws."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import full_precision, to_device

from .chains import Ask, Outputs
from .decoding import Query
from .draw import CERTAIN, LazyOutputs, Posteriors, Shaping
from .network import STATE
from .paths.path import Path
from .sequences import as_input
from .view import View

OF_THE_HEAD = ("log_p", "logits")  # every network has these outputs


def shapes_of_inputs(ask: Ask) -> Hashable:
    """Asks share a call if their inputs can be stacked, so no input is ever padded or made up."""
    return frozenset((name, np.shape(value)) for name, value in _own_inputs(ask).items())


def _own_inputs(ask: Ask) -> dict[str, Any]:
    return {name: value for name, value in ask.inputs.items() if name != STATE and value is not None}


def with_inputs(view: View, asks: Sequence[Ask], states: Sequence[Tensor | None], device: torch.device) -> View:
    """The view with its asks' inputs, and with the state that each sequence carries, unless its ask gives another."""
    inputs = {name: torch.stack([as_input(ask.inputs[name]) for ask in asks]) for name in _own_inputs(asks[0])}
    states = [ask.inputs.get(STATE, state) for ask, state in zip(asks, states, strict=True)]
    if known := {number: as_input(state) for number, state in enumerate(states) if state is not None}:
        like = next(iter(known.values()))
        inputs[STATE] = like.new_zeros(*view.tokens.shape, *like.shape[1:], device=device)
        for number, state in known.items():
            inputs[STATE][number, : len(state)] = to_device(state, device)
    return replace(view, inputs={**view.inputs, **inputs})


def wanted_outputs(
    asks: Sequence[Ask], queries: Sequence[Query], outputs: LazyOutputs, shaping: Shaping
) -> list[Outputs]:
    """What each ask wants, at its own positions. `outputs` is for the `queries`, which a filter may have widened."""
    starts = np.cumsum([0, *(len(query.ask.at) for query in queries)])
    found = [Outputs() for _ in asks]
    for name in {name for ask in asks for name in ask.want}:
        numbers = [number for number, ask in enumerate(asks) if name in ask.want]
        indices = [starts[number] + _among(queries[number].ask.at, asks[number].at) for number in numbers]
        own_asks, own = [asks[number] for number in numbers], outputs[np.concatenate(indices)]
        if name == "log_p":
            values = _log_posteriors(own_asks, [queries[number] for number in numbers], own, shaping)
        elif name == "logits":
            values = _joined([(chunk.positions, logits) for chunk, logits in own.in_chunks()], own)
        else:
            values = own.named[name]
        values = (full_precision(values) if values.is_floating_point() else values).cpu()
        for number, part in zip(numbers, values.split([len(ask.at) for ask in own_asks]), strict=True):
            found[number][name] = part.numpy()
    return found


def _among(widened: np.ndarray, at: np.ndarray) -> np.ndarray:
    return np.arange(len(at)) if widened is at else np.searchsorted(widened, at)


def _log_posteriors(asks: Sequence[Ask], queries: Sequence[Query], outputs: LazyOutputs, shaping: Shaping) -> Tensor:
    """The log-posteriors that an ask wants. They are without the banned tokens, and from before any temperature."""
    if not isinstance(outputs.process, Path):
        raise UserError("The sampler wants log_p, and this path has no posterior over tokens. It can have logits.")
    posteriors = Posteriors.asked_for(asks, [query.sequence for query in queries], outputs)
    logits = shaping.without_banned(_joined(list(posteriors.in_chunks()), outputs))
    for ask, own in zip(asks, logits.split([len(ask.at) for ask in asks]), strict=True):
        if ask.banned is not None:
            own[:, ask.banned] = -torch.inf
    log_p = logits.log_softmax(-1)
    return log_p.masked_fill_(log_p < -CERTAIN / 2, -torch.inf)


def _joined(chunks: Sequence[tuple[slice | Tensor, Tensor]], outputs: LazyOutputs) -> Tensor:
    """The chunks joined into [n, V], with −∞ beyond a field that is narrower than the widest."""
    width = max(field.process.output_size for field in outputs.process.fields)
    whole = full_precision(outputs.hidden.new_full((len(outputs), width), -torch.inf))
    for index, part in chunks:
        whole[index if isinstance(index, slice) else to_device(index, whole.device), : part.shape[1]] = part
    return whole
