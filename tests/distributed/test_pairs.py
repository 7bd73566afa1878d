"""Every pair of features works, from training to samples and scores, or is refused up front with its reason.

These are the pairs with kinds of rows, prompts, lengths and ranks. test_combinations.py has those between methods.
"""

import json
import math
import random
from itertools import combinations, product
from pathlib import Path

import pytest
from support import assert_same_run, read_jsonl, write_causal_lm, write_jsonl, write_masked_lm

FEATURES = {
    "source": ["mask", "uniform", "unigram", "hybrid", "metric"],
    "network": ["transformer", "dit", "encoder"],
    "blocks": [None, 1, 4],
    "rows": ["packed", "wrapped", "labels", "responses"],
    "sampler": ["flow", "ancestral", "spread", "random_order", "confidence", "entropy_bounded"],
    "prompt": ["none", "prefix", "gaps", "uneven"],  # uneven prompts make a padded batch
    "guidance": [1, 2],
    "length": [12, 30],  # a row has 16
    "ranks": [1, 2],
}
PROMPTS = {"prefix": ["the"], "gaps": ["a<mask:5>og"], "uneven": ["a d<mask:2>", "the cat<mask:4>", "o"]}
REFUSALS = {
    "sizes, source and tokenizer": lambda c: c["network"] == "encoder" and c["source"] != "mask",
    "a network that can hide": lambda c: c["network"] == "encoder" and c["blocks"],
    "takes no labels": lambda c: c["network"] == "encoder" and c["rows"] == "labels",
    "needs the mask source": lambda c: c["source"] != "mask" and c["sampler"] not in ("flow", "ancestral"),
    "needs ancestral_step": lambda c: c["source"] == "metric" and c["sampler"] == "ancestral",
    "text in a later block": lambda c: c["blocks"] and c["prompt"] == "gaps",
    "trained on whole documents": lambda c: c["rows"] in ("labels", "responses") and c["length"] > 16,
    "trained to respond": lambda c: c["rows"] == "responses" and c["prompt"] == "none",
    "a prompt or a label": lambda c: c["guidance"] != 1 and c["prompt"] == "none" and c["rows"] != "labels",
}


def seeded_cases():
    """Cases that cover every pair that can work, chosen greedily; and one for each reason to refuse."""
    cases = [dict(zip(FEATURES, values, strict=True)) for values in product(*FEATURES.values())]
    random.Random(0).shuffle(cases)
    reasons = [[reason for reason, holds in REFUSALS.items() if holds(case)] for case in cases]
    refused = {own[0]: case for case, own in zip(cases, reasons, strict=True) if len(own) == 1}
    working = [(set(combinations(c.items(), 2)), c) for c, own in zip(cases, reasons, strict=True) if not own]
    wanted, chosen = set().union(*(pairs for pairs, _ in working)), []
    while wanted:
        pairs, case = max(working, key=lambda entry: len(entry[0] & wanted))
        wanted -= pairs
        chosen.append(case)
    return chosen, refused


WORKING, REFUSED = seeded_cases()


def name(case):
    return "-".join(map(str, case.values()))


@pytest.fixture
def commands(cli, corpus):
    """A case's three commands, which write into a folder."""
    lines = corpus.read_text().splitlines()[:60]
    write_jsonl("a.jsonl", [{"text": line[6:15], "start": line[:6], "kind": line[0]} for line in lines])
    write_masked_lm("lm")
    for kind, prompts in PROMPTS.items():
        Path(f"{kind}.txt").write_text("\n".join(prompts))

    def of(case, folder):
        column = {"labels": "data.label_column=kind", "responses": "data.prompt_column=start"}.get(case["rows"])
        train = [*cli.small, f"model.architecture={case['network']}", "data.tokenizer=bytes"]
        if case["network"] == "encoder":
            train = ["init_from=lm", "model.length=16", "training.batch_size=8", "training.device=cpu"]
        train += ["data.train=a.jsonl", column or f"data.rows={case['rows']}", "data.prefix_rate=0.3"]
        key = "path" if case["source"] == "metric" else "source_distribution"
        train += [f"flow.{key}={case['source']}", f"flow.block_size={case['blocks'] or 'null'}"]
        train += ["optim.n_iters=3", "optim.optimizer=adamw", "training.eval_freq=0"]
        sample = [f"{key}={case[key]}" for key in ("sampler", "guidance", "length")] + ["num_samples=2"]
        sample += [f"prompt_file={case['prompt']}.txt"] * (case["prompt"] != "none")
        sample += ["label=a"] * (case["rows"] == "labels")
        return [
            ["train", f"work_dir={folder}", *train],
            ["sample", f"work_dir={folder}", *sample, f"output={folder}/out.jsonl"],
            ["eval", f"work_dir={folder}", "draws=2", "max_tokens=32", f"output={folder}/out.json"],
        ]

    return of


def bound(folder):
    first, *_ = json.loads(Path(folder, "out.json").read_text()).values()
    return first["nats_per_token"]


@pytest.mark.parametrize("case", WORKING, ids=name)
def test_features_work_together(cli, commands, case):
    for command in commands(case, "run"):
        cli(*command)
    samples, prompts = read_jsonl("run/out.jsonl"), PROMPTS.get(case["prompt"], [""])
    assert len(samples) == 2 * len(prompts) and 0 < bound("run") < 10 * math.log(264)
    for number, sample in enumerate(samples):
        start, _, end = prompts[number // 2].replace(">", "<").partition("<")
        assert sample["text"].startswith(start) and sample["text"].endswith(end.partition("<")[2])
        assert len(sample["tokens"]) <= case["length"]
        if case["rows"] in ("packed", "wrapped") and not end:
            assert len(sample["tokens"]) == case["length"]


def test_two_ranks_give_the_results_of_one(cli, commands):
    """One pair of processes runs all the cases, with DDP and FSDP in turn."""
    cases, jobs = [case for case in WORKING if case["ranks"] == 2], []
    for number, case in enumerate(cases):
        train, *others = commands(case, f"two{number}")
        jobs += [[*train, f"training.strategy={['ddp', 'fsdp'][number % 2]}"], *others]
    Path("jobs.py").write_text(f"from jumpflow.cli import main\nfor job in {jobs!r}:\n    main(job)\n")
    cli.on_ranks(2, script="jobs.py")
    for number, case in enumerate(cases):
        train, *others = commands(case, f"one{number}")
        cli(*train)
        if case["network"] != "encoder":  # its dropout differs between ranks
            assert_same_run(f"one{number}", f"two{number}", 1e-4)
        for command in others:
            cli(*command, f"work_dir=two{number}")
        assert read_jsonl(f"one{number}/out.jsonl") == read_jsonl(f"two{number}/out.jsonl")
        assert bound(f"one{number}") == pytest.approx(bound(f"two{number}"))


def test_two_ranks_give_the_results_of_one_with_edits_and_causal_models(cli, commands):
    write_causal_lm("causal", "llama")
    own, both = [*cli.small, "data.tokenizer=bytes"], ["flow.block_size=4", "flow.ar_weight=1"]
    pretrained = ["init_from=causal", "model.length=32", "training.precision=float32", "training.batch_size=4"]
    runs = [
        ([*own, "flow.path=edit"], []),
        ([*own, "flow.path=edit", "data.source_column=start", "model.length=24", "training.strategy=fsdp"], []),
        ([*own, *both, "training.strategy=fsdp"], ["sampler=speculative"]),
        ([*pretrained, *both, "training.strategy=fsdp"], ["sampler=speculative"]),
        ([*pretrained, "experiment=draft", "flow.options.reply_length=4"], ["sampler=speculative"]),
    ]

    def jobs(name):
        for number, (keys, options) in enumerate(runs):
            folder, common = f"{name}{number}", ["data.train=a.jsonl", "optim.optimizer=adamw", "optim.n_iters=2"]
            yield ["train", f"work_dir={folder}", *keys, *common, "training.eval_tokens=32", "training.num_samples=0"]
            yield ["sample", f"work_dir=two{number}", *options, "prompt=a", "length=8", f"output={folder}/out.jsonl"]

    Path("jobs.py").write_text(f"from jumpflow.cli import main\nfor job in {list(jobs('two'))!r}:\n    main(job)\n")
    cli.on_ranks(2, script="jobs.py")
    for job in jobs("one"):
        cli(*job)
    for number in range(len(runs)):
        assert_same_run(f"one{number}", f"two{number}", 2e-4)
        assert read_jsonl(f"one{number}/out.jsonl") == read_jsonl(f"two{number}/out.jsonl")


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_cannot_work_is_refused_with_its_reason(cli, commands, reason):
    train, sample, _ = commands(REFUSED[reason], "run")
    with pytest.raises(SystemExit, match=reason):
        cli(*train)
        cli(*sample)
    assert not Path("run/out.jsonl").exists()
