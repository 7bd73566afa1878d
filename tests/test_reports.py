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
        assert float(row["bound (nats a token), mean"]) == pytest.approx(mean)
        assert float(row["bound (nats a token), standard deviation"]) == pytest.approx(deviation)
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
