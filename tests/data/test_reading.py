"""Users' files, in the forms in which they are really saved."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import write_jsonl

from jumpflow import UserError
from jumpflow.config.data import DataConfig
from jumpflow.data import documents, tables
from jumpflow.data.corpora import locate
from jumpflow.tokens.prepare import Corpora, prepare

TEXTS = ["null", "NA", "007", "1e5", "2020-01-01", 'she said, "yes"; no', "two\nlines", "café 李明", " spaced "]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
CSV = "id,text\n" + "".join(f"{i},{text}\n" for i, text in enumerate(QUOTED))
JSONL = "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(TEXTS))


def store(path, **keys):
    data = DataConfig(train=str(path), valid=None, **{"tokenizer": "bytes"} | keys)
    return prepare(data, Corpora([locate(str(path), data, "train")], [])).train[0]


def read(path, **keys):
    found = store(path, **keys)
    return [bytes(found.document(i)[1][:-1].tolist()).decode() for i in range(len(found.documents))]


def written(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return name


FORMS = {
    "clean.csv": CSV,
    "bom and crlf é.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "a[1].csv": "\n,\n" + CSV.replace("\n1,", "\n\n,\n1,") + "\n\n",
    "UPPER.CSV": CSV.replace("id,text", "ID, Text "),
    "semicolon.csv": "id;text\n" + "".join(f"1,5;{text}\n" for text in QUOTED),
    "spaced.csv": "id, text\n" + "".join(f"1, {text}\n" for text in QUOTED),
    "single.csv": "text\n" + "".join(f"{text}\n" for text in QUOTED),
    "trailing.csv": "text,,\n" + "".join(f"{text},,\n" for text in QUOTED),
    "tabs.tsv": "text\tid\n" + "".join(f"{text}\t1\n" for text in QUOTED),
    "clean.jsonl": JSONL,
    "bom.JSONL": "\ufeff\r\n" + JSONL.replace("}\n", "}\r\n\r\n").replace('"text"', '"Text"'),
    "lines.json": JSONL,
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "array.jsonl": json.dumps([{"text": text} for text in TEXTS]),
    "a.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "a.jsonl.BZ2": bz2.compress(JSONL.encode()),
    "a.json.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(name):
    assert read(written(name, FORMS[name])) == TEXTS


def test_parquet_and_saved_folders_give_it_too():
    import datasets

    pyarrow.parquet.write_table(pyarrow.table({"Text": TEXTS}), "a[1].parquet")
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows, validation=rows.select([0])).save_to_disk("splits")
    assert (
        read("a[1].parquet") == read(written("a.parquet.gz", gzip.compress(Path("a[1].parquet").read_bytes()))) == TEXTS
    )
    assert read("one") == read("splits") == TEXTS
    assert read("splits", split="validation") == ["null"]
    with pytest.raises(UserError, match="it has train, validation"):
        read("splits", split="test")


def test_a_single_column_may_hold_bare_commas():
    assert read(written("a.csv", "text\none, two; three\n")) == ["one, two; three"]


def test_quotes_can_be_plain_text():
    assert read(written("a.tsv", BROKEN["quotes.tsv"][0]), unquoted=True) == ['"Stop', '6 feet 2"']


def test_ids_written_as_text_are_not_cut_in_two():
    assert set(store(written("a.txt", "1234\n" * 10_000), tokenizer="ids", vocab_size=2000).tokens) == {1234}


def test_text_is_a_document_a_file_or_a_line():
    written("folder/b.txt", "\ufeffone\r\n\r\n two\r\n")
    written("folder/a.md.gz", gzip.compress(b"zero"))
    written("folder/empty.txt", "")
    written("folder/.DS_Store", b"\0\xff")
    assert read("folder") == ["zero", "one\n\n two\n"]
    assert read("folder/*.txt", split_by="line") == ["one", " two"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_until_it_is_named(encoding):
    written("old.txt", "café".encode(encoding))
    with pytest.raises(UserError, match=r"old\.txt.*data\.encoding"):
        read("old.txt")
    assert read("old.txt", encoding=encoding) == ["café"]


@pytest.mark.parametrize("split_by", ["file", "line"])
def test_cutting_a_huge_line_changes_no_token(split_by, corpus, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 50)
    text = corpus.read_text().replace("\n", "  ")
    data = DataConfig(
        train=written("line.txt", text), valid=written("other.txt", "a"), split_by=split_by, vocab_size=300
    )
    prepared = prepare(data, Corpora.find(data))
    assert prepared.train[0].tokens[:-1].tolist() == prepared.tokenizer.encode(text)


def test_ids_come_from_arrays_and_lists():
    ids = np.arange(40_000) % 70
    np.save("flat.npy", ids.astype(">i4"))
    np.save("rows.npy", ids.reshape(-1, 100))
    ids.astype(np.uint16).tofile("flat.bin")
    write_jsonl("lists.jsonl", [{"text": row.tolist()} for row in ids.reshape(2, -1)])
    written("flat.npy.gz", gzip.compress(Path("flat.npy").read_bytes()))
    for name in ("flat.npy", "rows.npy", "flat.bin", "lists.jsonl", "flat.npy.gz"):
        assert store(name, tokenizer="ids", vocab_size=70).tokens.tolist() == ids.tolist()
    with pytest.raises(UserError, match=r"rows\.npy, row 1: the id 69 is outside"):
        store("rows.npy", tokenizer="ids", vocab_size=69)
    with pytest.raises(UserError, match=r"data\.tokenizer=ids"):
        store("flat.bin", tokenizer="bpe")


def test_ids_above_65535_survive():
    np.save("big.npy", [70_000, 1, 99_999])
    assert store("big.npy", tokenizer="ids", vocab_size=100_000).tokens.tolist() == [70_000, 1, 99_999]


BROKEN = {
    "column.csv": ("id,body\n1,x\n", "no column 'text'; it has 'id', 'body'. Set data.text_column"),
    "title.csv": ("Export of May\nid,body\n1,x\n", "it has 'id', 'body'"),
    "twice.csv": ("text,text\na,b\n", "2 columns named"),
    "ragged.csv": ("id,text\n1,a\n2,b,c\n", "line 3: broken row"),
    "short.csv": ("id,text\n\n1\n", "line 3: broken row"),
    "spill.csv": ("text,note\nHello, world,\n", "line 2: broken row"),
    "cut.csv": ("id,text,note\n2,trunc\n", "line 2: broken row"),
    "quotes.tsv": ('id\ttext\n1\t"Stop\n2\t6 feet 2"\n', "data.unquoted"),
    "cut.bin.gz": (gzip.compress(b"a\0" * 99999, mtime=0)[:-20], "Cannot read"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "line 2: broken row"),
    "line.jsonl": ('{"text": "a"}\n\n{"text": "b\n', "line 3: broken JSON"),
    "key.jsonl": ('{"text": "a"}\n{"body": "b"}\n', "line 2 has no column 'text'"),
    "null.jsonl": ('{"text": null}\n', "line 1: expected text"),
    "floats.jsonl": ('{"text": [1.5]}\n', "line 1: expected text"),
    "surrogate.jsonl": ('{"text": "a"}\n{"text": "\\ud800"}\n', "line 2"),
    "empty.txt": (" \n", "is empty"),
    "header.csv": ("text\n", "is empty"),
    "nul.txt": ("abc".encode("utf-16-le"), "data.encoding"),
    "cut.txt.gz": (gzip.compress(bytes(range(32, 127)) * 999, mtime=0)[:-20], "Cannot read"),
    "odd.bin": (b"\1\0\2", "cut short"),
    "fake.parquet": ("text", "as Parquet"),
    "fake.npy": ("not an array", "as a NumPy array"),
    "book.xlsx": ("PK", "Save it as text"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_bad_input_is_named(name):
    contents, expected = BROKEN[name]
    with pytest.raises(UserError) as error:
        store(written(name, contents))
    assert name in str(error.value) and expected in str(error.value)


def test_a_json_array_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "JSON_ARRAY_LIMIT", 100)
    with pytest.raises(UserError, match="Save it as JSON Lines"):
        read(written("big.json", FORMS["array.json"]), cache_dir="cache")


def test_a_folder_of_tables_with_a_readme_is_ambiguous():
    written("set/README.md", "About this data")
    written("set/a.jsonl", JSONL)
    with pytest.raises(UserError, match=r"set/\*\.jsonl"):
        read("set")


def test_an_unreachable_hub_is_named(cli):
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hf").absolute())}
    message = cli.spawn("prepare", "data.train=owner/name", env=env, status=1).err
    assert "owner/name is no local path, and reading it from the hub failed" in message and "Traceback" not in message
