"""Distillation through time: its targets, its loss, and its runs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import JOINT, SOURCES, Exact
from support import assert_same_run, randomised, saved

import jumpflow
from jumpflow import flow
from jumpflow.flow.network import CHUNK_LOGITS, training_view
from jumpflow.flow.objectives.distillation import distillation_term
from jumpflow.model import Shape, Transformer


@pytest.mark.parametrize(("steps", "share"), [(1, 1.0), (2, 1 / 2), (4, 1 / 4)])
def test_the_targets_are_the_teachers_posteriors_when_each_token_is_revealed(steps, share):
    """From all masks, a token waits while its partner is revealed with chance share·(1 − share)."""
    path, size = flow.MixturePath(SOURCES["mask"]), 100_000
    x_1, rngs = flow.Sequences.of(torch.zeros(1, size, dtype=torch.long)), [np.random.default_rng(0)]
    noised = path.noise(x_1, [1.0], rngs, for_bound=False)
    term = distillation_term(Exact("mask"), path, noised, steps, rngs)
    student = Exact("mask")
    student.head.weight.data.zero_()  # it predicts uniformly

    def kl(target):
        return -np.log(3 * target / target.sum()).mean()

    marginal = (kl(JOINT.sum(0)) + kl(JOINT.sum(1))) / 2
    conditional = sum(row.sum() * kl(row) for row in (*JOINT, *JOINT.T)) / 2
    expected = marginal + share * (1 - share) * (conditional - marginal)
    assert flow.total_loss(student, path, noised, term).item() / size == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("block_size", [None, 4])
def test_the_chunked_loss_and_gradient_are_those_of_the_dense_divergence(block_size, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 5 * 3)
    student, teacher = (randomised(Transformer(Shape(3, 16, 2, 2)), scale).double() for scale in (0.2, 0.3))
    path, rngs = flow.MixturePath(SOURCES["mask"], block_size=block_size), np.random.default_rng(0).spawn(3)
    noised = path.noise(flow.Sequences.of(torch.randint(3, (3, 8))), [0.2, 0.5, 0.9], rngs, for_bound=False)
    ours = flow.total_loss(student, path, noised, distillation_term(teacher, path, noised, 1, rngs))
    log_p, log_q = (
        network.head(network.run(training_view(network, path, noised))).log_softmax(-1)
        for network in (student, teacher)
    )
    dense = torch.nn.functional.kl_div(log_q.detach(), log_p, log_target=True, reduction="sum")
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, [*student.parameters()])) for loss in (ours, dense)))


def teacher_of(run):
    return {name.removeprefix("teacher."): weights for name, weights in saved(run)["training"]["objective"].items()}


def test_the_preset_needs_only_a_run_and_writes_an_ordinary_one_that_resumes(cli, trained):
    keys = ["experiment=distill", f"init_from={trained()}", "optim.n_iters=8", "logging.log_freq=2"]
    keys += ["training.device=cpu", "training.precision=float32"]
    cli("train", *keys, "work_dir=whole")
    cli("train", *keys, "work_dir=parts", "training.stop_at=4")
    torch.testing.assert_close(teacher_of("parts"), saved(trained())["ema"], atol=0, rtol=0)
    after_a_round = saved("parts")["ema"]
    cli("train", "work_dir=parts", "training.stop_at=6")
    torch.testing.assert_close(teacher_of("parts"), after_a_round, atol=0, rtol=0)
    assert "optim.n_iters" in cli.error("train", "work_dir=parts", "optim.n_iters=20")
    cli("train", "work_dir=parts")
    assert_same_run("whole", "parts")

    assert saved("whole")["data"].items() > saved(trained())["data"].items()
    assert jumpflow.load("whole").sample() == jumpflow.load("whole").sample(steps=8)
    assert cli.evaluate("whole", "draws=2")["elbo"]["bits_per_byte"] < 2.5
    cli("export", "work_dir=whole", "output=export")
    assert "to 8 steps, in 2 rounds" in Path("export/README.md").read_text()


def test_what_cannot_be_distilled_is_refused(cli, trained):
    assert "init_from" in cli.error("train", "experiment=distill")
    assert "mask source" in cli.error("train", "experiment=distill", f"init_from={trained('uniform')}")
    for key in ("flow.block_size=16", "flow.sampling_steps=32", "flow.loss_function=elbo"):
        assert key.partition("=")[0] in cli.error("train", "experiment=distill", f"init_from={trained()}", key)
