"""Block flows: the mask, the cache, the bound, and the law of the samples."""

import math
from functools import partial
from itertools import product

import numpy as np
import oracle
import pytest
import torch
from support import randomised

from jumpflow import flow
from jumpflow.flow import samplers
from jumpflow.flow.view import block_training_view
from jumpflow.model import DiT, Shape, Transformer

V = 3
SOURCES = {"mask": flow.MaskSource(V), "uniform": flow.TokenSource.uniform(V)}


@pytest.fixture(params=[Transformer, DiT])
def network(request):
    return randomised(request.param(Shape(V, 16, 3, 2, 8, time_conditioning=True)), 0.3).double().requires_grad_(False)


def random_tokens(seed, *shape):
    return torch.randint(V, shape, generator=torch.Generator().manual_seed(seed))


def states(network, size, clean, noisy, t, present=None):
    x_t = flow.Sequences(noisy, torch.ones_like(noisy, dtype=torch.bool), present)
    t = t[:, : math.ceil(noisy.shape[1] / size)].flatten()
    noised = flow.Noised(clean, x_t, t, t, 1 - t, t, torch.arange(noisy.numel()), 1, size)
    return network.run(block_training_view(noised, size, False, False, V)).unflatten(0, noisy.shape)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_block_sees_its_noisy_self_and_the_earlier_clean_blocks_and_nothing_else(network, size):
    block = torch.arange(10) // size
    given = {
        "clean": random_tokens(0, 1, 10),
        "noisy": random_tokens(1, 1, 10),
        "t": torch.full((1, block[-1] + 1), 0.3),
    }
    before = states(network, size, **given)
    for name, values in given.items():
        for place in range(values.shape[1]):
            changed = values.clone()
            changed[0, place] = 0.9 if name == "t" else (values[0, place] + 1) % V
            moved = (states(network, size, **given | {name: changed}) != before).any(-1)[0]
            expected = {"clean": block > block[place], "noisy": block == block[place], "t": block == place}
            assert moved.tolist() == expected[name].tolist(), (name, place)


@pytest.mark.parametrize("size", [1, 3, 4])
def test_attention_in_tiles_changes_no_state_and_no_gradient(network, size, monkeypatch):
    clean, noisy, t = random_tokens(0, 2, 17), random_tokens(1, 2, 17), torch.rand(2, 17)
    present, results = torch.arange(17) < torch.tensor([[17], [6]]), []
    network.requires_grad_(True)
    for tile in (256, 4):
        monkeypatch.setattr("jumpflow.model.mixing.TILE", tile)
        hidden = states(network, size, clean, noisy, t, present)[present]
        results.append((hidden, torch.autograd.grad(hidden.sin().sum(), list(network.blocks.parameters()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("loss", ["cross_entropy", "elbo"])
@pytest.mark.parametrize("source", SOURCES)
def test_one_block_of_the_full_length_is_the_plain_model(network, source, loss):
    x_1, results = flow.Sequences(random_tokens(0, 4, 8), (torch.arange(8) > 1).expand(4, -1)), []
    network.requires_grad_(True)
    for size in (None, 8):
        path, rngs = flow.MixturePath(SOURCES[source], block_size=size), np.random.default_rng(0).spawn(4)
        noised = path.noise(x_1, [0.1, 0.4, 0.6, 0.9], rngs, for_bound=loss == "elbo")
        value = flow.total_loss(network, path, noised, loss)
        tokens = flow.sample(network, path, partial(samplers.flow, kappas=path.schedule.grid(5)), x_1, rngs)
        results.append((value, torch.autograd.grad(value, list(network.parameters())), tokens))
    torch.testing.assert_close(*results)


@pytest.fixture(params=[Transformer, DiT])
def timeless(request):
    return randomised(request.param(Shape(V, 16, 2, 2, 8)), 0.3).double().requires_grad_(False)


def test_blocks_of_one_give_the_chain_rule_likelihood(timeless):
    path, rows = flow.MixturePath(SOURCES["mask"], block_size=1), torch.tensor(list(product(range(V), repeat=4)))
    nats = flow.estimate_bounds(timeless, path, flow.Sequences.of(rows), draws=2).elbo
    chain_rule = 0
    for place in range(4):
        x_t = flow.Sequences.of(torch.cat([rows[:, :place], torch.full((len(rows), 1), V)], dim=1))
        log_p = flow.log_posterior(timeless, path, x_t, torch.zeros(len(rows)))[:, -1]
        chain_rule -= log_p.gather(1, rows[:, place, None])[:, 0]
    torch.testing.assert_close(nats, chain_rule.expand(2, -1))
    assert (-nats[0]).exp().sum().item() == pytest.approx(1)  # over every row that there is


def test_blocks_of_one_sample_from_that_likelihood(timeless):
    path, pairs = flow.MixturePath(SOURCES["mask"], block_size=1), torch.tensor(list(product(range(V), repeat=2)))
    law = (-flow.estimate_bounds(timeless, path, flow.Sequences.of(pairs), draws=1).elbo[0]).exp().view(V, V)
    start = flow.Sequences.of(torch.zeros(5000, 2, dtype=torch.long))
    drawn = flow.sample(timeless, path, samplers.random_order, start, np.random.default_rng(0).spawn(5000))
    oracle.assert_drawn_from(drawn.numpy(), law.numpy())


class Pairs(flow.BlockDenoiser):
    """The exact denoiser of `oracle.Exact`, in blocks. Its pairs are independent, so the past is of no use to it."""

    def __init__(self, exact):
        self.exact, self.head = exact, exact.head

    def run(self, view):
        length, size = view.spans[0].end, view.clean_block
        tokens, free = (each[:, length:].reshape(-1, size) for each in (view.tokens, view.free))
        at = view.at // (2 * length) * length + view.at % length
        return self.exact.encode(tokens, view.t[:, 1:].flatten(), at, free, None)


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("source", ["mask", "uniform", "unigram"])
def test_the_bound_of_an_exact_denoiser_is_the_entropy_in_blocks_too(source, size):
    pairs = [pair for pair in product(range(3), repeat=2) for _ in range(round(oracle.JOINT[pair] * 40))]
    rows, path = torch.tensor(pairs).flatten().repeat(20, 5), flow.MixturePath(oracle.SOURCES[source], block_size=size)
    bounds = flow.estimate_bounds(Pairs(oracle.Exact(source)), path, flow.Sequences.of(rows), draws=64, batch_size=256)
    mean, stderr = flow.mean_and_stderr(bounds.elbo.mean(1) / 200)
    assert stderr < 0.015 and mean == pytest.approx(oracle.ENTROPY, abs=0.025)


def test_a_network_that_knows_nothing_scores_ln_v_with_prompts_and_a_short_last_block():
    rows = flow.Sequences(random_tokens(0, 3, 10), torch.arange(10) >= torch.tensor([[0], [5], [9]]))
    bounds = flow.estimate_bounds(Transformer(Shape(V, 8, 1, 2)), flow.MixturePath(SOURCES["mask"], block_size=4), rows)
    torch.testing.assert_close(bounds.elbo, rows.free.sum(1).expand(8, -1).double() * math.log(V), atol=1e-5, rtol=0)
