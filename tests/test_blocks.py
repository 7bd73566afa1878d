"""Block flows: the mask, the cache, the bound, and the law of the samples."""

import math
from functools import partial
from itertools import product
from unittest.mock import Mock

import numpy as np
import oracle
import pytest
import torch
from support import randomised

from jumpflow import flow
from jumpflow.flow import samplers
from jumpflow.flow.posterior import posterior_logits
from jumpflow.model import DiT, Shape, Transformer

V = 3
SOURCES = {"mask": flow.MaskSource(V), "uniform": flow.TokenSource.uniform(V)}


@pytest.fixture(params=[Transformer, DiT])
def network(request):
    return randomised(request.param(Shape(V, 16, 3, 2, 8, time_conditioning=True)), 0.3).double().requires_grad_(False)


def random_tokens(seed, *shape):
    return torch.randint(V, shape, generator=torch.Generator().manual_seed(seed))


def states(network, size, clean, noisy, t, present=None):
    free, at = torch.ones_like(noisy, dtype=torch.bool), torch.arange(noisy.numel())
    return network.encode_blocks(size, clean, noisy, t, at, free, present).unflatten(0, noisy.shape)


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


def test_padding_changes_no_real_position(network):
    clean, noisy, t = random_tokens(0, 2, 12), random_tokens(1, 2, 12), torch.rand(2, 3)
    padded = states(network, 4, clean, noisy, t, torch.arange(12).expand(2, -1) < 6)
    torch.testing.assert_close(padded[:, :6], states(network, 4, clean[:, :6], noisy[:, :6], t[:, :2]))


@pytest.mark.parametrize("size", [1, 3, 4])
def test_attention_in_tiles_changes_no_state_and_no_gradient(network, size, monkeypatch):
    clean, noisy, t = random_tokens(0, 2, 17), random_tokens(1, 2, 17), torch.rand(2, 17)
    present, results = torch.arange(17) < torch.tensor([[17], [6]]), []
    network.requires_grad_(True)
    for tile in (256, 4):
        monkeypatch.setattr("jumpflow.model.block_scopes.TILE", tile)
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
        value = flow.total_loss(network, path.source, noised, loss)
        tokens = flow.sample(network, path, partial(samplers.flow, kappas=path.schedule.grid(5)), x_1, rngs)
        results.append((value, torch.autograd.grad(value, list(network.parameters())), tokens))
    torch.testing.assert_close(*results)


class Uncached:
    """A network whose cache keeps only tokens, and runs whole rows as training does."""

    def __init__(self, network):
        self.network, self.head, self.predicts_posterior = network, network.head, False

    def cache(self, size, rows, length):
        self.size, self.past = size, torch.zeros(rows, 0, dtype=torch.long)
        return self

    def append(self, tokens):
        self.past = torch.cat([self.past, tokens], dim=1)

    def encode(self, rows, tokens, t, at, free, present):
        row, done = torch.cat([self.past[rows], tokens], dim=1), self.past.shape[1]
        free, present = (x if x is None else torch.nn.functional.pad(x, (done, 0), value=True) for x in (free, present))
        at = at + (at // tokens.shape[1] + 1) * done
        return self.network.encode_blocks(self.size, row, row, t[:, None].expand(-1, 20), at, free, present)


@pytest.mark.parametrize("guidance", [1.0, 2.5])
@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("source", SOURCES)
def test_cached_and_uncached_sampling_agree(network, source, size, guidance, monkeypatch):
    """Rows have prompts and padding of different lengths, so they sit out calls and whole blocks."""
    present = torch.arange(14) < torch.tensor([[14], [9], [14], [13]])
    start = flow.Sequences(
        random_tokens(0, 4, 14), present & (torch.arange(14) >= torch.tensor([[0], [2], [9], [5]])), present
    )
    path, sampler = flow.MixturePath(SOURCES[source], block_size=size), partial(samplers.flow, kappas=[0, 0.2, 0.7, 1])
    results = []
    for denoiser in (network, Uncached(network)):
        monkeypatch.setattr(flow.posterior, "posterior_logits", spy := Mock(wraps=posterior_logits))
        tokens = flow.sample(denoiser, path, sampler, start, np.random.default_rng(0).spawn(4), guidance=guidance)
        results.append([tokens, torch.cat([call.args[2] for call in spy.call_args_list])])  # every hidden state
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


class Pairs:
    """The exact denoiser of `oracle.Exact`, in blocks. Its pairs are independent, so the past is of no use to it."""

    def __init__(self, exact):
        self.exact, self.head, self.predicts_posterior = exact, exact.head, False

    def encode_blocks(self, size, clean, tokens, t, at, free, present):
        return self.exact.encode(tokens.view(-1, size), t.flatten(), at, free.reshape(-1, size), None)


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


def test_a_row_stops_after_the_block_that_ends_it_and_is_otherwise_the_same():
    timeless = Transformer(Shape(V, 8, 1, 2))
    path, calls, drawn = flow.MixturePath(SOURCES["mask"], block_size=2), [], []
    start = flow.Sequences(torch.zeros(6, 40, dtype=torch.long), (torch.arange(40) > 0).expand(6, -1))
    for until in (None, 0):
        calls.append([])
        rngs, count = np.random.default_rng(0).spawn(6), lambda _, rows: calls[-1].extend(rows)
        drawn.append(flow.sample(timeless, path, samplers.random_order, start, rngs, until=until, on_step=count))
    for row, (whole, stopped) in enumerate(zip(*drawn, strict=True)):
        end = (whole[1:].tolist().index(0) + 1) // 2 * 2 + 2  # the given 0 ends nothing
        assert stopped.tolist() == whole[:end].tolist() + [0] * (40 - end)
        assert calls[1].count(row) == end - 1
