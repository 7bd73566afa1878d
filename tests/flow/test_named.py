"""Named inputs and outputs between a sampler and a network, and the state that a network carries."""

from functools import partial

import numpy as np
import pytest
import torch
from oracle import JOINT, SOURCES, Exact
from support import randomised, run_to_the_end
from torch import nn

from jumpflow import UserError, flow
from jumpflow.flow import samplers
from jumpflow.flow.decoding import ByBlocks
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.sequences import TokenSequence
from jumpflow.flow.steering.particles import ParticleGroup
from jumpflow.model import DiT, Shape, Transformer

V = 3
MASKS, UNIFORM = flow.MixturePath(SOURCES["mask"]), flow.MixturePath(SOURCES["uniform"])
GRID = np.linspace(0, 1, 21).tolist()
pytestmark = pytest.mark.usefixtures("without_gradients")


def request(sampler, given=(), free=2, seed=0, **options):
    start = TokenSequence.join((given, False), ([V] * free, True))
    return Request(start, sampler, np.random.default_rng(seed), **options)


def asking(answers, at, **ask):
    """A sampler that asks once, and keeps its answer."""

    def sampler(chain):
        answers.append((yield flow.Ask(np.array(at, int), 0.5, **ask)))

    return sampler


class Counting(nn.Module):
    """Its state counts a sequence's calls, and the masks that they saw. `seen` has each call's inputs."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.zeros(V)), []

    def forward(self, x_t, t, state=None, hint=None):
        self.seen.append((state, hint))
        step = torch.stack([torch.ones_like(x_t), x_t == V], dim=2).float()
        logits = self.weight.expand(*x_t.shape, V) + (0 if hint is None else hint[:, None])
        return {"logits": logits, "state": step if state is None else state + step, "token": x_t}


def extended(base):
    class Extended(base):
        def __init__(self, shape):
            super().__init__(shape)
            self.gain = nn.Parameter(torch.ones(shape.hidden_size))
            self.heads = nn.ModuleDict({"state": nn.Identity(), "second": nn.Linear(shape.hidden_size, 5)})

        def with_inputs(self, h, state=None):
            return h if state is None else h + self.gain * state

    return randomised(Extended(Shape(V, 16, 2, 2, 8)), 0.3).double()


@pytest.mark.parametrize("guidance", [1, 2])
def test_log_p_is_the_guided_posterior_before_any_temperature(guidance):
    answers = []
    options = {"guidance": guidance, "shaping": flow.Shaping(temperature=0)}
    run_to_the_end(Engine(Exact("mask"), MASKS), [request(asking(answers, [0, 1], want=["log_p"]), [1], 1, **options)])
    guided = JOINT[1] ** guidance * JOINT.sum(0) ** (1 - guidance)
    np.testing.assert_allclose(np.exp(answers[0].outputs["log_p"]), [[0, 1, 0], guided / guided.sum()], atol=1e-9)
    assert answers[0].tokens.tolist() == [1, 1]


def test_logits_are_the_heads_own_and_log_p_counts_the_token_in_and_the_bans_out():
    answers = []
    own = request(asking(answers, [1], want=["log_p", "logits"]), [0], 1, shaping=flow.Shaping(banned=(2,)))
    (tokens,) = run_to_the_end(Engine(Exact("uniform"), UNIFORM), [own])
    posterior = JOINT[0] * (0.5 * np.eye(V)[tokens[1]] + 0.5 / V) * [1, 1, 0]
    np.testing.assert_allclose(np.exp(answers[0].outputs["logits"]), JOINT[:1])
    np.testing.assert_allclose(np.exp(answers[0].outputs["log_p"]), [posterior / posterior.sum()])


def test_each_request_of_a_call_gets_what_it_wants_alone():
    first, second, third = [], [], []
    requests = [
        request(asking(first, [0, 2], want=["token"]), [1]),
        request(asking(second, [1]), [0]),
        request(asking(third, [0, 1], want=["token", "logits"]), [2, 0], 1),
    ]
    engine = Engine(Counting(), MASKS)
    run_to_the_end(engine, requests)
    assert engine.calls == 1 and first[0].outputs["token"].tolist() == [1, V] and second[0].outputs == {}
    assert third[0].outputs["token"].tolist() == [2, 0] and third[0].outputs["logits"].shape == (2, V)


def test_inputs_are_stacked_and_a_request_without_any_gets_none():
    answers, network = [], Counting()
    hints = [{"hint": 50.0 * np.eye(V)[token]} for token in (2, 0)] + [{}]
    engine = Engine(network, MASKS)
    run_to_the_end(engine, [request(asking(answers, [0], inputs=hint)) for hint in hints])
    assert [answer.tokens[0] for answer in answers[:2]] == [2, 0] and engine.calls == 2
    assert [hint is None or (hint.shape, hint.dtype) for _, hint in network.seen] == [((2, V), torch.float32), True]


@pytest.mark.parametrize(
    ("network", "ask", "message"),
    [
        (Counting(), {"want": ["tokens"]}, "no output named tokens. Its further outputs are: state, token"),
        (Exact("mask"), {"want": ["wrong"]}, "no output named wrong. It gives logits alone"),
        (Counting(), {"inputs": {"hints": 1}}, "no argument for the input hints"),
        (Transformer(Shape(V, 8, 1, 1)), {"inputs": {"hint": 1}}, "no argument for the input hint"),
        (Counting(), {"want": "log_p"}, "a list of names"),
    ],
)
def test_a_wrong_name_is_an_error(network, ask, message):
    with pytest.raises(UserError, match=message):
        run_to_the_end(Engine(network, MASKS), [request(asking([], [0], **ask))])


@pytest.mark.parametrize("name", ["flow", "ancestral", "spread", "confidence", "margin"])
def test_no_step_is_skipped_if_the_network_carries_state(name):
    sampler = partial(getattr(samplers, name), kappas=GRID)
    carrying, plain = request(sampler), request(sampler)
    run_to_the_end(Engine(Counting(), MASKS), [carrying])
    run_to_the_end(Engine(Exact("mask"), MASKS), [plain])
    assert carrying.passes == 20 == carrying.states[0][0, 0] and plain.passes <= 2


def test_a_sequence_that_joins_later_starts_from_zero_and_a_twin_has_its_own_state():
    network, early, late = Counting(), request(samplers.random_order, free=3), request(samplers.random_order, free=3)
    engine = Engine(network, MASKS)
    engine.add(early)
    engine.step()
    run_to_the_end(engine, [late])
    assert network.seen[0][0] is None and network.seen[1][0][..., 0].tolist() == [[1, 1, 1], [0, 0, 0]]
    run_to_the_end(engine, [guided := request(samplers.random_order, [1], guidance=2)])
    assert [state[0].tolist() for state in guided.states] == [[2, 0], [2, 2]] and guided.passes == 4


@pytest.mark.parametrize("base", [Transformer, DiT])
def test_a_sample_with_state_is_the_same_in_any_batch(base):
    def requests():
        sampler = partial(samplers.flow, kappas=GRID[::4])
        return [request(sampler, [1] * (n % 3), 4 + n, n, guidance=1 + n % 2) for n in range(6)]

    network, together, apart = extended(base), requests(), requests()
    for engine, own in ((Engine(network, MASKS), together), (Engine(network, MASKS, batch_size=1), apart)):
        for each in own:
            engine.add(each)
            engine.step()
        while engine.slots:
            engine.step()
    for one, other in zip(together, apart, strict=True):
        assert one.sequence.tokens.tolist() == other.sequence.tokens.tolist()
        torch.testing.assert_close(one.states, other.states)


def test_particles_keep_their_states_and_estimates_do_not_advance_them():
    engine, sampler = Engine(Counting(), MASKS), partial(samplers.flow, kappas=GRID)
    requests = [request(sampler, free=6, seed=seed, can_fork=True) for seed in range(4)]
    group = ParticleGroup(
        [*requests], np.random.default_rng(0), 3, lambda _, drawn: np.array([9.0 * each.tokens.sum() for each in drawn])
    )
    for each in requests:
        engine.add(each)
    while engine.slots:
        engine.step()
        group.after_step(engine)
    assert set(group.requests) != set(requests)
    assert [each.states[0][0, 0] for each in group.requests] == [20] * 4 and group.passes > 80


def test_a_second_head_runs_only_where_it_is_wanted():
    network, sizes, answers = extended(Transformer), [], []
    network.heads["second"].register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    run_to_the_end(Engine(network, MASKS), [request(samplers.random_order)])
    run_to_the_end(Engine(network, MASKS), [request(asking(answers, [1, 3], want=["second"]), free=6)])
    assert sizes == [2]
    x_t = MASKS.noised_as_given(flow.Sequences.of(torch.full((1, 6), V)), torch.zeros(1))
    expected = flow.named_outputs(network, MASKS, x_t, "second")["second"][0, [1, 3]]
    np.testing.assert_allclose(answers[0].outputs["second"], expected)


def test_the_state_does_not_depend_on_the_order_of_the_asked_positions():
    network, requests = extended(Transformer), [request(asking([], at), [1]) for at in ([0, 1, 2], [2, 1, 0])]
    for each in requests:
        run_to_the_end(Engine(network, MASKS), [each])
    torch.testing.assert_close(requests[0].states, requests[1].states)


def test_an_objectives_inputs_are_converted_and_checked():
    noised = MASKS.noised_as_given(flow.Sequences.of(torch.full((2, 5), V)), torch.zeros(2))
    assert noised.with_inputs(hint=np.ones((2, V))).x_t.inputs["hint"].dtype == torch.float32
    with pytest.raises(UserError, match=r"shape \[B=2, ...\], not \[5\]"):
        noised.with_inputs(hint=np.ones(5))
    with pytest.raises(UserError, match="kappa from 0 to 1, not 16"):
        flow.Ask(np.arange(2), 16)


def test_a_block_model_gives_outputs_from_its_cache():
    path, answers = flow.MixturePath(SOURCES["mask"], block_size=2), []
    network = randomised(Transformer(Shape(V, 16, 2, 2))).double()
    own = request(asking(answers, [1], want=["log_p"]), [0, 2], decoding=ByBlocks(2))
    run_to_the_end(Engine(network, path), [own])
    expected = flow.log_posterior(network, path, flow.Sequences.of(torch.tensor([[0, 2, V, V]])), torch.zeros(1))
    np.testing.assert_allclose(answers[0].outputs["log_p"], expected[0, 3:])


class Starting(flow.Path):
    """Position i starts at the token i mod V."""

    vocab_size = V

    def start(self, rng, count, positions):
        return positions % V

    def corrupt(self, x, block, level, rng, for_bound, positions):
        return positions % V, level, np.ones(1)

    def add_log_likelihood(self, logits, z, kappa, rest, sign):
        pass


def test_a_path_is_told_which_positions_it_fills():
    sequence, rng = (
        TokenSequence.join(([2], False), ([0, 0], True), ([2], False), ([0], True)),
        np.random.default_rng(0),
    )
    noised = Starting().noise(flow.Sequences.padded([sequence]), [0.5], [rng], for_bound=False)
    assert Starting().begin(sequence, rng).tokens.tolist() == noised.x_t.tokens[0].tolist() == [2, 1, 2, 2, 1]
