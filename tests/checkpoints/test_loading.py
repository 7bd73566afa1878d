"""Checkpoints from anywhere: ours, exported, remote and foreign, and fine-tuning from them."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import ROOT, from_hub, losses, saved, shared, write_corpus, write_jsonl, write_masked_lm

import jumpflow
from jumpflow import UserError
from jumpflow.checkpoints import format as checkpoint_format

FIXTURES = ROOT / "tests/fixtures"


def logits(location, **options):
    run = jumpflow.load(location, **options)
    x_t = torch.arange(12).view(2, 6)
    if run.config.flow.source_distribution == "mask":
        x_t[:, ::2] = run.tokenizer.vocab_size
    return run.log_posterior(x_t, [0.2, 0.7])[:, ::2]


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def test_the_named_file_and_the_named_weights_are_loaded(trained):
    run = trained()
    shutil.copy(run / "checkpoints/step_000100.pth", "alone.pth")
    assert (jumpflow.load(run).step, jumpflow.load("alone.pth").step, jumpflow.load(run / "checkpoints").step) == (
        200,
        100,
        200,
    )
    for weights, part in (("ema", "ema"), ("raw", "model")):
        assert_same(jumpflow.load(run, weights=weights).network.state_dict(), saved(run)[part])
    assert_same(logits("alone.pth"), logits(run / "checkpoints/step_000100.pth"))
    torch.testing.assert_close(logits(run, dtype="bfloat16").exp(), logits(run).exp(), atol=0.05, rtol=0)


def test_lone_checkpoints_of_format_1_keep_their_logits_and_resume(cli):
    expected = json.loads((FIXTURES / "format1.json").read_text())
    for name, values in expected.items():
        file = FIXTURES / f"format1_{name}.pth"
        torch.testing.assert_close(logits(file), torch.tensor(values), atol=1e-5, rtol=0)
        Path(name, "checkpoints").mkdir(parents=True)
        shutil.copy(file, Path(name, "checkpoints/checkpoint.pth"))
        cli("train", f"work_dir={name}", f"data.train={write_corpus(Path('a.txt'))}", "optim.n_iters=22")
        assert saved(name)["step"] == 22


def test_migrations_run_in_turn(trained, monkeypatch):
    run, now = trained(), checkpoint_format.FORMAT
    monkeypatch.setattr(checkpoint_format, "FORMAT", now + 2)
    migrations = {now: lambda c: c | {"step": c["step"] + 1}, now + 1: lambda c: c | {"step": c["step"] * 2}}
    monkeypatch.setattr(checkpoint_format, "MIGRATIONS", migrations)
    assert jumpflow.load(run).step == 402


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_bad_checkpoints_get_clear_messages(cli, trained):
    good, whole = saved(trained()), (trained() / "checkpoints/checkpoint.pth").read_bytes()
    cases = {
        "Upgrade jumpflow": good | {"jumpflow_format": 99},
        "cut short": whole[: len(whole) // 2],
        "is not a checkpoint": b"some text",
        "not a checkpoint of jumpflow": {"weights": torch.ones(2)},
        "could run code": good | {"extra": Payload()},
        "tokenizer does not match": good | {"tokenizer": {"kind": "char", "alphabet": "ab"}},
        "blocks.0.mix": good | {"ema": {name: w for name, w in good["ema"].items() if name != "blocks.0.mix"}},
    }
    for number, (expected, contents) in enumerate(cases.items()):
        file = Path(f"{number}.pth")
        file.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, file)
        assert expected in cli.error("sample", f"work_dir={file}")
    assert not Path("ran").exists()
    assert "hf://owner/name" in cli.error("sample", "work_dir=owner/name")
    Path("other.safetensors").write_bytes(safetensors.torch.save({"a": torch.ones(1)}))
    assert "other.safetensors is not a checkpoint" in cli.error("sample", "work_dir=other.safetensors")
    assert "holds no checkpoints" in cli.error("sample", "work_dir=.")


@pytest.mark.parametrize("source", ["mask", "unigram"])
def test_an_export_gives_the_logits_of_its_run(cli, source):
    run = cli.train("run", "data.tokenizer=bpe", "data.vocab_size=280", f"flow.source_distribution={source}")
    bound = json.loads(Path(cli("eval", "work_dir=run").err.split()[-1]).read_text())["elbo"]["nats_per_token"]
    cli("export", "work_dir=run", "output=ema")
    cli("export", "work_dir=run", "output=raw", "weights=raw", "dtype=bfloat16")
    assert {file.name for file in Path("ema").iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "README.md",
        *["tensors.safetensors"] * (source == "unigram"),
    }
    assert len({file.stat().st_mode for file in Path("ema").iterdir()}) == 1
    assert_same(logits("ema"), logits(run))
    rounded = [each.bfloat16().float() for each in jumpflow.load(run, weights="raw").network.parameters()]
    assert_same(list(jumpflow.load("raw").network.parameters()), rounded)
    assert (
        f"{bound:.4f}" in Path("ema/README.md").read_text()
        and "None were measured" in Path("raw/README.md").read_text()
    )
    assert "exists already" in cli.error("export", "work_dir=run", "output=ema")
    assert "holds an export" in cli.error("train", "init_from=ema", "work_dir=ema")
    assert "has no ema weights" in cli.error("sample", "work_dir=raw", "weights=ema")
    tokenizer = Path("ema/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace('"a"', '"å"'))
    assert "does not match its weights" in cli.error("sample", "work_dir=ema")


@pytest.fixture
def server():
    """The current folder, served as the hub serves repositories."""
    root, requests = Path().absolute(), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            file = root / re.sub(r"^/owner/(.*?)/resolve/(.*?)/", r"/\1@\2/", self.path).lstrip("/")
            body = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", hashlib.sha1("/".join(self.path.split("/")[:5]).encode()).hexdigest())
            self.send_header(*(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound")))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


def test_a_url_is_downloaded_once_and_a_bad_one_never_cached(trained, server):
    (url, requests), whole = server, (trained() / "checkpoints/checkpoint.pth").read_bytes()
    with pytest.raises(UserError, match="404"):
        jumpflow.load(f"{url}/a.pth", cache_dir="cache")
    Path("a.pth").write_bytes(whole[:999])
    with pytest.raises(UserError, match="cut short"):
        jumpflow.load(f"{url}/a.pth", cache_dir="cache")
    Path("a.pth").write_bytes(whole)
    for _ in range(2):
        assert_same(logits(f"{url}/a.pth", cache_dir="cache"), logits(trained()))
    assert len(requests) == 3


def test_the_hub_serves_exports_and_runs_by_revision(cli, trained, server):
    cli("export", f"work_dir={trained()}", "output=model@main")
    shutil.copytree(trained("uniform"), "model@v2")
    env = {"HF_ENDPOINT": server[0], "HF_HOME": str(Path("hf").absolute()), "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name, run in (("model", trained()), ("model@v2", trained("uniform"))):
        assert (
            cli.spawn("sample", f"work_dir=hf://owner/{name}", "cache_dir=cache", env=env).out
            == cli("sample", f"work_dir={run}").out
        )
    assert list(Path("cache").rglob("model.safetensors"))


def test_a_cached_run_from_the_hub_opens_offline(trained, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (folder := Path(f"cache/models--owner--model/snapshots/{'a' * 40}/checkpoints")).mkdir(parents=True)
    shutil.copy(trained() / "checkpoints/checkpoint.pth", folder)
    assert_same(logits(f"hf://owner/model@{'a' * 40}", cache_dir="cache"), logits(trained()))


@pytest.mark.parametrize("source", ["mask", "uniform"])
def test_metas_runs_give_their_reference_posteriors_and_can_be_used(cli, corpus, source):
    folder = shared(f"reference-runs/{source}")
    from_hub("openai-community/gpt2")
    expected = json.loads((folder / "expected.json").read_text())
    x_t = torch.tensor(expected["x_t"])
    ours = jumpflow.load(folder).log_posterior(x_t, expected["t"])[..., expected["token_ids"]]
    compared = (x_t == 50257) | (source != "mask")
    torch.testing.assert_close(ours[compared], torch.tensor(expected["log_posterior"])[compared], atol=1e-4, rtol=0)
    assert len(cli.sample(folder, "steps=2", "num_samples=1")[0]["tokens"]) == 32
    keys = [f"init_from={folder}", f"data.train={corpus}", "training.num_samples=0", "training.eval_tokens=64"]
    cli("train", *keys, "work_dir=tuned", "optim.n_iters=4", "training.batch_size=2")
    assert losses("tuned")[-1]["valid/nats_per_token"] < losses("tuned")[0]["valid/nats_per_token"]
    assert "use init_from" in cli.error("train", f"work_dir={folder}")


def mdlm_logits(weights, x_t, heads):
    """MDLM's network, written out apart from ours and under its own names, with the noise level fixed at 0."""

    def layer(name, x):
        return F.linear(x, weights[f"backbone.{name}.weight"], weights.get(f"backbone.{name}.bias"))

    def norm(name, x, shift, scale):
        return F.layer_norm(x, x.shape[-1:]) * weights[f"backbone.{name}.weight"] * (1 + scale) + shift

    h = weights["backbone.vocab_embed.embedding"][x_t]
    size = h.shape[-1] // heads
    angles = (torch.arange(len(x_t))[:, None] * 10000 ** -(torch.arange(0, size, 2) / size)).repeat(1, 2)
    at_zero = torch.cat([torch.ones(128), torch.zeros(128)])
    c = F.silu(layer("sigma_map.mlp.2", F.silu(layer("sigma_map.mlp.0", at_zero))))
    for block in ("blocks.0", "blocks.1"):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = layer(f"{block}.adaLN_modulation", c).chunk(6)
        qkv = layer(f"{block}.attn_qkv", norm(f"{block}.norm1", h, shift, scale))
        q, k, v = qkv.view(-1, 3, heads, size).permute(1, 2, 0, 3)
        q, k = (
            x * angles.cos() + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * angles.sin() for x in (q, k)
        )
        mixed = ((q @ k.mT / size**0.5).softmax(-1) @ v).transpose(0, 1).flatten(1)
        h = h + gate * layer(f"{block}.attn_out", mixed)
        wide = F.gelu(layer(f"{block}.mlp.0", norm(f"{block}.norm2", h, mlp_shift, mlp_scale)), approximate="tanh")
        h = h + mlp_gate * layer(f"{block}.mlp.2", wide)
    shift, scale = layer("output_layer.adaLN_modulation", c).chunk(2)
    return layer("output_layer.linear", norm("output_layer.norm_final", h, shift, scale))


def test_mdlms_format_gives_the_logits_of_its_own_network():
    from_hub("openai-community/gpt2")
    linear = {"sigma_map.mlp.0": (4, 256), "sigma_map.mlp.2": (4, 4), "output_layer.linear": (50258, 8)}
    linear |= {"output_layer.adaLN_modulation": (16, 4)}
    shapes = {"vocab_embed.embedding": (50258, 8), "rotary_emb.inv_freq": (2,), "output_layer.norm_final.weight": (8,)}
    for block in ("blocks.0", "blocks.1"):
        linear |= {f"{block}.mlp.0": (32, 8), f"{block}.mlp.2": (8, 32), f"{block}.adaLN_modulation": (48, 4)}
        shapes |= {f"{block}.attn_qkv.weight": (24, 8), f"{block}.attn_out.weight": (8, 8)}
        shapes |= {f"{block}.norm1.weight": (8,), f"{block}.norm2.weight": (8,)}
    for name, shape in linear.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    weights = {f"backbone.{name}": 0.4 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    Path("mdlm").mkdir()
    safetensors.torch.save_file(weights, "mdlm/model.safetensors")
    config = {"model_type": "mdlm", "vocab_size": 50258, "model_length": 32, "hidden_dim": 8, "cond_dim": 4}
    Path("mdlm/config.json").write_text(json.dumps(config | {"n_blocks": 2, "n_heads": 2, "time_conditioning": False}))
    x_t, run = torch.tensor([5, 50257, 9, 50257]), jumpflow.load("mdlm", device="cpu")
    expected = mdlm_logits(weights, x_t, heads=2)[1::2, :50257].log_softmax(-1)
    torch.testing.assert_close(run.log_posterior(x_t[None], 0.6)[0, 1::2], expected, atol=1e-4, rtol=0)
    assert run.config.data.rows == "wrapped" and len(run.sample(steps=2, num_samples=1)[0].tokens) == 30


def test_fine_tuning_starts_at_step_0_from_the_weights_and_resumes_as_itself(cli, trained):
    data = write_corpus(Path("new.txt"), seed=9)
    keys = ["experiment=finetune", f"init_from={trained()}", f"data.train={data}", "work_dir=tuned", "optim.n_iters=6"]
    keys += ["model.length=24", "flow.loss_function=elbo", "training.eval_tokens=500", "logging.log_freq=3"]
    cli("train", *keys, "training.stop_at=3")
    first = losses("tuned")[0]
    assert first["step"] == 0 and first["valid/bits_per_byte"] < 2.5
    assert_same(saved("tuned", "step_000000.pth")["model"], saved(trained())["ema"])
    assert "Resuming from step 3" in cli("train", *keys).err
    assert [line["step"] for line in losses("tuned")] == [0, 3, 6]
    assert "model.hidden_size" in cli.error("train", f"init_from={trained()}", "model.hidden_size=64")


def test_fine_tuning_can_add_labels(cli, trained):
    write_jsonl("a.jsonl", [{"text": "a dog", "kind": "xy"[i % 2]} for i in range(30)])
    cli(
        "train",
        f"init_from={trained()}",
        "data.train=a.jsonl",
        "data.label_column=kind",
        "work_dir=tuned",
        "optim.n_iters=2",
    )
    assert jumpflow.load("tuned").labels == ("x", "y") and cli.sample("tuned", "label=y")[0]["label"] == "y"


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert"])
def test_a_masked_language_model_is_a_denoiser_that_trains_and_reloads(cli, corpus, family):
    theirs, tokenizer = write_masked_lm("lm", family)
    real = [i for i in range(len(tokenizer)) if i not in (tokenizer.mask_token_id, tokenizer.pad_token_id)]
    x_t = torch.arange(12).view(2, 6).index_fill(1, torch.tensor([0, 2, 4]), tokenizer.mask_token_id)
    torch.testing.assert_close(logits("lm")[..., real], theirs(x_t).logits[:, ::2, real].log_softmax(-1))
    keys = ["init_from=lm", f"data.train={corpus}", "training.eval_tokens=64", "training.num_samples=0"]
    cli("train", *keys, "work_dir=tuned", "optim.n_iters=10")
    assert losses("tuned")[-1]["valid/nats_per_token"] < losses("tuned")[0]["valid/nats_per_token"] - 0.3
    assert "at most 30" in cli.error("train", *keys, "model.length=64")
    shutil.rmtree("lm")
    cli("export", "work_dir=tuned", "output=export")
    assert_same(logits("export"), logits("tuned"))


def test_an_encoder_whose_logits_come_another_way_is_refused(cli):
    write_masked_lm("lm", "mobilebert", embedding_size=8)
    assert "one last linear layer" in cli.error("sample", "work_dir=lm")


def test_a_model_with_no_data_of_its_own_needs_some(cli):
    write_masked_lm("lm")
    assert "Set data.train" in cli.error("train", "experiment=distill", "init_from=lm")


def test_a_real_encoder_infills_before_any_training():
    run = jumpflow.load("hf://" + from_hub("distilbert/distilbert-base-uncased"))
    (sample,) = run.sample(prompt="paris is the <mask:1> of france.", temperature=0, num_samples=1)
    assert sample.text == "paris is the capital of france."
    good, bad = run.score(["the dog ran home.", "home the. ran dog"], draws=8)
    assert good.nats < bad.nats


def test_a_mistyped_run_is_not_taken_for_a_model_on_the_hub(cli):
    Path("runs/first").mkdir(parents=True)
    assert "hf://" not in cli.error("sample", "work_dir=runs/frist")
    assert "write hf://owner/name" in cli.error("sample", "work_dir=owner/name")
    assert "write work_dir=" in cli.error("sample", "runs/first")
