"""Scientists' files and models: FASTA, SMILES, binned labels, ESM, embeddings and log-odds."""

import csv
import gzip
import runpy
from pathlib import Path

import pytest
import torch
from support import ROOT, from_hub, read_jsonl, shared, write_causal_lm, write_jsonl, write_masked_lm

import jumpflow
from jumpflow.config.data import DataConfig
from jumpflow.data.corpora import locate
from jumpflow.data.documents import PIECE, documents
from jumpflow.data.files import open_bytes
from jumpflow.errors import UserError
from jumpflow.sampling.output import SampleFile
from jumpflow.sampling.samples import Sample
from jumpflow.tokens.tokenizers import ATOM

RESIDUES = "LAGVSERTIDPKQNFYMHWCXBUZO.-"


def read(name, contents=None, **keys):
    if contents is not None:
        Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return ["".join(each.pieces) for each in documents(locate(name, DataConfig(train=name, **keys), "train"))]


FASTA = ">sp|P1 one > two\nMKV\nLA*\n>empty\n>second\nG*G\n"


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.fasta", FASTA),
        ("a.FA", FASTA.replace("\n", "\r\n")),
        ("a.faa", "\ufeff\n; a comment\n" + FASTA.replace("\n", " \n\n").replace(">sec", "\ufeff>sec").rstrip()),
        ("a.Fna", FASTA.lower().replace("\n", "\r")),
        ("a.fa", ">a\n 1 MK VL\n 5 A\n*\n>b\nG*G*"),
        ("a.fasta.GZ", gzip.compress(FASTA.encode(), mtime=0)),
    ],
)
def test_a_fasta_record_is_a_document_of_residues(name, contents):
    assert read(name, contents) == ["MKVLA", "G*G"]


def test_long_lines_of_fasta_come_in_pieces():
    Path("a.fna").write_text(f">{'name ' * PIECE}\n{'acgt' * PIECE}*\n>b\nT\n")
    sizes = [len(piece) for each in documents(locate("a.fna", DataConfig(), "train")) for piece in each.pieces]
    assert read("a.fna") == ["ACGT" * PIECE, "T"] and max(sizes) <= PIECE


@pytest.mark.parametrize(
    "contents",
    [
        "CCO\t1\nc1ccccc1Br\t2\n",
        "smiles id\r\nCCO ethanol, or smiles\r\n\r\n  c1ccccc1Br",
        "\ufeffcanonical_SMILES\nCCO\ncanonical_SMILES\nc1ccccc1Br\n",
        '# from a vendor\nStructure,Name\n"CCO",a\nc1ccccc1Br,b\n',
        "1000 CCO\n1001 c1ccccc1Br\n",
        ",smiles\n0,CCO\n1,c1ccccc1Br\n",
        "NSC12 CCO\nNSC11 c1ccccc1Br\n",
        "name\tsmiles\nvitamin C\tCCO\nbromo benzene\tc1ccccc1Br |c:0|\n",
    ],
)
def test_a_smi_file_gives_its_molecules(contents):
    assert read("a.SMI", contents) == ["CCO", "c1ccccc1Br"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.fa", "MKV\n", "line 1: a FASTA record starts with"),
        ("a.fa", ">a\nMKV>b\nMK\n", "line 2.*A header must start a line"),
        ("a.fa", ">a\nMKV\n".encode("utf-16"), "not utf-8"),
        ("a.smi", "CCO\nCCN\nNone\n", "line 3: 'None' is no SMILES"),
        ("a.smi", "1\n2\n3\n", "is no SMILES"),
        ("a.fastq", "@a\nACGT\n+\nIIII\n", "Convert it to FASTA"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, contents, message):
    with pytest.raises(UserError, match=message):
        read(name, contents)


def test_an_alignment_loses_its_insertions_and_its_annotations():
    a3m = "#8\t1\n>ss_pred\nCCHH\n>query\nMK-Y\n>hit\nMaaK\n.Ty-\n"
    assert read("a.a3m", a3m) == ["MK-Y", "MKT-"] and read("a.fas", ">a\nMk\nV\n") == ["MKV"]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", "text\nCCO \n c1ccccc1Br\n"),
        ("a.jsonl", '{"text": "CCO\\n"}\n{"text": "c1ccccc1Br"}'),
        ("a.txt", "SMILES\nCCO ethanol\nc1ccccc1Br \n"),
    ],
)
def test_a_blank_or_a_name_never_becomes_an_atom(cli, name, contents):
    Path(name).write_text(contents)
    assert jumpflow.load(cli.train("run", f"data.train={name}", "data.tokenizer=smiles")).tokenizer.atoms == sorted(
        ["C", "O", "c", "1", "Br"]
    )


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.fasta", ">one\nth\ne\n>two\ncat\n"),
        ("a.txt.gz", gzip.compress(b"THE\r\n\r\nCAT", mtime=0)),
        ("a.csv", "A title\nid;prompt\n1;THE\n2;CAT\n"),
    ],
)
def test_prompts_are_read_as_data_is(cli, trained, name, contents):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    samples = cli.sample(trained(), f"prompt_file={name}", "num_samples=1")
    assert [sample["prompt"] for sample in samples] == ["THE", "CAT"]


def test_a_column_of_measurements_is_no_column_of_classes(cli):
    write_jsonl("a.jsonl", [{"text": "ab", "y": n / 7, "stars": n % 9 / 2} for n in range(60)])
    assert "data.label_bins" in cli.error("prepare", *cli.small, "data.train=a.jsonl", "data.label_column=y")
    assert len(jumpflow.load(cli.train("run", "data.train=a.jsonl", "data.label_column=stars")).labels) == 9


@pytest.mark.parametrize("name", ["out.fasta", "out.SMI", "out.a3m", "out.smi.gz", "out.fa.xz"])
def test_samples_are_read_back_as_they_were_written_or_kept_in_comments(name):
    file = SampleFile(name, responses_only=False)
    for number, text in enumerate(["C" * 130, "", "CN\nCO\n", ">C C"], 1):
        file.write(number, Sample(text, [], label="a\nb"))
    file.close()
    assert read(name) == ["C" * 130, "CN", "CO"]
    with open_bytes(Path(name)) as stream:
        assert b'">C C"' in stream.read()


def test_smiles_are_split_by_atoms():
    assert ATOM.findall("ClC[NH3+]Br%12c1Sc[C") == ["Cl", "C", "[NH3+]", "Br", "%12", "c", "1", "S", "c", "[", "C"]


def test_molecules_take_a_row_each_and_are_written_back(cli):
    Path("a.smi").write_text("SMILES id\n" + "".join(f"C{'Cl' * (n % 3)}[O-] {n}\n" for n in range(60)))
    run = jumpflow.load(cli.train("run", "data.train=a.smi", "data.tokenizer=smiles", "optim.n_iters=40"))
    assert run.config.data.rows == "document" and run.tokenizer.atoms == ["C", "Cl", "[O-]"]
    cli("sample", "work_dir=run", "output=out.smi")
    assert read("out.smi") == [line for sample in run.sample() for line in sample.text.split()]
    with pytest.raises(UserError, match=r"cannot represent '\[Na\+\]'"):
        run.score(["C[Na+]"])
    cli("export", "work_dir=run", "output=export")
    assert jumpflow.load("export").sample() == run.sample()
    assert jumpflow.load(cli.train("packed", "data.train=a.smi", "data.rows=packed")).config.data.rows == "packed"


def test_numeric_labels_are_binned_by_the_training_datas_quantiles_or_by_edges(cli):
    write_jsonl("a.jsonl", [{"text": "abcd"[n // 10] * 3, "y": n / 10} for n in range(40)])
    write_jsonl("b.jsonl", [{"text": "dd", "y": 99}, {"text": "aa", "y": "-1e3"}, {"text": "bb", "y": 1.0}])
    keys = ["data.train=a.jsonl", "data.valid=b.jsonl", "data.label_column=y"]
    cli.train("run", *keys, "data.label_bins=4", "optim.n_iters=80", "training.stop_at=3")
    run = jumpflow.load(cli.train("run", *keys, "data.label_bins=4", "optim.n_iters=80"))
    assert run.labels == ("0", "1", "2", "3") and run.config.data.label_edges == [1, 2, 3]
    assert [run.sample(label=n, temperature=0)[0].text for n in range(4)] == ["aaa", "bbb", "ccc", "ddd"]
    Path("my.py").write_text("def f(texts): return [0] * len(texts)")
    cli.evaluate("run", "data=b.jsonl", "metrics=my.py:f", "num_samples=3", "scores=s.jsonl")
    assert [line["label"] for line in read_jsonl("s.jsonl")] == ["3", "0", "1"]
    assert jumpflow.load(cli.train("edges", *keys, "data.label_bins=[3.6]")).labels == ("0", "1")

    train = ["train", *cli.small, "work_dir=refused", "data.train=a.jsonl"]
    assert "rising edges" in cli.error(*train, "data.label_column=y", "data.label_bins=[2,1]")
    assert "Set data.label_column" in cli.error(*train, "data.label_bins=2")
    assert "has 'aaa'" in cli.error(*train, "data.label_column=text", "data.label_bins=2")


@pytest.fixture
def esm():
    """A tiny random one, saved as the published ones are."""
    import transformers

    Path("esm").mkdir()
    Path("vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, "<null_1>", "<mask>"]))
    tokenizer = transformers.EsmTokenizer("vocab.txt")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    kind = {"position_embedding_type": "rotary", "token_dropout": True, "max_position_embeddings": 34}
    ids = {"vocab_size": 33, "mask_token_id": 32, "pad_token_id": 1}
    torch.manual_seed(0)
    theirs = transformers.EsmForMaskedLM(transformers.EsmConfig(**sizes, **kind, **ids, initializer_range=0.3)).eval()
    theirs.lm_head.bias.data.normal_()[[0, 3, 29, 30, 31]] = -20  # as in the published ones, only residues are likely
    theirs.save_pretrained("esm")
    tokenizer.save_pretrained("esm")
    return theirs, tokenizer


@torch.no_grad()
def their_log_odds(theirs, tokenizer, sequence, changes):
    ids = tokenizer(sequence, return_tensors="pt").input_ids
    masked = ids.index_fill(1, torch.tensor(list(changes)), tokenizer.mask_token_id)
    logits = theirs(masked).logits[0]
    return sum(float(logits[i, tokenizer.get_vocab()[new]] - logits[i, ids[0, i]]) for i, new in changes.items())


def test_esm_gives_transformers_log_odds_in_one_pass_for_each_set_of_sites(esm):
    run, rows = jumpflow.load("esm"), []
    run.network.body.register_forward_hook(lambda _, __, output: rows.append(len(output.logits)))
    odds = run.log_odds("MKVLAG", ["M24A", "G29W:K25P", "M24C", "K25A, G29G", "V26V"], offset=24)
    changes = [{1: "A"}, {6: "W", 2: "P"}, {1: "C"}, {2: "A", 6: "G"}, {3: "V"}]
    assert odds == pytest.approx([their_log_odds(*esm, "MKVLAG", own) for own in changes], abs=1e-4)
    assert sum(rows) == 3 and run.log_odds("MKV", []) == []


@pytest.mark.parametrize(
    ("mutant", "message"),
    [
        ("K1A", "states K at 1, and with offset=1 the text has M"),
        ("M0A", "numbered 1 to 3 with offset=1"),
        ("M1", "is no mutant"),
        ("M1del", "cannot represent"),
        ("M1AA", "one token each"),
        ("M1A:M1C", "a site twice"),
    ],
)
def test_a_mutant_that_does_not_fit_is_refused(esm, mutant, message):
    with pytest.raises(UserError, match=message):
        jumpflow.load("esm").log_odds("MKV", [mutant])


def test_our_own_mask_models_give_log_odds_and_others_say_why_not(trained):
    run = jumpflow.load(trained())
    posterior = run.log_posterior([[*b"the c", 257, *b"t sees"]], 0.9)[0, 5]
    (odds,) = run.log_odds("the cat sees", ["a6x"])
    assert odds == pytest.approx(float(posterior[ord("x")] - posterior[ord("a")]), abs=1e-4) and odds < 0
    with pytest.raises(UserError, match="needs the mask source"):
        jumpflow.load(trained("uniform")).log_odds("the", ["t1a"])


@torch.no_grad()
def test_embeddings_are_the_mean_of_transformers_last_states(esm):
    texts = ["MKVLAG", "GA"]
    bert, causal = write_masked_lm("bert")[0], write_causal_lm("llama", "llama")
    for folder, theirs in (("esm", esm[0]), ("bert", bert), ("llama", causal)):
        run = jumpflow.load(folder)
        for text, ours in zip(texts, run.embed(texts), strict=True):
            head, tail = ([], []) if folder == "llama" else ([run.tokenizer.bos], [run.tokenizer.eos])
            states = theirs.base_model(torch.tensor([head + run.tokenizer.encode(text) + tail])).last_hidden_state[0]
            torch.testing.assert_close(ours, states[len(head) :][: len(text)].mean(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "key", ["data.rows=document", "flow.block_size=4", "flow.path=edit", "flow.source_distribution=uniform"]
)
def test_an_embedding_depends_on_its_text_alone(cli, key):
    run, texts = jumpflow.load(cli.train("run", key, "data.split_by=line")), ["the cat", "a", "one bird sees"]
    together = run.embed(texts)
    torch.testing.assert_close(together, run.embed(texts, batch_size=1), atol=1e-5, rtol=0)
    assert together.shape == (3, 32) and torch.pdist(together).min() > 0.01
    for bad, message in (("a", "not one string"), ([""], "0 tokens"), (["a" * 17], "takes 1 to 16")):
        with pytest.raises(UserError, match=message):
            run.embed(bad)


def test_esm_stays_finite_on_a_row_of_masks_alone(esm):
    assert not jumpflow.load("esm").log_posterior([[33, 33, 33]], 0.0).isnan().any()


def test_the_protein_example_fine_tunes_and_redesigns_a_span(esm, capsys):
    Path("a.fasta").write_text("".join(f">{n}\n{RESIDUES[n % 7 : 8 + n % 13]}\n" for n in range(40)))
    runpy.run_path(str(ROOT / "examples/proteins.py"))["main"]("a.fasta", "a.fasta", 3, 5, 3, "esm")
    original, *designs = (line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert original == "GVS" and len(designs) == 8 and all(len(design) == 3 for design in designs)


def test_the_published_esm_scores_a_real_protein_as_transformers_does():
    import transformers

    name, sequence = from_hub("facebook/esm2_t6_8M_UR50D"), read(str(shared("data/P62593.fasta")))[0]
    with shared("data/blat_dms.csv").open() as file:
        mutants = [row["mutant"] for row in csv.DictReader(file)][::2000]
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    expected = [their_log_odds(*theirs, sequence, {int(mutant[1:-1]): mutant[-1]}) for mutant in mutants]
    assert jumpflow.load(f"hf://{name}").log_odds(sequence, mutants) == pytest.approx(expected, abs=1e-4)


def test_the_metrics_for_molecules_count_as_they_say():
    pytest.importorskip("rdkit")
    metrics = runpy.run_path(str(ROOT / "examples/molecules.py"))
    texts = ["CCO", "OCC", "CN", "C1C", "", "CC CC", "C(C)(C)(C)(C)C", "N"]
    assert metrics["valid"](texts) == [True, True, True, False, False, False, False, True]
    figures = metrics["molecules"](texts, ["C(O)C"])
    assert [figures[name] for name in ("valid", "distinct", "novel")] == [4 / 8, 3 / 4, 2 / 3]
    assert 0.3 < figures["qed"] < 0.45
