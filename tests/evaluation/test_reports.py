"""Tables and curves over seeds."""

import csv
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from matplotlib.axes import Axes
from support import losses, write_corpus

HOSTILE = r"=1+1 & 50%_$x$ \input{a}|<b>"


@pytest.fixture(scope="module")
def sweep(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for name, keys in {"a": [], "b": ["flow.loss_function=elbo", f"training.judge={HOSTILE}"]}.items():
        for seed in range(3):
            incidental = f"training.snapshot={seed + 5}"
            cli.train(folder / f"{name}{seed}", *keys, f"training.seed={seed}", incidental, "training.eval_freq=4")
    return folder


def bounds(sweep, name):
    return [losses(sweep / f"{name}{seed}")[-1]["valid/nats_per_token"] for seed in range(3)]


def test_seeds_become_one_row_in_every_format_and_names_stay_text(cli, sweep):
    assert "Warning" not in cli("report", sweep, "output=[t.csv,t.md,t.TEX,t.html]").err
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [list(row.values())[:3] for row in rows] == [
        ["cross_entropy", "openai-community/gpt2-large", "3"],
        ["elbo", f"'{HOSTILE}", "3"],
    ]
    for row, name in zip(rows, "ab", strict=True):
        mean, deviation = statistics.mean(bounds(sweep, name)), statistics.stdev(bounds(sweep, name))
        assert float(row["bound (nats per token), mean"]) == pytest.approx(mean)
        assert float(row["bound (nats per token), standard deviation"]) == pytest.approx(deviation)
        assert f"{mean:.3f} $\\pm$ {deviation:.3f}" in Path("t.TEX").read_text()
        assert all(f"{mean:.3f} ± {deviation:.3f}" in Path(file).read_text() for file in ("t.md", "t.html"))
    latex = Path("t.TEX").read_text()
    assert r"=1+1 \& 50\%\_\$x\$ \textbackslash{}input\{a\}\textbar{}\textless{}b\textgreater{}" in latex
    assert all(rule in latex for rule in (r"\toprule", r"\midrule", r"\bottomrule", r"flow.loss\_function & "))
    assert r"\|\<b\>" in Path("t.md").read_text() and "<b>" not in Path("t.html").read_text()


def test_the_curves_have_a_band_of_one_deviation_over_the_seeds(cli, sweep, monkeypatch):
    bands, fill = [], Axes.fill_between
    monkeypatch.setattr(Axes, "fill_between", lambda axes, *a, **k: (bands.append(a), fill(axes, *a, **k))[1])
    cli("report", sweep, "output=[c.pdf,c.svg,c.png]")
    for file, start in {"c.pdf": b"%PDF", "c.svg": b"<?xml", "c.png": b"\x89PNG"}.items():
        assert Path(file).read_bytes().startswith(start)
    values = [losses(sweep / f"b{seed}")[-1]["valid/bits_per_byte"] for seed in range(3)]
    steps, low, high = bands[-1]
    assert [*steps, low[-1], high[-1]] == pytest.approx(
        [4, 8, *(np.mean(values) + np.array([-1, 1]) * statistics.stdev(values))]
    )
    assert "must end in" in cli.error("report", sweep, "output=table.xlsx")


def test_runs_that_do_not_compare_or_are_unfinished_are_said_to(cli, sweep):
    cli.train("bytes", "data.tokenizer=bytes"), cli.train("stopped", "training.stop_at=4", "training.eval_freq=4")
    cli.train("other", f"data.train={write_corpus(Path('b.txt'), seed=1)}")
    shutil.copytree(sweep / "a0", "copy")
    cases = {
        "bytes": "their tokenizer",
        "other": "their validation data",
        "stopped": "unfinished, at step 4 of 8",
        "copy": "same seed",
    }
    for run, note in cases.items():
        assert note in cli("report", sweep, run, "output=[t.tex,t.csv,t.md,t.html]").err
        assert all(note in Path(f"t.{suffix}").read_text() for suffix in ("tex", "csv", "md", "html"))
    cli("report", sweep, "stopped", "output=t.csv")
    assert [(row["seeds"], row["finished"]) for row in csv.DictReader(Path("t.csv").read_text().splitlines())] == [
        ("3", "True"),
        ("3", "True"),
        ("1", "False"),
    ]


def test_a_file_that_was_edited_between_two_runs_makes_two_rows(cli):
    for seed in (1, 2):
        Path("my.py").write_text(f"def f(s):\n    return -{seed} * s.log_p_x")
        cli.train(f"study/{seed}", "flow.loss_function=my.py:f", f"training.seed={seed}")
    cli("report", "study", "output=t.csv")
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert len({row["flow.loss_function (contents)"] for row in rows}) == len(rows) == 2


def table(cli, *arguments):
    cli("report", *arguments, "output=t.csv")
    return list(csv.DictReader(Path("t.csv").read_text().splitlines()))


def test_data_and_metrics_of_one_name_get_a_column_each_and_a_copy_gets_none(cli, sweep):
    for seed, (folder, text) in enumerate({"easy": "the cat", "hard": "tac eht", "copy": "the cat"}.items()):
        Path(folder).mkdir(), Path(folder, "test.csv").write_text(f"text\n{text}\n")
        Path("m.py").write_text(f"def f(texts): return [{seed % 2}] * len(texts)")
        shutil.copytree(sweep / f"a{seed}", f"runs/{seed}")
        cli("eval", f"work_dir=runs/{seed}", f"data={folder}/test.csv", "draws=2")
        cli("eval", f"work_dir=runs/{seed}", "metrics=m.py:f", "num_samples=2")
    (row,) = table(cli, "runs")
    means = [name.split(", ") for name in row if name.startswith("eval") and name.endswith("mean")]
    assert sorted(name[1] for name in means) == ["easy/test.csv", "hard/test.csv", "sentences", "sentences"]
    assert all(row[", ".join(name)] == "" for name in means)  # no column has all three seeds
    assert table(cli, "runs/0", "runs/2")[0]["eval, test, 8 tokens (nats per token), standard deviation"]


def test_training_data_and_starting_weights_go_by_their_contents(cli, corpus, sweep):
    cli.train("moved", f"data.train={shutil.copy(corpus, 'moved.txt')}", "training.seed=7", "training.eval_freq=4")
    assert [row["seeds"] for row in table(cli, sweep / "a0", "moved")] == ["2"]
    for seed, origin in enumerate(["a0", "a1", "a0"]):
        shutil.copytree(sweep / origin, "base", dirs_exist_ok=True)
        cli(
            "train",
            "init_from=base",
            f"work_dir=tuned/{seed}",
            "optim.n_iters=2",
            "training.stop_at=1",
            f"training.seed={seed}",
        )
        cli("train", f"work_dir=tuned/{seed}")
    rows = table(cli, "tuned")
    assert [row["seeds"] for row in rows] == ["2", "1"] and "init_from (contents)" in rows[0]


def test_names_label_the_rows_and_the_legend(cli, sweep):
    assert [row["name"] for row in table(cli, sweep, "names=[plain,ELBO]")] == ["plain", "ELBO"]
    assert [row["seeds"] for row in table(cli, sweep, "names=[a,a,b,c,c,c]")] == ["2", "1", "3"]
    cli("report", sweep, "names=[plain,ELBO]", "output=[t.md,t.svg,t.html]")
    assert all("ELBO" in Path(f"t.{suffix}").read_text() for suffix in ("md", "svg", "html"))
    assert "2 rows, in this order: a0, b0" in cli.error("report", sweep, "names=[a,b,c]")
    assert "differ in more than their seed" in cli.error("report", sweep, "names=[a,a]")


def test_a_run_whose_rate_changed_at_a_resume_has_a_row_of_its_own(cli):
    cli.train("a", "optim.lr=0.002"), cli.train("b", "optim.lr=0.001", "training.seed=1", "training.stop_at=4")
    cli("train", "work_dir=b", "optim.lr=0.002")
    cli("eval", "work_dir=a", "weights=raw", "draws=2")
    assert "raw weights, which are left out" in cli("report", "a", "b", "output=t.csv").err
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [row["seeds"] for row in rows] == ["1", "1"] and "optim.lr=0.001" in rows[1]["before a resume"]
