"""A model that is both a flow and autoregressive: its causal side, its drafts, and the law of its samplers."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_run, losses, randomised, run_to_the_end, tiny_decoder

import jumpflow
from jumpflow import flow
from jumpflow.flow.causal import autoregressive_sums, first_state
from jumpflow.flow.decoding import LeftToRight
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.losses import cross_entropy
from jumpflow.flow.network import training_view
from jumpflow.flow.objectives.next_token import WithNextTokens
from jumpflow.flow.objectives.objective import PerPosition
from jumpflow.flow.sequences import TokenSequence
from jumpflow.model import DiT, Shape, Transformer

V = 3
KINDS = ["transformer", "dit", "llama", "gpt2"]
BOTH = ["flow.block_size=4", "flow.ar_weight=1"]


def network_of(kind, scale=0.4):
    if kind in ("transformer", "dit"):
        return randomised({"transformer": Transformer, "dit": DiT}[kind](Shape(V, 16, 2, 2, 8, causal=True)), scale)
    return randomised(tiny_decoder(kind, V, causal=True), scale)


def path_of(block_size):
    return flow.MixturePath(flow.MaskSource(V), block_size=block_size)


@torch.no_grad()
def next_logits(network, block_size, tokens):
    """[B, L, V]: at each position, those of its own token, from the pass that training takes."""
    (rows, length), path = tokens.shape, path_of(block_size)
    view = training_view(network, path, path.noised_as_given(flow.Sequences.of(tokens), torch.zeros(rows)))
    clean = network.run(replace(view, at=torch.arange(rows * 2 * length))).view(rows, 2 * length, -1)
    return network.head(torch.cat([first_state(network, path).expand(rows, 1, -1), clean[:, : length - 1]], dim=1))


def padded(pairs):
    return flow.Sequences.padded([TokenSequence(*pair) for pair in pairs])


@pytest.mark.parametrize("kind", KINDS)
def test_the_exact_figure_is_a_law_and_that_of_the_pass_in_training(kind):
    network, rows = network_of(kind), torch.tensor(list(product(range(V), repeat=5)))
    nats = autoregressive_sums(network, path_of(4), flow.Sequences.of(rows))[0]
    assert (-nats).exp().sum() == pytest.approx(1, abs=1e-5)
    each = F.cross_entropy(next_logits(network, 4, rows).mT, rows, reduction="none").double()
    torch.testing.assert_close(nats, each.sum(1), atol=1e-4, rtol=0)
    uneven = padded([(rows[7, :3].numpy(), np.ones(3, bool)), (rows[99].numpy(), np.arange(5) > 1)])
    expected = torch.stack([each[7, :3].sum(), each[99, 2:].sum()])
    torch.testing.assert_close(autoregressive_sums(network, path_of(4), uneven)[0], expected, atol=1e-4, rtol=0)


def exact_law(network, prompt, count, shaping, guidance=1):
    rows = torch.tensor([[*prompt, *rest] for rest in product(range(V), repeat=count)])
    logits = next_logits(network, 3, rows)
    nulls = next_logits(network, 3, rows.masked_fill(torch.arange(rows.shape[1]) < len(prompt), V))
    probs = shaping.probabilities(nulls.lerp(logits, guidance).flatten(0, 1)).view(*rows.shape, V)
    chances = probs.gather(2, rows[..., None])[:, len(prompt) :, 0].prod(1)
    return dict(zip(map(tuple, rows.tolist()), chances.tolist(), strict=True))


class Branching:
    """Stands for a generator, and is asked for every outcome in turn: that makes an enumeration of a sampler's law."""

    def __init__(self, choices):
        self.choices, self.used, self.chance, self.others = list(choices), 0, 1.0, []

    def choose(self, chances):
        possible = np.flatnonzero(np.asarray(chances) > 1e-12).tolist()
        if self.used == len(self.choices):
            self.others += [[*self.choices, other] for other in possible[1:]]
            self.choices.append(possible[0])
        self.used += 1
        self.chance *= float(chances[self.choices[self.used - 1]])
        return self.choices[self.used - 1]


@pytest.mark.parametrize(
    ("kind", "shaping", "guidance"),
    [
        ("transformer", flow.Shaping(), 1),
        ("llama", flow.Shaping(0.7, top_k=2), 1),
        ("transformer", flow.Shaping(1.5, top_p=0.8), 2),
        ("gpt2", flow.Shaping(0), 1),
    ],
)
def test_speculative_sampling_has_exactly_the_autoregressive_law(monkeypatch, kind, shaping, guidance):
    """Every branch is a row, so the rows of a batch advance unequally."""
    monkeypatch.setattr("jumpflow.flow.samplers.causal.one_draw", lambda law, rng: rng.choose(law / law.sum()))
    monkeypatch.setattr("jumpflow.flow.samplers.causal._happens", lambda chain, p: chain.rng.choose([1 - p, p]))
    monkeypatch.setattr(
        "jumpflow.flow.decoding.draw_next",
        lambda logits, rngs, shaping: torch.tensor([*map(Branching.choose, rngs, shaping.probabilities(logits))]),
    )
    network, prompts = network_of(kind, 0.3), [(), (2, 0)]
    for sampler in (flow.samplers.speculative, flow.samplers.autoregressive):
        law, pending = Counter(), [(prompt, []) for prompt in prompts]
        while pending:
            start = padded([(np.array([*p, 0, 0, 0, 0]), np.arange(len(p) + 4) >= len(p)) for p, _ in pending])
            rngs = [Branching(choices) for _, choices in pending]
            tokens = flow.sample(network, path_of(3), sampler, start, rngs, shaping=shaping, guidance=guidance)
            for (prompt, _), row, rng in zip(pending, tokens.tolist(), rngs, strict=True):
                law[tuple(row[: len(prompt) + 4])] += rng.chance
            pending = [(prompt, other) for (prompt, _), rng in zip(pending, rngs, strict=True) for other in rng.others]
        for prompt in prompts:
            exact = exact_law(network, prompt, 4, shaping, guidance)
            assert sum(abs(law[row] - chance) for row, chance in exact.items()) < 1e-4


def test_real_draws_follow_that_law_in_fewer_passes():
    network, count = network_of("transformer", 0.25), 1500
    start, rngs = flow.Sequences.of(torch.zeros(count, 4, dtype=int)), np.random.default_rng(0).spawn(count)
    requests = [
        Request(each, flow.samplers.speculative, rng, LeftToRight(3))
        for each, rng in zip(start.unpadded(), rngs, strict=True)
    ]
    tokens = run_to_the_end(Engine(network, path_of(3)), requests)
    found, exact = Counter(map(tuple, tokens.tolist())), exact_law(network, (), 4, flow.Shaping())
    chi_square = sum((found[row] - count * p) ** 2 / (count * p) for row, p in exact.items())
    assert chi_square < 125 and {each.passes for each in requests} == {3, 4}  # 80 degrees of freedom


@pytest.mark.parametrize("for_bound", [False, True])
def test_the_term_is_the_mean_next_token_loss_and_takes_no_pass_of_its_own(for_bound):
    network, tokens, passes = network_of("transformer"), torch.randint(V, (4, 8)), []
    network.embedding.register_forward_hook(lambda *_: passes.append(1))

    def loss(forward):
        rngs = np.random.default_rng(0).spawn(4)
        return forward(network, flow.Batch(flow.Sequences.of(tokens), [0.2, 0.8, 0.4, 0.6], rngs, path_of(4), 2))

    plain = PerPosition(cross_entropy, for_bound)
    alone, both = loss(plain), loss(WithNextTokens(plain, 0.5))
    assert len(passes) == 2 and both.count == alone.count
    by_row = F.cross_entropy(next_logits(network, 4, tokens).mT, tokens, reduction="none")[:, 1:].mean(1)
    assert by_row.min() <= both.figures["autoregressive"] <= by_row.max()
    assert not for_bound or both.figures["autoregressive"].item() == pytest.approx(by_row.mean().item(), abs=1e-5)
    torch.testing.assert_close(both.total - alone.total, 0.5 * both.count * both.figures["autoregressive"])


def test_the_term_keeps_its_weight_beside_an_objective_that_counts_rows():
    def by_rows(network, batch):
        return flow.Loss(flow.total_loss(network, batch.path, batch.noise(), "cross_entropy"), len(batch.x_1))

    network, tokens, rngs = network_of("transformer"), torch.randint(V, (4, 8)), np.random.default_rng(0).spawn(4)
    loss = WithNextTokens(by_rows, 1)(network, flow.Batch(flow.Sequences.of(tokens), [0.5] * 4, rngs, path_of(4), 2))
    expected = F.cross_entropy(next_logits(network, 4, tokens)[:, 1:].mT, tokens[:, 1:])
    assert loss.figures["autoregressive"].item() == pytest.approx(expected.item(), abs=1e-5)


def test_threshold_keeps_the_probable_draws_and_always_the_best():
    chain = flow.Chain(np.full(4, V), np.arange(4), np.random.default_rng(0), path_of(None), None)
    steps = flow.samplers.threshold(chain, threshold=0.8)
    next(steps)
    ask = steps.send(flow.Draws(np.array([0, 1, 2, 1]), np.array([0.9, 0.5, 0.8, 0.1]), np.zeros(4), None))
    assert ask.at.tolist() == [1, 3]
    steps.send(flow.Draws(np.array([0, 1]), np.array([0.2, 0.3]), np.zeros(2), None))
    assert chain.tokens.tolist() == [0, V, 2, 1]


def test_a_run_learns_both_and_reports_the_exact_figure(cli):
    run = cli.train("run", *BOTH, "optim.n_iters=120", "data.rows=document", "data.split_by=line", "model.length=28")
    result = cli.evaluate(run, "draws=2")
    exact = result["autoregressive"]
    assert exact.keys() == result["elbo"].keys() and (exact["stderr"], exact["draws"]) == (0, 1)
    assert math.log(27) / 25 < exact["nats_per_token"] < 0.3 and losses(run)[-1]["valid/autoregressive"] < 0.3

    model = jumpflow.load(run)
    greedy = partial(model.sample, prompt=["the ", "one bird l"], num_samples=1, temperature=0)
    slow, fast = greedy(sampler="autoregressive"), greedy(sampler="speculative")
    assert [each.text for each in slow] == [each.text for each in fast] and slow[0].text.endswith(".")
    assert slow[0].calls == len(slow[0].generated) + 1 > 1.5 * fast[0].calls
    assert model.sample(sampler="speculative", batch_size=1) == model.sample(sampler="speculative")
    assert (
        model.sample(sampler="threshold", threshold=0.5)[0].calls
        < model.sample(sampler="threshold", threshold=1)[0].calls
    )
    assert "takes no text after a gap" in cli.error(
        "sample", "work_dir=run", "sampler=speculative", "prompt=a<mask:1>d"
    )


def test_it_resumes_exactly_and_does_not_depend_on_micro_batches(cli):
    keys = [*BOTH, "data.prefix_rate=0.5"]
    cli.train("whole", *keys)
    cli.train("parts", *keys, "training.stop_at=3")
    cli("train", "work_dir=parts")
    assert_same_run("whole", "parts")
    assert_same_run("whole", cli.train("micro", *keys, "training.micro_batch_size=3"), 1e-3)
    assert len(cli.sample("whole", "sampler=speculative", "length=40")[0]["tokens"]) == 40


def test_what_cannot_work_is_refused(cli, trained):
    for keys, reason in (
        (["flow.ar_weight=1"], "Set flow.block_size too"),
        ([*BOTH, "flow.source_distribution=uniform"], "needs the mask source"),
        ([*BOTH, "model.time_conditioning=true"], "takes no time"),
        (["model.lora_rank=4"], "model.lora_rank would have no effect"),
    ):
        assert reason in cli.error("train", *cli.small, "work_dir=run", *keys)
    assert "trained with flow.ar_weight" in cli.error("sample", f"work_dir={trained()}", "sampler=speculative")
    assert "no use for threshold" in cli.error("sample", f"work_dir={trained()}", "threshold=0.5")
