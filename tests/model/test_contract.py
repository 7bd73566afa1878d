"""What holds for every network: the built-in ones, the pretrained ones and the examples."""

import runpy
from functools import partial

import numpy as np
import pytest
import torch
from support import ROOT, randomised, tiny_decoder

from jumpflow import flow
from jumpflow.flow.adapters import as_network
from jumpflow.flow.decoding import ByBlocks, InWindows, LeftToRight, Query
from jumpflow.flow.kv_cache import KVCache
from jumpflow.flow.network import hidden_states, training_view
from jumpflow.flow.sequences import TokenSequence
from jumpflow.flow.view import clean_view
from jumpflow.model import DiT, Shape, Transformer
from jumpflow.model.encoder import Encoder

V, LENGTHS = 5, (11, 6, 9, 9)


def encoder():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model("bert", vocab_size=V + 1, mask_token_id=V, **sizes)
    return Encoder(transformers.AutoModelForMaskedLM.from_config(config), V)


def example():
    return runpy.run_path(str(ROOT / "examples/network.py"))["Dilated"](V, V + 1, 16, 2)


ANY_VIEW = {
    "transformer": lambda causal: Transformer(Shape(V, 16, 3, 2, 8, time_conditioning=not causal, causal=causal)),
    "dit": lambda causal: DiT(Shape(V, 16, 2, 2, 8, time_conditioning=not causal, causal=causal)),
    "llama": lambda causal: tiny_decoder("llama", V, causal=causal),
    "gpt2": lambda causal: tiny_decoder("gpt2", V, causal=causal),
    "qwen3 without the shift": lambda causal: tiny_decoder("qwen3", V, shifts=False, causal=causal),
}
ALL = {name: partial(build, False) for name, build in ANY_VIEW.items()} | {"bert": encoder, "example": example}
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
pytestmark = pytest.mark.usefixtures("without_gradients")


def model(build, block_size=None):
    path = flow.MixturePath(flow.MaskSource(V), block_size=block_size)
    return as_network(randomised(build(), 0.3), path), path


def sequences(masks=True):
    rng = np.random.default_rng(0)
    return [TokenSequence(rng.integers(V + masks, size=length), np.arange(length) > 0) for length in LENGTHS]


def in_training(network, path, sequence, t=0.4):
    """The states that predict each position of one sequence, [L, D]. Its earlier blocks count as clean."""
    noised = path.noised_as_given(flow.Sequences.padded([sequence]), torch.tensor([t]))
    return hidden_states(network, training_view(network, path, noised))


def from_cache(decoding, network, path, cache, queries):
    view, counts = decoding.view(queries, network, path, cache)
    return hidden_states(network, view).split(counts)


def empty_cache():
    cache = KVCache()
    assert [cache.take_slot() for _ in LENGTHS] == [0, 1, 2, 3]
    return cache


@pytest.mark.parametrize(("name", "block_size"), [*((name, None) for name in ALL), *((name, 4) for name in ANY_VIEW)])
def test_an_output_depends_on_neither_the_batch_nor_the_other_outputs_that_are_wanted(name, block_size):
    network, path = model(ALL[name], block_size)
    x_t = flow.Sequences.padded(sequences())
    noised = path.noised_as_given(x_t, torch.full((4,), 0.4))
    alone = torch.cat([in_training(network, path, sequence) for sequence in sequences()])
    present = x_t.present.flatten().nonzero()[:, 0]
    for wanted in (slice(None), slice(None, None, 9)):
        vars(noised)["at"] = present[wanted]
        assert_close(hidden_states(network, training_view(network, path, noised)), alone[wanted])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("name", ANY_VIEW)
def test_a_cached_block_equals_the_uncached_one(name, size, causal):
    """Each sequence is at a block of its own, skips some, and sits out some calls."""
    (network, path), cache, rng = model(partial(ANY_VIEW[name], causal), size), empty_cache(), np.random.default_rng(1)
    firsts = [0] * 4
    for _ in range(8):
        queries = []
        for slot, sequence in enumerate(sequences(masks=False)):
            firsts[slot] = min(firsts[slot] + size * rng.integers(3), (len(sequence) - 1) // size * size)
            block = range(firsts[slot], min(firsts[slot] + size, len(sequence)))
            sequence.tokens[block] = rng.choice([0, V], len(block))
            if rng.random() < 0.8:
                queries.append(Query(sequence, flow.Ask(np.array(block), 0.4, block=block), slot))
        for query, states in zip(queries, from_cache(ByBlocks(size), network, path, cache, queries), strict=True):
            assert_close(states, in_training(network, path, query.sequence)[query.ask.at])


@pytest.mark.parametrize("name", ANY_VIEW)
def test_cached_next_tokens_and_drafts_equal_the_uncached_ones_after_the_cache_is_cut_back(name):
    (network, path), cache, decoding = model(partial(ANY_VIEW[name], True), 3), empty_cache(), LeftToRight(3)
    clean = sequences(masks=False)
    rejected = [Query(each, flow.AskNext(2, (each.tokens[2:6] + slot) % V), slot) for slot, each in enumerate(clean)]
    from_cache(decoding, network, path, cache, rejected)

    asks = {0: flow.AskNext(6, clean[0].tokens[6:9], True), 1: flow.AskNext(3, (), True), 3: flow.AskNext(3, (), True)}
    queries = [Query(clean[slot], ask, slot) for slot, ask in asks.items()]
    for (sequence, ask, _), states in zip(queries, from_cache(decoding, network, path, cache, queries), strict=True):
        at = torch.arange(ask.position - 1, ask.position + len(ask.drafts))
        assert_close(states[: len(at)], hidden_states(network, clean_view(flow.Sequences.padded([sequence]), at, 1)))
        masked = TokenSequence.join((sequence.tokens[: ask.position], False), ([V] * 3, True))
        assert_close(states[len(at) :][:2], in_training(network, path, masked)[-2:])


@pytest.mark.parametrize("name", ANY_VIEW)
def test_an_approximate_window_is_exact_until_one_of_its_tokens_changes(name):
    (network, path), cache, decoding, window = model(ALL[name]), empty_cache(), InWindows(2), range(4, 6)
    queries = [
        Query(each, flow.Ask(np.array(window), 0.5, block=window), slot) for slot, each in enumerate(sequences())
    ]

    def errors(queries):
        for (sequence, ask, _), states in zip(
            queries, from_cache(decoding, network, path, cache, queries), strict=True
        ):
            yield (states - in_training(network, path, sequence, decoding.progress(sequence, ask))[ask.at]).abs().max()

    assert max(errors(queries)) < 1e-4 and max(errors(queries[::2])) < 1e-4
    queries[0].sequence.tokens[4] = (queries[0].sequence.tokens[4] + 1) % V
    assert max(errors(queries[:1])) > 1e-4
