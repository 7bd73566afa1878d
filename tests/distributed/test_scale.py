"""What a large run depends on, at a size that a CPU can check. benchmarks/scale.py counts the bytes."""

import os
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import ROOT, assert_same_run, losses, randomised, saved, tiny_decoder, write_causal_lm

import jumpflow
from jumpflow import flow
from jumpflow.checkpoints import format
from jumpflow.flow import draw
from jumpflow.flow.draw import LazyOutputs
from jumpflow.model import Shape, Transformer, mixing
from jumpflow.system import compiling
from jumpflow.training import loop, workdir
from jumpflow.training.learner import Learner
from jumpflow.training.plan import make_plan

TEXTS = [f"a text {number}" for number in range(20)]
LORA = {"init_from": "lm", "model.lora_rank": 2, "model.length": 16, "training.batch_size": 2, "optim.n_iters": 5}
LORA |= {"training.eval_freq": 0, "training.precision": "float32", "training.snapshot": 1, "optim.optimizer": "adamw"}


@pytest.fixture
def in_bfloat16():
    write_causal_lm("lm", "qwen2").bfloat16().save_pretrained("lm")


def test_frozen_weights_keep_their_type_are_shared_by_all_copies_and_are_hashed_once(in_bfloat16, monkeypatch):
    learners, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, number: learners.append(self) or step(self, number))
    monkeypatch.setattr(format, "hash_of", hashes := Mock(wraps=format.hash_of))
    keys = {"experiment": "rl", "rl.reward": lambda responses: [*map(len, responses)], "flow.options.group_size": 2}
    jumpflow.train(LORA | keys | {"work_dir": "run"}, texts=TEXTS)
    learner = learners[0]
    frozen = {name: each for name, each in learner.network.named_parameters() if not each.requires_grad}
    assert {each.dtype for each in frozen.values()} == {torch.bfloat16}
    for copy in (learner.objective.reference, learner.objective.old, learner.ema_model().network):
        assert all(copy.get_parameter(name).data_ptr() == each.data_ptr() for name, each in frozen.items())
    assert sum(call.args[0].keys() == frozen.keys() for call in hashes.call_args_list) == 1


def test_narrow_frozen_weights_train_as_their_wide_copy_does(in_bfloat16, monkeypatch):
    narrow = jumpflow.train(LORA | {"work_dir": "narrow"}, texts=TEXTS)
    assert narrow.network.head.weight.dtype == torch.bfloat16
    monkeypatch.setattr(type(narrow.network), "keeps_narrow_weights", property(lambda _: False, lambda *_: None))
    assert jumpflow.train(LORA | {"work_dir": "wide"}, texts=TEXTS).network.head.weight.dtype == torch.float32
    torch.testing.assert_close(losses("narrow"), losses("wide"), atol=1e-3, rtol=0)


def test_a_resumed_job_lets_go_of_its_checkpoint(cli, monkeypatch):
    cli.train("run", "training.stop_at=4")
    loaded, alive, restore, step = [], [], Learner.restore, Learner.step

    def restoring(self, ema, training):
        loaded.extend(map(weakref.ref, ema.values()))
        restore(self, ema, training)

    monkeypatch.setattr(Learner, "restore", restoring)
    monkeypatch.setattr(
        Learner, "step", lambda *a: alive.append(sum(each() is not None for each in loaded)) or step(*a)
    )
    cli("train", "work_dir=run")
    assert loaded and alive == [0] * 4


def test_training_goes_on_during_a_save_which_has_the_weights_of_its_own_step(cli, monkeypatch):
    has_gone_on, write, take_step = threading.Event(), workdir._write, loop.Training._take_step

    def held_up(contents, file):
        assert contents["step"] != 4 or has_gone_on.wait(60)
        write(contents, file)

    def stepping(self, metrics):
        take_step(self, metrics)
        if self.step == 5:
            has_gone_on.set()

    keys = ["training.snapshot=2", "training.eval_freq=0"]
    cli.train("stopped", *keys, "training.stop_at=4")
    monkeypatch.setattr(workdir, "_write", held_up)
    monkeypatch.setattr(loop.Training, "_take_step", stepping)
    in_the_background, expected = saved(cli.train("run", *keys), "step_000004.pth"), saved("stopped")
    for each in (in_the_background, expected):
        each["optimizers"] = each["training"]["optimizers"]
    for part in ("model", "ema", "optimizers"):
        torch.testing.assert_close(in_the_background[part], expected[part], atol=0, rtol=0)


def test_a_save_that_fails_in_the_background_stops_the_run(cli, monkeypatch):
    write = workdir._write

    def failing(contents, file):
        if contents["step"] == 4:
            raise OSError(28, "No space left on device")
        write(contents, file)

    monkeypatch.setattr(workdir, "_write", failing)
    assert "Cannot save step 4" in cli.error("train", *cli.small, "work_dir=run", "training.snapshot=2")
    assert saved("run")["step"] == 2


ON_THREE_RANKS = """
import sys, torch
from jumpflow.cli import main
from jumpflow.training.learner import Learner

checkpoint, step = Learner.checkpoint, Learner.step

def checked(self, *arguments):
    made = checkpoint(self, *arguments)
    parts = [made.model, made.ema, made.frozen, made.training["objective"], *made.training["optimizers"].values()]
    assert any(parts) == self.ranks.is_first
    return made

def watched(self, number):
    layer = self.network.blocks[0]
    with layer.register_forward_pre_hook(lambda *_: print({each.dtype for each in layer.parameters()})):
        return step(self, number)

Learner.checkpoint = checked
*jobs, in_bfloat16 = %r
for job in jobs:
    main(job)
Learner.step = watched
main(in_bfloat16)
"""


def test_only_the_first_rank_gathers_and_sharded_layers_are_gathered_in_bfloat16(cli, corpus, in_bfloat16):
    """Three ranks cut most tensors unevenly, and leave one with nothing of an adapter's."""
    lora = [f"{key}={value}" for key, value in LORA.items()] + [f"data.train={corpus}", "training.batch_size=3"]
    runs = {"muon": [*cli.small, "optim.n_iters=2"], "lora": [*lora, "optim.n_iters=2"]}
    jobs = [["train", *keys, f"work_dir={name}", "training.strategy=fsdp"] for name, keys in runs.items()]
    jobs += [["train", *runs["muon"], "work_dir=ddp"], [*jobs[1], "work_dir=reduced", "training.precision=bfloat16"]]
    write_causal_lm("gpt2", "gpt2")
    jobs.insert(0, [*jobs[-1], "init_from=gpt2", "work_dir=with-layer-norms"])
    Path("jobs.py").write_text(ON_THREE_RANKS % (jobs,))
    output = cli.on_ranks(3, script="jobs.py").out
    assert "{torch.bfloat16}" in output and "float32" not in output
    for name, keys in runs.items():
        cli("train", *keys, f"work_dir=alone-{name}")
        assert_same_run(name, f"alone-{name}", 1e-3)
    assert_same_run("ddp", "alone-muon", 1e-3)
    torch.testing.assert_close(losses("reduced"), losses("lora"), atol=0.1, rtol=0.05)


def test_block_training_keeps_one_mask_for_all_layers():
    network, path, kept = tiny_decoder("qwen2", 5), flow.MixturePath(flow.MaskSource(5), block_size=4), []
    noised = path.noise(
        flow.Sequences.of(torch.zeros(2, 12, dtype=int)), [0.5] * 2, [np.random.default_rng(0)] * 2, for_bound=False
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        flow.total_loss(network, path, noised, "cross_entropy")
    masks = [each for each in kept if each.ndim == 4 and each.isinf().any()]
    assert len(masks) == 2 * len(network.blocks) and len({each.data_ptr() for each in masks}) == 2  # of two tiles


def test_draws_have_float32_logits_whatever_type_computes(trained):
    run = jumpflow.load(trained(), dtype="bfloat16")
    exact = jumpflow.load(trained()).network.head.weight
    with torch.no_grad(), run._model.running():
        ((_, logits),) = LazyOutputs(run.network, run.path, hidden := torch.randn(3, exact.shape[1])).in_chunks()
    torch.testing.assert_close(logits, hidden @ exact.T)


@pytest.fixture
def traced(monkeypatch):
    """Compiling without generating code, which would take long. The list gets each graph."""
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    monkeypatch.setattr(compiling, "LEAST_WIDTH", 1)
    yield graphs
    compiling.compiled.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize("predicts_posterior", [False, True])
@pytest.mark.parametrize(
    ("source", "loss"),
    [
        (flow.MaskSource(7), "cross_entropy"),
        (flow.TokenSource.unigram(torch.arange(7)), "elbo"),
        (flow.TokenSource.uniform(7), lambda scored: -scored.log_p[:, 0]),
        (flow.HybridSource(7, 0.2), "elbo"),
    ],
)
def test_the_compilers_loss_has_the_gradient_of_the_eager_one(traced, source, loss, predicts_posterior):
    network = randomised(Transformer(Shape(7, 16, 1, 2, predicts_posterior=predicts_posterior)), 0.3)
    path, rngs, results = flow.MixturePath(source), np.random.default_rng(0).spawn(2), []
    noised = path.noise(flow.Sequences.of(torch.arange(18).view(2, 9) % 7), [0.4, 0.8], rngs, for_bound=True)
    for is_on in (False, True):
        with compiling.compiling(is_on):
            total = flow.total_loss(network, path, noised, loss)
        results.append([total, *torch.autograd.grad(total, list(network.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert traced


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_greedy_draw_tells_sure_positions_apart(traced, is_compiled):
    logits = torch.randn(4, 50) - 100
    logits[:, 3] += torch.tensor([0, 25, 26, draw.CERTAIN])
    logits[:, 7] = -torch.inf
    expected = logits.double().softmax(-1).max(-1)
    with compiling.compiling(is_compiled):
        tokens, probability, _ = draw.most_probable(logits).T
    assert tokens.tolist() == expected.indices.tolist()
    torch.testing.assert_close(1 - probability, 1 - expected.values, rtol=1e-4, atol=1e-15)


def test_a_compiled_layer_mixes_the_same_neighbours(traced):
    h, weights = torch.randn(2, 9, 4), torch.randn(4, 5)
    for padding in (0, 2):
        compiled = torch.compile(mixing._convolved)(h, weights, padding)
        torch.testing.assert_close(compiled, mixing._convolved(h, weights, padding))
    assert "conv" not in traced[0].code.replace("_convolved", "")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "transformer"])
def test_the_layers_of_a_cached_decoder_share_their_graphs(traced, kind):
    if kind == "transformer":
        network = randomised(Transformer(Shape(5, 16, 2, 2, causal=True)), 0.3)
    else:
        network = randomised(tiny_decoder(kind, 5, causal=True, lora_rank=2), 0.3)
    path = flow.MixturePath(flow.MaskSource(5), block_size=2)

    def samples():
        return [
            flow.sample(network, path, sampler, start, np.random.default_rng(0).spawn(count))
            for count in (1, 3)
            for start in [flow.Sequences(torch.ones(count, 9, dtype=int), torch.arange(9).expand(count, -1) > 2)]
            for sampler in (flow.samplers.autoregressive, flow.samplers.speculative)
        ]

    expected = samples()
    compiling.compile_each(network.blocks[: 1 if kind == "transformer" else 2], torch.device("cpu"))
    traced.clear()
    torch.testing.assert_close(samples(), expected)
    assert 1 <= len(traced) <= 3 and all("cached_attention" in graph.code for graph in traced)


def test_a_wide_network_has_defaults_of_its_own_which_give_way_to_the_users(corpus):
    def config(**keys):
        given = {"data.train": str(corpus), "data.tokenizer": "bytes", "model.hidden_size": 768, "model.length": 16}
        return make_plan(given | {"optim.n_iters": 50_000} | keys, None).blueprint.config

    wide, narrow = config(), config(**{"model.hidden_size": 256})
    assert (wide.optim.lr, wide.training.snapshot, wide.training.eval_freq) == (0.004, 2000, 5000)
    assert (narrow.optim.lr, narrow.training.snapshot) == (0.008, 600)
    assert config(**{"optim.optimizer": "adamw"}).optim.rates()["embedding"] == 3e-4
    assert config(**{"optim.lr": 0.1}).optim.lr == 0.1


@pytest.mark.parametrize(
    ("own", "found"), [({}, "2000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")]
)
def test_idle_threads_stop_spinning_soon_unless_the_user_has_chosen(own, found):
    env = {name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    program = "import os, jumpflow; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert subprocess.check_output([sys.executable, "-c", program], env=env | own, text=True).strip() == found


@pytest.mark.parametrize("stage", ["training", "decoder", "saving", "ranks", "sampling"])
def test_the_gpu_benchmark_runs_at_a_small_size(monkeypatch, capsys, stage):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu_stages

    gpu_stages.run(stage, is_small=True)
    assert ("resumed" if stage == "saving" else "tokens/s") in capsys.readouterr().out
