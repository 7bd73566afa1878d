"""The posterior and a network's further outputs as whole tensors, for a user's objective and for inspection.

The losses and the samplers never build the posterior so.
"""

from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from .adapters import as_network
from .draw import CERTAIN, LazyOutputs, Posteriors
from .network import STATE, Network, head_outputs, hidden_and_named, hidden_states, training_view
from .paths.path import Path
from .paths.process import Process
from .sequences import Noised, Sequences


def _token_wise(process: Process) -> Path:
    if not isinstance(process, Path) or len(process.fields) > 1:
        raise UserError(
            "This path has no posterior over one vocabulary: its network gives edits, or has several fields. "
            "flow.named_outputs gives its logits."
        )
    return process


def position_logits(network: Any, path: Process, noised: Noised) -> Tensor:
    """Logits of p(x | x_t) at all n scored positions at once, [n, V], with their gradient.

    It is for a loss that compares passes of the network. `total_loss` takes far less memory.
    """
    path, network = _token_wise(path), as_network(network, path)
    logits = head_outputs(
        network, path, hidden_states(network, training_view(network, path, noised)), path.fields[0].outputs
    )
    if not network.predicts_posterior:
        z, block = noised.x_t.tokens.flatten()[noised.at], noised.block
        path.add_log_likelihood(logits, z, noised.kappa[block], noised.rest[block], +1)
    return logits


def named_outputs(network: Any, path: Process, noised: Noised, *names: str) -> dict[str, Tensor]:
    """From one pass, these outputs at every position, [B, L, ...], with their gradient.

    `logits` is the head's own output, as a sampler gets it. A network's `state` is always among them, if it has one.
    """
    if not all(isinstance(name, str) for name in names):
        raise UserError("flow.named_outputs takes each name as an argument of its own.")
    network, shape = as_network(network, path), noised.x_t.tokens.shape
    names += (STATE,) * network.carries_state
    view = training_view(network, path, replace(noised, at=torch.arange(shape.numel())))
    hidden, named, _ = hidden_and_named(network, view, set(names) - {"logits"}, with_state=False)
    if "logits" in names:
        logits, fields = head_outputs(network, path, hidden, slice(0, path.output_size)), noised.x_t.fields
        named["logits"] = logits if fields is None else _of_own_field(logits, path, fields.flatten())
    return {name: named[name].unflatten(0, shape) for name in names}


def _of_own_field(logits: Tensor, path: Process, fields: Tensor) -> Tensor:
    """From all the head's outputs to each position's own, [n, V], with −∞ beyond a field that is narrower than V."""
    starts, stops = torch.tensor([(field.outputs.start, field.outputs.stop) for field in path.fields])[fields].T
    columns = starts[:, None] + torch.arange(path.vocab_size)
    own = logits.gather(1, to_device(columns.clamp_max(path.output_size - 1), logits.device))
    return own.masked_fill(to_device(columns >= stops[:, None], logits.device), -torch.inf)


def lazy_posteriors(network: Network, path: Path, noised: Noised) -> Posteriors:
    """Run the network, for the posteriors at the scored positions."""
    outputs = LazyOutputs(network, path, hidden_states(network, training_view(network, path, noised)))
    return Posteriors(outputs, noised.x_t.tokens.flatten()[noised.at], noised.kappa[noised.block])


@torch.no_grad()
def log_posterior(network: Any, path: Process, x_t: Sequences, t: Tensor) -> Tensor:
    """log p(x | x_t) at every position, [B, L, V].

    `t` is [B]. With blocks, those before each in `x_t` count as clean.
    """
    path = _token_wise(path)
    posteriors = lazy_posteriors(as_network(network, path), path, path.noised_as_given(x_t, t))
    log_p = torch.cat([logits.log_softmax(-1) for _, logits in posteriors.in_chunks()])
    return rearrange(log_p.masked_fill_(log_p < -CERTAIN / 2, -torch.inf), "(b l) v -> b l v", b=len(x_t))
