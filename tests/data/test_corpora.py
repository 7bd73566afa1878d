"""Tokenizers, the cache, held-out data, and the presets."""

import sysconfig
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support import from_hub, write_corpus, write_jsonl

from jumpflow import UserError
from jumpflow.config.data import Corpus, DataConfig
from jumpflow.tokens import writing
from jumpflow.tokens.prepare import Corpora, prepare
from jumpflow.tokens.store import StoreWriter
from jumpflow.tokens.tokenizers import from_spec

AWKWARD = "the cat\t李明 <|endoftext|>  é\n"


def prepared(train, **keys):
    data = DataConfig(train=train, **{"tokenizer": "bytes"} | keys)
    return prepare(data, Corpora.find(data))


def texts(data, side):
    store = data.train[0] if side == "train" else next(iter(data.valid.values()))
    return [data.tokenizer.decode(store.document(i)[1][:-1].tolist()) for i in range(len(store.documents))]


@pytest.mark.parametrize("name", ["bytes", "char", "bpe", "gpt2"])
def test_tokenizers_lose_nothing_and_read_no_special_token_out_of_text(name):
    if name == "gpt2":
        from_hub("openai-community/gpt2")
    Path("a.txt").write_text(AWKWARD * 20)
    tokenizer = from_spec(prepared("a.txt", tokenizer=name).tokenizer.spec)
    ids = tokenizer.encode(AWKWARD)
    assert tokenizer.decode(ids) == AWKWARD and tokenizer.eos not in ids


@pytest.mark.parametrize("unknown", ["?", None])
def test_a_character_that_a_tokenizer_lacks_is_named(unknown):
    """Without an unknown token, the library would drop it without a word."""
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "?": 2}, [], unk_token=unknown)).save("tokenizer.json")
    Path("a.txt").write_text("abab\nabéb\n")
    keys = {"tokenizer": "tokenizer.json", "split_by": "line", "valid": "a.txt"}
    with pytest.raises(UserError, match=r"a\.txt, line 2: .*'é' \(U\+00E9\).*data\.allow_unknown"):
        prepared("a.txt", **keys)
    assert len(prepared("a.txt", **keys, allow_unknown=True).train[0].documents) == 2


def test_a_tokenizer_file_may_have_a_byte_order_mark():
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "é": 1}, []))
    Path("tokenizer.json").write_text(letters.to_str(), encoding="utf-8-sig")
    Path("a.txt").write_text("aéa"), Path("b.txt").write_text("é")
    assert prepared("a.txt", valid="b.txt", tokenizer="tokenizer.json").train[0].tokens.tolist() == [0, 1, 0, 2]


def test_the_cache_follows_contents_tokenizer_and_options():
    def tokens(**keys):
        return prepared("a.txt", valid="b.txt", **keys).train[0].tokens.tolist()

    Path("a.txt").write_text("ab\nc"), Path("b.txt").write_text("a\ncb")
    assert tokens() == [97, 98, 10, 99, 256]
    assert tokens(tokenizer="char") == [1, 2, 0, 3, 4]
    assert tokens(split_by="line") == [97, 98, 256, 99, 256]
    assert tokens(split_by="line", min_length=2) == [97, 98, 256]
    assert tokens(split_by="line", max_length=1) == [99, 256]
    Path("a.txt").write_text("ba\nc")
    assert tokens() == [98, 97, 10, 99, 256]


def test_a_half_written_cache_is_not_used_and_a_whole_one_is(monkeypatch):
    text = write_corpus(Path("a.txt"), seed=11).read_text()
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(StoreWriter, "finish", lambda self: 1 / 0)
        patched.setattr("shutil.rmtree", lambda *_, **__: None)  # a killed process cleans nothing up
        prepared("a.txt", cache_dir="cache")
    assert list(Path("cache/tokens").glob(".*.partial"))
    data = prepared("a.txt", cache_dir="cache")
    assert texts(data, "train")[0] + texts(data, "valid")[0] == text
    monkeypatch.setattr(StoreWriter, "add", None)
    assert texts(prepared("a.txt", cache_dir="cache"), "valid") == texts(data, "valid")


def test_tokens_do_not_depend_on_workers_or_batches(cli, corpus, monkeypatch):
    keys = [f"data.train={corpus}", "data.split_by=line"]
    tables = [
        cli.spawn(
            "prepare", *keys, f"data.num_workers={n}", f"data.cache_dir=c{n}", env={"TOKENIZERS_PARALLELISM": "true"}
        ).out
        for n in (1, 3)
    ]
    monkeypatch.setattr(writing, "BATCH", 100)
    assert tables[0] == tables[1] == cli("prepare", *keys, "data.cache_dir=c").out


def test_one_file_gives_its_last_tenth_whatever_the_tokenizer():
    text = write_corpus(Path("a.txt"), lines=2000).read_text()[:40_000]
    Path("a.txt").write_text(text)
    for tokenizer in ("bytes", "bpe"):
        data = prepared("a.txt", tokenizer=tokenizer)
        assert (texts(data, "train"), texts(data, "valid")) == ([text[:36_000]], [text[36_000:]])


def test_a_bpe_is_not_fitted_to_held_out_text():
    Path("a.txt").write_text("ab " * 3000 + "xy " * 333)
    tokenizer = prepared("a.txt", tokenizer="bpe").tokenizer
    assert (len(tokenizer.encode(" ab")), len(tokenizer.encode(" xy"))) == (1, 3)


def test_many_documents_are_held_out_whole_and_from_everywhere():
    Path("a.txt").write_text("".join(f"{i}\n" for i in range(1000)))
    data = prepared("a.txt", split_by="line")
    train, valid = ([int(text) for text in texts(data, side)] for side in ("train", "valid"))
    assert sorted(train + valid) == list(range(1000)) and abs(len(valid) - 100) <= 2
    assert np.diff(valid).max() < 20 and abs(np.mean(np.array(valid) % 2) - 0.5) < 0.1
    assert texts(prepared("a.txt", split_by="line", holdout=3), "valid") == ["997", "998", "999"]
    assert texts(prepared("a.txt", split_by="line", holdout=0.001), "valid") == ["999"]


def test_the_default_corpus_is_the_standard_library_with_whole_files_held_out():
    data, files = (
        prepared("stdlib"),
        {file.read_text("utf-8") for file in Path(sysconfig.get_path("stdlib")).glob("*.py")},
    )
    train, valid = set(texts(data, "train")), set(texts(data, "valid"))
    assert train | valid == files and not train & valid and len(valid) > 10


def test_caps_stop_the_reading(monkeypatch):
    monkeypatch.setattr(writing, "BATCH", 100)
    write_jsonl("a.jsonl", [{"text": "123456789"}] * 500 + [{"broken": "never reached"}])
    by_documents, by_tokens = (
        prepared("a.jsonl", max_documents=100),
        prepared("a.jsonl", max_tokens=900, tokenizer="bytes"),
    )
    assert len(texts(by_documents, "train") + texts(by_documents, "valid")) == 100
    assert (len(by_tokens.train[0].tokens), len(texts(by_tokens, "valid"))) == (900, 10)


# preset: its id, config, revision, column, the split that validates, a row, and that row once it is cleaned
PRESETS = {
    "wikitext103": (
        "Salesforce/wikitext",
        "wikitext-103-raw-v1",
        None,
        "text",
        "validation",
        ' = = A = = " b " ( c ) 1 @,@ 0 , d @-@ e \'s . \n',
        ' == A == "b" (c) 1,0, d-e\'s.\n',
    ),
    "wikitext2": (
        "Salesforce/wikitext",
        "wikitext-2-raw-v1",
        None,
        "text",
        "validation",
        " x @.@ y ; z \n",
        " x.y; z\n",
    ),
    "agnews": ("fancyzhx/ag_news", None, None, "text", "test", "Oil , up .", "Oil , up ."),
    "pubmed": (
        "ccdv/pubmed-summarization",
        "section",
        None,
        "article",
        "validation",
        "a ( b ) and / or",
        "a (b) and/or",
    ),
    "arxiv": ("ccdv/arxiv-summarization", "section", None, "article", "validation", "so , $ x", "so, $x"),
    "text8": ("afmck/text8", None, None, "text", "validation", " anarchism originated", " anarchism originated"),
    "lm1b": ("dvruette/lm1b", None, None, "text", "test", "It 's $ 5 , he said .", "It's $5, he said."),
    "ptb": (
        "ptb-text-only/ptb_text_only",
        None,
        "refs/convert/parquet",
        "sentence",
        "validation",
        "it is n't $ N a <unk>",
        "it isn't $1 a ?",
    ),
    "lambada": ("EleutherAI/lambada_openai", None, None, "text", "test", "“Hi” ", '\n"Hi"'),
    "openwebtext": ("Skylion007/openwebtext", None, None, "text", None, "a , b", "a , b"),
    "fineweb-edu": ("HuggingFaceFW/fineweb-edu", "CC-MAIN-2024-10", None, "text", None, "a , b", "a , b"),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_reads_a_stand_in_with_its_columns_and_splits(preset, monkeypatch):
    """The real `datasets` streams a local folder in the place of the hub's."""
    import datasets

    hub_id, config, revision, column, split, row, cleaned = PRESETS[preset]
    Path("hub").mkdir()
    count = 100_005 if preset == "openwebtext" else 40
    write_jsonl("hub/train.jsonl", [{column: "training" if split else row}] * count)
    if split:
        write_jsonl(f"hub/{split}.jsonl", [{column: row}, {column: ""}])
    load_dataset = datasets.load_dataset

    def stand_in(path, name, **options):
        assert (path, name, options) == (hub_id, config, {"revision": revision, "streaming": True})
        return load_dataset(str(Path("hub").absolute()), streaming=True)

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    keys = {"valid": preset if split else None, "cache_dir": "cache"}
    valid = texts(prepared(preset, **keys), "valid")
    blank = [""] * preset.startswith("wikitext")
    assert valid == [cleaned] * (1 if split else 100_000 if preset == "openwebtext" else 4) + blank
    monkeypatch.setattr(datasets, "load_dataset", None)  # a warm cache needs no network
    assert len(next(iter(prepared(preset, **keys).valid.values())).documents) == len(valid)


def test_stated_keys_outrank_a_training_preset_and_leave_other_presets_alone():
    bundle = {"fineweb-edu": Corpus(path="HuggingFaceFW/fineweb-edu", config="CC-MAIN-2024-10")}
    found = Corpora.find(
        DataConfig(train="fineweb-edu", valid=["lambada", "openwebtext"], config="mine", corpora=bundle)
    )
    described = [(c.reading.config, c.reading.split, c.holdout) for c in (*found.train, *found.valid)]
    assert described == [("mine", None, None), (None, "test", None), (None, None, 100_000)]
    named = DataConfig(valid="x", corpora={"x": Corpus(path="owner/name", split="test")})
    assert Corpora.find(named).valid[0].reading.split == "test"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"train": "text8"}, "both a preset and a local path"),
        ({"train": "./text8", "split": "test"}, "no splits"),
        ({"train": "ptb", "valid": "ptb", "corpora": {"ptb": Corpus(path="./text8")}}, "no splits"),
        ({"train": "owner/name", "holdout": 5, "max_tokens": 99}, "beyond max_tokens"),
    ],
)
def test_ambiguous_corpora_are_refused(keys, expected):
    Path("text8").write_text("abc")
    with pytest.raises(UserError, match=expected):
        Corpora.find(DataConfig(**keys))


def test_named_corpora_have_their_own_keys():
    write_jsonl("a.jsonl", [{"body": "one"}])
    Path("b.txt").write_text("two\nthree\n")
    corpora = {"first": Corpus(path="a.jsonl", text_column="body"), "second": Corpus(path="b.txt", split_by="line")}
    Path("c.txt").write_text("four\nfive\n")
    corpora["third"] = Corpus(path="c.txt", split_by="line")
    data = prepared(["first", "second"], valid=["third", "c.txt"], corpora=corpora)
    assert [len(store.documents) for store in data.train] == [1, 2]
    assert {name: len(store.documents) for name, store in data.valid.items()} == {"third": 2, "c": 1}


@pytest.mark.parametrize("faults", [[3], [17, 18, 40], [9] * 6])
def test_a_stream_goes_on_where_it_was_after_a_fault_of_the_network(monkeypatch, faults):
    import datasets

    from jumpflow.data import tables

    monkeypatch.setattr(tables, "WAITS", [0.001] * 5)
    monkeypatch.setattr(tables, "ROWS_PER_MARK", 4)
    files = [str(write_jsonl(f"{start}.jsonl", [{"n": n} for n in range(start, start + 15)])) for start in (0, 15, 30)]
    left, read = list(faults), []

    def unreliable(row):
        read.append(row["n"])
        if left[:1] == [row["n"]]:
            raise ConnectionError(left.pop(0))
        return row

    rows = tables._through_faults(
        datasets.load_dataset("json", data_files=files, streaming=True)["train"].map(unreliable), "a/b"
    )
    if len(faults) > 5:
        with pytest.raises(ConnectionError):
            list(rows)
    else:
        assert [row["n"] for row in rows] == [*range(45)] and len(read) <= 45 + 15 * len(faults)
