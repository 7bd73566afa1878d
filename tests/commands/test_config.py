"""The command line: help, mistakes, and the bundles of keys."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT

from jumpflow import UserError, __version__
from jumpflow.cli import COMMANDS
from jumpflow.config.arguments import for_each_job
from jumpflow.config.fields import alternatives, as_flat, build, flatten, leaves
from jumpflow.config.train import TrainConfig

pytestmark = pytest.mark.usefixtures("real_hydra")


def composed(*arguments):
    requests = []
    for_each_job(TrainConfig, arguments, requests.append)
    return as_flat(build(TrainConfig, requests[0].stated))


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("optim.n_iter=5", "Did you mean optim.n_iters?"),
        ("batch_size=5", "Did you mean training.batch_size?"),
        ("hydra_dir=/x", "use work_dir"),
        ("compute.ngpus=8", "--nproc_per_node"),
        ("optim.n_iters=many", "must be a whole number"),
        ("optim.n_iters=1.5", "must be a whole number"),
        ("optim.n_iters=0", "at least 1"),
        ("optim.lr=nan", "must be a number"),
        ("optim.lr=1,2", "Ambiguous value"),
        ("model.compile=maybe", "true or false"),
        ("flow.source_distribution=gauss", "one of mask, uniform, unigram"),
        ("model=huge", "large medium mini small tiny"),
        ("model.n_heads=3", "multiple of twice"),
        ("data=x.txt", "data.train"),
        ("data.train=missing.txt", "No file or folder matches missing.txt"),
        ("data.tokenizer=ids", "data.vocab_size"),
        ("data.encoding=klingon", "no known encoding"),
        ("training.device=tpu", "not available"),
        ("experiment=finetune", "init_from="),
        pytest.param(f"work_dir={__file__}", "use init_from", id="work_dir=FILE"),
        ("stray", "KEY=VALUE"),
        ("--work_dir=x", "no dashes"),
    ],
)
def test_a_mistake_gets_a_short_message_and_makes_no_folder(cli, argument, expected):
    assert expected in cli.error("train", *cli.small, argument)
    assert not list(Path().iterdir())


def test_hydra_adds_nothing_to_a_message(capsys):
    with pytest.raises(UserError):
        composed("optim.n_iters=0")
    assert capsys.readouterr() == ("", "")


def test_muons_keys_are_refused_without_muon_but_not_in_a_stored_config(cli):
    assert "Muon's keys" in cli.error("train", *cli.small, "optim.optimizer=adamw", "optim.muon_lr=0.1")
    assert build(TrainConfig, {"optim.optimizer": "adamw", "optim.muon_lr": 0.1}).optim.rates()["rest"] == 0.001


def test_help_and_a_mistyped_key_do_not_import_torch():
    script = (
        "import sys, contextlib; from jumpflow.cli import main, COMMANDS\n"
        "for name in COMMANDS:\n"
        "    main([name, '--help'])\n"
        "    with contextlib.suppress(SystemExit): main([name, 'typo=1'])\n"
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(f"jumpflow {name}" in result.stdout for name in COMMANDS) and "optim.n_iters" in result.stdout


def written_in(bundle):
    """A bundle's dotted keys, with those of the files that it builds on, read without Hydra."""
    values = yaml.safe_load(bundle.read_text())
    earlier = [written_in(bundle.parent / f"{name}.yaml") for name in values.pop("defaults", []) if name != "_self_"]
    prefix = {"corpus": "data.", "model": "model."}.get(bundle.parent.name, "")
    return {key: value for keys in (*earlier, flatten(values, prefix)) for key, value in keys.items()}


@pytest.mark.parametrize("bundle", sorted(ROOT.glob("configs/[cem]*/*.yaml")), ids=lambda file: file.stem)
def test_every_key_of_every_bundle_arrives(bundle):
    written = written_in(bundle)
    given = [f"{key}=x:y" for key, value in written.items() if value == "???"]
    config = composed(f"{bundle.parent.name}={bundle.stem}", *given)
    expected = {key: "x:y" if value == "???" else value for key, value in written.items()}
    assert len(expected) >= 3 and {key: config[key] for key in expected} == expected


def test_metas_experiment_has_its_published_settings_and_yields_to_overrides():
    config = composed("experiment=fineweb_uniform_kl", "optim.n_iters=1e6", "model.n_blocks=6")
    expected = {"model.architecture": "dit", "model.hidden_size": 768, "model.n_blocks": 6, "training.batch_size": 512}
    expected |= {"optim.lr": 3e-4, "optim.embedding_lr": 3e-4, "optim.weight_decay": 0.03, "optim.warmup": 2500}
    expected |= {"optim.decay": "cosine", "optim.eta_min_ratio": 0.1, "optim.n_iters": 1_000_000, "optim.beta2": 0.95}
    expected |= {"flow.source_distribution": "uniform", "flow.loss_function": "generalized_kl"}
    assert {name: config[name] for name in expected} == expected
    assert composed("experiment=mdlm_owt", "model=mini")["model.hidden_size"] == 256


def test_a_users_own_experiment_is_found_with_config_dir():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/wide.yaml").write_text("# @package _global_\nmodel:\n  hidden_size: 512\n")
    assert composed("--config-dir", "mine", "experiment=wide")["model.hidden_size"] == 512


@pytest.mark.parametrize("path", ["a b/é.txt", "a[1].txt", "${x}.txt", "007", "a,b=c.txt", "???"])
def test_paths_arrive_as_typed(path):
    assert composed(f"data.train={path}")["data.train"] == path


def test_paths_in_a_list_do_too():
    assert composed('data.train=[données 1.txt, ~/b, "c,d"]')["data.train"] == ["données 1.txt", "~/b", "c,d"]


@pytest.mark.parametrize("steps", [1, 9, 100, 10**6])
def test_the_default_warm_up_is_at_most_a_tenth(steps):
    assert composed(f"optim.n_iters={steps}")["optim.warmup"] <= steps / 10


def test_the_gpu_tests_and_the_speed_benchmark_import_none_of_the_heavy_packages():
    heavy = {"rich", "hydra", "datasets", "wandb", "transformers", "tokenizers", "pyarrow", "flow_matching"}
    folders = ["tests", "tests/distributed", "benchmarks"]
    script = f"import sys; sys.path += {folders}; import test_gpu, speed, gpu_stages; print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"


def numeric_keys():
    for command in COMMANDS:
        for name, kind, _ in leaves(importlib.import_module(f"jumpflow.commands.{command}").KEYS):
            if {int, float, list[int], list[float]} & set(alternatives(kind)):
                yield command, name, int in alternatives(kind)


def test_every_number_refuses_absurd_values_by_its_name():
    """A whole number is a size or a count, and has a limit. A rate may be any finite number in its range."""
    for command, name, is_whole in numeric_keys():
        schema = importlib.import_module(f"jumpflow.commands.{command}").KEYS
        for value in [-1e20, 10**400, float("inf"), float("nan"), *([1e20, 2**64] if is_whole else [])]:
            with pytest.raises(UserError, match=f"^{name} must be"):
                build(schema, {name: value})
    with pytest.raises(UserError, match="max_tokens must be at most"):
        build(TrainConfig, {"data.corpora.mine.max_tokens": 1e20})


def test_sizes_within_their_limits_that_cannot_fit_together_are_refused_before_they_are_allocated(cli):
    message = cli.error("train", *cli.small, "model.hidden_size=65536", "model.n_blocks=200")
    assert "model.hidden_size=65536, model.n_blocks=200" in message and "GB" in message and not list(Path().iterdir())


def test_the_bare_command_lists_the_others_and_gives_its_version(cli):
    assert all(f"  {name} " in cli().out for name in COMMANDS)
    assert cli("--version").out == f"{__version__}\n"
