"""Edit flows, through the commands."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_run, losses, played, write_jsonl

import jumpflow
from jumpflow.errors import UserError
from jumpflow.flow.sequences import TokenSequence
from jumpflow.sampling.watching import LiveView

EDIT = ["flow.path=edit", "data.tokenizer=bytes"]
FROM_SOURCE = [*EDIT, "data.train=pairs.csv", "data.source_column=typed", "data.label_column=kind"]
WORDS = ["cat", "bird", "", "dog"]


def write_pairs(folder=Path()):
    """The target is the source without its x. Some of either are empty."""
    rows = [(f"{word[:i]}x{word[i:]}", word) for word in WORDS for i in range(3)] + [("", "a")]
    lines = [f"{source},{target},{'ab'[i % 2]}\n" for i, (source, target) in enumerate(rows * 10)]
    (folder / "pairs.csv").write_text("typed,text,kind\n" + "".join(lines))


@pytest.fixture(scope="module")
def growing(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("growing")
    words = write_jsonl(
        folder / "words.jsonl", [{"text": text} for text in ["the cat", "a dog", "one bird sings"] * 30]
    )
    keys = [f"data.train={words}", "optim.n_iters=300", "data.prefix_rate=0.2", "data.span_rate=0.4"]
    return cli.train(folder / "run", *EDIT, *keys, "training.batch_size=16")


@pytest.fixture(scope="module")
def mending(cli, tmp_path_factory):
    write_pairs(folder := tmp_path_factory.mktemp("mending"))
    return cli.train(folder / "run", *FROM_SOURCE, f"data.train={folder}/pairs.csv", "optim.n_iters=200")


def commonest(run, **options):
    texts = [sample.text for sample in jumpflow.load(run).sample(num_samples=12, steps=48, **options)]
    return max(texts, key=texts.count)


def test_it_chooses_the_lengths_of_continuations_and_of_gaps(growing):
    assert commonest(growing, prompt="a d") == "a dog" and commonest(growing, prompt="the c") == "the cat"
    assert commonest(growing, prompt="th<mask:?>at") == "the cat"
    for sample in jumpflow.load(growing).sample(prompt="<mask:?>e <mask:?><mask:?> si<mask:?>"):
        gaps = re.fullmatch("(.*)e (.*) si(.*)", sample.text, re.DOTALL).groups()
        assert (
            len(sample.response) == len("".join(gaps)) and bytes(sample.tokens).decode(errors="replace") == sample.text
        )


def test_a_sample_does_not_depend_on_its_batch(growing):
    run = jumpflow.load(growing)
    options = {"prompt": ["a", "o<mask:?>gs", "the ca"], "num_samples": 2, "guidance": 1.5, "temperature": 0.8}
    assert run.sample(**options) == run.sample(**options, batch_size=1) != run.sample(**options, seed=1)


def test_a_sample_that_reaches_the_length_is_counted(cli, growing):
    output = cli("sample", f"work_dir={growing}", "length=4", "prompt=on", "num_samples=3", "output=a.jsonl")
    assert "3 of 3 sample(s) were cut off before they ended" in output.err
    assert "reached length" not in cli("sample", f"work_dir={growing}", "prompt=a do", "num_samples=1").err


def test_its_bound_counts_the_tokens_of_a_mask_model(cli, growing):
    data = jumpflow.load(growing).config.data.train
    mask = cli.train("mask", "data.tokenizer=bytes", f"data.train={data}", "data.rows=document")
    ours, theirs = (cli.evaluate(run)["elbo"] for run in (growing, mask))
    assert ours["tokens"] == theirs["tokens"] and 0 < ours["stderr"] < ours["nats_per_token"] < 1
    known, odd = jumpflow.load(growing).score(["the cat", "the cat sings"], draws=64)
    assert known.tokens == 8 and known.nats < odd.nats


def test_a_source_is_edited_and_has_no_bound(cli, mending):
    run = jumpflow.load(mending)
    samples = run.sample(prompt=["cxat", "xbird", "x", ""], label="a", num_samples=1, steps=64, temperature=0)
    assert [sample.response for sample in samples] == ["cat", "bird", "", "a"]
    assert run.sample(prompt="dxog", label="b", guidance=1.5)[0].text.startswith("dxog\n")
    assert losses(mending)[-1]["valid/edit_loss"] == losses(mending)[-1]["valid/nats_per_token"]
    output = cli("eval", f"work_dir={mending}", "output=result.json")
    assert "has no bound" in output.err and "elbo" not in json.loads(Path("result.json").read_text())


def test_it_resumes_exactly_and_exports(cli):
    write_pairs()
    cli.train("whole", *FROM_SOURCE, "model.architecture=dit")
    cli.train("parts", *FROM_SOURCE, "model.architecture=dit", "training.stop_at=3")
    cli("train", "work_dir=parts")
    assert_same_run("whole", "parts")
    assert_same_run(
        "whole", cli.train("micro", *FROM_SOURCE, "model.architecture=dit", "training.micro_batch_size=3"), 2e-3
    )
    cli("export", "work_dir=whole", "output=export")
    assert cli.sample("export", "prompt=cat", "label=a") == cli.sample("whole", "prompt=cat", "label=a")


def test_the_replay_and_the_live_view_show_the_edits(cli, mending):
    (sample,) = cli.sample(mending, "prompt=cxat", "label=a", "num_samples=1", "replay=replay.html")
    (film,) = json.loads(re.search(r'id="data">(.*?)</script>', Path("replay.html").read_text())[1])["films"]
    first, *_, last = map("".join, played(film))
    assert (first, last) == ("cxat\ncxat▏", f"cxat\n{sample['response']}▏")
    view = LiveView(jumpflow.load(mending)._model.layout)
    text = view._text(np.array(list(b"cxat")), TokenSequence(np.array(list(b"cats")), np.ones(4, bool)))
    assert [(text.plain[span.start : span.end], span.style) for span in text.spans] == [
        ("x", "red strike"),
        ("s", "green"),
    ]


def test_what_cannot_work_is_refused(cli, growing, mending, trained):
    write_pairs()
    Path("my.py").write_text("def loss(s): return -s.log_u_x")
    for keys, reason in [
        ([*EDIT, "flow.block_size=4"], "flow.block_size would have no effect"),
        ([*EDIT, "data.rows=packed"], "needs data.rows=document"),
        ([*EDIT, "data.train=pairs.csv", "model.time_conditioning=false"], "leave them out"),
        ([*EDIT, "flow.source_distribution=uniform"], "would have no effect"),
        ([*FROM_SOURCE, "flow.path=mixture"], "needs flow.path=edit"),
        ([*FROM_SOURCE, "flow.loss_function=elbo"], "needs elbo"),
        ([*FROM_SOURCE, "data.span_rate=0.1"], "the whole text is edited"),
        ([*FROM_SOURCE, "model.length=8"], "set data.max_length=6"),
        ([*FROM_SOURCE, "data.source_column=absent"], "data.source_column"),
    ]:
        assert reason in cli.error("train", *cli.small, *keys, "work_dir=run")
        assert not Path("run").exists()
    assert "only log_p_x" in cli.error("train", *cli.small, *FROM_SOURCE, "flow.loss_function=my.py:loss")
    bare = cli.train("bare", *EDIT, "data.train=pairs.csv", "data.prefix_rate=0", "data.span_rate=0")
    for run, options, reason in [
        (trained(), {"prompt": "a<mask:?>"}, "write <mask:N>"),
        (growing, {"prompt": "a<mask:2>"}, r"Write <mask:\?>"),
        (growing, {"prompt": "a" * 16}, "leaves nothing to draw"),
        (growing, {"sampler": "confidence"}, "needs the mask source"),
        (growing, {"stop_at_eos": False}, "cannot be turned off"),
        (mending, {"prompt": "a<mask:?>", "label": "a"}, "takes no gap"),
        (bare, {"prompt": "a"}, "takes no prompt"),
        (bare, {"prompt": "<mask:?>a"}, "no text after a gap"),
    ]:
        with pytest.raises(UserError, match=reason):
            jumpflow.load(run).sample(**options)
    with pytest.raises(UserError, match="whole texts only"):
        jumpflow.load(growing).score(["the"], whole=False)
    with pytest.raises(UserError, match="no posterior"):
        jumpflow.load(growing).log_posterior([[1]], 0.5)
