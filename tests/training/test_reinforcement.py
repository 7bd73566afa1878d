"""Reinforcement learning: its estimate of the bound, and its runs."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import JOINT, SOURCES, Exact
from support import assert_same_run, read_jsonl, saved, write_causal_lm, write_jsonl

import jumpflow
from jumpflow import flow
from jumpflow.flow.objectives.reinforcement import complementary_masks

REWARDS = """
import os
def count_of_e(responses):
    return [response.count("e") for response in responses]
calls = []
def fragile(responses):
    calls.append(1)
    fails = len(calls) > 1 and os.environ.get("RANK") != "0"
    return [float("nan") if fails else response.count("e") for response in responses]
"""
SHORT = ["training.batch_size=4", "flow.options.group_size=3", "flow.options.updates=2", "logging.log_freq=1"]
SHORT += ["training.sampling.steps=3", "training.precision=float32", "training.device=cpu", "optim.n_iters=5"]


@pytest.fixture
def command(trained):
    Path("my.py").write_text(REWARDS)

    def of(folder, *keys):
        return [
            "train",
            "experiment=rl",
            f"init_from={trained()}",
            "rl.reward=my.py:count_of_e",
            f"work_dir={folder}",
            *SHORT,
            *keys,
        ]

    return of


def test_the_two_masks_are_complementary_and_estimate_the_likelihood():
    rows, path = 4000, flow.MixturePath(SOURCES["mask"])
    x_1 = flow.Sequences.of(torch.tensor([[1, 2]] * rows))
    noised = complementary_masks(flow.Batch(x_1, [], [], path, 1), np.random.default_rng(0).spawn(rows))
    first, second = (noised.x_t.tokens == 3).chunk(2)
    assert (first != second).all()
    estimate = flow.row_losses(Exact("mask"), path, noised, "cross_entropy").mean().item()
    assert estimate == pytest.approx(-math.log(JOINT[1, 2]), rel=0.02)


def test_the_reward_rises_and_the_penalty_holds_the_model_back(cli, command):
    for name, weight in (("free", 0), ("held", 10)):
        cli(
            *command(
                name, "optim.n_iters=30", "optim.lr=3e-3", "training.batch_size=8", f"flow.options.kl_weight={weight}"
            )
        )
    free, held = read_jsonl("free/metrics.jsonl"), read_jsonl("held/metrics.jsonl")
    assert free[0]["train/distance"] < 1e-6 and 0.5 < free[0]["train/diversity"] <= free[0]["train/distinct"] == 1
    assert free[-1]["train/reward"] > 2 * free[0]["train/reward"]
    assert held[-1]["train/distance"] < free[-1]["train/distance"] / 10


def test_a_resume_within_a_round_and_micro_batches_change_nothing(cli, command):
    cli(*command("whole"))
    cli(*command("parts", "training.stop_at=3"))
    cli("train", "work_dir=parts", "trust_code=true")
    assert_same_run("whole", "parts")
    cli(*command("micro", "training.micro_batch_size=1"))
    assert_same_run("whole", "micro", 1e-3)
    assert cli.sample("whole")  # the stored reward is not needed, and takes no consent


def test_a_failing_reward_loses_no_training(cli, command):
    message = cli.error(*command("run", "rl.reward=my.py:fragile"))
    assert "gave NaN" in message and "saved at step 2" in message and saved("run")["step"] == 2
    cli("train", "work_dir=run", "rl.reward=my.py:count_of_e")
    cli(*command("whole"))
    assert_same_run("run", "whole")


def test_two_ranks_learn_what_one_does_and_fail_together(cli, command):
    jobs = [command(name, f"training.strategy={name}") for name in ("ddp", "fsdp")]
    jobs.append(command("failed", "rl.reward=my.py:fragile"))
    Path("jobs.py").write_text(f"from jumpflow.cli import main\nfor job in {jobs!r}:\n    main(job)\n")
    assert "gave NaN" in cli.on_ranks(2, script="jobs.py", status=1).err
    cli(*command("one"))
    for name in ("ddp", "fsdp"):
        assert_same_run("one", name, 1e-3)
    assert saved("failed")["step"] == 2


def test_prompts_and_references_come_from_the_data(cli):
    write_jsonl("a.jsonl", [{"q": letter, "text": letter.upper() * 2} for letter in "abcd"] * 10)
    cli.train(
        "start", "data.train=a.jsonl", "data.prompt_column=q", "model.length=8", "flow.block_size=2", "flow.ar_weight=1"
    )
    seen = []

    def reward(prompts, responses, references):
        seen.extend(zip(prompts, references, strict=True))
        return [len(response) for response in responses]

    run = jumpflow.train({"experiment": "rl", "init_from": "start", "rl.reward": reward, "optim.n_iters": 5})
    assert len(seen) == 2 * 64 and set(seen) == {(letter, letter.upper() * 2) for letter in "abcd"}
    assert len(set(seen[:8])) == 1 and run.sample(prompt="a")
    cli("train", "experiment=rl", "init_from=start", "rl.reward=exact_match", "optim.n_iters=1", "work_dir=exact")
    cli("train", "init_from=exact", "optim.n_iters=1", "work_dir=tuned")
    assert jumpflow.load("tuned").config.flow.loss_function == "cross_entropy"


def test_with_an_adapter_the_frozen_weights_are_stored_once(cli, command, corpus):
    write_causal_lm("lm", "llama")
    keys = ["init_from=lm", f"data.train={corpus}", "model.length=8", "model.lora_rank=2"]
    keys += ["training.sampling.prompt=a, b", "training.sampling.regex=[a-e]+|\\{"]
    cli(*command("whole", *keys))
    cli(*command("parts", *keys, "training.stop_at=3"))
    cli("train", "work_dir=parts", "trust_code=true")
    assert_same_run("whole", "parts")
    copies = saved("whole")["training"]["objective"]
    assert copies and all("lora_" in name or name.endswith(".mask") for name in copies)


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("rl.reward=exact_match", "prompt_column"),
        ("flow.loss_function=elbo", "rl.reward would have no effect"),
        ("flow.options.group_size=1", "from 2"),
        ("training.sampling.length=64", "length of at most 32"),
        ("training.sampling.reward=a", "takes no reward"),
    ],
)
def test_what_cannot_be_learned_from_is_refused(cli, command, key, reason):
    assert reason in cli.error(*command("run", key))
