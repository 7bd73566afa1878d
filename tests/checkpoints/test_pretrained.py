"""Causal language models and the published diffusion ones, on tiny random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import assert_same_run, losses, saved, shared, write_causal_lm, write_masked_lm

import jumpflow
from jumpflow import flow
from jumpflow.evaluation.quality import Judge
from jumpflow.flow.view import clean_view

FAMILIES = ["llama", "qwen2", "qwen3", "gpt2"]
PUBLISHED = ["llada", "dream", "sdar", "a2d-qwen3"]
TUNING = ["model.length=16", "training.batch_size=4", "training.device=cpu", "training.precision=float32"]
TUNING += ["optim.optimizer=adamw", "optim.n_iters=4", "training.eval_tokens=32", "training.num_samples=0"]


@pytest.fixture
def tune(cli, corpus):
    def run(origin, folder, *keys):
        return cli("train", f"init_from={origin}", f"work_dir={folder}", f"data.train={corpus}", *TUNING, *keys)

    return run


def generated(theirs, ids, count):
    output = theirs.generate(
        torch.tensor([ids]), max_new_tokens=count, do_sample=False, suppress_tokens=range(260, 264)
    )
    return output[0].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_causal_model_opens_as_itself_with_its_own_logits_and_text(family):
    theirs = write_causal_lm("lm", family)
    run = jumpflow.load("lm")
    ids = torch.tensor(run.tokenizer.encode("the cat sees"))
    with torch.no_grad():
        expected = F.cross_entropy(theirs(ids[None]).logits[0, 3:-1, :260], ids[4:], reduction="sum").item()
    assert run.score(["cat sees"], prompts=["the "])[0].nats == pytest.approx(expected, abs=1e-4)
    prompts = ["the cat", "a", "one bird likes"]
    for sampler in ("flow", "autoregressive", "speculative"):
        samples = run.sample(prompt=prompts, sampler=sampler, temperature=0, num_samples=1, length=20, stop_at_eos=True)
        for prompt, sample in zip(prompts, samples, strict=True):
            whole = generated(theirs, run.tokenizer.encode(prompt), 20 - len(prompt))
            assert sample.tokens == [token for token in whole if token != run.tokenizer.eos]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", []),
        ("qwen2", ["flow.block_size=4"]),
        ("qwen3", ["flow.block_size=4", "flow.ar_weight=1", "model.activation_checkpointing=true"]),
        ("gpt2", ["flow.block_size=4", "flow.ar_weight=1", "model.lora_rank=4"]),
    ],
)
def test_it_becomes_a_flow_that_learns_resumes_and_exports(cli, tune, family, keys):
    write_causal_lm("lm", family)
    keys = [*keys, "optim.n_iters=12", "optim.lr=0.01"]
    tune("lm", "whole", *keys)
    tune("lm", "parts", *keys, "training.stop_at=5")
    shutil.rmtree("lm")
    cli("train", "work_dir=parts")
    assert_same_run("whole", "parts")
    first, *_, last = losses("whole")
    assert last["valid/nats_per_token"] < first["valid/nats_per_token"] - 0.1
    assert saved("whole")["config"]["flow"]["block_size"] == (4 if "flow.block_size=4" in keys else None)
    assert ("autoregressive" in cli.evaluate("whole", "draws=2", "max_tokens=40")) == ("flow.ar_weight=1" in keys)
    cli("export", "work_dir=whole", "output=export")
    options = ["prompt_file=prompts.txt", "num_samples=1", "temperature=0", "sampler=threshold"]
    Path("prompts.txt").write_text("a d<mask:2>\nthe cat<mask:4>\no\n")
    assert cli.sample("export", *options) == cli.sample("whole", *options, "batch_size=1")


def test_a_model_whose_texts_start_with_a_token_has_it_on_every_kind_of_row(cli, tune):
    theirs = write_causal_lm("lm", "llama", starts_texts=True)
    tune("lm", "run", "experiment=draft", "model.length=64", "flow.options.reply_length=4", "data.max_documents=4")
    for folder in ("lm", "run"):
        run = jumpflow.load(folder)
        (sample,) = run.sample(prompt="the", sampler="speculative", temperature=0, num_samples=1, length=9)
        assert sample.tokens == generated(theirs, [257, *run.tokenizer.encode("the")], 6)[1:]
    assert run._model.layout.sequence([5], np.array([257, 9])).tokens.tolist() == [257, 9, 5]


def test_a_mask_keeps_the_shift_and_padding_is_not_seen():
    theirs = write_causal_lm("lm", "llama")
    blueprint = jumpflow.load("lm")._model.blueprint
    network, tokens = jumpflow.load("lm").network, torch.tensor([[5, 6, 7, 260, 9, 9]])
    present = torch.arange(6)[None] < 4
    ours = network.head(network.encode(tokens, torch.zeros(1), torch.tensor([3]), present, present))
    embedded = theirs.get_input_embeddings()(tokens[:, :3])
    mask = theirs.get_input_embeddings().weight[: blueprint.layout.blank].mean(0)
    both = torch.cat([embedded, mask[None, None]], dim=1)
    expected = theirs(inputs_embeds=both, attention_mask=torch.zeros(1, 1, 4, 4)).logits[:, 2, :260]
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
@pytest.mark.filterwarnings("error:fan_in_fan_out")
def test_an_adapter_alone_trains_and_peft_reads_it(cli, tune, kind):
    from peft import PeftModel

    theirs = write_masked_lm("lm")[0] if kind == "bert" else write_causal_lm("lm", kind)
    keys = [] if kind == "bert" else ["flow.block_size=2", "flow.ar_weight=1"]
    tune("lm", "run", "model.lora_rank=2", "optim.lr=0.05", "training.snapshot=2", *keys)
    checkpoint = saved("run")
    assert all("lora_" in name or name == "mask" for name in checkpoint["model"])
    assert checkpoint["ema"].keys() == checkpoint["model"].keys() == checkpoint["training"]["optimizers"].keys()
    assert len(list(Path("run/checkpoints").glob("frozen_*"))) == 1
    assert "must stay as it is" in cli.error("train", "init_from=run", "work_dir=more", "model.lora_rank=3")
    as_drafter = ["experiment=draft", "init_from=run", "data.train=any.txt", "model.lora_rank=2"]
    assert "frozen_causal (was None" in cli.error("train", *as_drafter)

    cli("export", "work_dir=run", "output=export")
    adapter = "export" if kind == "bert" else "export/adapter"
    assert json.loads(Path(adapter, "adapter_config.json").read_text())["base_model_name_or_path"].endswith("lm")
    tokens, network = torch.tensor([[5, 6, 7, 8]]), jumpflow.load("export").network
    with torch.no_grad():
        before = theirs(tokens).logits[0, :, : network.head.out_features]
        after = PeftModel.from_pretrained(theirs, adapter).eval()(tokens).logits[0, :, : network.head.out_features]
    if kind == "bert":
        ours = network(tokens, torch.zeros(1))[0]
    else:
        ours = network.head(network.run(clean_view(flow.Sequences.of(tokens), torch.arange(4), clean_block=1)))
    torch.testing.assert_close(ours[:, :257], after[:, :257], atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 1e-3


def test_a_drafter_saves_passes_and_leaves_the_text_as_it_was(cli, monkeypatch):
    theirs = write_causal_lm("lm", "llama")
    prompts = [f"{name} {number}" for name in ("cat", "dog") for number in range(12)]
    Path("prompts.txt").write_text("\n".join(prompts))
    keys = ["experiment=draft", "init_from=lm", "data.train=prompts.txt", "flow.options.reply_length=12"]
    keys += ["model.length=64", "model.lora_rank=8", "optim.lr=0.02", "optim.n_iters=60", "training.precision=float32"]
    keys += ["flow.block_size=4", "model.options.lora_layers=all"]
    cli("train", "work_dir=whole", *keys)
    monkeypatch.setattr("jumpflow.training.replies._write_replies", None)  # they are in the cache now
    cli("train", "work_dir=parts", *keys, "training.stop_at=57")
    cli("train", "work_dir=parts")
    assert_same_run("whole", "parts")

    run = jumpflow.load("whole")
    samples = run.sample(
        prompt=prompts[8:14], chat=True, sampler="speculative", temperature=0, num_samples=1, length=37
    )
    for sample in samples:
        given = sample.tokens[: len(sample.tokens) - len(sample.generated)]
        assert sample.tokens == [
            *given,
            *(t for t in generated(theirs, given, 37 - len(given))[len(given) :] if t != 259),
        ]
    assert sum(len(sample.generated) for sample in samples) > 1.5 * sum(sample.calls for sample in samples)
    assert "Use sampler=speculative" in cli("sample", "work_dir=whole", "prompt=a", "length=6", "sampler=flow").err


def edited(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def test_a_head_that_differs_from_the_table_stays_untied_as_in_transformers():
    write_causal_lm("lm", "qwen2")
    expected = jumpflow.load("lm").score(["the cat"])[0].nats
    edited("lm", tie_word_embeddings=True, return_dict=False)
    assert jumpflow.load("lm").score(["the cat"])[0].nats == expected


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_config_cannot_name_a_kernel_to_download(cli, trained, monkeypatch, key):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail("it ran"))
    write_masked_lm("encoder")
    write_causal_lm("judge", "llama")
    assert jumpflow.load(edited("encoder", **{key: "owner/kernel"})).network.body.config._attn_implementation == "sdpa"
    assert Judge(edited("judge", **{key: "owner/kernel"})).model.config._attn_implementation == "sdpa"


def test_a_folder_that_lacks_a_part_is_refused(cli):
    theirs = write_causal_lm("lm", "qwen2")
    theirs.save_pretrained("no_tokenizer")
    assert "no tokenizer's files" in cli.error("sample", "work_dir=no_tokenizer")
    theirs.model.save_pretrained(shutil.copytree("lm", "no_head"))
    theirs.resize_token_embeddings(100)
    theirs.save_pretrained(shutil.copytree("lm", "small"))
    write_masked_lm("roberta", "roberta", initializer_range=0.5)
    reasons = {"no_tokenizer": "files", "no_head": "no trained head", "small": "weights 100", "roberta": "it sees"}
    for folder, reason in reasons.items():
        with pytest.raises(jumpflow.UserError, match=reason):
            Judge(folder)


def test_an_encoder_takes_the_rows_that_its_positions_allow():
    write_masked_lm("lm", "roberta", max_position_embeddings=20)
    run = jumpflow.load("lm")
    assert run.config.model.length == 19 and len(run.sample(steps=1)[0].tokens) == 17


def test_what_cannot_be_converted_is_refused(cli, tune):
    write_causal_lm("lm", "qwen2")
    for changes, reason in (
        ({"model_type": "mistral"}, "has the model_type mistral"),
        ({"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, "sliding-window"),
        ({"is_causal": False}, "is_causal false"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"intermediate_size": 8}, "do not fit its config"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ):
        assert reason in cli.error(
            "sample", f"work_dir={edited(shutil.copytree('lm', 'odd', dirs_exist_ok=True), **changes)}"
        )
    for key, reason in (("model.length=128", "at most 64"), ("model.dropout=0.1", "runs without any")):
        with pytest.raises(SystemExit, match=reason):
            tune("lm", "run", key)
    assert "for SDAR and A2D" in cli.error("sample", "work_dir=lm", "block_size=4")
    Path("lm/model.safetensors").write_bytes(Path("lm/model.safetensors").read_bytes()[:-9])
    assert "cut short" in cli.error("sample", "work_dir=lm")


def in_shards(folder):
    weights = safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())
    Path(folder, "model.safetensors").unlink()
    places = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(weights)}
    for file in set(places.values()):
        safetensors.torch.save_file(
            {name: weights[name] for name in places if places[name] == file}, Path(folder, file)
        )
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def copy_of(name):
    return shutil.copytree(shared(f"reference-runs/{name}"), name, copy_function=shutil.copyfile, dirs_exist_ok=True)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_its_publishers_outputs(name):
    expected = json.loads(Path(copy_of(name), "expected.json").read_text())
    run, tokens = jumpflow.load(in_shards(name)), torch.tensor(expected["tokens"])
    size = run.tokenizer.vocab_size
    log_p = run.log_posterior(tokens.masked_fill(tokens == expected["mask_id"], size), 0.5)
    assert run.path.block_size == expected["block_size"]
    assert {weights.dtype for weights in run.network.parameters()} == {torch.bfloat16}  # as they are stored
    for entry in expected["log_probs"]:
        ids, values = torch.tensor(entry["ids"]), torch.tensor(entry["values"])
        differences = log_p[entry["row"], entry["position"], ids[ids < size]] - values[ids < size]
        assert differences.max() - differences.min() < 1e-4
        assert log_p[entry["row"], entry["position"], expected["mask_id"]].exp() == 0


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_samples_chats_scores_and_takes_an_adapter(cli, tune, name):
    run = jumpflow.load(copy_of(name))
    drawn = {
        token for sample in run.sample(length=64, temperature=1e6, steps=1, num_samples=32) for token in sample.tokens
    }
    assert drawn <= set(range(run.tokenizer.vocab_size)) - {run.network.mask_token}
    (sample,) = run.sample(prompt="Hi", chat=True, length=96, num_samples=1, sampler="threshold", threshold=0.01)
    assert sample.text == f"Hi\n{sample.response}" and run.score(["the cat"], draws=2)[0].nats > 0
    tune(name, "run", "model.lora_rank=2")
    assert {each.dtype for each in saved("run", saved("run")["frozen"])["model"].values()} == {torch.bfloat16}
    assert losses("run")[-1]["valid/nats_per_token"] < losses("run")[0]["valid/nats_per_token"]
    assert len(cli.sample("run", "steps=2")) == 4


def test_a_variant_is_refused_and_a_block_size_can_be_given(cli):
    for name, changes in (
        ("llada", {"architectures": ["LLaDAMoEModel"]}),
        ("llada", {"alibi": True}),
        ("llada", {"layer_norm_type": "default"}),
        ("sdar", {"num_experts": 128}),
        ("dream", {"use_mrope": True}),
    ):
        assert f"{next(iter(changes))}: " in cli.error("sample", f"work_dir={edited(copy_of(name), **changes)}")
    assert jumpflow.load(copy_of("sdar"), block_size=16).path.block_size == 16
    assert jumpflow.load(copy_of("llada"), row_length=2048).config.model.length == 2048
    assert "approximate_cache" in cli.error("sample", f"work_dir={copy_of('llada')}", "block_size=32")
    assert jumpflow.load(shutil.move(copy_of("a2d-qwen3"), "a2d-bd3lm")).path.block_size == 32
