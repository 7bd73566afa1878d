"""Conditions inside the built-in networks."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import randomised

from jumpflow import flow
from jumpflow.flow.causal import autoregressive_sums
from jumpflow.flow.decoding import decoding_for
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.sequences import TokenSequence
from jumpflow.model import DiT, Shape, Transformer
from jumpflow.model.conditioning import ConditionShape
from jumpflow.model.relational import RelationalTransformer
from jumpflow.structures.codebooks import Codebooks

pytestmark = pytest.mark.usefixtures("without_gradients")
CONDITIONS = tuple(ConditionShape(kind, kind, 3) for kind in ("vector", "aligned", "sequence"))
SHAPE = Shape(5, 16, 2, 2, conditions=CONDITIONS)
each_network = pytest.mark.parametrize("kind", [Transformer, DiT])


def conditioned(seed, length=8):
    rng = np.random.default_rng(seed)
    shapes = {"vector": (3,), "aligned": (length, 3), "sequence": (2 + seed, 3)}
    inputs = {name: torch.from_numpy(rng.normal(size=shape)).float() for name, shape in shapes.items()}
    return TokenSequence(rng.integers(5, size=length), np.ones(length, bool), None, inputs)


def log_p(network, sequences, path=None):
    x_1 = flow.Sequences.padded(sequences)
    x_t = replace(x_1, tokens=x_1.tokens.index_fill(1, torch.tensor([1, 4]), 5))
    return flow.log_posterior(network, path or flow.MixturePath(flow.MaskSource(5)), x_t, torch.zeros(len(x_t)))[:, 1]


@each_network
def test_each_condition_counts_and_none_depends_on_the_batch(kind):
    network, sequences = (
        randomised(kind(SHAPE)),
        [conditioned(0), conditioned(3, length=6), conditioned(1).unconditional(5)],
    )
    together = log_p(network, sequences)
    torch.testing.assert_close(together, torch.cat([log_p(network, [each]) for each in sequences]), atol=1e-4, rtol=0)
    for name, value in sequences[0].inputs.items():
        others = {other: own for other, own in sequences[0].inputs.items() if other != name}
        changed, dropped = (
            [replace(sequences[0], inputs=others | {name: new})] for new in (value.flip(0), value * math.nan)
        )
        assert not torch.allclose(log_p(network, changed), together[:1], atol=1e-4), name
        torch.testing.assert_close(log_p(network, dropped), log_p(network, [replace(sequences[0], inputs=others)]))


@each_network
def test_a_new_condition_changes_nothing_until_it_is_trained(kind):
    plain, grown = randomised(kind(replace(SHAPE, conditions=()))), kind(SHAPE)
    grown.to(next(plain.parameters()).dtype).load_state_dict(plain.state_dict(), strict=False)
    torch.testing.assert_close(log_p(grown, [conditioned(0)]), log_p(plain, [replace(conditioned(0), inputs={})]))


@each_network
def test_cached_blocks_get_the_posteriors_of_training(kind):
    network, path = randomised(kind(SHAPE)), flow.MixturePath(flow.MaskSource(5), block_size=4)
    sequences, found = [conditioned(seed) for seed in range(3)], {}

    def second_block(number, chain):
        at = np.array([1])
        chain.tokens[:] = sequences[number].tokens[4:] if number in found else sequences[number].tokens[:4]
        chain.tokens[at] = 5
        found[number] = (yield flow.Ask(at, 0.5, want=["log_p"])).outputs["log_p"]
        chain.tokens[at] = sequences[number].tokens[1]

    engine = Engine(network, path)
    for number, sequence in enumerate(sequences):
        sampler = partial(second_block, number)
        engine.add(Request(sequence, sampler, np.random.default_rng(0), decoding_for(path, second_block)))
    while engine.slots:
        engine.step()
    x_1 = flow.Sequences.padded(sequences)
    x_t = replace(x_1, tokens=x_1.tokens.index_fill(1, torch.tensor([5]), 5))
    expected = flow.log_posterior(network, path, x_t, torch.full((3,), 0.5))[:, 5]
    np.testing.assert_allclose(np.concatenate([found[number] for number in range(3)]), expected, atol=1e-4)


def test_the_first_token_of_a_causal_model_has_its_conditions():
    network = randomised(Transformer(replace(SHAPE, causal=True)))
    path = flow.MixturePath(flow.MaskSource(5), block_size=2)
    firsts = [replace(conditioned(seed, length=1), tokens=np.array([2])) for seed in range(3)]
    together = autoregressive_sums(network, path, flow.Sequences.padded(firsts))[0]
    alone = [autoregressive_sums(network, path, flow.Sequences.padded([each])).item() for each in firsts]
    assert together.tolist() == pytest.approx(alone, abs=1e-4) and len(set(alone)) == 3


@pytest.mark.parametrize("labels", [0, 1])
def test_the_tokens_of_a_frame_share_one_position(labels):
    structure, widths = Codebooks([6, 3], 0, 4, pads=False), []
    network = randomised(RelationalTransformer(Shape(5, 16, 2, 2, n_labels=labels, output_size=15), structure))
    network.blocks[0].register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    tokens = torch.cat([torch.full((2, labels), 6), torch.randint(6, (2, 18))], dim=1)
    hidden = partial(network.encode, tokens, torch.zeros(2), free=tokens < 6, present=None)
    everywhere, few = hidden(torch.arange(tokens.numel())), torch.tensor([labels, 18 + 2 * labels + 7])
    frames = everywhere.view(2, -1, 16)[:, labels:].unflatten(1, (6, 3))
    assert widths == [6 + labels] and (frames == frames[:, :, :1]).all() and len(frames[0, :, 0].unique(dim=0)) == 6
    torch.testing.assert_close(hidden(few), everywhere[few])
