"""The samplers' laws, against enumeration."""

from functools import partial

import numpy as np
import pytest
import torch
from oracle import JOINT, SOURCES, Exact, assert_drawn_from, sampler_law
from support import run_to_the_end
from torch import nn

from jumpflow import flow
from jumpflow.flow import samplers
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.sequences import TokenSequence
from jumpflow.model import Shape, Transformer

grid = flow.Polynomial().grid
CASES = [("flow", 1, 0), ("flow", 2, 0), ("flow", 8, 0), ("flow", 64, 0), ("flow", 8, 2), ("ancestral", 8, 0)]
DISTANCES = {
    "mask": [0.38000, 0.19000, 0.04750, 0.00594, 0.06456, 0.04750],
    "uniform": [0.38000, 0.24718, 0.06155, 0.00721, 0.09662, 0.06584],
    "unigram": [0.38000, 0.24088, 0.05937, 0.00696, 0.09441, 0.06355],
}


def bound(name, kappas, eta=0):
    return partial(getattr(samplers, name), kappas=kappas, **({"eta": eta} if eta else {}))


def draw(denoiser, source, sampler, rows=40, length=2000, first=None, schedule=None, **options):
    """Pairs. With `first`, each pair's first token is given."""
    free = torch.arange(length) % 2 == 1 if first is not None else torch.ones(length, dtype=torch.bool)
    start = flow.Sequences(torch.full((rows, length), first or 0), free.expand(rows, -1))
    path = flow.MixturePath(SOURCES.get(source, source), schedule or flow.Polynomial())
    return (
        flow.sample(denoiser, path, sampler, start, np.random.default_rng(0).spawn(rows), **options)
        .numpy()
        .reshape(-1, 2)
    )


@pytest.mark.parametrize("source", SOURCES)
def test_enumerated_laws_have_the_known_distances(source):
    distances = [abs(sampler_law(source, name, grid(steps), eta) - JOINT).sum() / 2 for name, steps, eta in CASES]
    assert distances == pytest.approx(DISTANCES[source], abs=1e-5)


@pytest.mark.parametrize("first", [None, 1])
@pytest.mark.parametrize(("name", "steps", "eta"), CASES)
@pytest.mark.parametrize("source", SOURCES)
def test_samplers_have_the_enumerated_law(source, name, steps, eta, first):
    pairs = draw(Exact(source), source, bound(name, grid(steps), eta), first=first)
    assert_drawn_from(pairs, sampler_law(source, name, grid(steps), eta, first))


@pytest.mark.parametrize(("name", "eta"), [("flow", 0), ("flow", 2), ("ancestral", 0)])
@pytest.mark.parametrize("source", SOURCES)
def test_the_law_holds_when_rows_run_on_their_own_clocks(source, name, eta):
    """Rows of one pair skip many steps. The grid follows another schedule than the network's time does."""
    kappas, trained = flow.Cosine().grid(6), flow.Polynomial(2.0)
    denoiser = Exact(source, trained, predicts_posterior=True)
    pairs = draw(denoiser, source, bound(name, kappas, eta), rows=3000, length=2, schedule=trained)
    assert_drawn_from(pairs, sampler_law(source, name, kappas, eta))
    assert sum(rows for rows, _ in denoiser.calls) < 3000 * 6 * 0.95


@pytest.mark.parametrize("first", [None, 2])
@pytest.mark.parametrize("sampler", [samplers.random_order, partial(samplers.entropy_bounded, gamma=0)])
def test_one_token_at_a_time_gives_the_data_law(sampler, first):
    law = JOINT if first is None else JOINT * np.eye(3)[first][:, None]
    assert_drawn_from(draw(Exact("mask"), "mask", sampler, rows=500, length=20, first=first), law / law.sum())


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_spread_draws_neighbours_independently_only_when_they_share_a_step(steps):
    """Their times are 0.382 apart, around a circle. So of two steps they share one with probability 1 − 2 · 0.382."""
    shared = {1: 1, 2: 5**0.5 - 2, 3: 0}[steps]
    pairs = draw(Exact("mask"), "mask", bound("spread", grid(steps)), rows=6000, length=2)
    assert_drawn_from(pairs, shared * np.outer(JOINT.sum(1), JOINT.sum(0)) + (1 - shared) * JOINT)


def test_spread_keeps_each_position_on_the_path():
    kappas, revealed = flow.Cosine().grid(4), []
    start, rngs = TokenSequence.join(([0] * 20, True)), np.random.default_rng(0).spawn(1500)
    requests = [Request(start, bound("spread", kappas), rng) for rng in rngs]

    def count():
        revealed.append(np.mean([each.sequence.tokens < 3 for each in requests], axis=0))

    run_to_the_end(Engine(Exact("mask"), flow.MixturePath(SOURCES["mask"])), requests, count)
    assert abs(np.array(revealed) - np.array(kappas)[1:, None]).max() < 4 * 0.5 / 1500**0.5


def test_a_large_entropy_budget_reveals_everything_at_once():
    denoiser = Exact("mask")
    pairs = draw(denoiser, "mask", partial(samplers.entropy_bounded, gamma=1e9))
    assert_drawn_from(pairs, np.outer(JOINT.sum(1), JOINT.sum(0)))
    assert len(denoiser.calls) == 1


def test_the_entropy_budget_leaves_out_the_largest_entropy():
    """Given a first token of 0, every position has an entropy of 0.639 nats. So γ = 1.3 pays for three at a time."""
    denoiser = Exact("mask")
    draw(denoiser, "mask", partial(samplers.entropy_bounded, gamma=1.3), rows=1, length=20, first=0)
    assert [asked for _, asked in denoiser.calls] == [10, 7, 4, 1]


def test_temperature_0_leaves_positions_their_entropies():
    denoiser = Exact("mask")
    draw(denoiser, "mask", samplers.entropy_bounded, rows=1, length=6, shaping=flow.Shaping(temperature=0))
    assert len(denoiser.calls) == 6


def test_confidence_order_keeps_the_more_probable_draw():
    marginals, law = (JOINT.sum(1), JOINT.sum(0)), np.zeros((3, 3))
    for a, b in np.ndindex(3, 3):
        kept = np.eye(3)[a][:, None] if marginals[0][a] >= marginals[1][b] else np.eye(3)[b][None]
        law += marginals[0][a] * marginals[1][b] * JOINT * kept / (JOINT * kept).sum()
    assert_drawn_from(draw(Exact("mask"), "mask", bound("confidence", grid(2)), rows=6000, length=2), law)


class Fixed:
    """Each position has a law of its own. It notes how many masks are left, and where."""

    predicts_posterior = True

    def __init__(self, laws):
        self.laws, self.head, self.masked = torch.tensor(laws).log(), nn.Linear(3, 3, bias=False), []
        self.head.weight.data = torch.eye(3)

    def encode(self, tokens, t, at, free, present):
        self.masked.append(at.tolist())
        return self.laws[at]


@pytest.mark.parametrize("temperature", [0, 1])
def test_margin_order_reveals_where_the_top_two_differ_most(temperature):
    laws = [[0.5, 0.49, 0.01], [0.45, 0.27, 0.28], [0.1, 0.3, 0.6], [0.36, 0.4, 0.24]]  # margins: .01, .17, .3, .04
    denoiser = Fixed(laws)
    draw(denoiser, "mask", bound("margin", grid(4)), rows=1, length=4, shaping=flow.Shaping(temperature))
    assert denoiser.masked == [[0, 1, 2, 3], [0, 1, 3], [0, 3], [0]]


@pytest.mark.parametrize(
    ("shaping", "expected"),
    [
        (flow.Shaping(temperature=0.5), [1, 16, 1]),
        (flow.Shaping(temperature=0), [0, 1, 0]),
        (flow.Shaping(temperature=1e-320), [0, 1, 0]),
        (flow.Shaping(top_k=1), [0, 1, 0]),
        (flow.Shaping(top_k=99), [1, 4, 1]),
        (flow.Shaping(top_p=0.6), [0, 1, 0]),
        (flow.Shaping(top_p=0.7), [1, 4, 0]),
        (flow.Shaping(temperature=0.5, top_p=0.7), [0, 1, 0]),
    ],
    ids=str,
)
def test_shaping_changes_the_posterior_as_documented(shaping, expected):
    pairs = draw(Exact("mask"), "mask", bound("flow", grid(3)), first=1, shaping=shaping)
    assert_drawn_from(pairs, np.outer([0, 1, 0], expected) / sum(expected))


@pytest.mark.parametrize("name", ["flow", "ancestral"])
def test_a_greedy_last_step_is_greedy_only_there(name):
    pairs = draw(Exact("mask"), "mask", partial(bound(name, grid(2)), greedy_last=True), first=1)
    assert_drawn_from(pairs, np.outer([0, 1, 0], [1 / 12, 10 / 12, 1 / 12]))


@pytest.mark.parametrize("weight", [0.0, 1.0, 3.0])
@pytest.mark.parametrize("source", ["mask", "unigram"])
def test_guidance_mixes_log_posteriors(source, weight):
    guided = (JOINT[1] / JOINT[1].sum()) ** weight * JOINT.sum(0) ** (1 - weight)
    pairs = draw(Exact(source), source, bound("flow", grid(4)), first=1, guidance=weight)
    assert_drawn_from(pairs, np.outer([0, 1, 0], guided / guided.sum()))


def test_a_masked_sample_costs_one_row_of_logits_a_token_and_skips_idle_steps():
    denoiser = Exact("mask")
    draw(denoiser, "mask", bound("flow", grid(200)), rows=16, length=200)
    assert sum(asked for _, asked in denoiser.calls) == 16 * 200
    assert sum(rows for rows, _ in denoiser.calls) / (16 * 200) == pytest.approx(0.633, abs=0.02)
    assert len(denoiser.calls) < 150


class Zipf:
    predicts_posterior = False

    def __init__(self, dtype):
        self.head = nn.Linear(1, 50_000, bias=False, dtype=dtype)
        self.head.weight.data = -torch.arange(1, 50_001).log()[:, None].to(dtype)

    def encode(self, tokens, t, at, free, present):
        return torch.ones(len(at), 1)


@pytest.mark.parametrize(("steps", "dtype"), [(4, torch.float32), (1024, torch.bfloat16)])
def test_the_tail_keeps_its_mass(steps, dtype):
    tokens = draw(Zipf(dtype), flow.MaskSource(50_000), bound("flow", grid(steps)), rows=2, length=2000)
    mass = 1 / np.arange(1, 50_001)
    assert (tokens >= 5000).mean() == pytest.approx(mass[5000:].sum() / mass.sum(), abs=0.02)


def test_a_token_of_probability_1e_12_can_be_drawn():
    class Extreme:
        def random(self, count):
            return np.full(count, 1e-13)

    denoiser = Zipf(torch.float32)
    denoiser.head.weight.data[:] = -200
    denoiser.head.weight.data[[0, 7], 0] = torch.tensor([0, -27.6])
    start, path = flow.Sequences.of(torch.zeros(1, 1, dtype=torch.long)), flow.MixturePath(flow.MaskSource(50_000))
    assert flow.sample(denoiser, path, bound("flow", grid(1)), start, [Extreme()]).item() == 7


@pytest.mark.parametrize("steps", [1, 2, 1000])
@pytest.mark.parametrize(
    ("name", "eta"), [("flow", 0), ("flow", 50), ("ancestral", 0), ("spread", 0), ("confidence", 0)]
)
def test_an_untrained_model_leaves_no_mask(name, eta, steps):
    sampler = bound(name, flow.Cosine().grid(steps), eta)
    assert draw(Transformer(Shape(3, 8, 1, 2)), "mask", sampler, rows=3, length=10).max() < 3


def test_logits_that_are_not_finite_are_reported():
    denoiser = Exact("mask")
    denoiser.head.weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError):
        draw(denoiser, "mask", bound("flow", grid(2)), rows=1)


def test_an_ask_at_a_revealed_position_gives_its_token():
    answers = []

    def sampler(chain):
        chain.tokens[0] = 2
        answers.append((yield flow.Ask(np.arange(2), 0.5, entropy=True)))
        chain.tokens[1] = answers[-1].tokens[1]

    start, rngs = flow.Sequences.of(torch.zeros(20, 2, dtype=torch.long)), np.random.default_rng(0).spawn(20)
    flow.sample(Exact("mask"), flow.MixturePath(SOURCES["mask"]), sampler, start, rngs)
    assert {(each.tokens[0], each.probability[0], each.entropy[0]) for each in answers} == {(2, 1, 0)}
    assert len({each.tokens[1] for each in answers}) > 1


def test_a_steep_schedule_has_no_empty_step():
    grid = flow.Polynomial(1000).grid(16)
    assert grid[0] == 0 and grid[-1] == 1 and 2 < len(grid) < 17 and (np.diff(grid) > 0).all()
