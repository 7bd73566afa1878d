"""The commands on the simulated device, and the host's waits for it. test_simulated_cuda.py runs this."""

from unittest.mock import patch

import pytest
import simcuda
from support import ROOT, assert_same_run, saved, write_causal_lm, write_jsonl

import jumpflow
from jumpflow.flow.engine import Engine
from jumpflow.training.learner import Learner

ON_CUDA = ["training.device=cuda", "training.precision=null", "optim.n_iters=4"]
OWN = ROOT / "tests/own_parts.py"
KINDS = {
    "documents": ["data.train=a.jsonl", "data.label_column=kind", "model.dropout=0.1"],
    "unigram": ["flow.source_distribution=unigram", "flow.block_size=4", "model.predicts_posterior=true"],
    "own": [f"model.architecture={OWN}:Awkward", f"flow.loss_function={OWN}:TwoPasses"],
    "metric": ["flow.path=metric"],
    "causal": ["flow.block_size=4", "flow.ar_weight=1"],
    "edits": ["flow.path=edit", "data.train=a.jsonl", "data.source_column=kind"],
    "examples": [
        f"flow.path={ROOT}/examples/path.py:FrequentFirst",
        f"flow.loss_function={ROOT}/examples/learned_weights.py:LearnedWeights",
    ],
    "state": [
        f"model.architecture={ROOT}/examples/self_conditioning.py:Looping",
        f"flow.loss_function={ROOT}/examples/trajectories.py:OnTrajectories",
    ],
    "planner": [
        f"model.architecture={ROOT}/examples/planner.py:WithPlanner",
        f"flow.loss_function={ROOT}/examples/planner.py:Planning",
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_trains_resumes_samples_and_is_evaluated(cli, kind):
    write_jsonl("a.jsonl", [{"text": "a dog"[: 2 + i % 4], "kind": "xy"[i % 2]} for i in range(30)])
    keys, trust = [*ON_CUDA, *KINDS[kind], "training.eval_tokens=32", "training.num_samples=0"], "trust_code=true"
    cli.train("whole", *keys)
    cli.train("parts", *keys, "training.stop_at=2")
    assert "1 × cuda in bfloat16" in cli("train", "work_dir=parts", trust).err
    assert_same_run("whole", "parts")
    assert all(weights.is_cpu for weights in saved("parts")["ema"].values())

    options = ["sampler=confidence", "label=x", "guidance=2", "top_p=0.9"] if kind == "documents" else []
    options += ["prompt=x"] * (kind == "edits") + ["sampler=speculative"] * (kind == "causal")
    options += ["prompt=a", "guidance=2", f"sampler={ROOT}/examples/planner.py:planned"] * (kind == "planner")
    assert len(cli.sample("parts", trust, *["steps=2"] * (kind != "causal"), "num_samples=2", *options)) == 2
    on_cuda, on_cpu = (
        cli.evaluate("parts", trust, "draws=2", "max_tokens=64", key) for key in ("seed=0", "device=cpu")
    )
    assert on_cuda["model"]["dtype"] == "float32"
    bound = next(iter(on_cpu))
    assert on_cuda[bound]["nats_per_token"] == pytest.approx(on_cpu[bound]["nats_per_token"], rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ([], {"greedy_last": True, "prompt": ["a<mask:3>", "the<mask:6>"], "guidance": 2}),
        ([], {"sampler": "entropy_bounded", "gamma": 30, "temperature": 0.5, "top_k": 9, "top_p": 0.9}),
        (["flow.source_distribution=uniform"], {"steps": 4}),
        (["flow.block_size=8"], {"steps": 2, "num_samples": 1}),
        ([], {"approximate_cache": 8, "steps": 4}),
    ],
    ids=["gaps", "entropy", "uniform", "blocks", "approximate"],
)
def test_a_sampling_step_waits_once(cli, keys, options):
    run = jumpflow.load(cli.train("run", *keys, "training.eval_freq=0"))
    answer = jumpflow.flow.draw.draw_tokens
    with simcuda.count_syncs() as waits, patch("jumpflow.flow.paths.path.draw_tokens", wraps=answer) as steps:
        run.sample(**options)
    assert run.device.type == "cuda" and waits.total() == steps.call_count > 1, waits


@pytest.mark.parametrize(
    "recipe", [["flow.block_size=4", "flow.ar_weight=1", "model.lora_rank=2"], ["experiment=draft"]]
)
def test_a_decoder_trains_without_waiting_and_decodes_with_one_wait_per_step(cli, recipe):
    write_causal_lm("lm", "llama").bfloat16().save_pretrained("lm")
    turns = [
        [{"role": "user", "content": str(n)}, {"role": "assistant", "content": "ab" * (n % 3 + 1)}] for n in range(20)
    ]
    write_jsonl("a.jsonl", [{"messages": each} for each in turns])
    waits, step = [], Learner.step

    def counted(*arguments):
        with simcuda.count_syncs() as own:
            tally = step(*arguments)
        return waits.append(own) or tally

    keys = ["init_from=lm", "data.train=a.jsonl", "training.eval_freq=0", "training.batch_size=2", "model.length=64"]
    with patch.object(Learner, "step", counted):
        cli("train", "work_dir=run", *keys, *ON_CUDA, *recipe, *["flow.options.reply_length=4"] * (len(recipe) == 1))
    assert len(waits) == 4 and not waits[-1], waits

    run = jumpflow.load("run")
    for options in ({"sampler": "autoregressive", "top_p": 0.9}, {"sampler": "speculative", "temperature": 0}):
        with (
            simcuda.count_syncs() as own,
            patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as steps,
        ):
            run.sample(prompt=["a", "bc"], num_samples=2, max_new_tokens=4, **options)
        assert own.total() == steps.call_count, own


def test_scores_are_in_float32_unless_a_type_is_asked_for(cli):
    folder = cli.train("run", "training.eval_freq=0")
    default, on_cpu, reduced = (
        jumpflow.load(folder, **keys).score(["the cat"])[0].nats
        for keys in ({}, {"device": "cpu"}, {"dtype": "bfloat16"})
    )
    assert default == pytest.approx(on_cpu, abs=1e-5) != reduced
    run = jumpflow.load(folder)
    run.network.blocks[0].down.weight.zero_()
    assert run.score(["the cat"])[0].nats != pytest.approx(default, abs=1e-4)
    assert run.network.blocks[0].down.weight.itemsize == 2
