"""Weights and tokens are whole or refused, and no command destroys a file."""

import json
import os
import shutil
import stat
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors
import torch
from support import ROOT, saved, snapshot, write_causal_lm, write_corpus, write_jsonl

import jumpflow
from jumpflow.data.files import open_bytes
from jumpflow.system.hardware import pick_device
from jumpflow.tokens import writing
from jumpflow.training import job


def weights(run):
    return torch.cat([parameter.flatten() for parameter in run.network.parameters()])


@pytest.fixture
def two_steps(trained):
    return [trained() / f"checkpoints/step_000{step}.pth" for step in (100, 200)]


def test_a_save_that_lands_during_a_load_does_not_mix_two_files(two_steps, monkeypatch):
    expected = weights(jumpflow.load(two_steps[0]))
    shutil.copy(two_steps[0], "live.pth"), shutil.copy(two_steps[1], "next.pth")
    from_file = torch.UntypedStorage.from_file
    monkeypatch.setattr(
        torch.UntypedStorage, "from_file", lambda *a, **k: (os.replace("next.pth", "live.pth"), from_file(*a, **k))[1]
    )
    run = jumpflow.load("live.pth")
    assert run.step == 100 and weights(run).equal(expected) and not Path("next.pth").exists()


def test_writing_over_a_file_is_noticed_during_a_load_and_changes_nothing_after_it(two_steps, monkeypatch):
    def overwrite(source):
        with Path("live.pth").open("r+b") as file:
            file.write(source.read_bytes())

    shutil.copy2(two_steps[0], "live.pth")
    run = jumpflow.load("live.pth")
    overwrite(two_steps[1])
    assert weights(run).equal(weights(jumpflow.load(two_steps[0])))
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: (load(*a, **k), overwrite(two_steps[0]))[0])
    os.utime("live.pth", (0, 0))
    with pytest.raises(jumpflow.UserError, match="was being written"):
        jumpflow.load("live.pth")


def flip_a_bit(file, tensor):
    data = bytearray(Path(file).read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 3] ^= 0x40
    Path(file).write_bytes(data)


def test_every_command_refuses_a_checkpoint_or_an_export_with_one_wrong_bit(cli, trained):
    shutil.copy(trained() / "checkpoints/best.pth", "bad.pth")
    cli("export", "work_dir=bad.pth", "output=bad")
    for location, file in (("bad.pth", "bad.pth"), ("bad", "bad/model.safetensors")):
        flip_a_bit(file, saved(trained())["ema"]["head.weight"])
        for command in (["sample"], ["eval"], ["export", "output=x"]):
            assert "damaged" in cli.error(*command, f"work_dir={location}")
        assert "damaged" in cli.error("train", f"init_from={location}")


def test_a_file_without_checksums_opens(trained):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(saved(trained()), "plain.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert weights(jumpflow.load("plain.pth")).equal(weights(jumpflow.load(trained())))


def test_writing_over_one_checkpoint_changes_no_other(cli):
    run = cli.train("run")
    (run / "checkpoints/checkpoint.pth").write_bytes(b"other")
    assert saved(run, "best.pth")["step"] == saved(run, "step_000008.pth")["step"] == 8
    (run / "checkpoints/best.pth").unlink()
    (run / "checkpoints/best.pth").hardlink_to(run / "checkpoints/step_000008.pth")  # as format 1 had it
    cli("train", "work_dir=run")
    assert {file.stat().st_nlink for file in run.glob("checkpoints/*")} == {1}


@pytest.mark.parametrize(
    "file", ["tokens.bin", "documents.bin", "store.json", "counts.npy", "spec.json", ".manifest.json"]
)
@pytest.mark.parametrize("damage", [lambda data: data[:10], lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]])
def test_a_damaged_cache_is_built_anew(cli, file, damage):
    keys = [*cli.small, "data.cache_dir=cache"]
    expected = cli("prepare", *keys).out
    before = {name: contents for name, (contents, _) in snapshot("cache").items() if name.name != ".manifest.json"}
    for path in Path("cache").rglob(file):
        path.write_bytes(damage(path.read_bytes()))
    output = cli("prepare", *keys)
    assert output.out == expected and "is damaged" in output.err
    assert {name: name.read_bytes() for name in before} == before


@pytest.mark.parametrize("tokenizer", ["bytes", "char"])
def test_a_file_that_changes_while_it_is_read_is_not_cached(cli, tokenizer, monkeypatch):
    from jumpflow.tokens import prepare

    keys = ["prepare", f"data.train={write_corpus(Path('a.txt'))}", f"data.tokenizer={tokenizer}"]
    expected, split = cli(*keys, "data.cache_dir=clean").out, prepare.split_documents
    with monkeypatch.context() as patched:
        patched.setattr(prepare, "split_documents", lambda *a: (Path("a.txt").write_text("xyz" * 99), split(*a))[1])
        assert "changed while" in cli.error(*keys, "data.cache_dir=cache")
    write_corpus(Path("a.txt"))
    assert cli(*keys, "data.cache_dir=cache").out == expected


def test_evaluating_tokenizes_only_the_part_that_is_held_out(cli, monkeypatch):
    expected = cli.evaluate(cli.train("run"), "draws=2")["elbo"]
    monkeypatch.setattr(writing.StoreWriter, "add", added := Mock(wraps=writing.StoreWriter.add))
    monkeypatch.setattr(writing.StoreWriter, "add", lambda *a: added(*a))
    assert cli.evaluate("run", "draws=2", "cache_dir=cold")["elbo"] == expected
    assert sum(len(call.args[1]) for call in added.call_args_list) == expected["tokens"]


def test_no_output_replaces_an_input_a_file_of_a_model_or_another_output(cli):
    cli.train("run", f"data.train={write_corpus(Path('own.html'))}")
    cli("export", "work_dir=run", "output=export")
    Path("folder").mkdir()
    for name in ("in.txt", "folder/a.txt"):
        write_corpus(Path(name), seed=3)
    shutil.copy("run/checkpoints/best.pth", "copy")
    shutil.copy(ROOT / "examples/sampler.py", ".")
    Path("link").symlink_to("in.txt"), Path("hard").hardlink_to("in.txt"), Path("plot.png").symlink_to("own.html")
    before = snapshot(".")
    of_models = [
        "own.html",
        "run/metrics.jsonl",
        "run/checkpoints/best.pth",
        "run/.hydra/config.yaml",
        "export/config.json",
    ]
    commands = [
        *(
            ["eval", "work_dir=run", "data=in.txt", f"{key}={name}"]
            for key in ("output", "scores")
            for name in ("./in.txt", "link", "hard")
        ),
        ["eval", "work_dir=run", "data=folder", "output=folder/a.txt"],
        ["eval", "work_dir=copy", "output=copy"],
        ["sample", "work_dir=run", "sampler=sampler.py:left_to_right", "output=sampler.py"],
        ["frontier", "work_dir=run", "output=plot.png"],
        *(
            [*command, f"output={name}"]
            for name in of_models
            for command in (["sample", "work_dir=run"], ["eval", "work_dir=run"])
        ),
    ]
    for command in commands:
        assert "would be overwritten" in cli.error(*command), command
    assert "would be overwritten" in cli.error("report", "run", "output=own.html")
    assert "same file" in cli.error("eval", "work_dir=run", "output=same", "scores=folder/../same")
    assert "same file" in cli.error("sample", "work_dir=run", "output=same", "replay=same")
    assert snapshot(".") == before


def test_an_output_is_written_through_a_link_or_a_pipe(cli, trained):
    os.mkfifo("pipe"), Path("target").write_text("old"), Path("link").symlink_to("target"), os.chmod("target", 0o600)
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    cli("eval", f"work_dir={trained()}", "draws=2", "output=pipe", "scores=link")
    reader.join()
    assert "elbo" in json.loads(received[0]) and Path("pipe").is_fifo()
    assert Path("link").is_symlink() and "nats" in json.loads(Path("target").read_text())
    assert stat.S_IMODE(os.stat("target").st_mode) == 0o600


@pytest.mark.parametrize("keys", [[], ["training.eval_freq=0"], ["training.stop_at=3"]], ids=str)
@pytest.mark.parametrize("also", ["checkpoints", ".hydra"])
def test_a_run_whose_checkpoints_are_gone_is_not_started_again(cli, keys, also):
    for folder in {"checkpoints", also}:
        shutil.rmtree((cli.train("run", *keys) if not Path("run").exists() else Path("run")) / folder)
    before = snapshot("run")
    for arguments in ([], [*cli.small, "training.seed=1"]):
        assert "new work_dir" in cli.error("train", "work_dir=run", *arguments)
    assert snapshot("run") == before


def test_a_card_shows_no_result_of_other_weights(cli):
    cli.train("run"), cli("eval", "work_dir=run", "draws=2")
    cli("export", "work_dir=run", "output=own")
    shutil.copy(cli.train("other", "training.seed=1") / "checkpoints/checkpoint.pth", "run/checkpoints")
    cli("export", "work_dir=run", "output=swapped")
    assert Path("own/README.md").read_text().count("ELBO") == 2
    assert "None were measured" in Path("swapped/README.md").read_text()


def test_an_export_that_fails_or_is_killed_leaves_nothing_behind(cli, trained, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("safetensors.torch.save_file", Mock(side_effect=safetensors.SafetensorError("No space left")))
        assert "No space left" in cli.error("export", f"work_dir={trained()}", "output=export")
        assert not os.listdir()
        patched.setattr("shutil.rmtree", lambda *_, **__: None)  # a killed process cleans nothing up
        cli.error("export", f"work_dir={trained()}", "output=export")
    assert os.listdir()
    cli("export", f"work_dir={trained()}", "output=export")
    assert os.listdir() == ["export"]


def test_a_broken_file_of_a_run_or_an_export_is_named(cli):
    cli.train("run"), Path("run/evals").mkdir(), Path("run/evals/x.json").write_text("{")
    assert "x.json is broken" in cli("report", "run").err
    assert "x.json is broken" in cli("export", "work_dir=run", "output=export").err
    description = Path("export/config.json")
    description.write_text(description.read_text().replace('"n_heads": 2', '"n_heads": 4'))
    assert "has been changed" in cli.error("sample", "work_dir=export")
    for contents in ("[]", '{"jumpflow_format": 2}'):
        Path("export/config.json").write_text(contents)
        assert "config.json" in cli.error("sample", "work_dir=export")
    Path("run/metrics.jsonl").write_text("7\n{}\n")
    assert "metrics.jsonl, line 1" in cli.error("report", "run")


def test_a_work_directory_is_claimed_while_its_data_is_prepared(cli, monkeypatch):
    make_plan, rejected = job.make_plan, []

    def with_a_second_job(*arguments):
        if not rejected:
            rejected.append(None)
            rejected.append(cli.error("train", *cli.small, "work_dir=new/run"))
        return make_plan(*arguments)

    monkeypatch.setattr(job, "make_plan", with_a_second_job)
    assert "No file" in cli.error("train", *cli.small, "data.train=missing.txt", "work_dir=new/run")
    assert "Another job is training" in rejected[1] and not Path("new").exists()


def test_prepare_fills_the_cache_that_training_and_a_resume_use(cli):
    write_causal_lm("lm", "llama")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    keys = [*cli.small, "data.tokenizer=lm", "data.cache_dir=cache", "model.length=32"]
    keys.append(f"data.train={write_jsonl('chat.jsonl', [{'messages': turns}] * 30)}")
    expected, before = cli("prepare", *keys).out, snapshot("cache")
    cli("train", *keys, "work_dir=run")
    assert snapshot("cache") == before and cli("prepare", "work_dir=run").out == expected


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst"])
def test_an_output_is_compressed_as_its_name_says(cli, trained, monkeypatch, suffix):
    monkeypatch.setattr("jumpflow.sampling.output.BLOCK", 500)
    expected = cli.sample(trained())
    cli("sample", f"work_dir={trained()}", f"output=o.jsonl{suffix}")
    cli("eval", f"work_dir={trained()}", "draws=2", f"scores=s.jsonl{suffix}")
    with open_bytes(Path(f"o.jsonl{suffix}")) as samples, open_bytes(Path(f"s.jsonl{suffix}")) as scores:
        assert list(map(json.loads, samples.read().splitlines())) == expected and b"nats" in scores.read()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_full_disk_is_reported_with_the_files_name(cli, trained):
    for command in ("sample", "eval"):
        assert "'/dev/full'" in cli.error(command, f"work_dir={trained()}", "output=/dev/full")


def test_wandb_is_told_of_a_crash(cli, monkeypatch):
    monkeypatch.setattr("jumpflow.training.logbook._start_wandb", lambda *_: wandb)
    for rate, status in (("0.01", 0), ("1e30", 1)):
        wandb = Mock()
        with suppress(SystemExit):
            cli.train(f"run{status}", "logging.enable_wandb=true", f"optim.lr={rate}")
        wandb.finish.assert_called_once_with(exit_code=status)


def test_a_gpu_that_torch_cannot_use_is_mentioned(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert pick_device("cpu").type == "cpu" and not caplog.text
    assert pick_device(None).type == "cpu" and "torch cannot use it" in caplog.text
