"""The path and the chunked losses, against dense formulas and against the `flow-matching` package."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flow_matching.loss import MixturePathGeneralizedKL
from flow_matching.path import MixtureDiscreteProbPath
from flow_matching.path.scheduler import PolynomialConvexScheduler
from support import randomised

from jumpflow import flow
from jumpflow.flow.losses import TERMS, block_losses
from jumpflow.flow.network import CHUNK_LOGITS
from jumpflow.model import DiT, Shape, Transformer

V = 13
SOURCES = {
    "mask": flow.MaskSource(V),
    "uniform": flow.TokenSource.uniform(V),
    "unigram": flow.TokenSource.unigram(torch.arange(V) ** 2),
}


def noisy(path, for_bound=True, rows=6, length=10, levels=None, given=0):
    tokens = torch.randint(V, (rows, length), generator=torch.Generator().manual_seed(1))
    x_1 = flow.Sequences(tokens, (torch.arange(length) >= given).expand(rows, -1))
    levels = flow.stratified_levels(rows, np.random.default_rng(3)) if levels is None else levels
    return path.noise(x_1, levels, [np.random.default_rng(i) for i in range(rows)], for_bound=for_bound)


def all_logits(network, noised):
    x_t = noised.x_t
    hidden = network.encode(x_t.tokens, noised.t.float(), torch.arange(x_t.tokens.numel()), x_t.free, None)
    return network.head(hidden).unflatten(0, x_t.tokens.shape)


def dense_loss(network, source, noised, loss):
    """The formulas as the papers write them, on [B, L, V]."""
    logits, x, z = all_logits(network, noised), noised.x_1[..., None], noised.x_t.tokens[..., None]
    if isinstance(source, flow.MaskSource):
        terms = -logits.log_softmax(-1).gather(2, x) * (z == V)
    else:
        kappa, p0 = noised.kappa[:, None, None], torch.tensor(source.probs)
        likelihood = kappa * F.one_hot(z[..., 0], V) + (1 - kappa) * p0[z]
        u = (logits - likelihood.log() if network.predicts_posterior else logits).softmax(-1)
        p = u * likelihood / (u * likelihood).sum(-1, keepdim=True)
        q_x, q_u = kappa * F.one_hot(x[..., 0], V) + (1 - kappa) * p0, kappa * u + (1 - kappa) * p0
        r, s = q_x / q_x.gather(2, z), q_u / q_u.gather(2, z)
        terms = {
            "cross_entropy": -p.gather(2, x).log(),
            "generalized_kl": ((z == x).double() - p.gather(2, z) - (z != x) * p.gather(2, x).log()) / (1 - kappa),
            "elbo": p0[z] / kappa * (s - r + r * (r / s).log()).sum(-1, keepdim=True),
        }[loss]
    return (terms[..., 0] * noised.x_t.free * noised.weight[:, None]).sum()


@pytest.mark.parametrize("architecture", [Transformer, DiT])
@pytest.mark.parametrize("loss", ["cross_entropy", "generalized_kl", "elbo"])
@pytest.mark.parametrize("source", SOURCES)
def test_chunked_loss_and_gradient_equal_the_dense_ones(source, loss, architecture, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 7 * V)
    shape = Shape(V, 16, 2, 2, 8, time_conditioning=True, predicts_posterior=architecture is DiT)
    network, source = randomised(architecture(shape)).double(), SOURCES[source]
    noised = noisy(flow.MixturePath(source), loss != "cross_entropy", given=2)
    ours, dense = (
        flow.total_loss(network, flow.MixturePath(source), noised, loss),
        dense_loss(network, source, noised, loss),
    )
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(block_losses(network, flow.MixturePath(source), noised, [loss]).sum(), dense.detach())
    torch.testing.assert_close(
        *(torch.autograd.grad(value * 0.3, list(network.parameters())) for value in (ours, dense))
    )


@pytest.mark.parametrize("loss", ["generalized_kl", "elbo"])
def test_float32_holds_at_both_ends_of_the_path(loss):
    source, network = SOURCES["unigram"], randomised(Transformer(Shape(V, 16, 1, 2)))
    noised = noisy(flow.MixturePath(source), levels=[0.0, 1e-9, 1e-4, 1 - 1e-4, 1 - 1e-9, 1.0])
    single = block_losses(network, flow.MixturePath(source), noised, [loss])
    torch.testing.assert_close(
        single, block_losses(network.double(), flow.MixturePath(source), noised, [loss]), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("source", SOURCES)
def test_bfloat16_gives_nearly_the_same_gradient(source):
    network, source = randomised(Transformer(Shape(V, 16, 2, 2))), SOURCES[source]
    noised, gradients = noisy(flow.MixturePath(source)), []
    for reduced in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=reduced):
            loss = flow.total_loss(network, flow.MixturePath(source), noised, "elbo")
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(network.parameters()))]))
    assert 0.99 < F.cosine_similarity(*gradients, dim=0) < 1


@pytest.mark.parametrize("exponent", [1.0, 2.0])
@pytest.mark.parametrize("source", SOURCES)
def test_generalized_kl_is_that_of_the_flow_matching_package(source, exponent):
    """Theirs is a density in t, and ours in κ: they differ by dκ/dt."""
    path = flow.MixturePath(SOURCES[source], flow.Polynomial(exponent))
    network, noised = randomised(Transformer(Shape(V, 16, 1, 2, time_conditioning=True))).double(), noisy(path)
    log_p = flow.log_posterior(network, path, noised.x_t, noised.t)
    their_loss = MixturePathGeneralizedKL(MixtureDiscreteProbPath(PolynomialConvexScheduler(exponent)), "none")
    theirs = their_loss(F.pad(log_p.clamp_min(-1e4), (0, 1), value=-1e4), noised.x_1, noised.x_t.tokens, noised.t)
    ours = block_losses(network, path, noised, ["generalized_kl"])[0] / noised.weight
    ours = ours / noised.rest if source == "mask" else ours  # there, our weight stands in for 1 / (1 − κ)
    torch.testing.assert_close(ours * exponent * noised.t ** (exponent - 1), theirs.sum(1))


@pytest.mark.parametrize("source", SOURCES)
def test_the_path_is_that_of_the_flow_matching_package(source):
    path, size = flow.MixturePath(SOURCES[source], flow.Polynomial(2.0)), 100_000
    x_1, rng = torch.full((1, size), 5), np.random.default_rng(0)
    ours = path.noise(flow.Sequences.of(x_1), [0.3], [rng], for_bound=False)
    torch.manual_seed(0)
    x_0 = torch.from_numpy(path.source.sample(rng, size))[None]
    theirs = MixtureDiscreteProbPath(PolynomialConvexScheduler(2.0)).sample(x_0, x_1, torch.tensor([0.7])).x_t
    assert ours.t.item() == pytest.approx(0.7, abs=0.005)
    torch.testing.assert_close(
        *(x[0].bincount(minlength=V + 1) / size for x in (ours.x_t.tokens, theirs)), atol=0.007, rtol=0
    )


def test_an_even_batch_always_has_the_same_number_of_masks():
    path = flow.MixturePath(SOURCES["mask"])
    for seed in range(20):
        noised = noisy(path, False, rows=8, levels=flow.stratified_levels(8, np.random.default_rng(seed)))
        assert noised.count == 4 * 11


def test_a_row_with_nothing_free_adds_nothing():
    noised = noisy(flow.MixturePath(SOURCES["mask"]), given=10)
    assert (
        flow.total_loss(Transformer(Shape(V, 8, 1, 2)), flow.MixturePath(SOURCES["mask"]), noised, "elbo")
        == noised.count
        == 0
    )


def network_and_batch(source):
    network = randomised(Transformer(Shape(V, 16, 2, 2, 8, time_conditioning=True))).double()
    return network, noisy(flow.MixturePath(SOURCES[source]))


@pytest.mark.parametrize("source", SOURCES)
def test_a_term_is_the_same_by_name_and_as_a_function(source, monkeypatch):
    network, noised = network_and_batch(source)
    monkeypatch.setitem(TERMS, "doubled", lambda s: -2 * s.log_p_x)
    values = [
        flow.total_loss(network, flow.MixturePath(SOURCES[source]), noised, loss)
        for loss in ("doubled", TERMS["doubled"])
    ]
    torch.testing.assert_close(values, [2 * dense_loss(network, SOURCES[source], noised, "cross_entropy")] * 2)


@pytest.mark.parametrize("source", SOURCES)
def test_a_term_is_given_the_noisy_tokens_and_the_true_posterior(source):
    (network, noised), seen = network_and_batch(source), []
    with torch.no_grad():
        flow.total_loss(network, flow.MixturePath(SOURCES[source]), noised, lambda s: seen.append(s) or s.log_u_x)
    (s,) = seen
    assert s.z.equal(noised.x_t.tokens.flatten()[noised.at]) and (s.log_u_z == -torch.inf).all() == (source == "mask")
    log_p = flow.log_posterior(network, flow.MixturePath(SOURCES[source]), noised.x_t, noised.t).flatten(0, 1)[
        noised.at
    ]
    torch.testing.assert_close((s.log_p, s.log_p_x), (log_p, log_p.gather(1, s.x[:, None])[:, 0]))


@pytest.mark.parametrize("positions_a_chunk", [7, 1000])
@pytest.mark.parametrize("source", SOURCES)
def test_a_terms_own_parameter_gets_its_gradient(source, positions_a_chunk, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", positions_a_chunk * V)
    (network, noised), raw = network_and_batch(source), torch.nn.Parameter(torch.tensor(0.3).double())
    scale = raw.exp()
    ours = flow.total_loss(network, flow.MixturePath(SOURCES[source]), noised, lambda s: -scale * s.log_p_x)
    dense = raw.exp() * dense_loss(network, SOURCES[source], noised, "cross_entropy")
    torch.testing.assert_close(*(torch.autograd.grad(value, [raw, *network.parameters()]) for value in (ours, dense)))


@pytest.mark.parametrize("change", ["forward", "hook", "subclass", "frozen"])
@pytest.mark.parametrize("source", ["mask", "unigram"])
def test_a_head_is_called_if_it_does_more_than_its_weights_say(source, change, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 7 * V)
    (network, noised), source = network_and_batch(source), SOURCES[source]
    head = network.head
    if change == "forward":
        head.forward = lambda hidden: F.linear(hidden, head.weight).tanh()
    elif change == "hook":
        head.register_forward_hook(lambda module, inputs, logits: logits.tanh())
    elif change == "subclass":
        torch.nn.utils.parametrizations.weight_norm(head)
    else:
        head.requires_grad_(False)
    ours, dense = (
        flow.total_loss(network, flow.MixturePath(source), noised, "elbo"),
        dense_loss(network, source, noised, "elbo"),
    )
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    torch.testing.assert_close(*((value, torch.autograd.grad(value, trained)) for value in (ours, dense)))
    torch.testing.assert_close(block_losses(network, flow.MixturePath(source), noised, ["elbo"]).sum(), dense.detach())
    log_p = flow.log_posterior(network, flow.MixturePath(source), noised.x_t, noised.t)
    nats = -log_p.gather(2, noised.x_1[..., None])[..., 0] * noised.weight[:, None]
    torch.testing.assert_close(nats.sum(), dense_loss(network, source, noised, "cross_entropy").detach())


@pytest.mark.parametrize("block_size", [None, 5])
def test_each_rows_bound_comes_with_its_gradient(block_size):
    path, network = flow.MixturePath(SOURCES["uniform"], block_size=block_size), network_and_batch("uniform")[0]
    noised = noisy(path)
    by_row = flow.row_losses(network, path, noised, "elbo")
    torch.testing.assert_close(by_row.detach(), block_losses(network, path, noised, ["elbo"]).view(6, -1).sum(1))
    values = (by_row.sum(), flow.total_loss(network, path, noised, "elbo"))
    torch.testing.assert_close(*(torch.autograd.grad(value, list(network.parameters())) for value in values))


@pytest.mark.parametrize("source", SOURCES)
def test_the_logits_at_the_scored_positions_give_the_cross_entropy_and_its_gradient(source):
    network, noised = network_and_batch(source)
    logits = flow.position_logits(network, flow.MixturePath(SOURCES[source]), noised)
    ours = F.cross_entropy(logits, noised.x_1.flatten()[noised.at], reduction="none") @ noised.weight[noised.block]
    dense = dense_loss(network, SOURCES[source], noised, "cross_entropy")
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, [*network.parameters()])) for loss in (ours, dense)))


@pytest.mark.parametrize("block_size", [None, 5])
@pytest.mark.parametrize("source", SOURCES)
def test_noise_of_ones_own_is_scored_as_the_paths_own_is(source, block_size):
    path = flow.MixturePath(SOURCES[source], flow.Cosine(), block_size)
    theirs = noisy(path, for_bound=False, given=2)
    batch = flow.Batch(flow.Sequences(theirs.x_1, theirs.x_t.free), [], [], path, 1)
    ours = batch.noised_as(theirs.x_t.tokens.masked_fill(~theirs.x_t.free, V), theirs.kappa)
    fields = [{**vars(noised), "x_t": noised.x_t.tokens} for noised in (ours, theirs)]
    torch.testing.assert_close(*fields)
