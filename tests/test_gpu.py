"""The CUDA path, against the CPU's: `pytest -m gpu`."""

import pytest
import torch
from support import losses

import jumpflow

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_compiled_bfloat16_training_follows_the_cpu(cli, source):
    keys = [f"flow.source_distribution={source}", "optim.n_iters=40"]
    cpu, gpu = cli.train("cpu", *keys), cli.train("gpu", *keys, "training.device=cuda", "training.precision=bfloat16")
    assert losses(gpu)[-1]["valid/nats_per_token"] == pytest.approx(losses(cpu)[-1]["valid/nats_per_token"], abs=0.1)


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_a_seed_gives_the_samples_and_scores_of_the_cpu(trained, source):
    cpu, gpu = (jumpflow.load(trained(source), device=device, dtype="float32") for device in ("cpu", "cuda"))
    assert gpu.sample(prompt=["a", "b <mask:3>"]) == cpu.sample(prompt=["a", "b <mask:3>"])
    assert gpu.score(["a dog"])[0].nats == pytest.approx(cpu.score(["a dog"])[0].nats, rel=1e-3)
