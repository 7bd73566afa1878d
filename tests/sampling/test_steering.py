"""Bans, and particles that follow a reward."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import JOINT, SOURCES, Exact, sampler_law
from support import run_to_the_end, write_jsonl
from test_regex import word_pieces

import jumpflow
from jumpflow import flow
from jumpflow.errors import UserError
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.sequences import TokenSequence
from jumpflow.flow.steering.particles import ParticleGroup
from jumpflow.tokens.bans import banned_ids

REWARD = np.array([[0, 2, 1], [3, 0, 0], [1, 4, 0.5]])
KINDS = {
    "mask": [],
    "hybrid": ["flow.source_distribution=hybrid"],
    "edit": ["flow.path=edit", "data.split_by=line", "model.length=32"],
    "blocks": ["flow.block_size=4", "flow.ar_weight=1", "data.prefix_rate=0.3"],
}
CASES = [
    ("mask", {}),
    ("mask", {"sampler": "confidence", "prompt": ["a<mask:5>og", "the cat<mask:3>"], "guidance": 2}),
    ("mask", {"length": 30, "steps": 4, "stop_at_eos": True}),
    ("mask", {"regex": "[a-z ]{4,}", "sampler": "random_order"}),
    ("hybrid", {"corrections": 2, "steps": 6}),
    ("edit", {"steps": 8}),
    ("blocks", {"prompt": ["the", "one bird"], "guidance": 2, "stop_at_eos": True}),
    ("blocks", {"sampler": "speculative", "prompt": ["the", "one bird"], "length": 24}),
    ("blocks", {"sampler": "autoregressive", "regex": "[a-z ]{4,}"}),
]


@pytest.fixture(scope="module")
def runs(cli, tmp_path_factory):
    keys, folder = ["optim.n_iters=30", "training.eval_freq=0"], tmp_path_factory.mktemp("runs")
    return {kind: jumpflow.load(cli.train(folder / kind, *keys, *own)) for kind, own in KINDS.items()}


def count_of_e(responses):
    return [response.count("e") for response in responses]


@pytest.mark.parametrize(("kind", "keys"), CASES, ids=str)
def test_a_banned_token_is_never_drawn(runs, kind, keys):
    run = runs[kind]

    def drawn(**more):
        return set("".join(sample.response for sample in run.sample(num_samples=8, **keys, **more)))

    assert drawn() >= {"e", " "} and not drawn(ban=["e", *run.tokenizer.encode(" ")]) & {"e", " "}


def test_reserved_tokens_are_banned_unless_the_list_is_empty():
    tokenizer = word_pieces()
    assert [banned_ids(entries, tokenizer) for entries in (None, [], ["a", 5])] == [(8,), (), (2, 5, 8)]
    assert banned_ids(["[UNK]", "##b"], tokenizer) == (1, 3, 8)


def test_the_command_takes_texts_ids_and_an_empty_list(cli, trained):
    plain = cli.sample(trained())
    assert cli.sample(trained(), "ban=[]") == plain != cli.sample(trained(), "ban=[e,32]")
    assert cli.sample(trained(), "ban=[e,32]") == cli.sample(trained(), "ban=[101,' ']")
    assert "'a' (97), 'b' (98)" in cli.error("sample", f"work_dir={trained()}", "ban=[ab]")
    assert "from 0 to 256" in cli.error("sample", f"work_dir={trained()}", "ban=[257]")


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_particles_tend_to_the_tilted_law(source):
    """The estimates on the way are sharp enough for every population to be resampled."""
    rows, kappas, rng = 3000, np.linspace(0, 1, 5), np.random.default_rng(0)
    sampler = flow.samplers.random_order if source == "mask" else partial(flow.samplers.flow, kappas=kappas)
    law = JOINT if source == "mask" else sampler_law(source, "flow", kappas)

    def estimate(requests, completions):
        return np.array([0.8 * REWARD[tuple(each.tokens)] for each in completions])

    engine, start = Engine(Exact(source), flow.MixturePath(SOURCES[source])), TokenSequence.join(([0, 0], True))
    requests = [Request(start, sampler, own, can_fork=True) for own in rng.spawn(rows)]
    group, first = ParticleGroup(requests, rng, 2, estimate), set(requests)
    pairs = run_to_the_end(engine, requests, lambda: group.after_step(engine))
    group.reweigh(REWARD[tuple(pairs.T)])

    found, forks = (
        np.bincount(pairs[:, 0] * 3 + pairs[:, 1], np.exp(group.log_weights), 9) / rows,
        set(requests) - first,
    )
    target = (law * np.exp(REWARD)).ravel()
    assert len(forks) > rows / 4 and found.sum() == pytest.approx(target.sum(), rel=0.15)
    assert abs(found / found.sum() - target / target.sum()).sum() / 2 < 0.07


@pytest.mark.parametrize(("kind", "keys"), CASES, ids=str)
def test_a_reward_steers_whatever_the_batch(runs, kind, keys):
    run, steered = runs[kind], {"reward": count_of_e, "reward_weight": 3, "particles": 6, "num_samples": 3}
    samples = run.sample(batch_size=100, **keys, **steered)
    alone = run.sample(batch_size=1, **keys, **steered)
    assert [(each.text, each.calls) for each in samples] == [(each.text, each.calls) for each in alone]
    assert [sample.reward for sample in samples] == count_of_e(sample.response for sample in samples)
    assert all(1 <= sample.effective_size <= 6 for sample in samples)
    assert all(re.fullmatch(keys.get("regex", "(?s).*"), sample.response) for sample in samples)
    plain = count_of_e(sample.response for sample in run.sample(num_samples=16, **keys))
    assert np.mean([sample.reward for sample in samples]) > np.mean(plain)


def test_a_copy_goes_on_from_its_parents_blocks(cli):
    """Each text repeats its first letter, which a stale cache would not."""
    write_jsonl("a.jsonl", [{"text": letter * 8} for letter in "abcde"] * 20)
    keys = ["data.train=a.jsonl", "data.rows=document", "model.length=8", "flow.block_size=2", "flow.ar_weight=1"]
    run = jumpflow.load(cli.train("run", *keys, "optim.n_iters=100", "training.eval_freq=0"))
    for sampler in ("random_order", "speculative"):
        seen = []

        def starts_with_e(texts, seen=seen):
            seen[:] = texts
            return [text[:1] == "e" for text in texts]

        run.sample(sampler=sampler, reward=starts_with_e, reward_weight=9, particles=32, num_samples=1, resamplings=1)
        assert seen.count("e" * 8) > 26


def test_the_command_reports_the_effective_size_and_warns_of_a_collapse(cli, trained):
    Path("my.py").write_text("def vowels(responses):\n    return [sum(map(r.count, 'aeiou')) for r in responses]\n")
    keys = ["sample", f"work_dir={trained()}", "reward=my.py:vowels", "steps=8"]
    gentle, harsh = (cli(*keys, f"reward_weight={weight}").err for weight in (0.01, 100))
    assert "effective sample size fell to 8.0" in gentle and "collapsed" not in gentle and "collapsed" in harsh


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"reward": lambda texts: [1 / 0]}, "raised ZeroDivisionError"),
        ({"reward": lambda texts: [np.nan] * len(texts)}, "gave NaN"),
        ({"reward": lambda texts: [1]}, "1 numbers for"),
        ({"reward": lambda texts: {"a": 1}}, "gave a dict"),
        ({"reward": "exact_match"}, "FILE.py:NAME"),
        ({"reward": count_of_e, "particles": 1}, "2 or more"),
        ({"reward_weight": 2}, "no effect"),
        ({"particles": 2}, "a reward or a regex"),
    ],
)
def test_bad_steering_is_refused(runs, keys, reason):
    with pytest.raises(UserError, match=reason):
        runs["mask"].sample(**keys)


def test_a_huge_reward_and_a_ban_of_all_text_get_one_line(cli, trained):
    Path("r.py").write_text("def r(texts): return [10**30] * len(texts)")
    assert "over 63 bits" in cli.error("sample", f"work_dir={trained()}", "reward=r.py:r")
    everything = f"ban={list(range(256))}".replace(" ", "")
    assert "only the EOS" in cli.error("sample", f"work_dir={trained()}", everything, "prompt=<mask:3>")


def test_a_reward_computes_in_its_own_precision(trained):
    def reward(texts):
        types.add((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
        return [0] * len(texts)

    types = set()
    jumpflow.load(trained(), dtype="bfloat16").sample(reward=reward, particles=2, num_samples=1, length=4)
    assert types == {torch.float32}
