"""From stores to rows, and what models learn from the kinds of rows."""

import random
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from support import losses, write_jsonl

import jumpflow
from jumpflow.batches.examples import Examples, interleave, shuffled
from jumpflow.batches.layout import Layout
from jumpflow.batches.scoring import ScoredSequences
from jumpflow.config.data import DataConfig
from jumpflow.tokens.prepare import Corpora, prepare


def setup(documents, length, **keys):
    write_jsonl("a.jsonl", documents)
    write_jsonl("other.jsonl", [documents[0] | {"text": "other"}])
    data = DataConfig(train="a.jsonl", valid="other.jsonl", tokenizer="bytes", **{"condition_dropout": 0.0} | keys)
    prepared = prepare(data, Corpora.find(data))
    layout = Layout(data.rows, length, prepared.tokenizer, sorted(prepared.train[0].labels))
    return Examples(prepared.train, layout, data, seed=0), ScoredSequences.of(prepared.train[0], layout)


def spelled(tokens, free):
    """Given letters are capitals. "." is a free EOS, "|" a given one, "_" the blank, and a digit a label."""
    special = {256: "|.", 257: "__", 258: "00", 259: "11"}
    return "".join(
        special.get(i, chr(i).upper() + chr(i))[is_free]
        for i, is_free in zip(tokens.tolist(), free.tolist(), strict=True)
    )


def drawn(examples, count, first=0):
    rows = [examples.sequence(i, np.random.default_rng(i)) for i in range(first, first + count)]
    return [spelled(row.tokens, row.free) for row in rows]


def scored(rows):
    return [spelled(rows[[i]].tokens[0], rows[[i]].free[0]) for i in range(len(rows))]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_order_is_a_permutation(size):
    assert sorted(shuffled(i, size, 5) for i in range(size)) == list(range(size))


def test_every_epoch_sees_every_token_in_another_order():
    examples, _ = setup([{"text": "abcdefghijk"}, {"text": "lmnopqrstuv"}], 4)
    epochs = [drawn(examples, 6, first) for first in (0, 6, 6 * 10**12)]
    assert all(sorted("".join(epoch)) == sorted("abcdefghijklmnopqrstuv..") for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_mixture_keeps_its_weights_and_skips_no_example():
    picks = [interleave(i, [Fraction(1), Fraction("2.5"), Fraction("0.5")]) for i in range(800)]
    for stream, count in enumerate((200, 500, 100)):
        assert [number for which, number in picks if which == stream] == list(range(count))


def test_evaluation_rows_hold_every_token_once():
    documents = [{"text": "abcde"}, {"text": "fg"}, {"text": "hijk"}]
    assert scored(setup(documents, 4)[1]) == ["abcd", "e.fg", ".hij", "k."]
    assert scored(setup(documents, 7, rows="wrapped")[1]) == ["|abcde|", "|.fg.h|", "|ijk.|"]
    rows = setup(documents, 4, rows="document")[1]
    assert scored(rows) == ["abcd", "e...", "fg..", "hijk"] and rows.counts.tolist() == [4, 2, 3, 4]


def test_long_documents_are_cropped():
    assert set(drawn(setup([{"text": "abcde"}], 4, rows="document")[0], 30)) == {"abcd"}
    assert set(drawn(setup([{"text": "abcde"}], 4, rows="document", crop="random")[0], 30)) == {"abcd", "bcde", "cde."}


def test_prompts_and_labels_are_given_and_dropped_together():
    documents = [{"q": "ab", "text": "c", "kind": "y"}, {"q": "defghij", "text": "kl", "kind": 7}]
    examples, rows = setup(documents, 8, prompt_column="q", label_column="kind", condition_dropout=0.25)
    assert scored(rows) == ["1AB|c...", "0HIJ|kl."]
    counts = Counter(drawn(examples, 1000))
    assert set(counts) == {*scored(rows), "____c...", "_____kl."}
    assert counts["____c..."] + counts["_____kl."] == pytest.approx(250, abs=45)


def test_random_prefixes_and_spans_are_given_at_their_rates():
    document = [{"text": "abc"}]
    assert set(drawn(setup(document, 6, rows="document", prefix_rate=1.0)[0], 99)) == {
        "abc...",
        "Abc...",
        "ABc...",
        "ABC...",
    }
    rows = drawn(setup(document, 6, rows="document", span_rate=0.5)[0], 1000)
    assert {"AbC|||", "aBc|||", "ABc.||"} < set(rows) and "ABC|||" not in rows
    assert rows.count("abc...") == pytest.approx(500, abs=50)


def test_a_model_of_short_documents_learns_where_they_end(cli):
    Path("words.txt").write_text("ox\nhorse\n" * 50)
    cli.train(
        "run", "data.train=words.txt", "data.split_by=line", "data.rows=document", "model.length=8", "optim.n_iters=200"
    )
    run = jumpflow.load("run")
    counts = Counter(sample.text for sample in run.sample(num_samples=60, sampler="random_order"))
    assert counts["ox"] > 15 and counts["horse"] > 15 and counts["ox"] + counts["horse"] >= 55
    whole, unfinished = run.score(["horse", "hors"], draws=64)
    assert whole.nats == pytest.approx(np.log(2), abs=0.4) and unfinished.nats > 4


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_a_response_is_learned_from_its_prompt(cli, source):
    rng = random.Random(0)
    letters = [rng.choice("abcdef") for _ in range(300)]
    bounds = []
    for name, answers in (("true", letters), ("shuffled", rng.sample(letters, 300))):
        write_jsonl("a.jsonl", [{"q": q, "text": a.upper()} for q, a in zip(letters, answers, strict=True)])
        keys = ["data.train=a.jsonl", "data.prompt_column=q", "model.length=4", f"flow.source_distribution={source}"]
        bounds.append(
            losses(cli.train(name, *keys, "optim.n_iters=150", "training.eval_draws=16"))[-1]["valid/nats_per_token"]
        )
    assert bounds[0] < 0.2 and bounds[1] > 0.6
    run = jumpflow.load("true")
    assert [sample.text for sample in run.sample(prompt=["c", "e"], num_samples=1, top_k=1)] == ["c\nC", "e\nE"]
    right, wrong = run.score(["C", "D"], prompts=["c", "c"])
    assert right.nats < 0.5 < 2 < wrong.nats


@pytest.mark.parametrize("rows", ["packed", "document"])
def test_integer_data_gives_samples_in_its_own_vocabulary(cli, rows):
    np.save("ids.npy", np.tile(np.arange(5), (40, 2)))
    cli.train("run", "data.train=ids.npy", "data.tokenizer=ids", "data.vocab_size=5", f"data.rows={rows}")
    for sample in cli.sample("run", "prompt=3 4"):
        assert sample["text"].split() == list(map(str, sample["tokens"])) and sample["tokens"][:2] == [3, 4]
        assert max(sample["tokens"]) < 5
    assert cli.evaluate("run")["elbo"]["bits_per_byte"] is None


def test_a_mixture_trains_and_reports_each_validation_set(cli, corpus):
    Path("digits.txt").write_text("0123456789" * 50)
    keys = [f"data.train=[{corpus},digits.txt]", "data.weights=[1,9]", "flow.source_distribution=unigram"]
    last = losses(cli.train("run", *keys, "optim.n_iters=60"))[-1]
    assert last["valid/digits/bits_per_byte"] < last["valid/sentences/bits_per_byte"] == last["valid/bits_per_byte"]
    run = jumpflow.load("run")
    assert run.path.source.probs[run.tokenizer.encode("0123456789")].sum() == pytest.approx(0.9, abs=0.01)
