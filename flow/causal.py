"""The causal side of a block model: the exact likelihood of each token, given those before it.

The output at a clean token predicts the next one. The first token has nothing before it, and is predicted by a block of
masks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .adapters import as_network
from .decoding import LeftToRight, cached_view
from .kv_cache import KVCache
from .losses import Scoring, Term, cross_entropy
from .network import Network, hidden_states, training_view
from .paths.process import Process
from .sequences import Noised, Sequences, TokenSequence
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


@torch.no_grad()
def continuation_sums(
    network: Network, path: Process, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], terms: Sequence[Term]
) -> Tensor:
    """`autoregressive_sums`, for pairs of a context and a continuation, neither of which is empty.

    There is no padding. A context runs once for all its continuations, which then read it from the KV cache.
    """
    cache, decoding = KVCache(), LeftToRight(1)

    def outputs(parts: Mapping[int, tuple[Sequence[int], int, int]]) -> dict[int, Tensor]:
        """For each slot: its tokens, the first of them to run, and the first whose output is wanted."""
        inputs = [
            decoding.drafts_after(np.array(tokens), start, [], network, path, slot)._replace(
                at=np.arange(wanted, len(tokens)) - start
            )
            for slot, (tokens, start, wanted) in parts.items()
        ]
        hidden = hidden_states(network, cached_view(inputs, path, cache, clean_block=1))
        return dict(zip(parts, hidden.split([len(each.at) for each in inputs]), strict=True))

    # The first pair of each context runs whole. The others start from a copy of its slot.
    firsts: dict[tuple[int, ...], int] = {}
    first_of = [firsts.setdefault(tuple(given), cache.take_slot()) for given, _ in pairs]
    whole = [([*given, *ids[:-1]], len(given)) for given, ids in pairs]
    found = outputs({slot: (whole[slot][0], 0, whole[slot][1] - 1) for slot in firsts.values()})
    later = {slot: (tokens, given, given) for slot, (tokens, given) in enumerate(whole) if slot not in found}
    later = {slot: part for slot, part in later.items() if len(part[0]) > part[1]}
    for slot in later:
        cache.copy(first_of[slot], slot)
    rest = outputs(later) if later else {}
    hidden = [
        found[slot] if slot == first else torch.cat([found[first][:1], rest.get(slot, found[first][:0])])
        for slot, first in enumerate(first_of)
    ]
    x_1 = Sequences.padded([TokenSequence.join((ids, True)) for _, ids in pairs])
    at = x_1.free.flatten().nonzero()[:, 0]
    return scored_as_masks(network, path, x_1, at, torch.cat(hidden), torch.ones(len(x_1))).block_sums(terms)


def first_state(network: Network, path: Process, inputs: Mapping[str, Tensor] | None = None) -> Tensor:
    """What predicts a sequence's first token: [1, D], or [B, D] for the sequences that have these `inputs`."""
    count, size = len(next(iter((inputs or {}).values()), [None])), path.block_size or 1
    masks = replace(Sequences.of(torch.full((count, size), path.vocab_size)), inputs=inputs or {})
    return hidden_states(network, training_view(network, path, path.noised_as_given(masks, torch.zeros(count))))[::size]
