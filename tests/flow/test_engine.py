"""The engine: a request's result is its own, whatever joins or leaves beside it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import randomised, run_to_the_end
from torch import nn

from jumpflow import flow
from jumpflow.flow import samplers
from jumpflow.flow.decoding import ByBlocks, Decoding, InWindows, LeftToRight
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.paths.edit import EditPath
from jumpflow.flow.sequences import TokenSequence
from jumpflow.model import Shape, Transformer

V, GRID = 6, [0, 0.2, 0.6, 1]
MASKS, BLOCKS = (flow.MixturePath(flow.MaskSource(V), block_size=size) for size in (None, 3))
UNIFORM = flow.MixturePath(flow.TokenSource.uniform(V))
ON_A_GRID = {
    name: partial(getattr(samplers, name), kappas=GRID)
    for name in ("flow", "spread", "confidence", "margin", "coarse_to_fine")
}
IN_ANY_ORDER = {name: getattr(samplers, name) for name in ("random_order", "entropy_bounded", "threshold")}
CASES = {name: (MASKS, sampler, Decoding()) for name, sampler in (ON_A_GRID | IN_ANY_ORDER).items()} | {
    "ancestral": (UNIFORM, partial(samplers.ancestral, kappas=GRID), Decoding()),
    "edits": (EditPath(V, 0), ON_A_GRID["flow"], Decoding()),
    "blocks": (BLOCKS, ON_A_GRID["flow"], ByBlocks(3)),
    "uniform blocks": (replace(UNIFORM, block_size=3), ON_A_GRID["flow"], ByBlocks(3)),
    "windows": (MASKS, samplers.random_order, InWindows(4)),
    "autoregressive": (BLOCKS, samplers.autoregressive, LeftToRight(3)),
    "speculative": (BLOCKS, samplers.speculative, LeftToRight(3)),
}
pytestmark = pytest.mark.usefixtures("without_gradients")


def engine_for(case, batch_size=None):
    path = CASES[case][0]
    shape = Shape(V, 16, 2, 2, 8, time_conditioning=not path.masks, output_size=path.output_size, causal=path is BLOCKS)
    return Engine(randomised(Transformer(shape), 0.3).double(), path, batch_size)


def request_for(case, number, **options):
    """They differ in their prompt, their length, their temperature and their guidance."""
    start = TokenSequence.join(([1] * (number % 5), False), ([V] * (4 + number * 3 % 7), True))
    own = {"shaping": flow.Shaping(temperature=1 + number % 2), "guidance": 1 + (number % 3 == 0)} | options
    return Request(start, CASES[case][1], np.random.default_rng(number), CASES[case][2], **own)


def test_every_built_in_sampler_is_a_case():
    assert set(samplers.__all__) <= set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_sample_does_not_depend_on_what_joins_and_leaves_beside_it(case):
    engine, requests = engine_for(case, batch_size=3), [request_for(case, number) for number in range(12)]
    for request in requests:
        while len(engine.slots) >= 5:
            engine.step()
        engine.add(request)
        engine.step()
        engine.add(doomed := request_for(case, 1))
        engine.step()
        engine.cancel(doomed)
    run_to_the_end(engine, [])
    for number, request in enumerate(requests):
        (alone,) = run_to_the_end(engine_for(case), [twin := request_for(case, number)])
        assert request.sequence.tokens.tolist() == alone.tolist() and request.passes == twin.passes
    assert max(cache.slots for cache in engine.caches.values()) <= 2 * 6  # slots are used again


@pytest.mark.parametrize("case", [case for case in CASES if case != "speculative"])
def test_a_fork_with_its_parents_random_numbers_gives_its_parents_sample(case):
    """A speculative fork drafts anew, and so spends its random numbers otherwise."""
    engine, parent, rng = engine_for(case), request_for(case, 3, can_fork=True), np.random.default_rng()
    engine.add(parent)
    engine.step()
    rng.bit_generator.state = parent.rng.bit_generator.state
    twin, others = engine.fork(parent, rng), [engine.fork(parent, own) for own in np.random.default_rng(1).spawn(8)]
    run_to_the_end(engine, [])
    assert twin.sequence.tokens.tolist() == parent.sequence.tokens.tolist()
    assert any(other.sequence.tokens.tolist() != parent.sequence.tokens.tolist() for other in others)


@pytest.mark.parametrize("case", ["blocks", "windows", "autoregressive", "speculative"])
def test_a_request_that_has_ended_stops_early_and_is_otherwise_the_same(case):
    whole, stopped = request_for(case, 2), request_for(case, 2, has_ended=lambda tokens: len(tokens) >= 5)
    tokens, start = (run_to_the_end(engine_for(case), [request])[0].tolist() for request in (whole, stopped))
    assert 5 <= len(start) <= 8 and start == tokens[: len(start)] and stopped.passes < whole.passes


def test_guidance_keeps_a_token_ruled_out_whose_logit_is_minus_infinity():
    class Even(nn.Module):
        def __init__(self):
            super().__init__()
            self.logits = nn.Parameter(torch.tensor([0, -torch.inf] * 3))

        def forward(self, x_t, t):
            return self.logits.expand(*x_t.shape, V)

    requests = [request_for("flow", number, guidance=2) for number in range(1, 5)]
    for request in requests:
        run_to_the_end(Engine(Even(), MASKS), [request])
    assert {int(token) for each in requests for token in each.sequence.tokens[each.sequence.free]} == {0, 2, 4}
