import re
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from support import ROOT, assert_same_run, snapshot, wait_for, write_corpus

from jumpflow.sweeps import launch
from jumpflow.sweeps.grid import read_points

GRID = {
    "source": {"mask": [], "uniform": ["flow.source_distribution=uniform"]},
    "size": {"on": ["optim.n_iters=60", "training.snapshot=5"], "1e-3": ["model.hidden_size=16"]},
}


def write(cli, grid=GRID, **more):
    Path("grid.yaml").write_text(
        yaml.safe_dump({"version": 1, "base": cli.small, "grid": grid} | more, sort_keys=False)
    )
    return "grid.yaml"


def states(table):
    return dict(re.findall(r"^(\S+) +(finished|stopped|new|failed|running)", table, re.MULTILINE))


def test_an_interrupted_sweep_resumes_and_a_finished_one_does_nothing(cli):
    grid = {"x": {"short": [], "long": [*GRID["size"]["on"], *GRID["source"]["uniform"]], "1e-3": GRID["size"]["1e-3"]}}
    process = cli.start("sweep", write(cli, grid))
    wait_for(lambda: list(Path().glob("runs/grid/long-*/checkpoints/checkpoint.pth")))
    process.send_signal(signal.SIGTERM)
    expected = {"short": "finished", "long": "stopped", "1e-3": "new"}
    assert states(cli.finish(process, 143).out) == states(cli("sweep", "grid.yaml", "status=true").out) == expected
    assert set(states(cli.spawn("sweep", "grid.yaml").out).values()) == {"finished"}
    assert_same_run(
        *Path().glob("runs/grid/long-*"), cli.train("whole", *GRID["source"]["uniform"], *GRID["size"]["on"])
    )
    before = snapshot("runs")
    write(cli, {"renamed": {"first": ["training.micro_batch_size=2"]}})
    assert states(cli("sweep", "grid.yaml").out) == {"first": "finished"} and snapshot("runs") == before


def test_a_point_that_fails_is_shown_and_the_others_run_on_their_ranks(cli):
    grid = {"x": {"bad": ["optim.lr=1e30"], "good": ["resources=pair"]}}
    output = cli.spawn("sweep", write(cli, grid, resources={"pair": {"ranks": 2}}), status=1)
    assert states(output.out) == {"bad": "failed", "good": "finished"} and "2 × cpu" in output.err


@pytest.mark.parametrize(
    ("bundle", "expected"),
    [
        (["optim.lrr=1"], "point b: Unknown key optim.lrr"),
        (["model.n_heads=3"], "Point b: model.hidden_size"),
        (["data.train=missing.txt"], "Point b: No file"),
        (["resources=big"], "no resources named big"),
        (["logging.log_freq=7"], "the same experiment"),
        ({"optim.lr": 1}, "list of KEY=VALUE"),
    ],
)
def test_a_bad_point_is_refused_before_any_starts(cli, bundle, expected):
    assert expected in cli.error("sweep", write(cli, {"x": {"a": [], "b": bundle}}))
    assert not Path("runs").exists()


def test_another_version_is_refused(cli):
    assert "version: 1" in cli.error("sweep", write(cli, version=2))


@pytest.mark.parametrize("time", ["2:00:00", "'2:00:00'"])
def test_a_slurm_time_with_colons_is_not_taken_for_minutes(cli, time):
    Path("a.yaml").write_text(f"version: 1\nresources:\n  default:\n    slurm:\n      time: {time}\n")
    assert "minutes, not 2:00:00" in cli.error("sweep", "a.yaml")


def test_the_example_has_four_points():
    assert len(read_points(ROOT / "configs/sweep/sources.yaml", Path("runs"))) == 4


@pytest.mark.parametrize("folder", ["a\ntouch b", "a%j", "a\\b"])
def test_a_folder_whose_name_slurm_would_obey_is_rejected(cli, folder):
    assert "Slurm would obey" in cli.error("sweep", write(cli), "launcher=slurm", f"folder={folder}")
    assert [path.name for path in Path().iterdir()] == ["grid.yaml"]


@pytest.mark.parametrize("is_preempted", [True, False])
def test_at_a_preemption_a_later_node_does_not_fail(cli, monkeypatch, is_preempted):
    """The child is a stand-in for torchrun, which ends with an error when its ranks stop early."""
    points = read_points(Path(write(cli, resources={"default": {"nodes": 2}})), Path("runs"))
    slurm = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "1", "SLURM_PROCID": "1", "SLURM_JOB_NODELIST": "localhost"}
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)

    def poll():
        if is_preempted:
            signal.raise_signal(signal.SIGUSR2)
        return 1

    monkeypatch.setattr(launch.subprocess, "Popen", lambda *a, **k: Mock(poll=poll))
    with nullcontext() if is_preempted else pytest.raises(RuntimeError):
        launch.Job(points[0])()
    assert (points[0].folder / "failed").exists() != is_preempted


def test_a_finished_point_does_not_pass_for_one_on_data_that_has_changed(cli):
    base = [*cli.small, f"data.train={write_corpus(Path('a.txt'))}"]
    write(cli, {"loss": {"a": []}}, base=base)
    cli.train(read_points(Path("grid.yaml"), Path("grid").absolute())[0].folder, *base)
    write_corpus(Path("a.txt"), seed=1)
    assert "a different data.train (its contents)" in cli.error("sweep", "grid.yaml", "folder=grid")


def test_points_go_to_slurm_as_one_array_and_are_not_submitted_again_while_queued(cli, monkeypatch):
    Path("bin").mkdir()
    for name, script in {"sbatch": 'cat "$1" >> scripts; echo Submitted batch job 7', "squeue": "echo $3"}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    Path("bin/srun").touch(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    grid = write(cli, {"source": GRID["source"]}, resources={"default": {"slurm": {"time": 90, "partition": "short"}}})
    assert cli("sweep", grid, "launcher=slurm").out.count("queued") == 2
    script = Path("scripts").read_text()
    assert all(f"#SBATCH --{option}" in script for option in ("array=0-1", "time=90", "partition=short"))
    assert sorted(file.read_text() for file in Path("runs/grid").glob("*/slurm_job")) == ["7_0\n", "7_1\n"]
    cli("sweep", grid, "launcher=slurm")
    assert Path("scripts").read_text() == script
