"""Unless the user says otherwise, every token can be trained on, and no example is joined to another."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import KEYS, SMALL, assert_same_run, write_causal_lm, write_jsonl
from test_rows import drawn, scored, setup

import jumpflow
from jumpflow.batches.examples import Examples
from jumpflow.training.plan import make_plan

LETTERS = "abcdefghijklmnopqrstuvwxyz"
NO_LENGTH = {key: value for key, value in KEYS.items() if key not in ("model.length", "data.tokenizer")}
IDS = NO_LENGTH | {"data.tokenizer": "ids", "data.vocab_size": 40}


def sequences(keys, count=300):
    plan = make_plan(keys, None)
    examples = Examples(plan.data.train, plan.blueprint.layout, plan.blueprint.config.data, seed=0)
    return plan, [examples.sequence(i, np.random.default_rng(i)).tokens.tolist() for i in range(count)]


def test_the_ends_of_a_long_document_are_seen_as_often_as_its_middle():
    examples, _ = setup([{"text": LETTERS}, {"text": "01"}], 6, rows="document", crop="windows")
    rows = drawn(examples, 6000)
    assert all(row in LETTERS + "." or row == "01...." for row in rows)
    assert rows.count("01....") == 1000  # the long one counts for as many sequences as it fills
    seen = Counter("".join(rows))
    assert min(seen[letter] for letter in LETTERS) > 0.85 * seen["m"]


def test_a_later_window_of_a_response_is_given_what_precedes_it_in_training_and_in_scoring():
    examples, rows = setup([{"q": "ab", "text": LETTERS[2:12]}], 7, prompt_column="q", crop="windows")
    assert set(drawn(examples, 200)) == {
        *("AB|cdef", "B|Cdefg", "|CDefgh", "CDEfghi", "DEFghij", "EFGhijk", "FGHijkl", "GHIjkl.")
    }
    assert scored(rows) == ["AB|cdef", "DEFghij", "GHIJkl."]


@pytest.mark.parametrize("length", [8, 128])
def test_every_residue_of_a_protein_file_is_trained_on(length):
    protein = "ACDE" * 40 + "W" + "ACDE" * 40 + "Y"
    Path("a.fasta").write_text(f">a\n{protein}\n" * 30)
    plan, rows = sequences(KEYS | {"data.train": "a.fasta", "model.length": length}, 600)
    assert set(plan.data.tokenizer.decode([token for row in rows for token in row])) >= set(protein)


def test_a_long_text_beside_chat_data_is_trained_on_whole():
    write_causal_lm("lm", "llama")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    write_jsonl("chat.jsonl", [{"messages": turns}] * 30)
    Path("book.txt").write_text("c " * 8000 + "d " * 8000)
    plan, rows = sequences({"init_from": "lm", "data.train": ["chat.jsonl", "book.txt"]})
    assert set(plan.data.tokenizer.decode([token for row in rows for token in row])) >= {"b", "c", "d"}


def test_a_setting_that_drops_data_says_what_share(cli):
    write_jsonl("a.jsonl", [{"text": "a" * size, "q": "b" * 15} for size in (16, 48) * 20])
    keys = ["train", *SMALL, "data.train=a.jsonl", "data.rows=document", "data.holdout=2", "optim.n_iters=1"]
    assert "50.0% of the tokens are never trained on" in cli(*keys, "data.crop=start").err
    assert "with 73.8% of the tokens" in cli(*keys, "data.max_length=16").err
    assert "50.0% of all the prompts' tokens" in cli(*keys, "data.prompt_column=q").err


def test_by_default_a_prompt_and_its_response_fit_whole():
    write_jsonl("a.jsonl", [{"q": "a" * size, "text": "b" * 50} for size in (5, 200) * 10])
    plan, _ = sequences(NO_LENGTH | {"data.train": "a.jsonl", "data.prompt_column": "q", "data.tokenizer": "char"}, 0)
    assert plan.blueprint.config.model.length == 252


@pytest.mark.parametrize("width", [12, 200])
@pytest.mark.parametrize("name", ["a.npy", "a.jsonl"])
def test_a_row_of_a_matrix_is_an_example(name, width):
    matrix = np.random.default_rng(0).integers(40, size=(30, width))
    np.save("a.npy", matrix), write_jsonl("a.jsonl", [{"text": row} for row in matrix.tolist()])
    _, rows = sequences(IDS | {"data.train": name})
    assert all(row in matrix.tolist() for row in rows)
    np.save("flat.npy", matrix.ravel())
    assert make_plan(IDS | {"data.train": "flat.npy"}, None).blueprint.config.data.rows == "packed"


def test_a_label_takes_no_column_and_the_same_keys_resume():
    rows = [{"text": list(range(n % 2, n % 2 + 12)), "y": n % 2} for n in range(40)]
    keys = IDS | {"data.label_column": "y", "model.length": 12, "optim.n_iters": 100}
    jumpflow.train(keys | {"work_dir": "run", "training.stop_at": 3}, texts=rows)
    run = jumpflow.train(keys | {"work_dir": "run"}, texts=rows)
    jumpflow.train(keys | {"work_dir": "whole"}, texts=rows)
    assert_same_run("run", "whole")
    assert run.sample(label=1, temperature=0, num_samples=1)[0].tokens == list(range(1, 13))


def test_a_model_without_an_eos_is_tuned_on_a_matrix():
    np.save("flat.npy", np.arange(400) % 12), np.save("rows.npy", np.tile(np.arange(12), (30, 1)))
    jumpflow.train(IDS | {"data.train": "flat.npy", "model.length": 16, "work_dir": "base"})
    run = jumpflow.train({"init_from": "base", "data.train": "rows.npy", "data.tokenizer": "ids", "optim.n_iters": 2})
    assert [len(sample.tokens) for sample in run.sample(num_samples=2)] == [12, 12]


def test_a_model_of_windows_samples_beyond_its_length_and_says_when_it_is_cut_off(cli):
    Path("a.fasta").write_text(f">a\n{'ACDE' * 100}\n" * 30)
    cli.train("run", "data.train=a.fasta", "optim.n_iters=60")
    assert "cut off" in cli("sample", "work_dir=run", "temperature=0").err
    for key in ("length", "max_new_tokens"):
        assert len(cli.sample("run", f"{key}=40", "temperature=0")[0]["tokens"]) == 40


def test_lists_of_ids_are_never_joined_without_an_eos():
    np.savetxt("a.txt", matrix := np.random.default_rng(0).integers(40, size=(30, 6)), fmt="%d")
    assert all(row in matrix.tolist() for row in sequences(IDS | {"data.train": "a.txt", "data.split_by": "line"})[1])
    write_jsonl("a.jsonl", [{"text": [1] * size} for size in range(1, 30)])
    for eos, rows in ((None, "document"), (0, "packed")):
        assert make_plan(IDS | {"data.train": "a.jsonl", "data.eos_id": eos}, None).blueprint.config.data.rows == rows


def test_a_text_file_of_molecules_is_read_by_line_wherever_it_is_given():
    Path("a.smi").write_text("".join("C" * size + "\n" for size in range(1, 30))), Path("b.txt").write_text("CC\nCCC\n")
    keys = KEYS | {"data.tokenizer": "smiles", "data.rows": "document", "optim.n_iters": 1}
    jumpflow.train(keys | {"data.train": "a.smi", "data.valid": "b.txt", "work_dir": "run"})
    assert len(make_plan({"init_from": "run"}, None).data.train[0].documents) == 27
    assert make_plan({"init_from": "run", "data.train": "b.txt"}, None).blueprint.config.data.split_by == "line"


def test_a_run_that_never_saved_passes_no_default_on_to_other_data(cli):
    Path("a.fasta").write_text(">a\nACDE\n" * 30), Path("run/.hydra").mkdir(parents=True)
    (cli.train("old") / ".hydra/config.yaml").rename("run/.hydra/config.yaml")
    assert jumpflow.load(cli.train("run", "data.train=a.fasta")).config.data.rows == "document"


def test_proteins_in_a_table_and_short_arrays_in_a_folder_are_examples():
    Path("a.csv").write_text("text\n" + "MKV\nACDE\n" * 20), Path("codes").mkdir()
    assert make_plan(KEYS | {"data.train": "a.csv"}, None).blueprint.config.data.rows == "document"
    for number in range(30):
        np.save(f"codes/{number}.npy", np.full(6, number))
    assert all(row == row[:1] * 6 for row in sequences(IDS | {"data.train": "codes"})[1])


def test_a_bin_file_is_rejected_if_its_ids_need_more_bits():
    np.arange(70_000, dtype=np.uint32).tofile("a.bin")
    with pytest.raises(jumpflow.UserError, match="uint16"):
        make_plan(IDS | {"data.train": "a.bin", "data.vocab_size": 70_000}, None)


def test_a_run_that_goes_on_with_its_data_keeps_the_length_that_was_chosen(cli):
    write_jsonl("a.jsonl", [{"q": LETTERS[:3], "text": LETTERS[i % 5 :] * 3} for i in range(30)])
    cli.train("first", "data.train=a.jsonl", "data.prompt_column=q")
    keys = {"init_from": "first", "optim.n_iters": 1, "training.batch_size": 2, "training.eval_freq": 0}
    assert jumpflow.train(keys).config.model.length == 16
    assert jumpflow.train(keys | {"data.train": "a.jsonl", "data.prompt_column": "q"}).config.model.length > 16
