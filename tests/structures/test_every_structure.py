"""What every structure must do, and what works with records: it either gives the right thing, or is rejected."""

import json
import math
from collections import Counter
from itertools import product
from pathlib import Path

import networkx
import numpy as np
import pytest
import torch
from support import assert_same_run, losses, randomised, write_jsonl

import jumpflow
from jumpflow import UserError, flow
from jumpflow.flow.paths.fields import Fields
from jumpflow.model import Shape
from jumpflow.model.relational import RelationalTransformer
from jumpflow.structures import Array, Graph
from jumpflow.structures.molecule import Molecule
from jumpflow.structures.table import Table

RNG = np.random.default_rng(0)
RECORDS = {
    "table": [{"a": "xyz"[n % 3], "b": n % 5 + 0.5, "c": None if n % 4 else "k", "d": "same"} for n in range(40)],
    "array": list(RNG.integers(1, 5, (40, 2, 3))),
    "graph": [networkx.gnp_random_graph(3 + n % 2, 0.5, n) for n in range(40)],
    "molecule": ["CCO", "C=O", "C1CC1", "N#CC"] * 10,
}
KINDS = {"table": Table, "array": Array, "graph": Graph, "molecule": Molecule}
SMALL = {"model.hidden_size": 16, "model.n_blocks": 2, "optim.n_iters": 4, "training.batch_size": 4}
SMALL |= {"training.num_samples": 0, "training.eval_freq": 4, "logging.log_freq": 2}
each_kind = pytest.mark.parametrize("kind", KINDS)


def structure_of(kind):
    return KINDS[kind](**json.loads(json.dumps(KINDS[kind].fit(RECORDS[kind]))))


def train(kind, folder="run", **keys):
    return jumpflow.train(SMALL | {"data.structure": kind, "work_dir": folder} | keys, records=RECORDS[kind])


@each_kind
def test_any_tokens_decode_to_a_record_that_can_be_shown_and_written(kind):
    structure = structure_of(kind)
    records = [structure.decode(RNG.integers(np.array(structure.sizes)[structure.fields]), RNG) for _ in range(30)]
    records.append(structure.decode(np.zeros_like(structure.fields), RNG))
    assert all("\n" not in structure.text(record) for record in records)
    assert structure.write(records, ".jsonl").count(b"\n") == 31
    assert all(relation.shape == (len(structure.fields),) * 2 for relation in structure.relations)


@each_kind
def test_the_network_tells_fields_and_labels_apart_and_a_record_does_not_depend_on_its_batch(kind):
    structure = structure_of(kind)
    size, length = max(structure.sizes), len(structure.fields)
    shape = Shape(size, 16, 2, 2, n_labels=2, output_size=sum(structure.sizes))
    network = randomised(RelationalTransformer(shape, structure))
    rows = []
    network.embedding.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0]))
    tokens = torch.arange(size + 1)[:, None].expand(-1, length)
    tokens = torch.where(tokens < torch.tensor(structure.sizes)[structure.fields], tokens, size)
    labelled = torch.cat([size + 1 + torch.arange(size + 1)[:, None] % 2, tokens], dim=1)
    logits = network(labelled, torch.zeros(size + 1))
    assert rows[0].unique().tolist() == list(range(len(network.embedding.weight)))
    torch.testing.assert_close(network(labelled[1:2], torch.zeros(1)), logits[1:2], atol=1e-5, rtol=1e-5)


@each_kind
def test_a_run_resumes_exactly_and_its_export_samples_and_scores_alike(kind, cli):
    whole = train(kind, "whole")
    train(kind, **{"training.stop_at": 2})
    cli("train", "work_dir=run")
    assert_same_run("whole", "run")
    cli("export", "work_dir=run", "output=export")
    exported = jumpflow.load("export")
    assert exported.sample(batch_size=1) == whole.sample() and exported.sample(seed=1) != whole.sample()
    assert exported.score(RECORDS[kind][:3]) == whole.score(RECORDS[kind][:3])


def test_two_ranks_train_and_sample_as_one_does(cli):
    write_jsonl("rows.jsonl", RECORDS["table"])
    keys = [
        *(f"{key}={value}" for key, value in SMALL.items()),
        "data.structure=table",
        "data.train=rows.jsonl",
        "optim.optimizer=adamw",
        "optim.eps=1e-3",  # or rounding decides the sign of an update
    ]
    cli("train", *keys, "work_dir=one")
    cli.on_ranks(2, "train", *keys, "work_dir=two")
    assert_same_run("one", "two", tolerance=1e-5)
    cli("sample", "work_dir=one", "num_samples=5", "output=one.csv")
    cli.on_ranks(2, "sample", "work_dir=one", "num_samples=5", "output=two.csv")
    assert Path("one.csv").read_bytes() == Path("two.csv").read_bytes()


class Independent(torch.nn.Module):
    """The exact denoiser of two independent columns."""

    def __init__(self, *columns):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.tensor([share for column in columns for share in column]).log())

    def forward(self, x_t, t):
        return self.logits.expand(*x_t.shape, -1)


@pytest.mark.parametrize("source", ["mask", "uniform", "unigram"])
def test_with_the_exact_denoiser_the_bound_is_the_entropy_and_samples_have_the_distribution(source):
    columns = [0.25, 0.75], [0.5, 0.25, 0.125, 0.125]
    make = {"mask": lambda p: flow.MaskSource(len(p)), "uniform": lambda p: flow.TokenSource.uniform(len(p))}
    make["unigram"] = lambda p: flow.TokenSource.unigram(torch.tensor(p) * 50)
    path, network = Fields([flow.MixturePath(make[source](column)) for column in columns]), Independent(*columns)
    tokens = torch.tensor(list(product([0, 1, 1, 1], [0, 0, 0, 0, 1, 1, 2, 3])))
    records = flow.Sequences(tokens, tokens >= 0, fields=torch.arange(2).expand_as(tokens))
    bounds = flow.estimate_bounds(network, path, records, draws=256, seed=[0], batch_size=2048)
    mean, stderr = flow.mean_and_stderr(bounds.elbo.mean(1))
    assert mean == pytest.approx(-sum(p * math.log(p) for column in columns for p in column), abs=4 * stderr + 1e-5)
    assert stderr < 0.05

    rngs = [np.random.default_rng(number) for number in range(1600)]
    sampler = lambda chain: flow.samplers.flow(chain, [0, 0.5, 1])  # noqa: E731
    drawn = Counter(map(tuple, flow.sample(network, path, sampler, records[[0] * 1600], rngs).tolist()))
    expected = {(a, b): columns[0][a] * columns[1][b] for a in range(2) for b in range(4)}
    assert {pair: count / 1600 for pair, count in drawn.items()} == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("table", {"flow.source_distribution": "unigram", "flow.loss_function": "elbo"}),
        ("table", {"flow.source_distribution": "uniform", "flow.loss_function": "generalized_kl"}),
        ("table", {"flow.source_distribution": "uniform", "model.predicts_posterior": True}),
        ("table", {"model.architecture": "transformer"}),
        ("table", {"model.architecture": "dit", "model.cond_dim": 8, "optim.optimizer": "adamw", "optim.lr": 0.02}),
        ("array", {"flow.path": "metric"}),
        ("array", {"flow.source_distribution": "hybrid"}),
    ],
)
def test_other_paths_losses_and_networks_learn_records(kind, keys, monkeypatch):
    same = {"table": [*RECORDS["table"][:5], *RECORDS["table"][:1] * 95], "array": RECORDS["array"][:1] * 100}
    monkeypatch.setitem(RECORDS, kind, same[kind])
    options = {"optim.n_iters": 50, "training.batch_size": 8, "training.eval_freq": 50, "model.hidden_size": 32}
    run = train(kind, **options | keys)
    usual = run._model.blueprint.structure.text(same[kind][0])
    assert Counter(sample.text for sample in run.sample(num_samples=20, steps=8))[usual] >= 12


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"flow.source_distribution": "hybrid"}, "several vocabularies"),
        ({"flow.path": "metric"}, "several vocabularies"),
        ({"flow.path": "edit"}, "for text|several vocabularies"),
        ({"flow.block_size": 2}, "no such order"),
        ({"data.tokenizer": "char"}, "data.tokenizer is for text"),
        ({"data.label_column": "a"}, "any can be given"),
        ({"data.options.categorys": ["a"]}, "Did you mean data.options.categories"),
        ({"training.perplexity_freq": 2}, "needs a model of text"),
        ({"training.metrics": "graph"}, "needs a model with data.structure=graph"),
        ({"data.structure": "text"}, "records needs a data.structure"),
    ],
)
def test_what_cannot_work_with_a_table_is_rejected_before_a_step(keys, message):
    with pytest.raises(UserError, match=message):
        train("table", **keys)
    assert not Path("run/checkpoints/checkpoint.pth").exists()


@pytest.fixture(scope="module")
def table(tmp_path_factory, cache):
    return train("table", tmp_path_factory.mktemp("table") / "run", **{"optim.n_iters": 20, "training.eval_freq": 20})


@pytest.mark.parametrize(
    "sampler", ["flow", "ancestral", "spread", "random_order", "confidence", "margin", "entropy_bounded", "threshold"]
)
def test_every_sampler_keeps_what_is_given_and_fills_what_is_empty(table, sampler):
    options = {"eta": 1.0} if sampler == "flow" else {"top_k": 4}
    rows = [
        sample.value for sample in table.sample(given={"a": "y", "c": None}, sampler=sampler, guidance=2, **options)
    ]
    assert {(row["a"], row["c"], row["d"]) for row in rows} == {("y", "k", "same")}


def test_options_for_text_are_rejected(table, cli, trained):
    for options in ({"prompt": "a"}, {"regex": "a"}, {"length": 2}, {"stop": "a"}, {"ban": [0]}, {"chat": True}):
        with pytest.raises(UserError, match="needs a model of text"):
            table.sample(**options)
    for words in (["sample", "live=true"], ["eval", "metrics=generative"], ["chat"], ["frontier"]):
        assert "needs a model of text" in cli.error(*words, f"work_dir={table.config.work_dir}")
    assert "given needs a model of records" in cli.error("sample", f"work_dir={trained()}", "given.a=b")
    distil = ["experiment=distill", f"init_from={table.config.work_dir}", "flow.sampling_steps=2", "work_dir=student"]
    assert "needs one vocabulary" in cli.error("train", *distil)


def likes_z(values):
    return [float(row["a"] == "z") for row in values]


def test_a_reward_steers_records_in_sampling_and_in_reinforcement_learning(table):
    steered = table.sample(num_samples=20, reward=likes_z, reward_weight=8)
    assert [sample.reward for sample in steered] == likes_z([sample.value for sample in steered])
    assert np.mean([sample.reward for sample in steered]) > 0.8
    keys = {"experiment": "rl", "init_from": table.config.work_dir, "rl.reward": likes_z, "work_dir": "tuned"}
    tuned = jumpflow.train(keys | {"optim.n_iters": 24, "optim.lr": 0.01, "training.num_samples": 0})
    assert np.mean(likes_z([sample.value for sample in tuned.sample(num_samples=50)])) > 0.7


def test_a_reward_gets_what_is_given_and_the_structure_and_cannot_ask_for_the_real_records(table):
    seen = []

    def reward(given, structure):
        seen.extend((own, type(structure)) for own in given)
        return [0.0] * len(given)

    table.sample(given={"a": "y"}, reward=reward, num_samples=1)
    keys = {"experiment": "rl", "init_from": table.config.work_dir, "optim.n_iters": 1, "training.eval_freq": 0}
    jumpflow.train(keys | {"rl.reward": reward, "training.sampling.given.a": "y", "work_dir": "tuned"})
    assert len(seen) > 40 and all(each == ({"a": "y"}, Table) for each in seen)
    with pytest.raises(UserError, match="training_values, which nothing gives"):
        jumpflow.train(keys | {"rl.reward": lambda training_values: [], "work_dir": "other"})
    assert not Path("other").exists()


def test_without_masks_a_given_cell_is_still_followed():
    rows = [dict.fromkeys("abc", "wxyz"[number % 4]) for number in range(200)]
    keys = {"data.structure": "table", "flow.source_distribution": "uniform", "optim.n_iters": 400}
    run = jumpflow.train(keys | {"training.batch_size": 32, "training.eval_freq": 0}, records=rows)
    assert np.mean([each.value["c"] == "x" for each in run.sample(given={"a": "x"}, num_samples=100, steps=16)]) > 0.9


def test_a_path_with_noise_of_its_own_is_rejected_for_several_fields():
    class Own(flow.MixturePath):
        def start(self, rng, count):
            return np.zeros(count, int)

    with pytest.raises(UserError, match="several vocabularies"):
        Fields([Own(flow.MaskSource(size)) for size in (2, 3)])


def test_a_row_of_empty_cells_is_a_record_to_fill(table, cli):
    Path("holes.csv").write_text("a,b\ny,\n,\n\nz,\n")
    cli("sample", f"work_dir={table.config.work_dir}", "prompt_file=holes.csv", "num_samples=1", "output=filled.csv")
    _, first, _, last = Path("filled.csv").read_text().splitlines()
    assert (first[0], last[0]) == ("y", "z")


def test_a_named_column_of_records_must_be_there(cli):
    write_jsonl("a.jsonl", [{"tokens": [1, 2]}] * 20)
    assert "no column 'cells'" in cli.error(
        "prepare", "data.structure=array", "data.train=a.jsonl", "data.text_column=cells"
    )


def test_labels_condition_a_graph_and_can_be_added_to_a_trained_run():
    graphs = [networkx.complete_graph(4) if n % 2 else networkx.empty_graph(4) for n in range(40)]
    for each in graphs:
        each.graph["dense"] = bool(each.edges)
    jumpflow.train(SMALL | {"data.structure": "graph", "work_dir": "base"}, records=graphs)
    keys = {"init_from": "base", "data.label_column": "dense", "optim.n_iters": 60, "training.num_samples": 0}
    run = jumpflow.train(keys | {"work_dir": "run"}, records=graphs)
    edges = [
        np.mean([len(s.value.edges) for s in run.sample(label=dense, num_samples=10, guidance=1.5)])
        for dense in (False, True)
    ]
    assert edges[0] < 0.5 and edges[1] > 5.5 and losses("run")[-1]["valid/nats_per_token"] < 0.1
    right, wrong = (run.score(graphs[:1], labels=[dense])[0].nats for dense in (False, True))
    assert right + 1 < wrong


OWN = """
import numpy as np
from jumpflow.structures import Structure

class Time(Structure):
    sizes, fields = [24, 60], np.arange(2)

    def encode(self, record):
        return np.array([-1 if part == "?" else int(part) for part in record.split(":")])

    def decode(self, tokens, rng):
        return "{:02}:{:02}".format(*tokens)
"""


def test_a_structure_of_ones_own_is_stored_with_its_run_and_needs_consent(cli):
    Path("own.py").write_text(OWN)
    keys = SMALL | {"data.structure": "own.py:Time", "work_dir": "run", "training.num_samples": 2}
    jumpflow.train(keys, records=[f"08:{minute}" for minute in range(20)])
    with pytest.raises(UserError, match="each from 0 to below its field's size"):
        jumpflow.train(keys | {"work_dir": "other"}, records=["25:00", "08:00"])
    Path("own.py").unlink()
    with pytest.raises(UserError, match="trust_code"):
        jumpflow.load("run")
    cli("report", "run")
    cli("export", "work_dir=run", "output=export")
    assert {sample.value[:3] for sample in jumpflow.load("export", trust_code=True).sample(given="23:?")} == {"23:"}


def test_a_partial_record_is_typed_as_json(cli):
    train("array", "arrays")
    cli("sample", "work_dir=arrays", "given=[[1,-1,4],[-1,2,-1]]", "output=out.npy")
    assert (np.load("out.npy").reshape(-1, 6)[:, ::2] == [1, 4, 2]).all()
    assert "is no JSON" in cli.error("sample", "work_dir=arrays", "given=[[1,")
    train("graph", "graphs")
    pair = {"nodes": [{"id": 0}, {"id": 1}], "edges": [{"source": 0, "target": 1}]}
    samples = cli.sample("graphs", f"given={json.dumps(pair)}")
    assert all(pair["edges"][0] in each["edges"] for each in samples)
