"""The causal side of a block model: the exact likelihood of each token, given those before it.

The output at a clean token predicts the next one. The first token has nothing before it, and is predicted by a block of
masks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .adapters import as_network
from .losses import Scoring, Term, cross_entropy
from .network import Network, hidden_states, training_view
from .paths.process import Process
from .sequences import Noised, Sequences
from .view import clean_view


def scored_as_masks(
    network: Network, path: Process, x_1: Sequences, at: Tensor, hidden: Tensor, weights: Tensor
) -> Scoring:
    """The clean tokens `at`, as if they were masks that `hidden` predicts. `weights` has one for each sequence."""
    half = torch.full((len(x_1),), 0.5, dtype=torch.float64)
    x_t = replace(x_1, tokens=torch.full_like(x_1.tokens, path.vocab_size))
    return Scoring(network, path, Noised(x_1.tokens, x_t, half, half, half, weights.double(), at, len(at)), hidden)


@torch.no_grad()
def autoregressive_sums(module: Any, path: Process, x_1: Sequences, terms: Sequence[Term] = (cross_entropy,)) -> Tensor:
    """Each term's sum over a sequence's free tokens, [len(terms), B], in float64. By default that is the exact nats."""
    network, at = as_network(module, path), x_1.free.flatten().nonzero()[:, 0]
    is_first = at % x_1.tokens.shape[1] == 0
    hidden = hidden_states(network, clean_view(x_1, at[~is_first] - 1, clean_block=1))
    if is_first.any():
        inputs = x_1[(at[is_first] // x_1.tokens.shape[1]).tolist()].inputs
        hidden = torch.cat([hidden, first_state(network, path, inputs).expand(int(is_first.sum()), -1)])
    in_that_order = torch.cat([at[~is_first], at[is_first]])
    return scored_as_masks(network, path, x_1, in_that_order, hidden, torch.ones(len(x_1))).block_sums(terms)


def first_state(network: Network, path: Process, inputs: Mapping[str, Tensor] | None = None) -> Tensor:
    """What predicts a sequence's first token: [1, D], or [B, D] for the sequences that have these `inputs`."""
    count, size = len(next(iter((inputs or {}).values()), [None])), path.block_size or 1
    masks = replace(Sequences.of(torch.full((count, size), path.vocab_size)), inputs=inputs or {})
    return hidden_states(network, training_view(network, path, path.noised_as_given(masks, torch.zeros(count))))[::size]
