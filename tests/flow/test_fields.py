"""Positions with vocabularies of their own, and named inputs, from the noise to the draw."""

import math

import numpy as np
import pytest
import torch
from oracle import assert_drawn_from
from torch import nn

from jumpflow import UserError, flow
from jumpflow.flow.network import CHUNK_LOGITS
from jumpflow.flow.paths.process import Field

JOINT = torch.tensor([[5, 1, 2], [1, 8, 3]], dtype=torch.float64) / 20  # of a column of two values and one of three
PAIRS = torch.tensor([[a, b] for a in range(2) for b in range(3) for _ in range(round(JOINT[a, b].item() * 20))])


class TwoColumns(flow.MixturePath):
    output_size = 5
    fields = (
        Field(slice(0, 2), flow.MixturePath(flow.MaskSource(2))),
        Field(slice(2, 5), flow.MixturePath(flow.MaskSource(3))),
    )


class Exact(nn.Module):
    """Its outputs for the other column are far off, so that any use of them shows."""

    def __init__(self, is_linear):
        super().__init__()
        self.head = nn.Linear(5, 5, dtype=torch.float64)
        self.head.load_state_dict({"weight": torch.eye(5), "bias": torch.zeros(5)})
        if not is_linear:
            self.head = nn.Sequential(self.head)

    def encode(self, tokens, t, at, free, present):
        evidence = torch.eye(4, 3, dtype=torch.float64).index_fill(0, torch.tensor(3), 1)[tokens]
        first, second = (evidence[:, 1] @ JOINT.T).log(), (evidence[:, 0, :2] @ JOINT).log()
        outputs = [nn.functional.pad(first, (0, 3), value=9), nn.functional.pad(second, (2, 0), value=9)]
        return torch.stack(outputs, dim=1).flatten(0, 1)[at]


PATH = TwoColumns(flow.MaskSource(3))


def records(tokens):
    return flow.Sequences(tokens, tokens >= 0, fields=torch.arange(2).expand_as(tokens))


@pytest.fixture(autouse=True)
def in_small_chunks(monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 600)


@pytest.mark.parametrize("is_linear", [True, False])
def test_the_exact_denoisers_bound_is_the_entropy_and_its_samples_follow_the_data(is_linear):
    bound = flow.estimate_bounds(Exact(is_linear), PATH, records(PAIRS), draws=200, batch_size=4000).elbo.mean()
    assert bound.item() == pytest.approx(torch.special.entr(JOINT).sum().item(), abs=0.02)
    start, rngs = records(torch.zeros(3000, 2, dtype=torch.long)), np.random.default_rng(0).spawn(3000)
    pairs = flow.sample(Exact(is_linear), PATH, flow.samplers.random_order, start, rngs)
    assert_drawn_from(pairs.numpy(), np.pad(JOINT.numpy(), ((0, 1), (0, 0))))


def test_the_fused_loss_of_several_fields_has_the_plain_ones_gradient():
    rng, results = np.random.default_rng(0), []
    noised = PATH.noise(records(PAIRS.repeat(30, 1)), rng.random(600), [rng] * 600, for_bound=True)
    for network in (Exact(True), Exact(False)):
        loss = flow.total_loss(network, PATH, noised, "elbo")
        results.append((loss, torch.autograd.grad(loss, list(network.parameters()))))
    torch.testing.assert_close(*results)


def test_an_objective_and_a_sampler_get_each_positions_own_logits():
    rng, answers, network = np.random.default_rng(0), [], Exact(True)
    noised = PATH.noise(records(PAIRS), rng.random(len(PAIRS)), [rng] * len(PAIRS), for_bound=False)
    logits = flow.named_outputs(network, PATH, noised, "logits")["logits"].flatten(0, 1)[noised.at]
    by_hand = nn.functional.cross_entropy(logits, PAIRS.flatten()[noised.at], reduction="sum")
    torch.testing.assert_close(by_hand, flow.total_loss(network, PATH, noised, "cross_entropy"))

    def sampler(chain):
        answers.append((yield flow.Ask(chain.free, 0.0, want=["logits", "log_p"])).outputs)

    flow.sample(network, PATH, sampler, records(PAIRS[:1]), [rng])
    masks = PATH.noised_as_given(records(torch.full((1, 2), PATH.vocab_size)), torch.zeros(1))
    expected = flow.named_outputs(network, PATH, masks, "logits")["logits"][0].detach()
    np.testing.assert_allclose(answers[0]["logits"], expected)
    np.testing.assert_allclose(answers[0]["log_p"], expected.log_softmax(-1))


class Told(nn.Module):
    """Its logits are its input `hint`, and are zero without one."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x_t, t, hint=None):
        return self.scale * hint.nan_to_num()[:, None].expand(-1, x_t.shape[1], -1)


def test_a_named_input_reaches_the_network_and_guidance_drops_it():
    path, hints = flow.MixturePath(flow.MaskSource(3)), torch.tensor([[0, math.log(2), 0]]).expand(2000, -1)
    present = torch.arange(3) < 2 + (torch.arange(2000)[:, None] % 2)
    x_1 = flow.Sequences(torch.ones(2000, 3, dtype=torch.long), present, present, inputs={"hint": hints})
    assert flow.estimate_bounds(Told(), path, x_1[[0, 1]]).elbo.mean(0).tolist() == pytest.approx(np.log([4, 8]))
    pairs = flow.sample(Told(), path, flow.samplers.random_order, x_1, np.random.default_rng(0).spawn(2000), guidance=2)
    assert_drawn_from(pairs[:, :2].numpy(), np.outer([1, 4, 1], [1, 4, 1]) / 36)
    with pytest.raises(UserError, match="no argument for the input other"):
        flow.estimate_bounds(Told(), path, flow.Sequences(x_1.tokens, present, inputs={"other": hints}))
