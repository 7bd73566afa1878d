"""Graphs and molecules: their tokens, their files and their metrics."""

import json
from pathlib import Path

import networkx
import numpy as np
import pytest
from support import ROOT

import jumpflow
from jumpflow import UserError
from jumpflow.config.data import Reading
from jumpflow.evaluation.graph_metrics import distances, graph, molecule
from jumpflow.structures import CannotEncode, Graph
from jumpflow.structures.molecule import Molecule, chem, parsed

RNG = np.random.default_rng(0)


def typed_graph(seed):
    made, rng = networkx.gnp_random_graph(3 + seed % 5, 0.4, seed), np.random.default_rng(seed)
    networkx.set_node_attributes(made, {node: str(rng.choice(["a", "b"])) for node in made}, "kind")
    networkx.set_edge_attributes(made, {edge: int(rng.integers(2)) for edge in made.edges}, "order")
    return networkx.relabel_nodes(made, {node: ("node", node) for node in made})


def are_the_same(a, b):
    return networkx.is_isomorphic(a, b, dict.__eq__, dict.__eq__)


def test_a_graph_keeps_its_shape_and_its_types_through_tokens_augmentation_and_files():
    graphs = list(map(typed_graph, range(20)))
    structure = Graph(**Graph.fit(graphs))
    decoded, has_moved = [], False
    for each in graphs:
        tokens = structure.encode(each)
        augmented, _ = structure.augment(tokens, tokens < 0, RNG)
        has_moved |= (augmented != tokens).any()
        decoded.append(structure.decode(augmented, RNG))
    Path("graphs.jsonl").write_bytes(structure.write(decoded, ".jsonl"))
    read = [example.record for example in Graph.read(Path("graphs.jsonl"), Reading())]
    assert has_moved and all(map(are_the_same, read, graphs)) and len(read) == 20
    with pytest.raises(UserError, match="graph6 cannot hold the types"):
        structure.write(decoded, ".g6")


def test_relations_mark_what_touches():
    structure = Graph(size=3, node_types=["{}"], edge_types=["{}"])  # nodes 0, 1, 2, and then the pairs 01, 02, 12
    touching = np.any(structure.relations, axis=0)
    assert touching[0].nonzero()[0].tolist() == [3, 4] and touching[5].nonzero()[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("graphs", "message"),
    [
        ([networkx.DiGraph([(0, 1)])], "undirected"),
        ([networkx.Graph([(0, 0), (0, 1)])], "self-loops"),
        ([networkx.path_graph(91)], "the limit is 90"),
        ([networkx.Graph([(0, 1, {"weight": n / 7})]) for n in range(300)], "data.options.edge_attributes"),
    ],
)
def test_a_graph_that_would_lose_something_is_rejected(graphs, message):
    with pytest.raises(UserError, match=message):
        jumpflow.train({"data.structure": "graph"}, records=graphs)


def test_a_given_graph_is_completed_with_its_own_nodes_first(cli):
    lines = [networkx.to_graph6_bytes(networkx.gnp_random_graph(4 + n % 3, 0.5, n)) for n in range(20)]
    Path("graphs.g6").write_bytes(b"".join(lines).replace(b"\n", b"\r\n"))
    cli(
        "train",
        "data.structure=graph",
        "data.train=graphs.g6",
        "optim.n_iters=2",
        "training.num_samples=2",
        "work_dir=run",
    )
    given = networkx.Graph([(0, 3), (3, 1), (1, 2)])
    for sample in jumpflow.load("run").sample(given=given):
        assert sorted(map(sorted, sample.value.subgraph(range(4)).edges)) == [[0, 1], [1, 2], [2, 3]]
    cli("sample", "work_dir=run", "output=new.g6")
    assert len(networkx.read_graph6("new.g6")) == 4 and Path("run/samples/step_000002.png").exists()
    assert "table needs a model with data.structure=table" in cli.error("eval", "work_dir=run", "metrics=table")


def test_the_graph_metric_gives_the_published_values_of_the_planar_set():
    files = [ROOT.parent / f"shared/data/planar_{part}.g6" for part in ("train", "test")]
    if not files[0].exists():
        pytest.skip("the Planar set is not beside this checkout")
    found = distances(*([example.record for example in Graph.read(file, Reading())] for file in files))
    assert [round(value, 4) for value in found.values()] == [0.0002, 0.0310, 0.0038]


def test_graphs_are_the_same_if_they_are_isomorphic():
    ring, triangles = networkx.cycle_graph(6), networkx.disjoint_union(*[networkx.cycle_graph(3)] * 2)  # of one hash
    samples = [ring, networkx.relabel_nodes(ring, {0: 1, 1: 0}), triangles, networkx.path_graph(6)]
    found = graph(samples, samples, [ring])
    assert (found["distinct"], found["novel"], found["connected"]) == (0.75, 0.5, 0.75)
    assert found["degree_mmd"] == pytest.approx(0, abs=1e-12) and found["training_clustering_mmd"] > 0.1


SMILES = ["c1ccccc1O", "C[N+](C)(C)CC([O-])=O", "N#Cc1cc[nH]c1", "C", "CCO.Cl", "O=S(=O)(O)C1CC1"]


def test_a_molecule_has_the_same_tokens_in_every_spelling_and_comes_back_whole():
    structure = Molecule(**Molecule.fit(SMILES))
    for smiles in SMILES:
        tokens = structure.encode(smiles)
        assert structure.decode(tokens, RNG) == chem().CanonSmiles(smiles)
        for other in chem().MolToRandomSmilesVect(parsed(smiles), 5, randomSeed=1):
            assert (structure.encode(other) == tokens).all()
    with pytest.raises(CannotEncode, match="type Br"):
        structure.encode("CBr")


def test_decoding_repairs_no_valence():
    structure = Molecule(**Molecule.fit(SMILES))
    tokens = np.where(structure.fields, structure.edge_types.index("single"), structure.node_types.index("O")) + 1
    assert parsed(text := structure.decode(tokens, RNG)) is None and text.count("O") == structure.size


def test_what_a_molecule_loses_is_counted_and_a_scaffold_is_kept(cli):
    rows = [*SMILES, "C[C@H](N)O", "F/C=C/F", "[13CH4]", "[CH3]", "C1CC", "no"] * 2
    Path("set.csv").write_text("name,SMILES\n" + "".join(f"x,{smiles}\n" for smiles in rows))
    keys = [
        "data.structure=molecule",
        "data.train=set.csv",
        "data.holdout=3",
        "optim.n_iters=2",
        "training.num_samples=3",
    ]
    said = " ".join(cli("train", *keys, "work_dir=run").err.split())
    assert "4 have stereochemistry" in said and "2 have an isotope" in said and "2 have an unpaired electron" in said
    assert "2 of 21 records cannot be encoded" in said and "set.csv, line 12" in said
    for line in cli("sample", "work_dir=run", "given=C1CC1").out.splitlines():
        assert chem().MolFromSmiles(line, sanitize=False).HasSubstructMatch(chem().MolFromSmarts("[#6]1[#6][#6]1"))
    assert "has stereochemistry" in cli.error("sample", "work_dir=run", "given=C[C@H](N)O")
    cli("eval", "work_dir=run", "metrics=molecule", "num_samples=4", "output=result.json")
    assert json.loads(Path("result.json").read_text())["molecule"].keys() == {"valid", "connected", "distinct", "novel"}


def test_the_molecule_metric_counts_as_it_says():
    found = molecule(["CCO", "CCO", "CC.O", "C(C)(C)(C)(C)C", ""], ["CCO"])
    assert found == {"valid": 3 / 5, "connected": 2 / 5, "distinct": 2 / 3, "novel": 1 / 2}


def test_molecules_are_read_from_a_smi_file_and_written_as_they_are_read(cli):
    Path("a.smi").write_text("smiles name\n" + "".join(f"{each} m{n}\n" for n, each in enumerate(["CCO", "C=O"] * 9)))
    assert [example.record for example in Molecule.read(Path("a.smi"), Reading())] == ["CCO", "C=O"] * 9
    structure = Molecule(**Molecule.fit(["CCO"]))
    for suffix in Molecule.suffixes:
        (file := Path(f"out{suffix}")).write_bytes(structure.write(["CCO", "C#N"], suffix))
        assert [example.record for example in Molecule.read(file, Reading())] == ["CCO", "C#N"]
