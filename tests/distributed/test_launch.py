"""Real processes: ranks, nodes, signals, kills and full disks."""

import os
import resource
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
from support import assert_same_run, losses, saved, snapshot, wait_for

import jumpflow

LONG = ["optim.n_iters=80", "training.snapshot=5", "model.dropout=0.1", "training.eval_freq=40"]


def has_saved(folder, step=5):
    return lambda: any(int(file.stem[5:]) >= step for file in Path().glob(f"{folder}/checkpoints/step_*.pth"))


def workers(agent):
    listing = subprocess.run(["pgrep", "-P", str(agent.pid)], capture_output=True, text=True, check=True)
    return [int(pid) for pid in listing.stdout.split()]


@pytest.fixture(scope="module")
def unbroken(cli, tmp_path_factory):
    """The run that interrupted runs on this many ranks must equal."""
    runs = {}

    def get(ranks):
        if ranks not in runs:
            runs[ranks] = tmp_path_factory.mktemp("unbroken")
            cli.on_ranks(ranks, "train", *cli.small, *LONG, f"work_dir={runs[ranks]}")
        return runs[ranks]

    return get


def test_the_gradient_does_not_depend_on_ranks_or_sharding(cli):
    """The layout even changes in the middle of a run: two DDP ranks, then three FSDP ranks, then one process."""
    keys = [*cli.small, "optim.optimizer=adamw", "optim.n_iters=12", "flow.source_distribution=uniform"]
    keys += ["data.span_rate=0.5", "training.eval_freq=4"]
    cli("train", *keys, "work_dir=one")
    cli.on_ranks(2, "train", *keys, "work_dir=many", "training.stop_at=4", "training.micro_batch_size=2")
    sharded = ["training.strategy=fsdp", "model.activation_checkpointing=true", "training.stop_at=8"]
    cli.on_ranks(3, "train", "work_dir=many", *sharded)
    assert jumpflow.load("many").step == 8
    cli("train", "work_dir=many")
    assert_same_run("one", "many", 2e-5)


def test_ddp_is_gone_before_the_process_group_is(cli):
    """Otherwise its destructor can deadlock with the group's threads, and a finished job never exits."""
    Path("watched.py").write_text(
        "import gc, torch, jumpflow.cli\n"
        "alive = lambda: sum(type(x) is torch.nn.parallel.DistributedDataParallel for x in gc.get_objects())\n"
        "destroy = torch.distributed.destroy_process_group\n"
        "torch.distributed.destroy_process_group = lambda: (print(f'[{alive()} alive]'), destroy())\n"
        "jumpflow.cli.main()\n"
    )
    assert cli.on_ranks(2, "train", *cli.small, script="watched.py").out.count("[0 alive]") == 2


def test_muon_works_sharded(cli):
    cli.train("one")
    cli.on_ranks(2, "train", *cli.small, "work_dir=two", "training.strategy=fsdp", "training.stop_at=4")
    cli.on_ranks(2, "train", "work_dir=two")
    assert_same_run("one", "two", 2e-3)  # Muon amplifies rounding


def test_two_nodes_that_start_apart_share_one_folder(cli, unbroken):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    nodes = []
    for node in (0, 1):
        launcher = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes.append(cli.start("train", *cli.small, *LONG, "data.cache_dir=cache", ranks=1, launcher=launcher))
        time.sleep(1.5)
    assert "".join(cli.finish(node).err for node in nodes).count("Finished") == 1
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, unbroken(2))


def test_an_elastic_restart_keeps_its_folder_and_loses_nothing(cli, unbroken):
    agent = cli.start("train", *cli.small, *LONG, ranks=2, launcher=["--standalone", "--max-restarts=1"])
    wait_for(has_saved("runs/*"))
    os.kill(workers(agent)[1], signal.SIGKILL)
    assert "Resuming from step" in cli.finish(agent).err
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, unbroken(2))


def test_signals_and_a_kill_lose_nothing_and_a_second_job_is_refused(cli, unbroken):
    keys, step = ["train", *cli.small, *LONG, "work_dir=run"], 0
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL):
        process = cli.start(*keys)
        wait_for(has_saved("run", step + 1))
        process.send_signal(signal.SIGSTOP)
        assert "Another job is training" in cli.error(*keys)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        message = cli.finish(process, -9 if number == signal.SIGKILL else 128 + number).err
        step = saved("run")["step"]
        assert number == signal.SIGKILL or f"Saved and stopped at step {step}." in message
    cli(*keys)
    assert_same_run("run", unbroken(1))


def test_a_signal_to_torchrun_stops_all_ranks_at_one_step(cli, unbroken):
    launcher = ["--standalone", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1,SIGUSR2"]
    agent = cli.start("train", *cli.small, *LONG, "work_dir=run", ranks=2, launcher=launcher)
    wait_for(has_saved("run"))
    agent.send_signal(signal.SIGUSR1)
    message = cli.finish(agent, 1).err
    assert f"Saved and stopped at step {saved('run')['step']}." in message
    cli.on_ranks(2, "train", "work_dir=run")
    assert_same_run("run", unbroken(2))


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(cli, monkeypatch):
    from jumpflow.flow.objectives import objective

    total_loss, calls = objective.total_loss, iter(range(1, 99))
    monkeypatch.setattr(
        objective, "total_loss", lambda *a, **k: total_loss(*a, **k) * (torch.nan if next(calls) == 5 else 1)
    )
    assert "diverged at step 5" in cli.error(
        "train", *cli.small, "work_dir=run", "training.snapshot=3", "logging.log_freq=100"
    )
    assert saved("run")["step"] == 3 and all(weights.isfinite().all() for weights in saved("run")["model"].values())


def test_a_full_disk_is_named_and_leaves_the_checkpoints_whole(cli):
    before = snapshot(cli.train("run", "training.stop_at=4") / "checkpoints")

    def small_files_only():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    message = cli.spawn("train", "work_dir=run", preexec_fn=small_files_only, status=1).err
    assert "Cannot save step 8" in message and "Traceback" not in message and snapshot("run/checkpoints") == before
    cli("train", "work_dir=run")
    assert_same_run("run", cli.train("whole"))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:1000], lambda data: b"", lambda data: data[:60000] + bytes(500) + data[60500:]]
)
def test_a_damaged_checkpoint_falls_back_to_its_numbered_copy(cli, damage):
    latest = cli.train("run", "training.snapshot=2", "training.stop_at=6") / "checkpoints/checkpoint.pth"
    latest.write_bytes(damage(latest.read_bytes()))
    assert "is damaged. Resuming from step_000006.pth" in cli("train", "work_dir=run").err
    assert_same_run("run", cli.train("whole"))


def test_a_line_of_metrics_that_a_kill_cut_is_dropped(cli):
    with (cli.train("run", "training.stop_at=4") / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "train/loss": 1.0}\n{"step": 8, "tra')
    cli("train", "work_dir=run")
    assert losses("run") == losses(cli.train("whole"))


def test_running_out_of_memory_suggests_a_micro_batch(cli, monkeypatch):
    monkeypatch.setattr(
        "jumpflow.flow.objectives.objective.total_loss", lambda *a, **k: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "training.micro_batch_size" in cli.error("train", *cli.small)
