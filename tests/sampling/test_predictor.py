"""Predictor guidance, against enumeration."""

from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import JOINT, SOURCES, Exact, assert_drawn_from

import jumpflow
from jumpflow import UserError, flow
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.sequences import TokenSequence
from jumpflow.flow.steering.reweighting import PredictorGuidance, Reweighted, without_zero

LIKELIHOOD = np.array([[0.05, 0.9, 0.5], [0.3, 0.1, 0], [1, 0.6, 0.2]])  # p(c | x)
PATH = flow.MixturePath(SOURCES["mask"])


def exact(x_t, t):
    """log p(c | x_t), by a sum over the clean pairs that x_t allows."""
    allowed = torch.cat([torch.eye(3), torch.ones(1, 3)]).double()[x_t]
    weights = torch.tensor(JOINT) * allowed[:, 0, :, None] * allowed[:, 1, None]
    return ((weights * torch.tensor(LIKELIHOOD)).sum((1, 2)) / weights.sum((1, 2))).log()


@torch.no_grad()
def drawn(factors, count=1500):
    engine, pair = Engine(Exact("mask"), PATH), TokenSequence(np.zeros(2, int), np.ones(2, bool))
    rngs = np.random.default_rng(0).spawn(count)
    requests = [Request(pair, flow.samplers.random_order, rng, filter=Reweighted(factors)) for rng in rngs]
    for request in requests:
        engine.add(request)
    while engine.slots:
        engine.step()
    return np.stack([request.sequence.tokens for request in requests])


def test_an_exact_predictor_gives_the_distribution_given_its_condition():
    pairs = drawn([PredictorGuidance(exact, 1, PATH, torch.device("cpu"))])
    assert_drawn_from(pairs, JOINT * LIKELIHOOD / (JOINT * LIKELIHOOD).sum())


def test_another_weight_gives_what_enumerating_both_orders_does():
    def one_order(joint, likelihood):
        first = joint.sum(1) * ((joint * likelihood).sum(1) / joint.sum(1)) ** 2
        second = joint * likelihood**2
        return first[:, None] / first.sum() * second / second.sum(1, keepdims=True)

    expected = (one_order(JOINT, LIKELIHOOD) + one_order(JOINT.T, LIKELIHOOD.T).T) / 2
    assert_drawn_from(drawn([PredictorGuidance(exact, 2, PATH, torch.device("cpu"))]), expected)


def test_it_combines_with_a_cell_that_must_be_filled():
    pairs = drawn([without_zero(np.array([True, False])), PredictorGuidance(exact, 1, PATH, torch.device("cpu"))], 100)
    assert pairs[:, 0].all() and not (pairs == [1, 2]).all(1).any()


def test_the_command_and_python_steer_alike_and_reject_what_cannot_work(cli, trained):
    Path("my.py").write_text("def many_z(x_t, t):\n    return 20.0 * (x_t == ord('z')).sum(1)\n")
    keys, run = ["predictor=my.py:many_z", "length=4", "num_samples=1"], jumpflow.load(trained())
    assert cli.sample(trained(), *keys)[0]["text"] == "zzzz"
    assert "z" not in cli.sample(trained(), *keys, "predictor_weight=0")[0]["text"]
    assert run.sample(predictor=lambda x_t, t: 20.0 * (x_t == ord("z")).sum(1), length=4)[0].text == "zzzz"
    assert "mask source" in cli.error("sample", f"work_dir={trained('uniform')}", *keys)
    assert "Leave out regex" in cli.error("sample", f"work_dir={trained()}", *keys, "regex=z+")
    assert "no effect without predictor" in cli.error("sample", f"work_dir={trained()}", "predictor_weight=2")
    for wrong, message in ((lambda x_t, t: x_t.float(), "of shape"), (lambda x_t, t: t * np.nan, "gave NaN")):
        with pytest.raises(UserError, match=message):
            run.sample(predictor=wrong)
    with pytest.raises(UserError, match="every token that may be drawn"):
        run.sample(predictor=lambda x_t, t: (x_t[:, 0] == ord("z")).log(), length=1, ban=["z"])
    with pytest.raises(UserError, match="at most 4,096"):
        PredictorGuidance(exact, 1, flow.MixturePath(flow.MaskSource(5000)), torch.device("cpu"))


def test_in_windows_it_gets_the_time_of_the_whole_sequence(trained):
    seen = []

    def predictor(x_t, t):
        seen.append((float((x_t[0] < run.path.vocab_size).float().mean()), float(t[0])))
        return torch.zeros(len(x_t))

    run = jumpflow.load(trained())
    run.sample(predictor=predictor, approximate_cache=4, sampler="random_order", length=16, num_samples=1)
    revealed, times = np.array(seen).T
    assert len(seen) == 16 and np.abs(revealed - times).max() < 0.15
