"""Hydra's habits."""

from pathlib import Path

import pytest
import yaml
from support import saved
from test_config import composed

from jumpflow import UserError

pytestmark = pytest.mark.usefixtures("real_hydra")


def test_the_whole_config_is_printed_and_nothing_starts(cli):
    whole = yaml.safe_load(
        cli("train", "model=mini", "--cfg", "job", "--resolve", "training.eval_freq=${optim.n_iters}").out
    )
    assert (whole["model"]["hidden_size"], whole["training"]["eval_freq"], whole["optim"]["lr"]) == (256, 1800, 0.008)
    assert yaml.safe_load(cli("train", "--cfg=job", "-p", "optim").out) == whole["optim"]
    assert yaml.safe_load(cli("sample", "-c", "job", "prompt=${x}").out)["prompt"] == "${x}"
    assert "has no optimizer" in cli.error("train", "--cfg", "job", "-p", "optimizer") and not list(Path().iterdir())


def test_what_only_looks_like_an_interpolation_is_text_or_an_error(cli):
    assert yaml.safe_load(cli("chat", "-c", "job", "system=Say ${length}").out)["system"] == "Say ${length}"
    assert "Cannot resolve" in cli.error("train", "work_dir=runs/${hydra:job.name}")
    Path("mine.yaml").write_text('logging: {group: "a ${"}')
    assert "Cannot read experiment" in cli.error("train", "experiment=mine.yaml")


def test_interpolations_resolve_against_defaults_stated_keys_and_each_other():
    Path("mine.yaml").write_text("training:\n  snapshot: ${training.eval_freq}\nlogging:\n  group: lr${optim.lr}\n")
    keys = [
        "experiment=mine.yaml",
        "training.eval_freq=${optim.n_iters}",
        "work_dir=runs/${model.length}-${data.tokenizer}",
    ]
    config = composed(*keys, "data.tokenizer=char", "+my.alpha=3", "training.seed=${my.alpha}")
    names = ("training.snapshot", "logging.group", "work_dir", "training.seed")
    assert [config[name] for name in names] == [1800, "lr0.008", "runs/128-char", 3]
    assert composed(*keys, "optim.n_iters=7")["training.snapshot"] == 7
    with pytest.raises(UserError, match=r"Cannot resolve work_dir.*model\.lenght"):
        composed("work_dir=${model.lenght}")


def test_a_path_that_exists_is_taken_literally_even_where_another_key_names_it():
    Path("${model.length}.txt").touch()
    config = composed("data.train=[${model.length}.txt,${model.n_heads}.txt]", "data.valid=${data.train}")
    assert config["data.train"] == config["data.valid"] == ["${model.length}.txt", "4.txt"]


def test_a_resume_resolves_against_the_stored_config_and_a_tilde_goes_back_to_the_default(cli):
    cli.train("run", "training.stop_at=2", "optim.warmup=3", "optim.beta1=0.5", "+my.alpha=3", "+optim.note=a")
    cli("train", "work_dir=run", "training.snapshot=${optim.n_iters}", "~optim.warmup", "+my.beta=[1,2]")
    stored = yaml.safe_load(Path("run/.hydra/config.yaml").read_text())
    assert (stored["training"]["snapshot"], stored["optim"]["warmup"], stored["optim"]["beta1"]) == (8, 0, 0.5)
    assert stored["my"] == saved("run")["config"]["added"]["my"] == {"alpha": 3, "beta": [1, 2]}
    assert stored["optim"]["note"] == "a"


def test_plus_sets_a_key_that_exists_and_tilde_undoes_an_experiment():
    assert (
        composed("+optim.n_iters=5")["optim.n_iters"]
        == composed("~optim.n_iters", "optim.n_iters=5")["optim.n_iters"]
        == 5
    )
    assert composed("experiment=text8", "~optim.warmup")["optim.warmup"] == 200
    assert composed("experiment=text8", "~optim")["optim.optimizer"] == "muon"
    assert composed("experiment=text8", "~experiment") == composed()
    for word in ("optim.warmpu=1", "~optim.warmpu"):
        with pytest.raises(UserError, match=r"Did you mean optim\.warmup"):
            composed(word)


@pytest.mark.parametrize(
    "how", [["experiment=my conf/experiment/mine.yaml"], ["--config-dir", "my conf", "experiment=mine"]]
)
def test_an_experiment_chooses_bundles_and_the_command_line_wins_over_it(how):
    Path("my conf/experiment").mkdir(parents=True)
    Path("my conf/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /model: mini\n  - override /corpus: lm1b\nmodel:\n  length: 64\n"
    )
    names = ("model.hidden_size", "model.length", "model.n_blocks", "data.allow_unknown")
    assert [composed(*how)[name] for name in names] == [256, 64, 4, True]
    chosen = composed("model.n_blocks=3", *how, "model=small", "corpus=ptb")
    assert [chosen[name] for name in names] == [768, 1024, 3, False]


def test_an_experiments_suffix_may_be_in_capitals():
    Path("MINE.YAML").write_text("optim:\n  lr: 3e-4\n")
    assert composed("experiment=MINE.YAML")["optim.lr"] == 0.0003


def test_a_file_that_is_no_experiment_is_named():
    Path("list.yaml").write_text("- a"), Path("typo.yaml").write_text("optim:\n  n_iter: 3")
    for file, expected in {"list.yaml": "mapping", "typo.yaml": "Did you mean", "no/such.yaml": "Cannot read"}.items():
        with pytest.raises(UserError, match=expected):
            composed(f"experiment={file}")


def test_a_multirun_runs_every_point_and_ends_with_those_that_failed(cli):
    message = cli.error("train", "-m", *cli.small, "work_dir=grid${model.length}", "model.n_heads=2,3,4,0")
    assert "2 of 4 points failed: point 1 (model.hidden_size" in message and "point 3 (model.n_heads" in message
    assert [saved(f"grid16/{i}")["config"]["model"]["n_heads"] for i in (0, 2)] == [2, 4]
    assert cli("train", "-m", "model=tiny,mini", "--cfg", "job", "-p", "model.n_blocks").out.split()[3::4] == ["2", "4"]


def test_no_point_of_a_multirun_writes_over_another(cli):
    cli("train", "-m", *cli.small, "work_dir=grid", "optim.lr=0.001,0.002")
    assert "holds a run with other keys" in cli.error("train", "-m", *cli.small, "work_dir=grid", "optim.lr=0.003")
    assert "An earlier point has written" in cli.error("sample", "-m", "work_dir=grid/0", "seed=0,1", "output=a.jsonl")
    cli("sample", "-m", "work_dir=grid/0", "seed=0,1", "output='b${seed}.jsonl'")
    assert Path("b0.jsonl").read_text() != Path("b1.jsonl").read_text()
