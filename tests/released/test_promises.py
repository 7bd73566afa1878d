"""The two promises: programs written against a release keep working, and what it wrote opens whole.

Each folder of released/ was written by one release, through released/record.py. None of them is ever edited.
"""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from released.pinned import MODELS, numbers
from released.record import STOP, behaviour, config_keys, public_names
from support import ROOT, losses, saved, snapshot

from jumpflow.sweeps.grid import read_points


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


RELEASES = sorted(file.parent for file in ROOT.glob("tests/released/*/names.json"))
PROGRAMS = ROOT / "tests/released/0.2/programs"  # the manual still shows the same
RUNS = [(release, name) for release in RELEASES for name in recorded(release, "expected") if name != "sweep"]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
each_run = pytest.mark.parametrize(("release", "name"), RUNS, ids=lambda value: Path(value).name)

# The changelog has an upgrade step for each of these. A default of None follows from the model or the data.
OPENED_DEFAULTS = {"sampler", "chat", "data.crop", "batch_size"}
REMOVED_KEYS = {"train": {"data.reading_rules"}, "prepare": {"data.reading_rules"}, "export": {"trust_code"}}


def assert_behaves_as(location, expected):
    found = behaviour(location)
    assert found["samples"] == expected["samples"]
    assert found["posterior"] == pytest.approx(expected["posterior"], abs=1e-5)


@each_release
def test_every_documented_name_takes_the_arguments_that_it_took(release):
    """Arguments keep their names, defaults and places. New ones have defaults."""
    current = public_names()
    for name, old in recorded(release, "names").items():
        assert name in current
        if old is None:
            continue
        new = current[name]
        opened = {argument for argument, _, default in new if argument in OPENED_DEFAULTS and default == "None"}
        old = [[argument, kind, "None" if argument in opened else default] for argument, kind, default in old]
        by_place = [argument for argument in old if argument[1] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(by_place)] == by_place, name
        assert all(argument in new for argument in old), name
        assert all(default is not None for _, _, default in (each for each in new if each not in old)), name


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_gives_the_posterior_the_loss_and_the_bounds_that_it_gave(name):
    expected = recorded(ROOT / "tests/released/0.2", "numbers")[name]
    torch.testing.assert_close(numbers(name), expected, atol=1e-4, rtol=1e-4)


@each_release
def test_every_command_takes_the_keys_that_it_took(release):
    current = config_keys()
    for command, keys in recorded(release, "keys").items():
        kept = keys.keys() - REMOVED_KEYS.get(command, set())
        assert kept <= current[command].keys()
        assert {key for key in kept if keys[key] != current[command][key]} <= OPENED_DEFAULTS


@each_run
def test_a_stored_run_opens_unchanged(cli, release, name):
    before = snapshot(shutil.copytree(release / name, "run"))
    assert_behaves_as("run", recorded(release, "expected")[name]["stored"])
    cli("export", "work_dir=run", "output=export")
    assert_behaves_as("export", recorded(release, "expected")[name]["stored"])
    (result,) = (json.loads(file.read_text()) for file in Path("run/evals").iterdir())
    bound = result.get("elbo") or result["step_bound"]
    assert f"{bound['nats_per_token']:.4f}" in Path("export/README.md").read_text()
    as_page = name in ("mask", "own_path")  # a page's plots take long
    report, elbo = ("report.html", "<td>ELBO</td>") if as_page else ("report.md", "ELBO")
    cli("report", "run", f"output={report}")
    assert (elbo if "elbo" in result else "4 steps") in Path(report).read_text()
    assert snapshot("run") == before


@each_run
def test_a_stored_run_resumes_to_the_end_that_its_release_reached(cli, release, name):
    shutil.copytree(release / name, "run")
    data = release / Path(saved("run")["config"]["data"]["train"]).name
    consent = ["trust_code=true"] if Path("run/code").exists() else []
    assert f"Resuming from step {STOP}" in cli("train", "work_dir=run", f"data.train={data}", *consent).err
    ended = recorded(release, "expected")[name]["ended"]
    # Another CPU rounds otherwise, and Muon amplifies that.
    torch.testing.assert_close(losses("run"), ended["metrics"], atol=1e-3, rtol=0)
    cli("eval", "work_dir=run", "draws=2", *consent)  # it finds its validation data
    assert behaviour("run")["posterior"] == pytest.approx(ended["posterior"], abs=1e-3)


@each_release
def test_a_run_that_never_saved_starts_again_from_its_stored_config(cli, release):
    shutil.copytree(release / "mask/.hydra", "run/.hydra")
    config = Path("run/.hydra/config.yaml")
    config.write_text(config.read_text().replace(saved(release / "mask")["config"]["data"]["train"], "text.txt"))
    shutil.copy(release / "text.txt", ".")
    cli("train", "work_dir=run")
    ended = recorded(release, "expected")["mask"]["ended"]
    torch.testing.assert_close(losses("run"), ended["metrics"], atol=1e-2, rtol=0)


@each_release
def test_a_stored_export_opens(release):
    assert_behaves_as(release / "export", recorded(release, "expected")["mask"]["stored"])


@each_release
def test_a_sweep_finds_the_folders_that_it_had(release):
    folders = [point.folder.name for point in read_points(release / "sweep.yaml", Path("sweep"))]
    assert folders == recorded(release, "expected")["sweep"]


def test_the_documented_sampler_runs(cli, trained):
    entry = PROGRAMS / "left_to_right.yaml"
    output = cli("sample", f"work_dir={trained()}", f"sampler={entry}", "options.stride=8", "prompt=the cat ")
    assert output.out.count("the cat ") >= 4 and "3 network calls" in output.err
    assert "needs the mask source" in cli.error("sample", f"work_dir={trained('uniform')}", f"sampler={entry}")


def test_the_documented_network_learns():
    assert (runpy.run_path(str(PROGRAMS / "own_network.py"))["tokens"].diff() % 4 == 1).all()
