"""Sampling from trained runs: prompts, options, outputs, and watching."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import KEYS, ROOT, played, read_jsonl, write_jsonl

import jumpflow
from jumpflow import UserError
from jumpflow.training.plan import make_plan

SOURCES = ["mask", "uniform", "unigram"]
HOSTILE = "</script><b>\x1b[31m[red]\u202e"


def tokens(run, **options):
    return [sample.tokens for sample in run.sample(**options)]


@pytest.mark.parametrize("options", [{}, {"eta": 5.0}, {"sampler": "ancestral"}], ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_given_tokens_never_move_in_a_mixed_batch(trained, source, options):
    prompts = ["the cat", "<mask:5> moon.", "a<mask:3>b<mask:1><mask:1>c", ""]
    patterns = [b"the cat.{25}", b".{5} moon\\.", b"a...b..c", b".{32}"]
    samples = tokens(jumpflow.load(trained(source)), prompt=prompts, num_samples=2, **options)
    for number, sample in enumerate(samples):
        assert max(sample) <= 256
        assert re.fullmatch(patterns[number // 2], bytes(i % 256 for i in sample), re.DOTALL)


@pytest.mark.parametrize(
    "prompt", ["Hello, world", 'it\'s "x"', "李明", "a=b & [c]", "${x}", "007", "null", "???", "a\nb", " -m ", "\\n"]
)
def test_a_prompt_arrives_as_typed(cli, trained, prompt):
    (sample,) = cli.sample(trained(), f"prompt={prompt}", "num_samples=1", "steps=1")
    assert sample["text"].startswith(prompt) and sample["prompt"] == prompt


def test_prompt_files_are_lines_or_tables(cli, trained):
    Path("é 1.txt").write_bytes("\ufeffa dog\r\n\r\n007 <mask:2>\r\n".encode())
    Path("p.csv").write_text("n;Prompt\n1;a dog\n2;007 <mask:2>\n")
    write_jsonl("p.jsonl", [{"prompt": "a dog"}, {"prompt": "007 <mask:2>"}])
    results = [
        cli.sample(trained(), f"prompt_file={name}", "num_samples=2") for name in ("é 1.txt", "p.csv", "p.jsonl")
    ]
    assert results[0] == results[1] == results[2]
    assert "would be overwritten" in cli.error(
        "sample", f"work_dir={trained()}", "prompt_file=p.jsonl", "output=p.jsonl"
    )
    assert [sample["text"][:3] for sample in results[0]] == ["a d", "a d", "007", "007"]


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("mask", {"prompt": "x" * 32}, "needs 33 tokens"),
        ("mask", {"prompt": "<mask:999999999>"}, "the length is 32"),
        ("mask", {"prompt": "<mask:0>"}, "is no gap"),
        ("mask", {"sampler": "ancestral", "eta": 1.0}, "no use for eta"),
        ("mask", {"sampler": "random_order", "steps": 4}, "no use for steps"),
        ("mask", {"sampler": "entropy_bounded", "greedy_last": True}, "no use for greedy_last"),
        ("mask", {"gamma": 1.0}, "no use for gamma"),
        ("mask", {"scheduler_type": "cosine", "exponent": 2}, "no effect"),
        ("mask", {"sampler": "euler"}, "Choose ancestral"),
        ("mask", {"guidance": 2}, "a prompt or a label"),
        ("mask", {"label": "x"}, "without labels"),
        ("mask", {"temprature": 2}, "Did you mean temperature"),
        ("mask", {"top_p": 0}, "above 0"),
        ("uniform", {"sampler": "confidence"}, "needs the mask source"),
    ],
)
def test_what_cannot_work_is_refused(trained, source, options, expected):
    with pytest.raises(UserError, match=expected):
        jumpflow.load(trained(source)).sample(**options)


def test_without_masks_guidance_needs_a_model_that_has_met_given_tokens(trained, cli):
    assert jumpflow.load(trained("uniform")).sample(guidance=2, prompt="a", steps=2)[0].text.startswith("a")
    plain = cli.train("run", "flow.source_distribution=uniform", "data.prefix_rate=0", "data.span_rate=0")
    with pytest.raises(UserError, match="condition_dropout"):
        jumpflow.load(plain).sample(guidance=2, prompt="a")


def test_every_option_reaches_the_sampler(trained):
    run = jumpflow.load(trained())
    options = [
        *({}, {"seed": 1}, {"steps": 3}, {"eta": 3}, {"temperature": 3}, {"top_k": 2}, {"top_p": 0.5}, {"guidance": 9}),
        *(
            {"scheduler_type": "cosine"},
            {"exponent": 3},
            {"steps": 3, "greedy_last": True},
            {"sampler": "random_order"},
        ),
        *({"sampler": "confidence"}, {"sampler": "entropy_bounded"}, {"sampler": "entropy_bounded", "gamma": 9}),
    ]
    assert len({str(tokens(run, prompt="a ", **option)) for option in options}) == len(options)


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_a_seed_fixes_each_sample_whatever_the_batch(trained, source):
    run, prompts = jumpflow.load(trained(source)), ["the", "a <mask:4> b", "one"]
    expected = tokens(run, prompt=prompts, num_samples=3, length=50, batch_size=1)
    assert tokens(run, prompt=prompts, num_samples=3, length=50, batch_size=7) == expected
    assert tokens(run, prompt="the", num_samples=2, length=50) == expected[:2]


def test_ranks_split_a_job_and_write_the_same_samples(cli, trained):
    keys = ["num_samples=7", "batch_size=3"]
    output = cli.on_ranks(2, "sample", f"work_dir={trained()}", *keys, "output=ranks.jsonl")
    assert read_jsonl("ranks.jsonl") == cli.sample(trained(), *keys)
    assert len(re.findall(r"network calls.*tokens/s", output.err)) == 1


def test_a_sliding_window_goes_past_the_length(trained):
    run = jumpflow.load(trained())
    seen = []
    run.network.embedding.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].clone()))
    (sample,) = tokens(run, prompt="x" * 40 + "<mask:50>!", length=100, num_samples=1, steps=1)
    assert len(sample) == 91 and max(sample) <= 256 and bytes(sample[:40] + sample[-1:]) == b"x" * 40 + b"!"
    assert [row.shape for row in seen] == [(1, 32)] * 4
    assert seen[1][0].tolist() == sample[32:48] + [257] * 16


def test_no_eos_lands_in_a_gap_however_likely_it_is(cli):
    run = jumpflow.load(cli.train("run", "data.rows=document", "data.split_by=line"), device="cpu")
    run.network.head.bias = torch.nn.Parameter(99 * torch.eye(run.tokenizer.vocab_size)[run.tokenizer.eos])
    for sampler in ("flow", "confidence", "random_order"):
        filled, ended = run.sample(prompt=["a<mask:2>cat<mask:3>", "the"], num_samples=1, sampler=sampler, top_k=1)
        assert re.fullmatch("a..cat...", filled.text, re.DOTALL) and run.tokenizer.eos not in filled.tokens
        assert (ended.text, ended.response) == ("the", "")


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_guidance_steers_towards_a_label(cli, source):
    """Label x has the letter a 70% of the time, and label y 30%."""
    rows = [{"text": "ab"[(i % 10 < 7) != (label == "x")], "kind": label} for i in range(200) for label in "xy"]
    keys = ["data.label_column=kind", "data.condition_dropout=0.3", "model.length=2", "training.batch_size=64"]
    cli.train(
        "run",
        f"data.train={write_jsonl('a.jsonl', rows)}",
        f"flow.source_distribution={source}",
        *keys,
        "optim.n_iters=120",
    )
    run = jumpflow.load("run")
    shares = [
        sum(s.text == "a" for s in run.sample(label="x", guidance=w, num_samples=400, batch_size=400)) / 400
        for w in (0, 1, 4)
    ]
    assert shares == pytest.approx([0.5, 0.7, 0.96], abs=0.1)


def test_no_control_sequence_reaches_the_terminal(trained):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        ROOT / "sample.py",
        f"work_dir={trained()}",
        f"prompt={HOSTILE}",
        "live=true",
        "length=40",
    ]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    )
    os.close(theirs)
    screen = b""
    try:
        while chunk := os.read(ours, 65536):
            screen += chunk
    except OSError:  # Linux's way of saying that the other end has closed
        pass
    os.close(ours)
    assert process.wait() == 0
    assert "▒".encode() in screen and b"</script><b>\\x1b[31m[red]\\u202e" in screen
    assert b"\x1b[31m" not in screen and "\u202e".encode() not in screen


def test_the_replay_holds_every_change_and_its_text_stays_text(cli, trained):
    (sample,) = cli.sample(trained(), f"prompt={HOSTILE}", "length=40", "num_samples=1", "replay=out/replay.html")
    page = Path("out/replay.html").read_text()
    assert page.count("</script>") == 2 and "<b>" not in page and "http" not in page
    (film,) = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["films"]
    start, *_, end = played(film)
    assert [start[i] for i in range(25, 40)] == ["▒"] * 15
    assert "".join(end[i] for i in range(25, 40)) == sample["text"][-15:]


def test_a_key_is_not_taken_as_an_option(cli, trained):
    assert "Write eta=VALUE" in cli.error("sample", f"work_dir={trained()}", "options.eta=1")


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.npy.gz"])
def test_text_is_not_written_as_json_under_the_name_of_another_format(cli, trained, name):
    assert "Text is written as .jsonl" in cli.error("sample", f"work_dir={trained()}", f"output={name}")
    assert not Path(name).exists()


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({}, (0, 0)),
        ({"flow.source_distribution": "uniform"}, (0.1, 0.1)),
        ({"flow.path": "metric"}, (0.1, 0.1)),
        ({"flow.source_distribution": "hybrid", "flow.block_size": 4}, (0.1, 0)),
        ({"flow.source_distribution": "uniform", "data.span_rate": 0.5}, (0, 0.5)),
    ],
)
def test_without_masks_a_model_meets_given_text_by_default(corpus, keys, rates):
    """Otherwise it takes a prompt for noise. test_every_structure.py trains a model to show that."""
    data = make_plan(KEYS | {"data.train": str(corpus)} | keys, None).blueprint.config.data
    assert (data.prefix_rate, data.span_rate) == rates


@pytest.mark.parametrize("key", ["data.prefix_rate=0", "model.architecture=dit", "model.time_conditioning=false"])
def test_a_model_that_met_no_given_text_warns_of_a_prompt(cli, key):
    cli.train("run", "flow.source_distribution=uniform", key, "optim.n_iters=1", "training.eval_freq=0")
    assert "follows it only loosely" in cli("sample", "work_dir=run", "prompt=the", "steps=2").err
