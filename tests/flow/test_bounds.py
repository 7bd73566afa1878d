"""Both bounds, against values found by exact enumeration."""

import math
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from oracle import ENTROPY, JOINT, P0, SOURCES, Exact, kernel

from jumpflow import flow
from jumpflow.flow.losses import block_losses
from jumpflow.model import Shape, Transformer

FLOW_BOUND = {"mask": ENTROPY, "uniform": 2.31720, "unigram": 2.23939}
SCHEDULES = [flow.Polynomial(), flow.Polynomial(2.0), flow.Cosine(), flow.SineSquared()]
# 40 pairs whose frequencies are exactly the law's
PAIRS = torch.tensor([pair for pair in product(range(3), repeat=2) for _ in range(round(JOINT[pair] * 40))])


@pytest.mark.parametrize("predicts_posterior", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_the_integrands_integrate_to_the_known_values(source, predicts_posterior):
    nodes, weights = np.polynomial.legendre.leggauss(60)
    rows = []
    for v, w in zip((nodes + 1) / 2, weights / 2, strict=True):
        noise = kernel(source, 1 - v**2)
        for x, z in product(product(range(3), repeat=2), product(range(4), repeat=2)):
            if chance := JOINT[x] * noise[x[0], z[0]] * noise[x[1], z[1]]:
                rows.append((x, z, v**2, chance * w * 2 * v / (v**2 if source == "mask" else 1)))
    x, z, rest, weight = (torch.tensor(column) for column in zip(*rows, strict=True))
    at = torch.from_numpy(np.flatnonzero(SOURCES[source].uncertain(z.numpy())))
    noised = flow.Noised(x, flow.Sequences.of(z), 1 - rest, 1 - rest, rest, weight, at, 1)
    denoiser = Exact(source, predicts_posterior=predicts_posterior)
    totals = block_losses(denoiser, flow.MixturePath(SOURCES[source]), noised, ["elbo", "generalized_kl"]).sum(1)
    assert totals.tolist() == pytest.approx([ENTROPY, FLOW_BOUND[source]], abs=2e-5)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.parametrize("source", SOURCES)
def test_the_estimator_finds_them_under_every_schedule(source, schedule):
    rows = flow.Sequences.of(PAIRS.flatten().repeat(40, 5))
    path = flow.MixturePath(SOURCES[source], schedule)
    bounds = flow.estimate_bounds(Exact(source, schedule), path, rows, draws=32, batch_size=256)
    for nats, expected in ((bounds.elbo, ENTROPY), (bounds.flow_bound, FLOW_BOUND[source])):
        mean, stderr = flow.mean_and_stderr(nats.mean(1) / 200)
        assert stderr < 0.015
        assert mean == pytest.approx(expected, abs=0.025)


def test_rows_are_weighted_by_length_and_not_by_their_masks():
    """Pooling the masked tokens of rows of two would give 1.866."""
    bounds = flow.estimate_bounds(
        Exact("mask"), flow.MixturePath(SOURCES["mask"]), flow.Sequences.of(PAIRS), draws=400, batch_size=4000
    )
    assert bounds.elbo.mean().item() == pytest.approx(ENTROPY, abs=0.03)


@pytest.mark.parametrize("source", SOURCES)
def test_given_tokens_condition_the_bound_and_are_not_scored(source):
    tokens = PAIRS.flatten().repeat(40, 2)
    rows = flow.Sequences(tokens, (torch.arange(160) % 2 == 1).expand(40, -1))
    bounds = flow.estimate_bounds(Exact(source), flow.MixturePath(SOURCES[source]), rows, draws=64, batch_size=512)
    conditional_entropy = -(JOINT * np.log(JOINT / JOINT.sum(1, keepdims=True))).sum()
    assert bounds.elbo.mean().item() / 80 == pytest.approx(conditional_entropy, abs=0.02)


def test_a_network_that_knows_nothing_scores_ln_v():
    rows = flow.Sequences.of(torch.randint(11, (5, 9)))
    bounds = flow.estimate_bounds(Transformer(Shape(11, 8, 1, 2)), flow.MixturePath(flow.MaskSource(11)), rows, draws=3)
    torch.testing.assert_close(
        bounds.elbo / 9, torch.full((3, 5), math.log(11), dtype=torch.float64), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_the_reported_error_is_the_spread_over_seeds(source):
    rows, path = flow.Sequences.of(PAIRS.view(5, 16)), flow.MixturePath(SOURCES[source])
    runs = [flow.estimate_bounds(Exact(source), path, rows, seed=[seed], batch_size=80) for seed in range(120)]
    means, errors = np.array([flow.mean_and_stderr(run.elbo.sum(1)) for run in runs]).T
    assert np.sqrt(np.mean(errors**2)) / means.std(ddof=1) == pytest.approx(1, abs=0.2)


def test_batch_size_and_shares_change_nothing():
    rows, path = flow.Sequences.of(PAIRS[:7]), flow.MixturePath(SOURCES["uniform"])
    whole = flow.estimate_bounds(Exact("uniform"), path, rows, draws=11).elbo
    parts = [flow.estimate_bounds(Exact("uniform"), path, rows, draws=11, batch_size=2, share=(i, 3)) for i in range(3)]
    torch.testing.assert_close(sum(part.elbo for part in parts), whole)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_schedules_rise_from_0_to_1_and_invert(schedule):
    grid = schedule.grid(10)
    assert grid[0] == 0 and grid[-1] == 1 and (np.diff(grid) > 0).all()
    assert [schedule.time(kappa) for kappa in grid] == pytest.approx(np.linspace(0, 1, 11))


def test_schedules_have_their_closed_forms():
    assert [s.kappa(1 / 3) for s in SCHEDULES] == pytest.approx([1 / 3, 1 / 9, 1 - math.sqrt(3) / 2, 1 / 4])


class Unsure(Exact):
    """It gives the posterior itself, but always leaves a tenth of it to a blind guess."""

    def encode(self, *inputs):
        return (0.9 * super().encode(*inputs).softmax(-1) + 0.1 / 3).log()


def law_with_a_last_draw(denoiser, source, steps=4000):
    """The distribution, [9], of the ancestral process up to 1 − κ = 1/1024 and then a draw from the posterior."""
    states = torch.tensor(list(product(range(3), repeat=2)))
    law, kappas = np.outer(P0[source][:3], P0[source][:3]).ravel(), 1 - np.geomspace(1, 2.0**-10, steps)
    for now, then in pairwise([*kappas, 1.0]):
        t = torch.full((9,), now, dtype=torch.float64)
        posterior = denoiser.encode(states, t, torch.arange(18), states >= 0, None).exp().view(9, 2, 3).numpy()
        before, after = kernel(source, now)[:, :3], kernel(source, then)[:, :3]
        stay = (now / then * after / before).T  # [z, x]
        step = stay[..., None] * np.eye(3)[:, None] + (1 - stay[..., None]) * after  # [z, x, next]
        moves = np.einsum("spx,spxy->spy", posterior, step[states]) if then < 1 else posterior
        law = np.einsum("s,sa,sb->ab", law, moves[:, 0], moves[:, 1]).ravel()
    return law


@pytest.mark.parametrize("source", ["uniform", "unigram"])
def test_a_network_that_outputs_an_imperfect_posterior_has_a_stable_valid_bound(source):
    denoiser, path = Unsure(source, predicts_posterior=True), flow.MixturePath(SOURCES[source])
    rows = flow.Sequences.of(torch.tensor(list(product(range(3), repeat=2))).repeat(1, 100))
    runs = [flow.estimate_bounds(denoiser, path, rows, draws=256, seed=[seed], batch_size=512) for seed in range(4)]
    bounds = torch.stack([run.elbo.mean(0) / 100 for run in runs]).numpy()
    exact = -np.log(law_with_a_last_draw(denoiser, source))
    assert (bounds.mean(0) > exact).all() and (bounds.mean(0) < exact + 1.5).all()
    assert (bounds @ JOINT.ravel()).std() < 0.03


@pytest.mark.parametrize("source", ["uniform", "unigram"])
def test_with_a_last_draw_a_perfect_posterior_still_scores_the_entropy(source):
    rows, path = flow.Sequences.of(PAIRS.flatten().repeat(40, 5)), flow.MixturePath(SOURCES[source])
    bounds = flow.estimate_bounds(Exact(source, predicts_posterior=True), path, rows, draws=64, batch_size=256)
    assert bounds.elbo.mean().item() / 200 == pytest.approx(ENTROPY, abs=0.025)
