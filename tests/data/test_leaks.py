"""No document of the validation data is trained on."""

import random
from pathlib import Path

import numpy as np
import pytest
from support import write_corpus, write_jsonl

from jumpflow import UserError
from jumpflow.config.data import DataConfig
from jumpflow.system.logs import quiet
from jumpflow.tokens import leaks
from jumpflow.tokens.prepare import Corpora, prepare


def words(count, seed=0, size=8):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh", k=size)) for _ in range(count)]


def trained_on(train="train.txt", valid="valid.txt", **keys):
    data = DataConfig(train=train, valid=valid, tokenizer="bytes", **keys)
    prepared = prepare(data, Corpora.find(data))
    (store,) = prepared.train
    assert store.counts.sum() == len(store.tokens) == store.documents["end"][-1]
    documents = [store.document(index) for index in range(len(store.documents))]
    return [prepared.tokenizer.decode([*prompt, *text[:-1]]) for prompt, text, _ in documents], store


@pytest.mark.parametrize("rows", ["packed", "document"])
@pytest.mark.parametrize("size", [4, 20_000])
def test_recurring_documents_are_left_out_whatever_their_order_or_length(caplog, rows, size):
    lines = list(dict.fromkeys(words(60, size=size)))
    valid = random.Random(1).sample(lines, 20)
    Path("train.txt").write_text("\n".join([*lines, valid[0]]))
    Path("valid.txt").write_text("\n".join([*valid, "new"]))
    for _ in ("a cold cache", "a warm one"):
        caplog.clear()
        assert trained_on(split_by="line", rows=rows)[0] == [line for line in lines if line not in valid]
        assert f"Leaving 21 of the {len(lines) + 1} documents" in caplog.text


def test_with_prompts_a_document_is_the_pair_and_the_others_keep_their_labels():
    pairs = [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")]
    write_jsonl("a.jsonl", [{"q": q, "text": text, "kind": q + text} for q, text in pairs])
    write_jsonl("b.jsonl", [{"q": "a", "text": "y", "kind": "ax"}])
    _, store = trained_on("a.jsonl", "b.jsonl", prompt_column="q", label_column="kind")
    assert [store.pairs[index] for index in range(3)] == [("a", "x"), ("b", "x"), ("b", "y")]
    assert [store.document(index)[2] for index in range(3)] == ["ax", "bx", "by"]


@pytest.mark.parametrize("rows", ["packed", "document"])
def test_a_validation_text_is_cut_out_of_a_longer_one(caplog, monkeypatch, rows):
    monkeypatch.setattr(leaks, "CHUNK", 256)
    lines = words(2000)
    Path("train.txt").write_text(" ".join(lines))
    Path("valid.txt").write_text(" ".join(lines[403:600]))
    (text,), _ = trained_on(rows=rows)
    assert not any(line in text for line in lines[403:600]) and "1 document(s) of data.valid" in caplog.text
    assert all(line in text for line in lines[:390] + lines[615:])


def test_text_that_repeats_by_nature_or_shares_a_licence_stays(caplog):
    licence = " ".join(words(40, seed=2))
    texts = {"abcd" * 900: "abcd" * 100, licence + " ".join(words(500)): licence + " ".join(words(500, seed=1))}
    for train, valid in texts.items():
        Path("train.txt").write_text(train), Path("valid.txt").write_text(valid)
        assert trained_on()[0] == [train]
    train = write_corpus(Path("a.txt"))
    assert trained_on("a.txt", str(write_corpus(Path("b.txt"), seed=1)))[0] == [train.read_text()]
    assert "to repeat by nature" in caplog.text


def test_an_example_that_holds_a_validation_text_goes_whole():
    texts = [" ".join(words(80, seed)) for seed in range(4)]
    write_jsonl("a.jsonl", [{"text": text} for text in texts]), write_jsonl("b.jsonl", [{"text": texts[2][50:500]}])
    assert trained_on("a.jsonl", "b.jsonl", rows="document")[0] == texts[:2] + texts[3:]


@pytest.mark.parametrize(("train", "valid"), [("a.txt", "b.txt"), ("a.txt", "b.csv"), ("a.csv", "b.txt")])
def test_a_list_is_kept_apart_whether_it_is_read_as_one_document_or_as_many(caplog, train, valid):
    lines = words(300)
    for name, own in ((train, lines * 3), (valid, lines[::-7] + words(50, seed=1))):
        Path(name).write_text("text\n" * name.endswith(".csv") + "\n".join(own))
    assert " ".join(trained_on(train, valid)[0]).split() == [line for line in lines if line not in lines[::-7]] * 3
    assert "Leaving 129 " in caplog.text


def test_training_data_that_is_all_validation_data_is_rejected():
    Path("train.txt").write_text("a\nb\n"), Path("valid.txt").write_text("b\na\n")
    with pytest.raises(UserError, match="All of train is in"):
        trained_on(split_by="line")


def test_a_holdout_removes_nothing_and_says_what_share_recurs(caplog):
    Path("train.txt").write_text("\n".join(["a", "b", "c", "d", "e", "f", "g", "a"]))
    assert trained_on(valid=None, split_by="line", holdout=4)[0] == ["a", "b", "c", "d"]
    assert "1 of the 4 held-out documents of train (25.0%)" in caplog.text


def test_an_evaluation_counts_the_documents_that_were_trained_on(cli):
    lines = words(40)
    Path("train.txt").write_text("\n".join(lines)), Path("test.txt").write_text("\n".join([lines[3], "a", "b", "c"]))
    cli.train("run", "data.train=train.txt", "data.split_by=line", "data.holdout=2")
    assert "trained on 1 of the 4 documents" in cli("eval", "work_dir=run", "data=test.txt", "draws=2").err


def test_merged_spans_cover_the_same_tokens():
    rng = np.random.default_rng(0)
    for _ in range(50):
        starts = rng.integers(60, size=rng.integers(1, 9))
        spans = np.stack([starts, starts + rng.integers(1, 12, len(starts))], axis=1)
        covered = [token for span in leaks._merged(spans) for token in range(*span)]
        assert covered == sorted({token for span in spans for token in range(*span)})


@pytest.mark.parametrize("per_row", [1, 10])
def test_lines_of_validation_data_are_left_out_of_a_tables_rows(per_row):
    lines = words(300)
    write_jsonl("a.jsonl", [{"text": "\n".join(lines[i : i + per_row]) + "\n"} for i in range(0, 300, per_row)])
    Path("b.txt").write_text("\n".join(lines[::7]))
    assert "".join(trained_on("a.jsonl", "b.txt")[0]).split() == [line for line in lines if line not in lines[::7]]


def test_a_long_line_is_left_out_however_few_recur_and_records_keep_the_short_ones_that_they_share():
    lines = words(100, size=200)
    Path("train.txt").write_text("\n".join(lines[:51])), Path("valid.txt").write_text("\n".join(lines[50:]))
    assert trained_on()[0][0].split() == lines[:50]
    write_jsonl("a.jsonl", [{"text": "123\n231"}, {"text": "312\n213"}]), write_jsonl("b.jsonl", [{"text": "123\n312"}])
    assert trained_on("a.jsonl", "b.jsonl")[0] == ["123\n231", "312\n213"]


def test_a_cache_that_is_filled_in_silence_still_warns_the_next_job(caplog):
    Path("train.txt").write_text("\n".join(words(40, seed=7)))
    Path("valid.txt").write_text("\n".join(words(5, seed=7)))
    with quiet():
        trained_on(split_by="line")
    assert not caplog.text
    trained_on(split_by="line")
    assert "Leaving 5 of the 40 documents" in caplog.text
