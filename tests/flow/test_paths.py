"""The hybrid source and paths from a function, against enumeration of the two-token law."""

import math
from functools import partial
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from oracle import ENTROPY, JOINT, assert_drawn_from, sampler_law
from support import run_to_the_end
from torch import nn

from jumpflow import flow
from jumpflow.errors import UserError
from jumpflow.flow import samplers
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.losses import block_losses
from jumpflow.flow.paths.metric import HALF_WAY_SHARE, metric_path
from jumpflow.flow.samplers.correcting import corrected
from jumpflow.flow.sequences import TokenSequence
from jumpflow.model import Shape, Transformer

CLEAN, MASK, TOKENS = np.eye(4)[:3], np.eye(4)[3], 1 - np.eye(4)[3]
grid = flow.Polynomial().grid


def hybrid(t):
    c = 0.5 * math.sqrt(t * (1 - t))
    return (t * CLEAN + (1 - t) * MASK + c / 3 * TOKENS) / (1 + c)


def metric(t):
    weights = CLEAN if t == 1 else np.exp(-3 * t / (1 - t) * abs(np.arange(4) - np.arange(3)[:, None])) * TOKENS
    return weights / weights.sum(1, keepdims=True)


def token_wise(t):
    shows = t ** np.array([[1], [2], [0.5]])
    return shows * CLEAN + (1 - shows) * MASK


KERNELS = {  # p_t(z | x), as [x, z]
    "mask": lambda t: t * CLEAN + (1 - t) * MASK,
    "uniform": lambda t: t * CLEAN + (1 - t) * TOKENS / 3,
    "metric": metric,
    "token-wise": token_wise,
    "hybrid": hybrid,
}
DISTANCES = {  # at 1, 2, 8 and 64 steps
    "mask": [0.38000, 0.19000, 0.04750, 0.00594],
    "uniform": [0.38000, 0.24718, 0.06155, 0.00721],
    "metric": [0.38000, 0.26522, 0.08530, 0.00998],
    "token-wise": [0.38000, 0.19552, 0.05042, 0.00659],
    "hybrid": [0.38000, 0.23681, 0.07878, 0.01407],
}
STEP_BOUNDS = {  # at 1, 8, 64 and 1,024 steps
    "mask": [2.08486, 1.79760, 1.76169, 1.75688],
    "uniform": [2.08486, 2.32531, 2.31860, 2.31729],
    "metric": [2.08486, 2.30367, 2.31043, 2.30989],
    "token-wise": [2.08486, 1.80397, 1.76303, 1.75701],
    "hybrid": [2.08486, 2.00079, 1.98304, 1.97706],
}
HYBRID = flow.MixturePath(flow.HybridSource(3))
PAIRS = torch.tensor([pair for pair in product(range(3), repeat=2) for _ in range(round(JOINT[pair] * 40))])


def as_path(name, steps=8, **options):
    def function(x, t):
        times, which = t.unique(return_inverse=True)
        return torch.tensor(np.array([KERNELS[name](time) for time in times.tolist()]))[which, x].log()

    own = partial(metric_path, vocab_size=3, metric="index", scale=3) if name == "metric" else function
    return flow.FunctionPath(own, 3, steps, **options)


class Exact:
    """u(x), for rows that are independent pairs."""

    predicts_posterior = False

    def __init__(self, name):
        self.kernel, self.positions = KERNELS[name], 0
        self.head = nn.Linear(3, 3, bias=False, dtype=torch.float64)
        self.head.weight.data = torch.eye(3, dtype=torch.float64)

    def evidence(self, tokens, t):
        tables = torch.tensor(
            np.array([self.kernel(0 if time < 2e-12 else min(time, 1 - 1e-12)).T for time in t.tolist()])
        )
        return tables[torch.arange(len(t))[:, None], tokens] + 1e-300

    def encode(self, tokens, t, at, free, present):
        self.positions += len(at)
        joint, pairs = torch.tensor(JOINT), self.evidence(tokens, t).unflatten(1, (-1, 2))
        return torch.stack([pairs[:, :, 1] @ joint.T, pairs[:, :, 0] @ joint], dim=2).flatten(0, 2)[at].log()


def step(kernel, now, then, z, x, sampler):
    """The law of the next state, given z and x."""
    before, after = kernel(now)[x], kernel(then)[x]
    if sampler == "flow":
        stay, gains = min(1, after[z] / before[z]), np.maximum(after - before, 0)
        return stay * np.eye(4)[z] + (1 - stay) * gains / max(gains.sum(), 1e-300)
    clean_now, clean_then = (kernel(t)[0, 0] - kernel(t)[0, 1] for t in (now, then))
    stay = clean_now / clean_then * after[z] / before[z]
    return stay * np.eye(4)[z] + (1 - stay) * after


def enumerated_law(name, kappas, sampler="flow"):
    kernel = KERNELS[name]
    law = np.outer(kernel(0)[0], kernel(0)[0])
    for now, then in pairwise(kappas):
        moved = np.zeros((4, 4))
        for state in zip(*law.nonzero(), strict=True):
            weights = JOINT * np.outer(*kernel(now).T[list(state)])
            moves = [
                sum(p * step(kernel, now, then, z, x, sampler) for x, p in enumerate(marginal / weights.sum()) if p)
                for z, marginal in zip(state, (weights.sum(1), weights.sum(0)), strict=True)
            ]
            moved += law[state] * np.outer(*moves)
        law = moved
    return law[:3, :3]


def draw(denoiser, path, sampler, rows=10, length=4000):
    start = flow.Sequences.of(torch.zeros(rows, length).long())
    return flow.sample(denoiser, path, sampler, start, np.random.default_rng(0).spawn(rows)).numpy().reshape(-1, 2)


def integral(denoiser, path, name, bound, nodes):
    """Our integrand, summed over every x and z at these values of 1 − κ with their weights."""
    rows = []
    for rest, weight in nodes:
        noise = KERNELS[name](1 - rest)
        for x, z in product(product(range(3), repeat=2), product(range(4), repeat=2)):
            if (chance := JOINT[x] * noise[x[0], z[0]] * noise[x[1], z[1]]) > 1e-25:
                rows.append((x, z, np.float64(min(rest, 1 - 1e-12)), chance * weight))
    x, z, rest, weight = (torch.tensor(column) for column in zip(*rows, strict=True))
    noised = flow.Noised(x, flow.Sequences.of(z), 1 - rest, 1 - rest, rest, weight, torch.arange(z.numel()), 1)
    return block_losses(denoiser, path, noised, [path.bounds[bound]]).sum().item()


@pytest.mark.parametrize("name", KERNELS)
def test_enumerated_laws_have_the_known_distances(name):
    distances = [abs(enumerated_law(name, grid(steps)) - JOINT).sum() / 2 for steps in (1, 2, 8, 64)]
    assert distances == pytest.approx(DISTANCES[name], abs=1e-5)


def test_the_hybrids_ancestral_law_has_the_known_distances():
    distances = [abs(enumerated_law("hybrid", grid(n), "ancestral") - JOINT).sum() / 2 for n in (1, 2, 8, 64)]
    assert distances == pytest.approx([0.38000, 0.23681, 0.08056, 0.01452], abs=1e-5)


@pytest.mark.parametrize("steps", [1, 2, 8])
@pytest.mark.parametrize("name", KERNELS)
def test_a_path_from_a_function_samples_the_enumerated_law(name, steps):
    """For the mask and the uniform path, that is the law of the built-in sampler."""
    law = sampler_law(name, "flow", grid(steps)) if name in ("mask", "uniform") else enumerated_law(name, grid(steps))
    assert_drawn_from(draw(Exact(name), as_path(name), partial(samplers.flow, kappas=grid(steps))), law)


@pytest.mark.parametrize("steps", [1, 2, 3, 8, 64])
@pytest.mark.parametrize("sampler", ["flow", "ancestral"])
def test_the_hybrid_source_samples_the_enumerated_law(sampler, steps):
    pairs = draw(Exact("hybrid"), HYBRID, partial(getattr(samplers, sampler), kappas=grid(steps)), rows=30)
    assert_drawn_from(pairs, enumerated_law("hybrid", grid(steps), sampler))


@pytest.mark.parametrize("sampler", [samplers.flow, samplers.ancestral])
def test_the_hybrid_source_builds_no_more_logits_than_the_uniform(sampler):
    denoisers = Exact("hybrid"), Exact("uniform")
    for denoiser, path in zip(denoisers, (HYBRID, flow.MixturePath(flow.TokenSource.uniform(3))), strict=True):
        draw(denoiser, path, partial(sampler, kappas=grid(64)), rows=2)
    assert denoisers[0].positions < denoisers[1].positions


@pytest.mark.parametrize("name", KERNELS)
def test_the_step_bound_has_the_known_values(name):
    steps = (1, 8, 64, 1024) if name == "token-wise" else (1, 8, 64)
    found = [
        integral(Exact(name), as_path(name, n), name, "step_bound", [(1 - t, 1) for t in grid(n)[:-1]]) for n in steps
    ]
    assert found == pytest.approx(STEP_BOUNDS[name][: len(steps)], abs=2e-5)


@pytest.mark.parametrize("is_flat", [False, True])
def test_the_hybrids_bound_is_the_entropy_and_for_a_flat_law_ln_v(is_flat):
    angles, weights = np.polynomial.legendre.leggauss(80)
    angles = (angles + 1) * np.pi / 4  # 1 − κ = sin⁴ of these, which is smooth at both ends
    nodes = zip(np.sin(angles) ** 4, weights * np.pi * np.sin(angles) ** 3 * np.cos(angles), strict=True)
    denoiser = Exact("hybrid")
    denoiser.head.weight.data *= not is_flat
    expected = 2 * math.log(3) if is_flat else ENTROPY
    assert integral(denoiser, HYBRID, "hybrid", "elbo", nodes) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("name", "path", "expected"),
    [
        ("hybrid", HYBRID, ENTROPY),
        ("metric", as_path("metric"), 2.30367),
        ("token-wise", as_path("token-wise"), 1.80397),
    ],
)
def test_the_estimator_finds_the_bounds(name, path, expected):
    rows = flow.Sequences.of(PAIRS.flatten().repeat(20, 5))
    (nats,) = flow.estimate_bounds(Exact(name), path, rows, draws=32, batch_size=256).by_name.values()
    assert nats.mean().item() / 200 == pytest.approx(expected, abs=0.03)


def test_the_hybrids_losses_keep_their_digits_in_float32_at_both_ends():
    torch.manual_seed(0)
    rest = torch.tensor([1e-20, 1e-8, 0.5, 1 - 1e-4, 1 - 1e-7], dtype=torch.float64)
    x, z = torch.zeros(5, 3).long(), torch.tensor([0, 1, 3]).expand(5, -1)
    noised = flow.Noised(x, flow.Sequences.of(z), 1 - rest, 1 - rest, rest, rest, torch.arange(15), 1)
    network = Transformer(Shape(3, 8, 1, 2))
    network.head.weight.data.normal_(std=0.3)
    single, double = (
        block_losses(network.to(d), HYBRID, noised, ["elbo", "cross_entropy"]) for d in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(single, double, rtol=1e-3, atol=2e-3)


class PairByPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(9, 32), nn.GELU(), nn.Linear(32, 6))

    def forward(self, x_t, t):
        pairs = nn.functional.one_hot(x_t, 4).view(len(x_t), -1, 8)
        return self.layers(torch.cat([pairs, 4 * t[:, None, None].expand(*pairs.shape[:2], 1)], 2)).view(*x_t.shape, 3)


@pytest.mark.parametrize("name", ["hybrid source", "metric", "token-wise", "token-wise, without a table"])
def test_a_path_learns_the_law(name, monkeypatch):
    if "table" in name:
        monkeypatch.setattr("jumpflow.flow.paths.function.TABLE_UP_TO", 0)
    torch.manual_seed(0)
    path = HYBRID if name == "hybrid source" else as_path(name.partition(",")[0])
    network, rng = PairByPair(), np.random.default_rng(0)
    optimizer, x_1 = torch.optim.Adam(network.parameters()), flow.Sequences.of(PAIRS.flatten().repeat(4, 5))
    for number in range(400):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - number / 400)
        noised = path.noise(x_1, flow.stratified_levels(4, rng), [rng] * 4, for_bound=False)
        (flow.total_loss(network, path, noised, "cross_entropy") / noised.count).backward()
        optimizer.step()
        optimizer.zero_grad()
    pairs = draw(network, path, partial(samplers.flow, kappas=grid(32)), rows=2, length=8000)
    law = np.bincount(pairs[:, 0] * 3 + pairs[:, 1], minlength=9) / len(pairs)
    assert abs(law - JOINT.ravel()).sum() / 2 < 0.06  # independent tokens are at 0.38, and 32 exact steps near 0.02


def posterior_of_a_blank_network(path, z, t):
    network = Transformer(Shape(path.vocab_size, 8, 1, 2))
    return flow.log_posterior(network, path, flow.Sequences.of(torch.tensor([z])), torch.tensor([t]))[0].exp()


def uniform(x, t, size):
    p = ((1 - t) / size)[:, None].repeat(1, size)
    return p.scatter_add_(1, x[:, None], t[:, None]).log()


def test_a_large_vocabulary_takes_no_table_and_a_symmetric_path_keeps_its_posterior():
    sizes = []
    path = flow.FunctionPath(lambda x, t: sizes.append(len(x)) or uniform(x, t, 50257), 50257, 8)
    built_in = flow.MixturePath(flow.TokenSource.uniform(50257))
    torch.testing.assert_close(*(posterior_of_a_blank_network(each, [5, 50256], 0.3) for each in (path, built_in)))
    network = Transformer(Shape(50257, 8, 1, 2))
    noised = path.noise(flow.Sequences.of(torch.arange(30)[None]), [0.5], [np.random.default_rng(0)], for_bound=False)
    flow.total_loss(network, path, noised, "cross_entropy").backward()
    draw(network, path, partial(samplers.flow, kappas=grid(2)), rows=1, length=30)
    assert max(sizes) < 30 and not path.bounds


def test_a_path_that_goes_one_way_leaves_its_posterior_to_the_network():
    def from_zero(x, t):
        return (
            (torch.zeros(len(x), 600).double().index_add(1, torch.tensor([0]), 1 - t[:, None]))
            .scatter_add(1, x[:, None], t[:, None])
            .log()
        )

    posterior = posterior_of_a_blank_network(flow.FunctionPath(from_zero, 600, 8), [0], 0.5)
    torch.testing.assert_close(posterior, torch.full((1, 600), 1 / 600))


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x, t: uniform(x, t, 5)[:, :4], r"shape \[n, V\].*gives shape \[3, 4\]"),
        (lambda x, t: uniform(x, t, 5).numpy(), "gives a ndarray"),
        (lambda x, t: uniform(x, t, 5).exp(), "must sum to one"),
        (lambda x, t: uniform(x, t, 5) + (t * (1 - t))[:, None], "must sum to one.*t=0.01"),
        (lambda x, t: uniform(x, 0.1 + 0.9 * t, 5), "p_0 must ignore x"),
        (lambda x, t: uniform(x, 0.9 * t, 5), "p_1 must be clean"),
    ],
)
def test_a_function_that_is_no_path_is_told_what_fails(function, fault):
    with pytest.raises(UserError, match=fault):
        flow.FunctionPath(function, 5, 8)


def test_the_metric_between_embeddings_is_fudokis():
    embeddings = torch.tensor([[2.0, 0], [1, 1], [-3, 0], [4, 0]])
    distances = torch.tensor([0, (2 - 2**0.5) ** 2, 16, 1e-6]).double()
    found = metric_path(torch.tensor([0]), torch.tensor([0.25]).double(), 4, embeddings, scale=3)
    torch.testing.assert_close(found[0], (-3 * (1 / 3) ** 0.9 * distances).log_softmax(0), atol=1e-5, rtol=0)
    assert flow.FunctionPath(partial(metric_path, vocab_size=4, metric=embeddings), 4, 8).mends  # two are all but one


class Counting:
    """It is sure that position i holds i mod 3, and the surer the later."""

    predicts_posterior = False
    head = Exact("mask").head

    def encode(self, tokens, t, at, free, present):
        position = at % tokens.shape[1]
        return torch.eye(3).double()[position % 3] * (6 + position[:, None] / 4)


@pytest.mark.parametrize(("rounds", "mended", "calls"), [(1, [7], 1), (2, [4, 7], 2), (9, [1, 4, 7], 4)])
def test_corrections_take_the_likeliest_change_first_and_leave_given_tokens(rounds, mended, calls):
    text = np.array([0, 0, 0, 0, 0, 2, 0, 0, 2])  # 1, 2, 4 and 7 are wrong, and 2 is given

    def write(chain):
        chain.tokens[:] = text
        yield from ()

    sampler = partial(corrected, sampler=write, rounds=rounds)
    request = Request(TokenSequence(text, np.arange(9) != 2), sampler, np.random.default_rng(0))
    (tokens,) = run_to_the_end(Engine(Counting(), HYBRID), [request])
    assert np.flatnonzero(tokens != text).tolist() == mended and request.passes == calls


@pytest.mark.parametrize(("size", "is_embedded"), [(2, False), (17, False), (256, False), (300, True)])
def test_by_default_the_metric_path_leaves_tokens_as_uncertain_half_way_for_any_distances(size, is_embedded):
    metric = torch.randn(size, 16, generator=torch.Generator().manual_seed(0)) if is_embedded else "index"
    log_p = metric_path(torch.arange(size), torch.full((size,), 0.5, dtype=torch.float64), size, metric)
    assert (log_p.exp() * (log_p + np.log(size))).sum(1).mean().item() == pytest.approx(
        HALF_WAY_SHARE * np.log(size), rel=0.1
    )
