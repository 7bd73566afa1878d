"""Files as users keep them give the clean result, or a message that names the cause."""

import json
import os
from pathlib import Path

import pytest
from support import shared, write_corpus, write_jsonl
from test_reading import read, store, written

from jumpflow import UserError
from jumpflow.config.data import Reading
from jumpflow.data.cleaning import RULES, clean
from jumpflow.data.tables import rows_of


def test_backups_and_system_files_are_left_out_and_that_is_said_with_a_warm_cache_too(cli):
    for name in ("a.txt", "a.txt~", "a.txt.bak", "Desktop.ini", "#a.txt#"):
        written(f"notes/{name}", f"{name} " * 9)
    assert read("notes") == read("notes/*") == read("notes/**") == ["a.txt " * 9]
    assert read("notes/*.bak") == ["a.txt.bak " * 9]
    assert "4 backup or system file(s)" in cli("prepare", "data.train=notes", "data.tokenizer=bytes").err


@pytest.mark.parametrize("path", ["loop", "loop/**", "loop/**/*.txt", "l*/**/**/*.txt", "**/*.txt"])
def test_links_that_lead_back_give_each_file_once(path):
    written("loop/a.txt", "one"), written("loop/deeper/b.txt", "two")
    for name, target in {"loop/x": ".", "loop/y": ".", "loop/deeper/up": "..", "loop/0.txt": "a.txt"}.items():
        Path(name).symlink_to(target)
    assert read(path) == ["one", "two"]


def test_json_lines_under_another_name_is_read_by_its_column_or_gets_a_warning(cli):
    for name in ("rows.jl", "shard.jsonl.00", "part-00000"):
        assert read(write_jsonl(name, [{"id": 1, "body": "one"}, {"id": 2, "body": "two"}]), text_column="body") == [
            "one",
            "two",
        ]
    assert read(written("shard.csv.003", "text\none\n")) == ["one"]
    assert "looks like JSON Lines" in cli("prepare", "data.train=rows.jl", "data.tokenizer=bytes").err
    assert "text_column has no effect" in cli("prepare", *cli.small, "data.text_column=body").err


@pytest.mark.parametrize("text", ['{\n  "text": "one"\n}\n', '{"id": 1,\r\n "text": "one"}', '{"text": "one"}'])
def test_a_file_of_one_json_object_is_one_document(text):
    assert read(written("a.json", text)) == ["one"]


def test_a_pipe_is_refused(cli):
    os.mkfifo("pipe")
    assert "is a pipe" in cli.error("prepare", "data.train=pipe")
    assert "is a pipe" in cli.error("sample", "work_dir=pipe")


def test_a_whole_number_is_one_label_however_it_is_saved_and_nan_is_none(cli):
    rows = [{"text": "a", "kind": kind} for kind in (1, 1.0, 2.5)]
    assert store(write_jsonl("a.jsonl", rows), label_column="kind").labels == ["1", "2.5"]
    with pytest.raises(UserError, match="line 4: the label is missing"):
        store(write_jsonl("b.jsonl", [*rows, {"text": "a", "kind": float("nan")}]), label_column="kind")


@pytest.mark.parametrize(
    ("labels", "expected"), [(range(200), "200 classes in 200 documents"), (["a", "A"] * 9, "'A' and 'a'")]
)
def test_labels_that_are_hardly_classes_get_a_warning(cli, labels, expected):
    written("a.csv", "text,kind\n" + "".join(f"a,{label}\n" for label in labels))
    assert expected in cli("train", *cli.small, "data.train=a.csv", "data.label_column=kind", "optim.n_iters=1").err


def test_a_quote_that_swallows_lines_of_a_tsv_gets_a_warning_every_time(cli):
    written("a.tsv", 'text\n"Open\nsecond\nIt is 5"\nlast\n')
    for _ in range(2):
        assert cli("prepare", "data.train=a.tsv", "data.tokenizer=bytes").err.count("a.tsv, line 2: a quote") == 1
    assert "Warning" not in cli("prepare", "data.train=a.tsv", "data.tokenizer=bytes", "data.unquoted=true").err


def test_evaluation_says_when_it_reads_another_file_in_the_runs_encoding(cli):
    written("old.txt", ("café " * 99).encode("cp1252")), written("new.txt", "café au lait")
    cli.train("run", "data.train=old.txt", "data.encoding=cp1252", "data.tokenizer=bytes")
    assert "encoding=cp1252" in cli("eval", "work_dir=run", "data=new.txt").err
    assert "Warning" not in cli("eval", "work_dir=run", "data=new.txt", "encoding=utf-8").err


def test_prompt_files_take_the_keys_that_data_takes(cli, trained):
    written("wide.txt", "a dog\nthe\n".encode("utf-16-le")), written("a.csv", "question\na dog\nthe\n")
    assert "Or set encoding" in cli.error("sample", f"work_dir={trained()}", "prompt_file=wide.txt")
    assert "Set prompt_column" in cli.error("sample", f"work_dir={trained()}", "prompt_file=a.csv")
    for keys in (["prompt_file=wide.txt", "encoding=utf-16-le"], ["prompt_file=a.csv", "prompt_column=question"]):
        assert [sample["prompt"] for sample in cli.sample(trained(), *keys, "num_samples=1")] == ["a dog", "the"]


def test_a_prompt_without_its_label_is_named(cli):
    written("a.csv", "text,kind\n" + "ab,1\nba,2\n" * 15), written("p.csv", "prompt,label\na,1\na,\n")
    cli.train("run", "data.train=a.csv", "data.label_column=kind")
    assert "p.csv, line 3: the label is missing" in cli("sample", "work_dir=run", "prompt_file=p.csv").err


@pytest.mark.parametrize("almost", ["<mask>", "<MASK:3>", "[MASK]", "<mask 3>"])
def test_what_is_almost_a_gap_gets_a_warning(cli, trained, almost):
    assert "<mask:N>" in cli("sample", f"work_dir={trained()}", f"prompt=a{almost}b", "steps=1").err


def test_the_log_has_the_warnings_from_before_it_was_opened_and_no_control_character(cli):
    write_corpus(Path("a\x1b[31m.txt"))
    cli.train("run", "data.train=a\x1b[31m.txt", "data.split_by=line", "data.rows=document")
    text = Path("run/train.log").read_text()
    assert "in windows" in text and "a\\x1b[31m" in text and "\x1b" not in text


def test_cleaning_gives_the_text_of_the_papers():
    for benchmark, pairs in json.loads(shared("data/cleaning-expected.json").read_text()).items():
        assert [clean(pair["input"], benchmark) for pair in pairs] == [pair["expected"] for pair in pairs]


@pytest.mark.parametrize("benchmark", RULES)
def test_cleaning_gets_through_megabytes_of_marks_that_never_close(benchmark):
    """In quadratic time, each of these would take hours."""
    for unit in ("(", "( a ", '" a', "' ", " ", "a", "= ", "[ ", "{"):
        assert len(clean(f"x{unit * 500_000}x", benchmark)) > 250_000


def test_a_benchmarks_own_file_is_cleaned_line_by_line_as_the_hubs_rows_are():
    written("wiki.txt", " \n it 's \" a \n Ann 's ( b ) . \n"), written("ptb.txt", " N shares of <unk> fell N \n")
    rows = ["", " it's \" a\n", " Ann's (b).\n"]
    assert read("wiki.txt", clean="wikitext", split_by="line", keep_blank=True) == rows
    assert read("wiki.txt", clean="wikitext") == ["\n" + "".join(rows)]
    assert read("ptb.txt", clean="ptb", split_by="line") == ["N shares of ? fell N"]


@pytest.mark.parametrize(
    "contents",
    [
        "Survey export\n\nid,text\n1,one\n2,two\n",
        "Results, March 2024\nid,text\n1,one\n2,two\n",
        "Title,,\n# a, b, c\nid,text,x\n1,one,\n2,two,\n",
        "sep=;\nid;text\n1,5;one\n2;two\n",
        "weight, kg;text\n1;one\n2;two\n",
        "id,text\n1,one\n\ufeffid,text\n2,two\n",
        "A title\ntext\none\ntwo\n",
        "Text\nid,text\n1,one\n2,two\n",
        "# columns: id, text\nid,text\n1,one\n2,two\n",
    ],
)
def test_the_header_is_the_first_row_that_has_the_wanted_column(contents):
    assert read(written("a.csv", contents)) == ["one", "two"]


def test_a_cell_that_says_text_is_no_header():
    with pytest.raises(UserError, match="no column 'text'; it has 'id', 'type', 'body'"):
        read(written("a.csv", "id,type,body\n1,image,one\n2,text,two\n3,text,three\n"))


def test_a_first_row_that_says_text_does_not_displace_the_header():
    assert read(written("a.csv", ",type,text\n0,text,one\n1,image,two\n")) == ["one", "two"]


def test_a_table_of_one_column_is_not_misread():
    with pytest.raises(UserError, match="no column 'text'; it has 'word'"):
        read(written("a.csv", "word\n" + "one\n" * 9 + "text\ntwo\n"))
    with pytest.raises(UserError, match="2 cells, where the header has 1"):
        read(written("a.tsv", "text\n1\tone\n2\ttwo\n"))


@pytest.mark.parametrize("name", ["sequence.fasta.txt", "a.seq", "a.a3m"])
def test_fasta_is_read_under_any_name_and_with_a_final_nul(name):
    assert read(written(name, ">a b\nMKVLA\nGG\n>c\nMSS\n\0")) == ["MKVLAGG", "MSS"]
    assert read(written("a.txt", "> Well,\nsaid he.")) == ["> Well,\nsaid he."]


def test_a_gap_in_a_file_of_sequences_is_rejected_with_the_way(cli, trained):
    written("a.smi", "c1ccccc1<mask:3>O\nCCO\n")
    assert "Use a .txt file" in cli.error("sample", f"work_dir={trained()}", "prompt_file=a.smi")


@pytest.mark.parametrize("header", ["#,note,score", "n,P(a|b),score"])
def test_a_header_is_not_taken_for_a_comment_or_split_at_a_sign_in_a_name(header):
    Path("a.csv").write_text(f"{header}\n1,,3\n2,x,4\n")
    rows = [row for _, row in rows_of(Path("a.csv"), Reading())]
    assert len(rows) == 2 and rows[0] == dict(zip(header.split(","), ["1", "", "3"], strict=True))


def test_a_holdout_beside_validation_data_is_rejected(cli, corpus):
    Path("b.txt").write_text("other text")
    keys = [f"data.train={corpus}", "data.valid=b.txt", "data.holdout=0.2"]
    assert "data.holdout has no effect" in cli.error("prepare", *keys)
