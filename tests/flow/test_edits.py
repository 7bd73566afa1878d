"""Edit flows, against enumeration of a law over six short texts."""

from collections import Counter, defaultdict
from functools import cache, partial
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from torch import nn

from jumpflow import flow
from jumpflow.flow.losses import block_losses
from jumpflow.flow.paths.edit import BLANK, EditPath, aligned
from jumpflow.flow.sequences import TokenSequence
from jumpflow.model import Shape, Transformer

LAW = {"": 0.1, "a": 0.2, "ab": 0.3, "ba": 0.1, "aa": 0.1, "aba": 0.2}
ENTROPY = 1.69574
A, B, EOS, MARK = range(4)
PATH = EditPath(3, EOS)
TEXTS = [text for text, chance in LAW.items() for _ in range(round(10 * chance))]
grid = flow.Polynomial().grid


def ids(text):
    return ["ab".index(letter) for letter in text]


def clean_rows(texts):
    return flow.Sequences.padded(
        [TokenSequence(np.array([*ids(text), EOS]), np.ones(len(text) + 1, bool)) for text in texts]
    )


def noisings(text, kappa):
    """Each way to show some of its letters: what shows, the chance, and the (gap, letter) pairs that are to come."""
    for shows in product([True, False], repeat=len(text)):
        shown = "".join(letter for letter, show in zip(text, shows, strict=True) if show)
        missing = [(sum(shows[:i]), "ab".index(text[i])) for i in range(len(text)) if not shows[i]]
        yield shown, kappa ** len(shown) * (1 - kappa) ** len(missing), missing


@cache
def expected_counts(x_t, kappa):
    """n̂, as [gap, letter]. It is zero for a text that cannot occur."""
    counts, total = np.zeros((len(x_t) + 1, 2)), 0
    for text, chance in LAW.items():
        for shown, likelihood, missing in noisings(text, kappa):
            if shown == x_t:
                total += chance * likelihood
                for edit in missing:
                    counts[edit] += chance * likelihood
    return counts / (total or 1)


def enumerated_law(steps):
    law = {"": 1.0}
    for now, then in pairwise(grid(steps)):
        moved = defaultdict(float)
        for text, chance in law.items():
            gaps = []
            for counts in expected_counts(text, now):
                inserts = min(1, (then - now) / (1 - now) * counts.sum())
                shares = counts / (counts.sum() or 1)
                options = zip(["", "a", "b"], [1 - inserts, *inserts * shares], strict=True)
                gaps.append([(letter, p) for letter, p in options if p > 0])
            for choice in product(*gaps):
                grown = "".join(new + old for (new, _), old in zip(choice, [*text, ""], strict=True))
                moved[grown] += chance * np.prod([p for _, p in choice])
        law = moved
    return law


def distance(a, b):
    return sum(abs(a.get(text, 0) - b.get(text, 0)) for text in {*a, *b}) / 2


class Exact:
    predicts_posterior = False

    def __init__(self):
        self.head = nn.Linear(4, 4, bias=False, dtype=torch.float64)
        self.head.weight.data = torch.eye(4, dtype=torch.float64)

    def encode(self, tokens, t, at, free, present):
        outputs = []
        for row, own, time in zip(tokens.tolist(), free.tolist(), t.tolist(), strict=True):
            kappa = min(time, 1 - 1e-9)
            counts = expected_counts("".join("ab"[token] for token in row[: sum(own) - 1]), kappa)
            outputs.append(np.c_[counts, np.zeros(len(counts)), counts.sum(1) / (1 - kappa)])
        return torch.from_numpy(np.log(np.concatenate(outputs) + 1e-200))


def draw(denoiser, path, steps, rows, start=(MARK,) * 9, **options):
    start = flow.Sequences.of(torch.tensor(start).repeat(rows, 1))
    sampler, rngs = partial(flow.samplers.flow, kappas=grid(steps)), np.random.default_rng(0).spawn(rows)
    tokens = flow.sample(denoiser, path, sampler, start, rngs, **options).tolist()
    counts = Counter("".join("ab"[token] for token in row if token != MARK) for row in tokens)
    return {text: count / rows for text, count in counts.items()}


def test_the_enumeration_has_the_known_values():
    np.testing.assert_allclose(expected_counts("a", 0.5), [[1 / 6, 1 / 6], [1 / 6, 1 / 3]])
    distances = [distance(enumerated_law(steps), LAW) for steps in (1, 2, 8, 64, 512)]
    assert distances == pytest.approx([0.80000, 0.25267, 0.06577, 0.00762, 0.00122], abs=1e-5)


@pytest.mark.parametrize("steps", [1, 2, 8])
def test_the_sampler_has_the_enumerated_law(steps):
    law, found = enumerated_law(steps), draw(Exact(), PATH, steps, 3000)
    assert set(found) <= set(law)
    assert all(abs(found.get(text, 0) - p) < 4.5 * (p * (1 - p) / 3000) ** 0.5 + 1e-3 for text, p in law.items())


class Scripted:
    """A generator that shows just the letters that it is told to."""

    def __init__(self, shows):
        self.shows = np.array(shows, float)

    def random(self, count):
        return self.shows


def test_the_bound_is_the_entropy():
    nodes, weights = np.polynomial.legendre.leggauss(60)
    cases = [
        (text, shows, v, chance * w * np.prod([1 - v**2 if show else v**2 for show in shows]))
        for v, w in zip((nodes + 1) / 2, weights / 2, strict=True)
        for text, chance in LAW.items()
        for shows in product([1, 0], repeat=len(text))
    ]
    texts, shows, levels, chances = zip(*cases, strict=True)
    noised = PATH.noise(clean_rows(texts), levels, [Scripted(own) for own in shows], for_bound=True)
    assert block_losses(Exact(), PATH, noised, ["elbo"])[0].numpy() @ chances == pytest.approx(ENTROPY, abs=1e-4)
    assert noised.count == sum(len(text) + 1 for text in texts)


def test_the_estimator_finds_it():
    bounds = flow.estimate_bounds(Exact(), PATH, clean_rows(TEXTS), draws=800, batch_size=2000)
    mean, stderr = flow.mean_and_stderr(bounds.elbo.mean(1))
    assert stderr < 0.04 and mean == pytest.approx(ENTROPY, abs=0.1)


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a):
        above, row = row, [i + 1]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def test_an_alignment_keeps_both_texts_and_has_the_least_distance():
    rng = np.random.default_rng(0)
    for _ in range(300):
        source, target = (rng.choice([0, 1, 70000], rng.integers(8)) for _ in range(2))
        above, below = aligned(source, target)
        assert above[above != BLANK].tolist() == source.tolist() and below[below != BLANK].tolist() == target.tolist()
        assert np.count_nonzero(above != below) == edit_distance(source, target)


def test_the_edits_to_come_turn_a_noisy_text_into_its_target():
    path, rng = EditPath(3, EOS, has_source=True), np.random.default_rng(0)
    for _ in range(200):
        source, target = (rng.integers(2, size=rng.integers(6)).tolist() for _ in range(2))
        noised = path.noise(
            flow.Sequences.of(torch.tensor([[*source, EOS, *target, EOS]])), [0.7], [rng], for_bound=True
        )
        before, here = defaultdict(list), [[token] for token in noised.x_t.tokens[0].tolist()]
        for place, kind, token in noised.to_come.tolist():
            if kind == 0:
                before[place].append(token)
            else:
                here[place] = [token] if kind == 1 else []
        assert [token for place, own in enumerate(here) for token in before[place] + own] == [*target, MARK]


def test_the_loss_is_its_formula_in_any_chunks(monkeypatch):
    torch.manual_seed(0)
    path, rng = EditPath(3, EOS, has_source=True), np.random.default_rng(3)
    network = Transformer(Shape(3, 8, 1, 2, time_conditioning=True, output_size=9)).double()
    network.head.weight.data.normal_(std=0.3)
    rows = torch.tensor([[A, A, B, A, A, EOS, B, B, EOS], [A, EOS, B, A, B, B, A, B, EOS]])
    noised = path.noise(flow.Sequences.of(rows), [0.95, 0.8], [rng, rng], for_bound=True)
    assert set(noised.to_come[:, 1].tolist()) == {0, 1, 2}
    x_t = noised.x_t
    outputs = network.head(network.encode(x_t.tokens, noised.t.float(), noised.at, x_t.free, x_t.present))
    totals = noised.rest[noised.block, None] * outputs[:, 6:].exp()
    counts = [totals[:, :1] * outputs[:, :3].softmax(1), totals[:, 1:2] * outputs[:, 3:6].softmax(1), totals[:, 2:]]
    losses = list(totals[:, 0] + totals[:, 1:].sum(1) * (x_t.tokens[x_t.free] != MARK))
    for place, kind, token in noised.to_come.tolist():
        losses[place] = losses[place] - 1 - counts[kind][place, token].log()
    expected = torch.stack(losses) @ noised.weight[noised.block]
    monkeypatch.setitem(flow.network.CHUNK_LOGITS, "cpu", 27)
    found = flow.total_loss(network, path, noised, "cross_entropy")
    torch.testing.assert_close(*((y, torch.autograd.grad(y, network.head.weight)) for y in (found, expected)))


class Constant:
    """The same outputs everywhere: it inserts b and substitutes b, at these rates."""

    predicts_posterior, head = False, nn.Identity()

    def __init__(self, *rates):
        self.outputs = torch.tensor([0, 1, 0, 0, 1, 0, *rates]).double().log()

    def parameters(self):
        return iter([self.outputs])

    def encode(self, tokens, t, at, free, present):
        return self.outputs.expand(len(at), -1)


@pytest.mark.parametrize(
    ("rates", "law"),
    [
        ((0, 0.2, 0.3), {"a": 0.5, "b": 0.2, "": 0.3}),
        ((0, 3, 1), {"b": 0.75, "": 0.25}),
        ((0.5, 0, 0), {"a": 0.25, "ba": 0.25, "ab": 0.25, "bab": 0.25}),
        ((1, 0, 1), {"bb": 1}),
    ],
)
def test_one_step_from_a_source_makes_each_edit_at_its_rate(rates, law):
    found = draw(Constant(*rates), EditPath(3, EOS, has_source=True), 1, 1500, start=(A, MARK, MARK, MARK))
    assert set(found) == set(law) and distance(found, law) < 0.05


def test_a_tiny_model_learns_the_law():
    torch.manual_seed(0)
    network, rng = Transformer(Shape(3, 32, 1, 2, 16, time_conditioning=True, output_size=4)), np.random.default_rng(0)
    optimizer, x_1 = torch.optim.Adam(network.parameters()), clean_rows(TEXTS * 6)
    for number in range(300):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - number / 300)
        noised = PATH.noise(x_1, rng.permutation(flow.stratified_levels(60, rng)), [rng] * 60, for_bound=True)
        (flow.total_loss(network, PATH, noised, "elbo") / noised.count).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert distance(draw(network, PATH, 24, 600), LAW) < 0.13
    assert flow.estimate_bounds(network, PATH, x_1, draws=64, batch_size=999).elbo.mean() < ENTROPY + 0.3
