"""Training in one process: learning, resuming, and the work directory."""

import json
import math
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from support import assert_same_run, losses, read_jsonl, saved, snapshot, write_corpus

import jumpflow
from jumpflow.config.train import OptimConfig
from jumpflow.training.optim import Muon, rate_factor


@pytest.mark.parametrize("source", ["mask", "uniform", "unigram"])
def test_the_ema_has_learned_after_200_steps(trained, source):
    last = losses(trained(source))[-1]
    assert last["step"] == 200 and last["valid/bits_per_byte"] < 2.5  # an untrained model scores 8


@pytest.mark.parametrize("loss", ["generalized_kl", "elbo"])
@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_the_bounds_train_too(cli, source, loss):
    keys = [f"flow.source_distribution={source}", f"flow.loss_function={loss}", "flow.scheduler_type=cosine"]
    assert losses(cli.train("run", "optim.n_iters=100", *keys))[-1]["valid/nats_per_token"] < 2.3  # ln V is 3.1


def test_a_work_directory_has_the_documented_files(cli):
    run = cli.train(
        "run é 1", "training.snapshot=2", "training.keep_checkpoints=2", "training.eval_freq=4", "optim.n_iters=9"
    )
    assert {str(file.relative_to(run)) for file in run.rglob("*") if file.is_file()} == {
        *(f".hydra/{name}.yaml" for name in ("config", "overrides", "hydra")),
        *(f"checkpoints/{name}.pth" for name in ("checkpoint", "best", "step_000008", "step_000009")),
        *(f"samples/step_00000{step}.jsonl" for step in (4, 8, 9)),
        *("metrics.jsonl", "train.log", "environment.jsonl", ".lock"),
    }
    assert saved(run)["step"] == 9 and [line["step"] for line in losses(run)] == [2, 4, 6, 8, 9]
    assert (
        saved(run)["config"]["optim"]["lr"]
        == yaml.safe_load((run / ".hydra/config.yaml").read_text())["optim"]["lr"]
        == 0.008
    )
    assert read_jsonl(run / "environment.jsonl")[0]["packages"]["torch"] == torch.__version__


def test_the_best_checkpoint_is_kept_and_patience_stops_the_run(cli):
    Path("other.txt").write_text("zzzz" * 100)
    keys = ["data.valid=other.txt", "training.eval_freq=5", "training.patience=2", "training.keep_checkpoints=1"]
    run = cli.train("run", "optim.n_iters=100", *keys)
    assert (saved(run, "best.pth")["step"], saved(run)["step"]) == (5, 15)


@pytest.mark.parametrize("source", ["mask", "unigram"])
def test_resuming_is_bit_for_bit(cli, source):
    """The corpus has 32 rows, so an epoch ends with step 4."""
    Path("short.txt").write_text(write_corpus(Path("short.txt")).read_text()[:511])
    keys = [
        "data.train=short.txt",
        f"data.valid={write_corpus(Path('other.txt'), seed=1)}",
        "model.dropout=0.1",
        f"flow.source_distribution={source}",
    ]
    cli.train("whole", *keys)
    cli.train("parts", *keys, "training.stop_at=3")
    cli("train", "work_dir=parts", "training.stop_at=4")
    Path("parts").rename("moved")
    assert "Resuming from step 4" in cli("train", "work_dir=moved").err
    assert_same_run("whole", "moved")


def test_validating_does_not_change_training(cli):
    often, never = (cli.train(f"run{n}", "model.dropout=0.1", f"training.eval_freq={n}") for n in (2, 0))
    torch.testing.assert_close(saved(often)["model"], saved(never)["model"], atol=0, rtol=0)


def test_a_run_that_died_before_saving_keeps_its_config(cli, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("torch.save", Mock(side_effect=OSError(28, "No space left on device")))
        assert "Cannot save step 8" in cli.error("train", *cli.small, "work_dir=run")
    cli("train", "work_dir=run", "training.micro_batch_size=8")
    assert_same_run("run", cli.train("whole"))


def test_a_run_that_kept_only_its_best_resumes_from_it(cli):
    for file in cli.train("run").glob("checkpoints/[cs]*.pth"):
        file.unlink()
    assert "Resuming from best.pth" in cli("train", "work_dir=run", "optim.n_iters=10").err


@pytest.mark.parametrize("change", ["optim.muon_lr=0.001", "optim.n_iters=3", "training.ema_decay=0.5"])
def test_a_finished_run_keeps_the_config_that_it_was_trained_with(cli, change):
    config = cli.train("run") / ".hydra/config.yaml"
    before = config.read_text()
    assert "not applied" not in cli("train", "work_dir=run").err
    assert f"not applied: {change.partition('=')[0]} (was" in cli("train", "work_dir=run", change).err
    assert config.read_text() == before


def test_a_finished_run_can_be_extended(cli):
    run = cli.train("run")
    before = saved(run)["model"]
    cli("train", "work_dir=run")
    torch.testing.assert_close(saved(run)["model"], before, atol=0, rtol=0)
    cli("train", "work_dir=run", "optim.n_iters=12", "training.micro_batch_size=3")
    assert [line["step"] for line in losses(run)] == [2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize(
    "change",
    [
        "model.hidden_size=64",
        "model=tiny",
        "data.tokenizer=bytes",
        "data.train=other.txt",
        "data.valid=other.txt",
        "flow.source_distribution=uniform",
        "training.batch_size=4",
    ],
)
def test_a_resume_that_differs_is_refused_and_changes_nothing(cli, change):
    write_corpus(Path("other.txt"), seed=1)
    before = snapshot(cli.train("run", "training.stop_at=2"))
    assert change.split("=")[0] in cli.error("train", "work_dir=run", change)
    assert snapshot("run") == before


def test_a_resume_follows_the_contents_of_the_data_and_not_its_path(cli, corpus):
    shutil.copy(corpus, "a.txt")
    cli.train("run", "data.train=a.txt", "training.stop_at=2")
    Path("a.txt").rename("b.txt")
    write_corpus(Path("a.txt"), seed=5)
    assert "data.train (its contents" in cli.error("train", "work_dir=run")
    cli("train", "work_dir=run", "data.train=b.txt")
    assert_same_run("run", cli.train("whole"))


@pytest.mark.parametrize(
    "extra", ["training.micro_batch_size=2", "training.micro_batch_size=3", "model.activation_checkpointing=true"]
)
def test_saving_memory_does_not_change_the_gradient(cli, extra):
    keys = ["optim.optimizer=AdamW", "data.rows=document", "data.split_by=line", "data.span_rate=0.5"]
    assert_same_run(cli.train("a", *keys), cli.train("b", *keys, extra), 2e-5)


def test_jobs_started_in_the_same_second_get_their_own_folders(cli):
    folders = {cli("train", *cli.small, "optim.n_iters=1", "training.eval_freq=0").out.strip() for _ in range(3)}
    assert folders == set(map(str, Path("runs").iterdir())) and len(folders) == 3


def test_a_slurm_requeue_keeps_its_folder(cli, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    first = cli("train", *cli.small).out
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert cli("train", *cli.small).out == first
    monkeypatch.setenv("SLURM_JOB_ID", "78")
    assert cli("train", *cli.small).out != first


def test_hydra_multirun_gives_each_point_a_folder(cli):
    cli("train", "--multirun", *cli.small, "work_dir=grid", "flow.source_distribution=mask,uniform")
    assert [saved(f"grid/{i}")["config"]["flow"]["source_distribution"] for i in (0, 1)] == ["mask", "uniform"]


def test_a_moved_run_needs_no_data_to_sample_and_asks_for_it_to_evaluate(cli):
    cli.train("run", f"data.train={write_corpus(Path('mine.txt'))}", "data.cache_dir=cache")
    tokens = cli.evaluate("run")["elbo"]["tokens"]
    Path("mine.txt").rename("renamed.txt")
    shutil.rmtree("cache")
    Path("run").rename("moved")
    assert len(jumpflow.load("moved").sample(num_samples=2)) == 2
    assert "data=" in cli.error("eval", "work_dir=moved")
    assert cli.evaluate("moved", "data=renamed.txt")["elbo"]["tokens"] == pytest.approx(10 * tokens, rel=0.02)


def test_bfloat16_follows_float32(cli):
    runs = [
        cli.train(name, f"training.precision={name}", "flow.source_distribution=uniform")
        for name in ("float32", "bfloat16")
    ]
    full, reduced = (losses(run)[-1]["valid/nats_per_token"] for run in runs)
    assert (
        full != reduced == pytest.approx(full, abs=0.05)
        and saved(runs[1])["model"]["head.weight"].dtype == torch.float32
    )


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_compiling_changes_only_the_rounding(cli):
    keys = [*cli.small, "optim.optimizer=adamw", "model.n_blocks=1"]
    assert "Warning" not in cli.spawn("train", *keys, "work_dir=compiled", "model.compile=true").err
    cli("train", *keys, "work_dir=eager")
    assert_same_run("compiled", "eager", 1e-4)


def test_without_a_compiler_training_goes_on(cli):
    env = {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").absolute())}
    assert "goes on without it" in cli.spawn("train", *cli.small, "work_dir=run", "model.compile=true", env=env).err
    assert saved("run")["step"] == 8


def test_wandb_keeps_one_run_and_every_step_across_a_resume(cli):
    from wandb.proto.wandb_internal_pb2 import Record

    cli.spawn("train", *cli.small, "work_dir=run", "logging.enable_wandb=true", "training.stop_at=4")
    cli.spawn("train", "work_dir=run")
    files, steps = sorted(Path("run/wandb").glob("offline-run-*/*.wandb")), []
    for file in files:
        log, start = file.read_bytes(), 7  # a LevelDB log: each record has a checksum, a length and a type
        while start + 7 < min(len(log), 32768):
            size, whole = int.from_bytes(log[start + 4 : start + 6], "little"), log[start + 6] == 1
            items = Record.FromString(log[start + 7 : start + 7 + size]).history.item if whole else []
            steps += [json.loads(item.value_json) for item in items if "step" in (item.key, *item.nested_key)]
            start += 7 + size
    assert len(files) == 2 and files[0].name == files[1].name
    assert steps == [2, 4, 6, 8]


def test_a_failing_wandb_does_not_stop_training(cli, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert "wandb failed" in cli("train", *cli.small, "work_dir=run", "logging.enable_wandb=true").err
    assert len(losses("run")) == 4


def test_the_learning_rate_warms_up_holds_and_decays():
    linear = OptimConfig(n_iters=100, warmup=10)
    assert [rate_factor(linear, step) for step in (1, 10, 41, 71, 100)] == pytest.approx([0.1, 1, 1, 0.5, 1 / 60])
    cosine = OptimConfig(n_iters=100, warmup=10, decay="cosine", decay_share=1.0, eta_min_ratio=0.1)
    assert rate_factor(cosine, 41) == pytest.approx(0.1 + 0.9 * (1 + math.cos(math.pi / 3)) / 2)
    assert rate_factor(OptimConfig(n_iters=100, warmup=0, decay_share=0.0), 100) == 1


def test_muon_agrees_with_that_of_torch():
    torch.manual_seed(0)
    ours, theirs = ([torch.nn.Parameter(torch.zeros(shape)) for shape in ((24, 8), (24, 8), (8, 16))] for _ in range(2))
    optimizers = Muon(ours, 0.02, 0.95, 0.1, torch.float32), torch.optim.Muon(theirs, 0.02, 0.1)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=1.5e-3, rtol=0)  # theirs rounds to bfloat16; entries are about 0.02
