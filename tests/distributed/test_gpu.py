"""CUDA against the CPU. It needs only torch, NumPy, einops, PyYAML and pytest:

    pytest --noconftest -m gpu tests/distributed/test_gpu.py

`make gpu` runs them after the benchmark. test_simulated_cuda.py runs them where there is no GPU.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from jumpflow import flow
from jumpflow.batches.examples import Examples
from jumpflow.config.fields import build
from jumpflow.config.inference import SampleOptions
from jumpflow.config.train import TrainConfig
from jumpflow.parts.blueprint import Blueprint
from jumpflow.parts.model import Model
from jumpflow.sampling.generate import Sampling
from jumpflow.sampling.prompts import Prompt
from jumpflow.system.ranks import Ranks
from jumpflow.tokens.store import Store
from jumpflow.tokens.tokenizers import Identity
from jumpflow.training.learner import Learner

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
KINDS = {
    "mask": {},
    "uniform": {"flow.source_distribution": "uniform", "flow.loss_function": "elbo"},
    "hybrid": {"flow.source_distribution": "hybrid", "flow.loss_function": "elbo"},
    "dit": {"model.architecture": "dit"},
    "blocks": {"flow.block_size": 4},
}
COUNTING = np.arange(640) % 5  # half of the ids never occur, which is quickly learned


def learner(keys, device, steps):
    small = {"model.length": 16, "model.hidden_size": 32, "model.n_heads": 2, "optim.n_iters": 40}
    blueprint = Blueprint(build(TrainConfig, small | keys), Identity(10, None))
    examples = Examples([Store.in_memory([COUNTING])], blueprint.layout, blueprint.config.data, 0)
    taught = Learner(blueprint, examples, None, device, Ranks())
    for step in range(1, steps + 1):
        taught.step(step)
    return taught


def bound(model):
    rows = flow.Sequences.of(torch.from_numpy(COUNTING).view(-1, 16))
    with model.running():
        return flow.estimate_bounds(model.network, model.path, rows, draws=2).elbo.mean().item() / 16


@contextmanager
def waits_are_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_training_follows_float32_on_the_cpu(monkeypatch, kind):
    """On CUDA it is compiled, by default, and here its loss is too."""
    monkeypatch.setattr("jumpflow.system.compiling.LEAST_WIDTH", 1)
    expected = bound(learner(KINDS[kind] | {"training.precision": "float32"}, CPU, 25).ema_model())
    reached = bound(learner(KINDS[kind] | {"training.precision": "bfloat16"}, CUDA, 25).ema_model())
    assert reached == pytest.approx(expected, abs=0.1) and reached < np.log(10) - 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_the_samples_and_the_bound_of_the_cpu(kind):
    taught, prompts = learner(KINDS[kind], CPU, 20), [Prompt("1"), Prompt("4 5 6 7 8")]
    cpu, cuda = (Model(taught.blueprint, taught.ema, place, torch.float32) for place in (CPU, CUDA))
    cuda.compile()
    assert cuda.network.head.weight.is_cuda
    samples = [list(Sampling(model, SampleOptions(num_samples=2, steps=4), prompts)) for model in (cuda, cpu)]
    assert samples[0] == samples[1] != list(Sampling(cuda, SampleOptions(num_samples=2, steps=4, seed=1), prompts))
    assert bound(cuda) == pytest.approx(bound(cpu), rel=1e-3) and bound(cuda) < np.log(10) - 0.3


@pytest.mark.parametrize("kind", ["mask", "uniform", "dit"])
def test_a_cuda_graph_gives_the_samples_of_plain_calls(kind):
    taught, prompts = learner(KINDS[kind], CPU, 5), [Prompt("1<mask:9>"), Prompt("4 5 6 7 8")]
    model = Model(taught.blueprint, taught.ema, CUDA, torch.float32)
    plain, replayed = (
        Sampling(model, SampleOptions(num_samples=2, steps=8, cuda_graph=graph), prompts) for graph in (False, True)
    )
    assert list(plain) == list(replayed)
    assert 0 < len(replayed.network.graphs) < replayed.cost.calls


DISTILLING = {"flow.loss_function": "distillation", "flow.distillation_rounds": 1, "flow.sampling_steps": 2}
WAITING_FOR_NOTHING = KINDS | {
    "distillation": DISTILLING | {"init_from": "teacher"},
    "causal": {"flow.block_size": 4, "flow.ar_weight": 1},
    "metric": {"flow.path": "metric"},
}


@pytest.mark.parametrize("kind", WAITING_FOR_NOTHING)
def test_a_training_step_never_waits_for_the_device(kind):
    taught = learner(WAITING_FOR_NOTHING[kind] | {"model.compile": False}, CUDA, 2)
    with waits_are_errors():
        tally = taught.step(3)
    assert np.isfinite(tally.read()["loss"]).all()
