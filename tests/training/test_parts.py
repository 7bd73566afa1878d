"""A user's part gets all that a built-in gets. The examples run here too."""

import json
import math
import re
import runpy
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from oracle import CLEAN, ENTROPY, JOINT, assert_drawn_from
from support import ROOT, assert_same_run, losses, saved, write_jsonl
from torch import nn

import jumpflow
from jumpflow import flow

OWN = ROOT / "tests/own_parts.py"
# The others are programs, or need outside data, and have tests of their own.
EXAMPLES = [file for file in sorted(ROOT.glob("examples/*.py")) if re.match(r".*\n\npython \w+\.py ", file.read_text())]
AWKWARD = [f"model.architecture={OWN}:Awkward", f"flow.loss_function={OWN}:TwoPasses", "optim.weight_decay=0.1"]
TRUST = "trust_code=true"


def load(folder, **options):
    return jumpflow.load(folder, trust_code=True, **options)


def assert_same_objective(a, b, tolerance=0.0):
    torch.testing.assert_close(*(saved(run)["training"]["objective"] for run in (a, b)), atol=tolerance, rtol=0)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_is_short_and_its_command_gives_a_model_that_has_learned(cli, trained, example):
    text = example.read_text()
    assert len(text.splitlines()) <= (80 if example.stem == "planner" else 60)  # that has three parts
    command, arguments = re.search(r"^python (\w+)\.py (.*)", text.replace("\\\n", ""), re.MULTILINE).groups()
    words = [word for word in shlex.split(arguments) if not word.startswith("work_dir=")]
    keys = [word.replace("examples/", f"{ROOT}/examples/") for word in words]
    if command == "train":
        if "init_from=runs/quickstart" in keys:
            cli.train("runs/quickstart", "optim.n_iters=100")
        cli.train("run", *keys, "optim.n_iters=100")
        first_bound = next(iter(cli.evaluate("run", TRUST, "draws=4").values()))
        assert first_bound["nats_per_token"] < 2.3  # ln V is 3.1
        assert [len(sample["tokens"]) for sample in cli.sample("run", TRUST)] == [16] * 4
    else:
        output = cli(command, *keys, f"work_dir={trained()}", "prompt=the cat ")
        assert output.out.count("the cat ") >= 4 and "12 network calls" in output.err


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_a_loss_and_a_schedule_of_ones_own_train_as_the_built_ins_that_they_equal(cli, source):
    keys = [f"flow.source_distribution={source}", "optim.optimizer=adamw"]
    own = [f"flow.loss_function={OWN}:same_as_cross_entropy", f"flow.scheduler_type={OWN}:Square"]
    assert_same_run(cli.train("ours", *keys, "flow.exponent=2"), cli.train("theirs", *keys, *own), 1e-5)
    doubled = cli.train("doubled", *keys, "flow.exponent=2", f"flow.loss_function={OWN}:doubled")
    assert losses(doubled)[0]["train/loss"] == pytest.approx(2 * losses("ours")[0]["train/loss"], rel=1e-3)
    assert cli.sample("ours", f"scheduler_type={OWN}:Square") == cli.sample("ours") != cli.sample("ours", "exponent=1")


def test_a_source_of_ones_own_is_the_one_that_samples_start_from(cli):
    cli.train("run", f"flow.source_distribution={OWN}:by_rank", "flow.options.power=2.0")
    probs = load("run").path.source.probs
    assert probs[0] == pytest.approx(4 * probs[1]) and load("run").config.model.time_conditioning


def test_a_loss_that_is_a_module_has_its_parameter_trained(cli):
    run = cli.train("run", f"flow.loss_function={OWN}:ScaledTerm")
    assert saved(run)["training"]["objective"]["term.log_scale"] > 0.02  # it heads for the log of the loss


def test_an_awkward_network_and_objective_resume_bit_for_bit_and_move(cli):
    cli.train("whole", *AWKWARD)
    cli.train("parts", *AWKWARD, "training.stop_at=3")
    Path("parts").rename("moved")
    cli("train", "work_dir=moved", TRUST)
    assert_same_run("whole", "moved")
    assert_same_objective("whole", "moved")
    assert saved("moved")["training"]["objective"]["log_scale"] > 0.02
    assert [line["train/steps"] for line in losses("moved")] == [1.5, 3.5, 5.5, 7.5]


def test_what_a_part_attaches_to_its_tensors_survives_a_resume_a_load_and_a_fine_tuning(cli):
    keys = [f"model.architecture={OWN}:Attached", f"flow.loss_function={OWN}:Taught", "training.seed=3"]
    cli.train("whole", *keys, f"flow.source_distribution={OWN}:random_source")
    cli.train("parts", *keys, f"flow.source_distribution={OWN}:random_source", "training.stop_at=5")
    cli("train", "work_dir=parts", TRUST)
    assert_same_run("whole", "parts")
    assert not saved("parts")["model"]["head.bias"].any()
    cli("train", "init_from=whole", TRUST, "work_dir=tuned", "optim.n_iters=1", "training.eval_tokens=128")
    assert losses("tuned")[0]["valid/nats_per_token"] == pytest.approx(
        losses("whole")[-1]["valid/nats_per_token"], abs=0.01
    )
    cli("export", "work_dir=whole", "output=half", "dtype=bfloat16")
    full, half = (
        load(*where[:1], dtype=where[1]).log_posterior([[1, 2]], 0.5)
        for where in (("whole", None), ("half", "bfloat16"))
    )
    torch.testing.assert_close(full, half, atol=0.05, rtol=0)


def test_a_key_that_is_not_set_leaves_a_part_its_own_default(cli):
    own = f"flow.loss_function={OWN}:with_its_own_exponent"
    runs = [cli.train(f"run{i}", *keys) for i, keys in enumerate([[], [own], [own, "flow.options.exponent=1.0"]])]
    plain, doubled, same = (losses(run)[0]["train/loss"] for run in runs)
    assert doubled == pytest.approx(2 * plain, rel=0.01) and same == plain


def test_frozen_weights_stay_as_they_were_and_are_stored_once(cli):
    run = cli.train("run", *AWKWARD, "training.snapshot=2")
    (file,) = run.glob("checkpoints/frozen_*.pth")
    frozen = torch.load(file)["model"]
    assert set(frozen) == {"blocks.0.linear.weight", "blocks.0.linear.bias"}
    checkpoint = saved(run)
    for part in (checkpoint["model"], checkpoint["ema"], checkpoint["training"]["optimizers"]):
        assert "gain" in part and set(frozen).isdisjoint(part)
    copied = {name.removeprefix("reference.") for name in checkpoint["training"]["objective"]}
    assert "gain" in copied and copied.isdisjoint(frozen)
    assert "momentum" in checkpoint["training"]["optimizers"]["blocks.1.linear.weight"]  # Muon's

    shutil.copy(run / "checkpoints/best.pth", "alone.pth")
    assert file.name in cli.error("sample", "work_dir=alone.pth", TRUST)
    shutil.copy(file, ".")
    assert cli.sample("alone.pth", TRUST) == cli.sample(run, TRUST)


def test_an_export_has_all_the_weights_under_their_own_names_and_keeps_ties_and_types(cli):
    cli.train("run", *AWKWARD)
    cli("export", "work_dir=run", "output=export")
    cli("export", "work_dir=run", "output=half", "dtype=bfloat16")
    network = load("export").network
    assert network.output.weight is network.embedding.weight and network.trained
    torch.testing.assert_close(network.state_dict(), load("run").network.state_dict(), atol=0, rtol=0)
    assert load("export").score(["a dog"]) == load("run").score(["a dog"])
    stored = safetensors.torch.load_file("half/model.safetensors")
    assert (stored["trained"].dtype, stored["blocks.0.linear.weight"].dtype) == (torch.bool, torch.bfloat16)
    assert load("half", dtype="bfloat16").score(["a dog"])[0].nats == pytest.approx(
        load("run").score(["a dog"])[0].nats, rel=0.05
    )
    assert "trust_code=True" in Path("export/README.md").read_text()


def test_ranks_sharding_and_micro_batches_do_not_change_what_ones_own_parts_learn(cli):
    """One pair of processes runs all the jobs."""
    keys = [*AWKWARD, "optim.optimizer=adamw"]
    jobs = [
        [*cli.small, *keys, "work_dir=two", "training.stop_at=3", "training.micro_batch_size=2"],
        ["work_dir=two", TRUST, "training.strategy=fsdp", "model.activation_checkpointing=true", "training.stop_at=6"],
        ["work_dir=two", TRUST, "training.strategy=ddp"],
    ]
    for strategy in ("ddp", "fsdp"):
        normalised = [*cli.small, f"model.architecture={OWN}:Normalised", f"training.strategy={strategy}"]
        jobs += [
            [*normalised, f"work_dir=whole-{strategy}"],
            [*normalised, f"work_dir={strategy}", "training.stop_at=3"],
        ]
        jobs += [[f"work_dir={strategy}", TRUST]]
    jobs += [[*cli.small, *AWKWARD, "work_dir=muon", "training.strategy=fsdp"]]
    Path("jobs.py").write_text(f"from jumpflow.cli import main\nfor job in {jobs!r}:\n    main(['train', *job])\n")
    cli.on_ranks(2, script="jobs.py")

    assert_same_run(cli.train("one", *keys), "two", 1e-4)
    assert_same_objective("one", "two", 1e-4)
    assert_same_run(cli.train("one-muon", *AWKWARD), "muon", 2e-3)
    for strategy in ("ddp", "fsdp"):
        assert_same_run(f"whole-{strategy}", strategy)
        assert saved(strategy)["ema"]["norm.num_batches_tracked"] == 8


@pytest.mark.parametrize("source", ["mask", "uniform"])
@pytest.mark.parametrize("network", ["Awkward", "FixedLength"])
def test_a_plain_forward_never_sees_padding(cli, network, source):
    run = load(cli.train("run", f"model.architecture={OWN}:{network}", f"flow.source_distribution={source}"))
    texts, prompts = ["a dog", "the cat sees a t", "one"], ["a<mask:2>", "the cat<mask:6>", "o"]
    together, apart = ([score.nats for score in run.score(texts, batch_size=size)] for size in (16, 1))
    assert together == pytest.approx(apart, rel=1e-5)
    assert run.sample(prompt=prompts, num_samples=1) == run.sample(prompt=prompts, num_samples=1, batch_size=1)


def test_guidance_under_a_head_that_is_not_linear_mixes_its_logits(cli):
    run = load(cli.train("run", f"model.architecture={OWN}:DeepHead", "optim.n_iters=30"))
    mask, (a,) = run.tokenizer.vocab_size, run.tokenizer.encode("a")
    given, null = run.log_posterior([[a, mask], [mask, mask]], 0.0)[:, 1]
    seen = []

    def asking(chain):
        seen.append((yield flow.Ask(chain.free, 0.0, greedy=True)))

    start = flow.Sequences(torch.tensor([[a, 0]]), torch.tensor([[False, True]]))
    flow.sample(run.network, run.path, asking, start, [np.random.default_rng(0)], guidance=4)
    assert seen[0].probability == pytest.approx([(4 * given - 3 * null).softmax(-1).max().item()], rel=1e-4)


def test_ones_own_network_is_fine_tuned_with_new_labels_and_distilled(cli):
    cli.train("base", *AWKWARD, "flow.options.pull=0.2")
    write_jsonl("a.jsonl", [{"text": "a dog", "kind": "xy"[i % 2]} for i in range(30)])
    keys = ["init_from=base", "optim.n_iters=4", TRUST]
    cli("train", *keys, "data.train=a.jsonl", "data.label_column=kind", "work_dir=tuned")
    assert load("tuned").labels == ("x", "y") and saved("tuned")["config"]["flow"]["options"] == {"pull": 0.2}
    cli("train", "experiment=distill", *keys, "work_dir=student")
    assert set(saved("student")["code"]) == {"model.architecture"} and not saved("student")["config"]["flow"]["options"]
    cli("train", "init_from=student", *keys[1:], "work_dir=again")
    assert saved("again")["config"]["flow"]["loss_function"] == "cross_entropy"


def test_a_sweep_runs_ones_own_loss_beside_a_built_in(cli):
    shutil.copy(OWN, "my.py")
    grid = {"loss": {"ours": [], "mine": ["flow.loss_function=my.py:doubled"]}}
    Path("grid.yaml").write_text(yaml.safe_dump({"version": 1, "base": cli.small, "grid": grid}))
    assert cli.spawn("sweep", "grid.yaml").out.count("finished") == 2
    mine, ours = (losses(folder)[0]["train/loss"] for folder in sorted(Path("runs/grid").iterdir()))
    assert mine == pytest.approx(2 * ours, rel=0.01)
    Path("my.py").write_text(OWN.read_text().replace("-2 *", "-3 *"))
    assert "flow.loss_function (the contents of its files)" in cli.error("sweep", "grid.yaml")


class ExactForFrequentFirst:
    """The exact denoiser of `JOINT`, in rows of pairs, where the token x shows with probability κ^w(x)."""

    predicts_posterior = False

    def __init__(self, w):
        self.w, self.head = w, nn.Linear(3, 3, bias=False, dtype=torch.float64)
        self.head.weight.data = torch.eye(3, dtype=torch.float64)

    def encode(self, tokens, t, at, free, present):
        hidden_share = 1 - t.double().clamp_max(1 - 1e-9)[:, None, None] ** self.w
        evidence = torch.where((tokens == 3)[..., None], hidden_share, torch.tensor(CLEAN).T[tokens])
        joint, pairs = torch.tensor(JOINT), evidence.unflatten(1, (-1, 2))
        return torch.stack([pairs[:, :, 1] @ joint.T, pairs[:, :, 0] @ joint], dim=2).flatten(0, 2)[at].log()


def test_the_example_path_has_the_entropy_as_its_bound_and_samples_the_data_law():
    """It shares no formula with the mixtures, so this holds the core's side of `Path`."""
    path = runpy.run_path(str(ROOT / "examples/path.py"))["FrequentFirst"](
        3, torch.tensor([99.0, 0, 9]), flow.Polynomial()
    )
    network = ExactForFrequentFirst(path.w.double())
    pairs = [pair for pair in np.ndindex(3, 3) for _ in range(round(JOINT[pair] * 40))]
    rows = flow.Sequences.of(torch.tensor(pairs).flatten().repeat(40, 10))
    bounds = flow.estimate_bounds(network, path, rows, draws=32, batch_size=256)
    assert bounds.elbo.mean().item() / 400 == pytest.approx(ENTROPY, abs=0.02) and math.isnan(bounds.flow_bound.sum())
    sampler = partial(flow.samplers.flow, kappas=path.schedule.grid(256))
    drawn = flow.sample(network, path, sampler, rows[range(20)], np.random.default_rng(0).spawn(20))
    assert_drawn_from(drawn.numpy().reshape(-1, 2), JOINT)


def test_a_paths_own_bound_is_reported_under_its_own_name(cli):
    Path("my.py").write_text((ROOT / "examples/path.py").read_text().replace('{"elbo"', '{"my_bound"'))
    cli.train("run", "flow.path=my.py:FrequentFirst")
    assert "my_bound" in cli("eval", "work_dir=run", TRUST).out
    result = json.loads(next(Path("run/evals").iterdir()).read_text())
    assert "elbo" not in result and result["my_bound"]["nats_per_token"] > 0
    cli("report", "run")
    assert "ELBO" not in Path("report.html").read_text()
    assert "needs elbo" in cli.error("train", *cli.small, "flow.path=my.py:FrequentFirst", "flow.loss_function=elbo")
    for key, reason in {
        "sampler=ancestral": "ancestral_step",
        "eta=1": "corrector_step",
        "sampler=spread": "mask",
    }.items():
        assert reason in cli.error("sample", "work_dir=run", TRUST, key)


def test_a_network_may_have_an_adapter_and_attribute_names_of_its_own(cli):
    own = f"model.architecture={ROOT}/tests/own_parts.py:Adapted"
    cli.train("base", own, "flow.source_distribution=uniform")
    cli("train", "init_from=base", own, "model.lora_rank=2", "work_dir=adapted", "optim.n_iters=2")
    assert all(name.startswith("adapter.") for name in saved("adapted")["model"])
    cli("export", "work_dir=adapted", "output=export")
    assert not Path("export/adapter_config.json").exists()
    for sampler, reason in (("spread", "needs the mask source"), ("autoregressive", "needs block_size")):
        assert reason in cli.error("sample", "work_dir=base", "trust_code=true", f"sampler={sampler}")
