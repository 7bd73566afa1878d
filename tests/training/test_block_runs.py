"""Runs with `flow.block_size`, as a user meets them."""

from functools import partial

import pytest
import torch
from support import assert_same_run, losses, write_jsonl

import jumpflow


def test_a_full_sequence_run_goes_on_in_blocks_and_samples_to_any_length(cli, trained):
    keys = [f"init_from={trained()}", "flow.block_size=4", "optim.n_iters=40", "training.eval_tokens=512"]
    cli("train", *keys, "work_dir=blocks")
    first, last = (losses("blocks")[i]["valid/bits_per_byte"] for i in (0, -1))
    assert last < first < 4
    run, prompts = jumpflow.load("blocks"), ["the c", "a dog sees the moon.\none bird likes a t"]
    samples = run.sample(prompt=prompts, length=101, num_samples=2)
    assert [len(sample.tokens) for sample in samples] == [101] * 4 and samples[3].text.startswith(prompts[1])
    assert run.sample(prompt=prompts, length=101, num_samples=2, batch_size=1) == samples

    with pytest.raises(jumpflow.UserError, match="condition_dropout"):  # no finished block ever held a blank
        run.sample(prompt="the", guidance=2)
    assert run.sample(prompt="the <mask:2>t ")[0].text.endswith("t ")  # the text after the gap is in its block
    for prompt in ("the <mask:2>t s", "x" * 31 + "<mask:1>y"):
        with pytest.raises(jumpflow.UserError, match="later block"):
            run.sample(prompt=prompt, length=40)


def test_a_shorter_sample_is_the_start_of_a_longer_one_in_its_last_block(cli):
    run = jumpflow.load(cli.train("run", "flow.block_size=8"))
    assert [s.tokens for s in run.sample(length=11)] == [s.tokens[:11] for s in run.sample(length=16)]


@pytest.mark.parametrize("rows", ["document", "packed"])
def test_sampling_stops_at_eos(cli, rows):
    write_jsonl("a.jsonl", [{"text": "abc"}] * 50)
    cli.train("run", "data.train=a.jsonl", f"data.rows={rows}", "flow.block_size=1", "optim.n_iters=60")
    run, calls = jumpflow.load("run"), []
    run.network.embedding.register_forward_hook(lambda *_: calls.append(1))
    options = {"stop_at_eos": True, "length": 500} if rows == "packed" else {}
    assert [sample.text for sample in run.sample(prompt="a", temperature=0, **options)] == ["abc"] * 4
    assert len(calls) == 3
    assert len(run.sample(prompt="a", stop_at_eos=False)[0].tokens) == 16


def test_the_autoregressive_baseline_has_an_exact_likelihood(cli):
    cli.train("run", "flow.block_size=1")
    one, other = (cli.evaluate("run", key)["elbo"] for key in ("seed=1", "target_stderr=0.001"))
    assert one == other and one["stderr"] == 0 and one["draws"] == 1
    run = jumpflow.load("run")
    whole, start, rest = run.score(["a dog sees", "a do", "g sees"], prompts=["", "", "a do"])
    assert whole.nats == pytest.approx(start.nats + rest.nats)


@pytest.mark.parametrize(("key", "reason"), [("model.length=18", "multiple"), ("data.span_rate=0.1", "later")])
def test_what_blocks_cannot_train_is_refused(cli, key, reason):
    assert reason in cli.error("train", *cli.small, "flow.block_size=4", key)


def test_a_compiled_network_trains_in_blocks_and_samples_from_its_cache(cli, monkeypatch):
    """It is traced as a compiler would get it, but no code is generated: that is slow, and tested without blocks."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    keys = ["flow.block_size=4", "optim.n_iters=2", "optim.optimizer=adamw", "training.eval_freq=0"]
    assert_same_run(cli.train("eager", *keys), cli.train("compiled", *keys, "model.compile=true"), 1e-5)
    options = ["sampler=random_order", "num_samples=2"]
    assert cli.sample("eager", "compile=true", *options) == cli.sample("eager", *options)
