"""Figures do not flatter, and samples are what was asked for."""

import math
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import losses, read_jsonl, saved, write_jsonl
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import nn

import jumpflow
from jumpflow import flow
from jumpflow.checkpoints.records import best_validation
from jumpflow.config.data import DataConfig
from jumpflow.flow.samplers.ending import end_first
from jumpflow.tokens.prepare import Corpora, prepare


def sides(train, valid=None, **keys):
    """The documents that are trained on, and those that are validated on."""
    data = DataConfig(train=train, valid=valid, tokenizer="bytes", split_by="line", **keys)
    prepared = prepare(data, Corpora.find(data))
    stores = (prepared.train, prepared.valid.values())
    return [{s.document(i)[1].tobytes() for s in side for i in range(len(s.documents))} for side in stores]


@pytest.fixture
def files():
    Path("data").mkdir()
    for name in ("a", "b"):
        Path(f"data/{name}.txt").write_text("".join(f"{name} {i}\n" for i in range(50)))
    Path("link.txt").symlink_to("data/b.txt")
    shutil.copy("data/b.txt", "copy.txt")


@pytest.mark.parametrize("valid", ["data/b.txt", "./data/../data/b.txt", "link.txt", "copy.txt", "data/b*"])
@pytest.mark.parametrize("train", ["data", "data/*.txt", "data/b.txt"])
def test_validation_text_never_reaches_training(files, train, valid):
    trained_on, validated_on = sides(train, valid)
    assert trained_on.isdisjoint(validated_on)
    assert (len(trained_on), len(validated_on)) == ((45, 5) if train == "data/b.txt" else (50, 50))


def test_what_is_held_out_is_not_trained_on_through_a_copy_or_another_corpus(files):
    shutil.copy("copy.txt", "data")
    trained_on, validated_on = sides("data")
    assert trained_on.isdisjoint(validated_on) and len(trained_on | validated_on) == 100
    for train, valid in ((["data", "link.txt"], None), ("link.txt", "data")):
        with pytest.raises(jumpflow.UserError, match=r"data\.train"):
            sides(train, valid)


def test_a_label_is_the_same_as_any_kind_of_number_in_any_file(cli):
    Path("floats.csv").write_text("text,kind\n" + "aaa,0.0\nbbb,1.0\n" * 15)
    Path("whole.csv").write_text("text,kind\naa,0\nbb,1\n")
    keys = ["data.train=floats.csv", "data.label_column=kind"]
    assert jumpflow.load(cli.train("both", *keys, "data.valid=whole.csv")).labels == ("0", "1")
    run = jumpflow.load(cli.train("run", *keys))
    assert len({run.score(["bbb"], labels=labels)[0].nats for labels in ([1], [1.0], ["1.0"], np.array([1]))}) == 1
    assert run.sample(label=torch.tensor(1)) == run.sample(label=1)
    cli("train", "init_from=run", "data.train=whole.csv", keys[1], "work_dir=tuned", "optim.n_iters=1")
    assert jumpflow.load("tuned").labels == run.labels
    with pytest.raises(jumpflow.UserError, match="one text or one number"):
        run.sample(label=[["a"]])


def test_a_run_says_what_it_left_out_and_evaluation_finds_the_same_text(cli, corpus):
    output = cli("train", *cli.small, f"data.valid={corpus}", "work_dir=run")
    assert "is the training data" in output.err and "is the training data" in Path("run/train.log").read_text()
    assert cli.evaluate("run", "draws=2")["elbo"] == cli.evaluate(cli.train("plain"), "draws=2")["elbo"]
    assert "flatter" in cli("eval", "work_dir=run", f"data={shutil.copy(corpus, 'a.txt')}", "draws=2").err


@pytest.fixture
def lossy(cli, corpus):
    """A run whose tokenizer knows whole words, in lower case."""
    words = ["[UNK]", "[SEP]", "##s", *sorted(set(corpus.read_text().replace(".", " .").split()))]
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.save("words.json")
    return cli.train("run", "data.tokenizer=words.json", "data.allow_unknown=true")


def test_a_lossy_tokenizer_has_no_bits_a_byte(cli, lossy):
    assert "valid/bits_per_byte" not in losses(lossy)[-1] and "loses some" in (lossy / "train.log").read_text()
    assert cli.evaluate(lossy, "draws=2", "scores=scores.jsonl")["elbo"]["bits_per_byte"] is None
    assert read_jsonl("scores.jsonl")[0]["bits_per_byte"] is None
    scores = jumpflow.load(lossy).score(["the cat", "The cat", "the 🦉"])
    assert [score.bits_per_byte is None for score in scores] == [False, True, True]


def test_a_prompt_comes_back_as_typed_with_its_response_and_its_calls(lossy):
    run = jumpflow.load(lossy)
    run.network.head.bias = nn.Parameter(99 * torch.eye(run.tokenizer.vocab_size)[run.tokenizer.encode("dog")[0]])
    prompts = ["The  CAT 🦉", "A <mask:1> Sees<mask:2>Fish."]
    continued, filled = run.sample(prompt=prompts, num_samples=1, length=7, sampler="random_order")
    assert (continued.text, continued.response, continued.calls) == ("The  CAT 🦉" + " dog" * 4, " dog" * 4, 4)
    assert (filled.text, filled.calls) == ("A dog Sees dog dog Fish.", 3)
    assert run.sample(prompt="a", steps=1, guidance=2)[0].calls == 2


def test_a_gap_after_a_prompt_keeps_the_separator_that_training_had(cli):
    write_jsonl("a.jsonl", [{"q": "ab", "text": "BA"}] * 30)
    cli.train("run", "data.train=a.jsonl", "data.prompt_column=q", "optim.n_iters=40")
    for prompt in ("ab", "ab<mask:2>"):
        (sample,) = cli.sample("run", f"prompt={prompt}", "num_samples=1", "temperature=0")
        assert (sample["text"], sample["response"], len(sample["tokens"])) == ("ab\nBA", "BA", 5) and sample["calls"]


def test_a_score_depends_on_its_text_and_the_seed_alone(trained):
    for source in ("mask", "uniform"):
        run, long = jumpflow.load(trained(source)), "a dog finds some fish.\n" * 3
        alone = [run.score([text])[0].nats for text in ("the cat", long)]
        mixed = [score.nats for score in run.score(["x", long, "the cat", "the cat"], batch_size=5)]
        assert mixed[1:] == pytest.approx([alone[1], alone[0], alone[0]], rel=1e-4)
        assert run.score(["the cat"], seed=1)[0].nats != pytest.approx(alone[0], rel=1e-4)


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"batch_size": -1}, {"seed": -1}, {"draws": 1}, {"draws": 10**9}]
)
def test_score_checks_its_numbers_as_the_command_does(trained, options):
    with pytest.raises(jumpflow.UserError, match=next(iter(options))):
        jumpflow.load(trained()).score(["the cat"], **options)


def test_a_resume_that_validates_otherwise_measures_the_best_anew(cli):
    Path("valid.txt").write_text("a dog sees the moon.\n" + "hs.eef iat dr" * 60)  # it starts easy
    cli.train("run", "data.valid=valid.txt", "training.eval_tokens=16", "optim.n_iters=30")
    easy = losses("run")[-1]["valid/nats_per_token"]
    cli("train", "work_dir=run", "optim.n_iters=32", "training.eval_tokens=null")
    old, new = (line for line in losses("run") if "valid/nats_per_token" in line)
    best = min(old, new, key=lambda line: line["valid/nats_per_token"])
    assert old["valid/nats_per_token"] > easy + 0.3 and best_validation(losses("run"), {}) == best
    assert saved("run", "best.pth")["step"] == best["step"]
    assert saved("run")["training"]["history"]["best"] == best["valid/nats_per_token"]


def test_the_runs_own_validation_set_can_be_capped(cli, trained):
    result = cli.evaluate(trained(), "max_tokens=100", "draws=2")
    bound, (data,) = result["elbo"], result["datasets"].values()
    assert (bound["tokens"], data["bytes"]) == (101, 100)
    assert bound["bits_per_byte"] == pytest.approx(bound["nats_per_token"] * 1.01 / math.log(2))


def test_the_frame_of_wrapped_rows_can_be_scored_and_counted(cli):
    Path("a.txt").write_text("a" * 41)  # with its EOS, three rows of 14
    run = cli.train("run", "data.rows=wrapped", "optim.lr=1e-12", "optim.optimizer=adamw", "data.score_frame=true")
    framed, plain = (cli.evaluate(run, "data=a.txt", "draws=2", *keys)["elbo"] for keys in ([], ["score_frame=false"]))
    assert (framed["tokens"], plain["tokens"]) == (48, 42)
    assert framed["nats_per_token"] == pytest.approx(plain["nats_per_token"]) == pytest.approx(math.log(21))
    assert framed["bits_per_byte"] == pytest.approx(plain["bits_per_byte"] * 48 / 42)


LENGTHS = np.array([0, 1, 0, 0, 2, 4, 6, 4, 2, 0, 1]) / 20  # of 0 to 10 tokens
EOS = 8


class ExactDocuments:
    """Rows of ten: a text of such a length, whose tokens are uniform over eight, and then EOS."""

    predicts_posterior = False

    def __init__(self):
        self.head = nn.Linear(9, 9, bias=False)
        self.head.weight.data = torch.eye(9)

    def encode(self, tokens, t, at, free, present):
        is_text = torch.arange(10) < torch.arange(11)[:, None]  # [length, position]
        fits = ((tokens[:, None] == 9) | ((tokens[:, None] == EOS) != is_text)).all(-1)
        law = fits * torch.tensor(LENGTHS).float() + 1e-20
        ended = (law / law.sum(1, keepdim=True)) @ (~is_text).float()
        probs = torch.cat([(1 - ended[..., None]).clamp_min(0).expand(-1, -1, 8) / 8, ended[..., None]], dim=-1)
        return probs.flatten(0, 1)[at].clamp_min(1e-20).log()


@pytest.mark.parametrize(
    "sampler", [partial(flow.samplers.confidence, kappas=flow.Polynomial().grid(10)), flow.samplers.entropy_bounded]
)
def test_drawing_the_end_first_gives_ordered_samplers_the_datas_lengths(sampler):
    def lengths(sampler):
        start, rngs = flow.Sequences.of(torch.zeros(2000, 10, dtype=torch.long)), np.random.default_rng(0).spawn(2000)
        tokens = flow.sample(ExactDocuments(), flow.MixturePath(flow.MaskSource(9)), sampler, start, rngs)
        assert ((tokens == EOS).int().diff() >= 0).all()
        return np.bincount((tokens != EOS).sum(1), minlength=11) / 2000

    assert abs(lengths(partial(end_first, sampler=sampler, eos=EOS, shaping=flow.Shaping())) - LENGTHS).max() < 0.035


def test_every_sampler_keeps_the_mean_length_of_a_trained_model(cli):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*"abcdefgh"], rng.integers(3, 14))) for _ in range(2000)]
    write_jsonl("a.jsonl", [{"text": text} for text in texts])
    run = jumpflow.load(
        cli.train("run", "data.train=a.jsonl", "data.rows=document", "training.batch_size=32", "optim.n_iters=200")
    )
    for sampler in ("flow", "spread", "random_order", "confidence", "margin", "entropy_bounded"):
        mean = np.mean([len(sample.text) for sample in run.sample(sampler=sampler, num_samples=400, batch_size=400)])
        assert mean == pytest.approx(np.mean([*map(len, texts)]), rel=0.1), sampler
