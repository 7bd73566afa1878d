"""The five examples of methods: their maths by enumeration, and their commands as a user gives them."""

import runpy
import shutil
from functools import partial
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import ENTROPY, JOINT, SOURCES, Exact, assert_drawn_from, sampler_law
from support import ROOT, assert_same_run, read_jsonl, saved
from torch import nn

import jumpflow
from jumpflow import flow

TRUST, MASKS = "trust_code=true", flow.MixturePath(SOURCES["mask"])
PAIRS = flow.Sequences.of(torch.tensor(list(product(range(3), repeat=2))))
NAMES = ("sedd", "self_conditioning", "trajectories", "planner", "coupling")
FILES = {name: ROOT / f"examples/{name}.py" for name in NAMES}
sedd, self_conditioning, trajectories, planner, coupling = (runpy.run_path(str(file)) for file in FILES.values())
LOOPING = f"model.architecture={FILES['self_conditioning']}:Looping"
KEYS = {
    "sedd": [f"flow.path={FILES['sedd']}:ScoreEntropy", "flow.loss_function=elbo"],
    "self_conditioning": [LOOPING, f"flow.loss_function={FILES['self_conditioning']}:SelfConditioning"],
    "trajectories": [LOOPING, f"flow.loss_function={FILES['trajectories']}:OnTrajectories"],
    "planner": [
        f"model.architecture={FILES['planner']}:WithPlanner",
        f"flow.loss_function={FILES['planner']}:Planning",
    ],
    "coupling": [
        f"flow.loss_function={FILES['coupling']}:OptimalTransport",
        *("flow.source_distribution=uniform", "model.predicts_posterior=true"),
    ],
}


def drawn(network, path, sampler, count=3000):
    start = flow.Sequences.of(torch.zeros(count, 2, dtype=torch.long))
    return flow.sample(network, path, sampler, start, np.random.default_rng(0).spawn(count)).numpy()


def mean_bound(network, path):
    nats = flow.estimate_bounds(network, path, PAIRS, draws=16, batch_size=256).elbo.mean(0)
    return float(nats @ torch.tensor(JOINT).flatten())


def batch_of(tokens, path):
    rng = np.random.default_rng(0)
    return flow.Batch(
        flow.Sequences.of(tokens), flow.stratified_levels(len(tokens), rng), rng.spawn(len(tokens)), path, 1
    )


class Scores(Exact):
    """The exact ratios, times a factor."""

    def __init__(self, factor):
        super().__init__("mask")
        self.factor = factor

    def encode(self, *inputs):
        return super().encode(*inputs).log_softmax(-1) + np.log(self.factor)


@pytest.mark.parametrize("factor", [1, 0.5, 2])
def test_sedds_bound_is_the_entropy_plus_the_cost_of_a_wrong_rate(factor):
    path = sedd["ScoreEntropy"](3, flow.Polynomial())
    excess = mean_bound(Scores(factor), path) - mean_bound(Exact("mask"), MASKS)
    assert excess == pytest.approx(2 * (factor - 1 - np.log(factor)), abs=1e-9)
    assert mean_bound(Exact("mask"), MASKS) == pytest.approx(ENTROPY, abs=0.1)


@pytest.mark.parametrize(("factor", "as_the_flow_at"), [(1, 0.25), (2, 0.5)])
def test_sedds_euler_step_jumps_at_the_sum_of_its_rates(factor, as_the_flow_at):
    pairs = drawn(
        Scores(factor), sedd["ScoreEntropy"](3, flow.Polynomial()), partial(sedd["euler"], kappas=[0, 0.25, 1])
    )
    assert_drawn_from(pairs, sampler_law("mask", "flow", [0, as_the_flow_at, 1]))


class ExactOnSecondThoughts(nn.Module):
    """It guesses blindly without a state. Its state is the exact logits of the call before."""

    def __init__(self):
        super().__init__()
        self.zero = nn.Parameter(torch.zeros(3))

    def forward(self, x_t, t, state=None):
        exact = Exact("mask").encode(x_t, t, torch.arange(x_t.numel()), x_t >= 0, None).view(*x_t.shape, 3)
        return {"logits": self.zero.expand_as(exact) if state is None else state, "state": exact}


def test_the_bound_of_a_network_with_state_is_that_of_the_sampler_that_makes_two_passes():
    network, kappas = ExactOnSecondThoughts(), [0, 0.3, 0.6, 1]
    assert mean_bound(network, MASKS) == pytest.approx(mean_bound(Exact("mask"), MASKS))
    pairs = drawn(network, MASKS, partial(self_conditioning["two_passes"], kappas=kappas))
    assert_drawn_from(pairs, sampler_law("mask", "flow", kappas))


def test_trajectories_reveal_true_tokens_where_the_model_is_most_confident():
    seen = []

    class SureOfTheEnd(nn.Module):
        def __init__(self):
            super().__init__()
            self.logits = nn.Parameter(torch.arange(8.0)[:, None] * torch.eye(3)[0])

        def forward(self, x_t, t):
            seen.append(x_t)
            return self.logits.expand(len(x_t), -1, -1)

    network, batch = SureOfTheEnd(), batch_of(torch.ones(16, 8, dtype=torch.long), MASKS)
    loss = trajectories["OnTrajectories"]()(network, batch)
    is_masked = torch.stack(seen) == 3
    assert is_masked[0].all() and (is_masked.int().diff(dim=0) <= 0).all() and (is_masked.int().diff(dim=2) <= 0).all()
    assert set(is_masked.sum(2).flatten().tolist()) == set(range(1, 9)) and set(
        torch.stack(seen).unique().tolist()
    ) == {1, 3}
    torch.testing.assert_close(loss.total, (is_masked * -network.logits.log_softmax(1)[:, 1]).sum())
    assert loss.count == is_masked.sum()


class Suspicious(Exact):
    """Its planner has the same logit for every token."""

    def __init__(self, logit):
        super().__init__("mask")
        self.heads = nn.ModuleDict(
            {"wrong": nn.Sequential(nn.Threshold(np.inf, logit), nn.AdaptiveMaxPool1d(1), nn.Flatten(0))}
        )


def test_the_planned_sampler_is_the_flow_if_no_token_is_wrong_and_redraws_all_that_are():
    sampler = partial(planner["planned"], kappas=[0, 0.5, 0.75, 1], strength=1)
    assert_drawn_from(drawn(Suspicious(-50.0), MASKS, sampler), sampler_law("mask", "flow", [0, 0.5, 0.75, 1]))
    # The second step masks again what the first has shown, and itself shows each token with probability 1/4. The last
    # draws one token given the other if just one was shown so.
    apart = np.outer(JOINT.sum(1), JOINT.sum(0))
    dependent = 2 * 0.25 * 0.75
    assert_drawn_from(drawn(Suspicious(50.0), MASKS, sampler), dependent * JOINT + (1 - dependent) * apart)


def test_the_coupling_has_the_least_hamming_distance_of_all_pairings():
    path, x_1 = (
        flow.MixturePath(SOURCES["uniform"]),
        torch.randint(3, (6, 5), generator=torch.Generator().manual_seed(0)),
    )
    x_0 = np.stack([path.start(rng, 5) for rng in batch_of(x_1, path).rngs])
    paired = np.stack(coupling["OptimalTransport"]().before_split(batch_of(x_1, path)))
    assert sorted(paired.tolist()) == sorted(x_0.tolist())
    assert (paired != x_1.numpy()).sum() == min(
        (x_0[list(order)] != x_1.numpy()).sum() for order in permutations(range(6))
    )


def test_a_method_trains_alike_on_any_ranks_and_micro_batches(cli):
    """One pair of processes runs all the jobs."""
    keys = {name: [*own, "optim.n_iters=4", "optim.optimizer=adamw"] for name, own in KEYS.items()}
    keys["self_conditioning"].append("training.strategy=fsdp")
    jobs = [[*cli.small, *own, "training.micro_batch_size=3", f"work_dir=split-{name}"] for name, own in keys.items()]
    Path("jobs.py").write_text(f"from jumpflow.cli import main\nfor job in {jobs!r}:\n    main(['train', *job])\n")
    cli.on_ranks(2, script="jobs.py")
    for name, own in keys.items():
        assert_same_run(cli.train(name, *own), f"split-{name}", tolerance=2e-4)


def test_a_run_with_state_says_what_its_bound_is_for(cli):
    log = (cli.train("run", *KEYS["self_conditioning"]) / "train.log").read_text()
    assert "(ELBO of the network in two passes)" in log
    assert cli.evaluate("run", TRUST)["elbo"]["network"] == "in two passes"
    assert jumpflow.load("run", trust_code=True).score(["the cat"])[0].network == "in two passes"
    cli("report", "run")
    assert "ELBO of the network in two passes" in Path("report.html").read_text()
    for keys in ([], ["regex=[a-z ]+", "particles=2"], ["prompt=the", "temperature=0.5"]):
        samples = cli.sample("run", TRUST, "steps=40", "num_samples=2", *keys)
        assert all(sample["calls"] >= 40 for sample in samples)
    assert "needs a network without named inputs" in cli.error("sample", "work_dir=run", TRUST, "approximate_cache=4")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([LOOPING], "needs an objective that gives it one"),
        (KEYS["self_conditioning"][1:], "needs a network that takes an input named state"),
        ([*KEYS["self_conditioning"], "flow.block_size=4"], "needs a network without named inputs"),
        (KEYS["coupling"][:2], "needs predicts_posterior"),
    ],
)
def test_parts_that_do_not_fit_are_rejected_up_front(cli, keys, message):
    assert message in cli.error("train", *cli.small, "work_dir=run", *keys) and not Path("run").exists()


def test_a_planner_is_added_to_a_trained_run_which_stays_as_it_was(cli, trained):
    shutil.copy(FILES["planner"], "sampler.py")
    keys = [f"init_from={trained()}", *KEYS["planner"], "optim.n_iters=20", "training.batch_size=8", "work_dir=run"]
    said = cli("train", *keys, "training.sampling.sampler=sampler.py:planned", "training.num_samples=2").err
    assert "these new ones: heads.wrong.0.weight, heads.wrong.0.bias, heads.wrong.2.weight" in said
    assert all(name.startswith("heads.") for name in saved("run")["model"])
    before, after = jumpflow.load(trained()), jumpflow.load("run", trust_code=True)
    assert before.score(["the cat"]) == after.score(["the cat"])
    assert after.sample(sampler=f"{FILES['planner']}:planned", steps=8, num_samples=1, regex="[a-z ]+")[0].calls == 8
    assert read_jsonl("run/samples/step_000020.jsonl")[0]["calls"] == 32

    Path("sampler.py").unlink()
    assert "training.sampling.sampler=sampler.py:planned" in cli.error("train", "work_dir=run", "optim.n_iters=22")
    cli("train", "work_dir=run", "optim.n_iters=22", TRUST)
    assert read_jsonl("run/samples/step_000022.jsonl")[0]["calls"] == 32
    dropping = cli.error("train", "init_from=run", "model.architecture=transformer", "work_dir=plain", TRUST)
    assert "would drop 4 of the stored tensors of init_from, such as heads.wrong.0.weight" in dropping


def test_an_input_that_nothing_gives_is_named_beside_every_number(cli):
    Path("net.py").write_text(
        "from jumpflow.model import Transformer\n"
        "class Net(Transformer):\n    def with_inputs(self, h, guess=None):\n        return h\n"
    )
    cli.train("run", "model.architecture=net.py:Net")
    assert "ELBO of the network without guess" in cli("eval", "work_dir=run", TRUST).out
    assert "takes guess, which sampler=flow never gave it" in cli("sample", "work_dir=run", TRUST).err


def test_a_head_that_is_not_trained_is_named_and_a_sampler_can_ask_for_it(cli, trained):
    Path("net.py").write_text(FILES["planner"].read_text().replace("self.requires_grad_(False)", "pass"))
    said = cli("train", *cli.small, "model.architecture=net.py:WithPlanner", "work_dir=run").err
    assert "has not trained these weights: heads.wrong.0.weight" in said
    sampler = flow.needs("wrong")(lambda chain: flow.samplers.random_order(chain))
    assert jumpflow.load("run", trust_code=True).sample(sampler=sampler, num_samples=1)[0].calls == 16
    with pytest.raises(jumpflow.UserError, match="needs wrong"):
        jumpflow.load(trained()).sample(sampler=sampler)


def test_code_that_fails_in_the_first_step_can_be_fixed_in_the_same_folder(cli, trained):
    keys = [f"init_from={trained()}", KEYS["planner"][0], "flow.loss_function=my.py:Planning", "optim.n_iters=2"]
    keys += ["training.batch_size=4", "training.num_samples=0", "training.eval_tokens=64"]
    Path("my.py").write_text(FILES["planner"].read_text().replace('filled, "wrong"', 'filled, "rong"'))
    assert "no output named rong" in cli.error("train", *keys, "work_dir=run")
    shutil.copy(FILES["planner"], "my.py")
    for folder in ("run", "right"):
        cli("train", *keys, f"work_dir={folder}")
    assert_same_run("run", "right")
