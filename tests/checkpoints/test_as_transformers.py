"""A pretrained causal model gives the numbers and the text that transformers gives, in every command."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import (
    causal_config,
    causal_nats,
    losses,
    randomised,
    read_jsonl,
    saved,
    write_bytes_lm,
    write_causal_lm,
    write_jsonl,
    write_llama2,
    write_masked_lm,
)

import jumpflow
from jumpflow.flow import Sequences
from jumpflow.flow.view import clean_view
from jumpflow.system.packing import PackedWeights, fixed_weights
from jumpflow.training.plan import make_plan

PAIRS = [("i saw an", " owl"), ("is it an owl", "?"), ("i saw an o", "wl"), ("it is ", "an owl")]
COLUMNS = ["data=pairs.csv", "prompt_column=question", "text_column=answer"]
QUICK = {"training.batch_size": 2, "training.precision": "float32", "training.num_samples": 0, "optim.n_iters": 2}


@pytest.fixture(params=[write_bytes_lm, write_llama2], ids=["bytes", "llama2"])
def stock(request):
    """transformers' model and tokenizer, which are also in the folder lm."""
    return request.param("lm"), transformers.AutoTokenizer.from_pretrained("lm")


def write_pairs(pairs):
    with open("pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *pairs])


def joined(tokenizer, prompt, response):
    """The ids of both as one text, and the place of the first one that holds any of the response."""
    whole, given = tokenizer(prompt + response).input_ids, tokenizer(prompt).input_ids
    return whole, next(place for place, token in enumerate([*given, None]) if token != whole[place])


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def greedy(theirs, ids, count, **options):
    return theirs.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)[
        0, len(ids) :
    ].tolist()


def test_a_response_costs_the_same_in_eval_in_score_and_in_transformers(cli, stock):
    theirs, tokenizer = stock
    expected = [causal_nats(theirs, *joined(tokenizer, *pair)) for pair in PAIRS]
    prompts, responses = zip(*PAIRS, strict=True)
    scores = jumpflow.load("lm").score(responses, prompts=prompts)
    assert [score.nats for score in scores] == pytest.approx(expected, abs=1e-3)
    write_pairs(PAIRS)
    cli.evaluate("lm", *COLUMNS, "scores=scores.jsonl")
    assert [line["nats"] for line in read_jsonl("scores.jsonl")] == pytest.approx(expected, abs=1e-3)


def test_a_reply_is_scored_in_the_chat_template(cli, stock):
    theirs, tokenizer = stock
    given = tokenizer.apply_chat_template(turns("is it an owl"), add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(turns("is it an owl", "it is"))["input_ids"]
    run = jumpflow.load("lm")
    for keys in ({"prompts": ["is it an owl"], "chat": True}, {"messages": [turns("is it an owl")]}):
        for ids, ends in ((whole, True), (whole[:-1], False)):
            nats = run.score(["it is"], whole=ends, **keys)[0].nats
            assert nats == pytest.approx(causal_nats(theirs, ids, len(given)), abs=1e-3)
    write_pairs([("is it an owl", "it is")])
    write_jsonl("chat.jsonl", [{"messages": turns("is it an owl", "it is")}])
    for keys in ([*COLUMNS, "chat=true"], ["data=chat.jsonl"]):
        cli.evaluate("lm", *keys, "scores=scores.jsonl")
        assert read_jsonl("scores.jsonl")[0]["nats"] == pytest.approx(nats, abs=1e-3)


def test_fine_tuning_sees_the_ids_of_transformers_and_a_run_keeps_its_separator(stock):
    _, tokenizer = stock
    write_pairs(PAIRS * 2)
    keys = QUICK | {"init_from": "lm", "data.train": "pairs.csv", "data.holdout": 1}
    keys |= {"data.prompt_column": "question", "data.text_column": "answer"}
    store = make_plan(keys, None).data.train[0]
    for number, pair in enumerate(PAIRS):
        (given, text, _), (whole, first) = store.document(number), joined(tokenizer, *pair)
        assert [*given, *text] == [*whole, tokenizer.eos_token_id][whole[0] == tokenizer.bos_token_id :]
        assert len(text) == len(whole) - first + 1

    run = jumpflow.train(keys | {"data.prompt_format": "separator", "work_dir": "run"})
    given, *_ = make_plan(keys | {"init_from": "run"}, None).data.train[0].document(0)
    assert given.tolist() == [*run.tokenizer.encode(PAIRS[0][0]), tokenizer.eos_token_id]
    assert run.sample(prompt=PAIRS[0][0], max_new_tokens=1)[0].tokens[: len(given)] == given.tolist()


def test_text_after_a_gap_gains_no_space():
    write_llama2("lm")
    keys = {"data.tokenizer": "lm", "model.length": 32, "model.hidden_size": 32, "model.n_heads": 2}
    run = jumpflow.train(keys | QUICK | {"training.eval_freq": 0}, texts=["i saw an owl, and it saw me"] * 30)
    (sample,) = run.sample(prompt="i saw an<mask:1>, and", num_samples=1, regex=" owl")
    assert sample.text == "i saw an owl, and" and sample.tokens == run.tokenizer.encode(sample.text)


def test_a_long_document_gains_no_space_where_it_is_cut_into_pieces():
    write_llama2("lm")
    Path("short.txt").write_text("it is")
    Path("long.txt").write_text(text := "an owl saw me, " * 3000)
    plan = make_plan({"init_from": "lm", "data.train": "long.txt", "data.valid": "short.txt"}, None)
    assert plan.data.train[0].tokens[:-1].tolist() == plan.data.tokenizer.encode(text)


def test_a_text_that_is_in_the_template_already_gets_a_warning(cli):
    write_bytes_lm("lm")
    text = "<|turn|>user\nhi<|end|>"
    write_jsonl("a.jsonl", [{"text": text}])
    assert "chat=true" in cli("sample", "work_dir=lm", f"prompt='{text}'", "max_new_tokens=1").err
    assert "column of messages" in cli("eval", "work_dir=lm", "data=a.jsonl").err


@pytest.fixture
def stopping():
    """A model that stops, at a second EOS of its generation_config.json, and what it says to some prompts."""
    theirs, tokenizer = write_llama2("lm"), transformers.AutoTokenizer.from_pretrained("lm")
    prompts = ["i saw an", "is it", "an owl is", "it saw"]
    stops = [2, *(greedy(theirs, tokenizer(prompt).input_ids, 5)[-1] for prompt in prompts)]
    theirs.generation_config.eos_token_id = stops
    theirs.save_pretrained("lm")
    return {prompt: greedy(theirs, tokenizer(prompt).input_ids, 20)[:-1] for prompt in prompts}, tokenizer


def test_responses_end_at_every_stop_token_and_those_that_are_cut_off_are_counted(cli, stopping, caplog):
    replies, tokenizer = stopping
    run = jumpflow.load("lm")
    samples = run.sample(prompt=list(replies), temperature=0, num_samples=1)
    assert [sample.generated for sample in samples] == list(replies.values())
    assert {sample.finish_reason for sample in samples} == {"stop"} and "cut off" not in caplog.text
    texts = [tokenizer.decode(tokenizer(prompt).input_ids[1:] + ids) for prompt, ids in replies.items()]
    assert [sample.text for sample in samples] == texts

    write_pairs([(prompt, text.removeprefix(prompt)) for prompt, text in zip(replies, texts, strict=True)])
    assert cli.evaluate("lm", *COLUMNS, "metrics=exact_match", "temperature=0")["exact_match"]["mean"] == 1

    too_long = sum(len(ids) >= 2 for ids in replies.values())
    samples = run.sample(prompt=list(replies), temperature=0, num_samples=1, max_new_tokens=2)
    assert [sample.finish_reason == "length" for sample in samples] == [len(ids) >= 2 for ids in replies.values()]
    assert too_long and f"{too_long} of 4 sample(s) were cut off" in caplog.text
    result = cli.evaluate("lm", *COLUMNS, "metrics=exact_match", "temperature=0", "max_new_tokens=2")
    assert result["datasets"]["pairs"]["task"]["cut_off"] == too_long


def test_reinforcement_learning_rewards_what_generate_would_say_and_warns_if_all_tie(cli, stopping):
    run = jumpflow.load("lm")
    samples = run.sample(prompt=list(stopping[0]), temperature=0, num_samples=1)
    write_pairs([(sample.prompt, sample.response) for sample in samples] * 2)
    keys = ["experiment=rl", "init_from=lm", "rl.reward=exact_match", "data.train=pairs.csv", "work_dir=run"]
    keys += ["data.prompt_column=question", "data.text_column=answer", "training.sampling.temperature=0"]
    output = cli("train", *keys, "optim.n_iters=1", "training.batch_size=2", "training.num_samples=0")
    assert losses("run")[-1]["train/reward"] == 1 and "No sample has had an advantage" in output.err


def test_a_model_has_one_default_sampler_in_every_command(cli, monkeypatch):
    write_bytes_lm("lm")
    write_pairs(PAIRS)
    keys = QUICK | {"init_from": "lm", "flow.block_size": 4, "flow.ar_weight": 1, "work_dir": "run"}
    run = jumpflow.train(keys | {"optim.lr": 1e-6}, texts=[{"messages": turns(*pair)} for pair in PAIRS] * 2)
    options = {"prompt": "hi", "chat": True, "temperature": 0, "max_new_tokens": 8, "num_samples": 1}
    causal, flow = (run.sample(sampler=name, **options)[0].response for name in ("autoregressive", "flow"))
    assert causal != flow == run.sample(steps=32, **options)[0].response
    assert run.sample(**options)[0].response == causal
    assert cli.sample("run", *(f"{key}={value}" for key, value in options.items()))[0]["response"] == causal
    result = cli.evaluate("run", "metrics=exact_match", "max_new_tokens=2")
    assert {data["task"]["sampler"] for data in result["datasets"].values()} == {"speculative"}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_an_adapter_beside_the_weights_is_applied(kind):
    import peft

    theirs = write_masked_lm("lm")[0] if kind == "bert" else write_causal_lm("lm", kind)
    tokens = [[5, 6, 7, 257 if kind == "bert" else 260]]
    before = jumpflow.load("lm").log_posterior(tokens, 0.5)
    targets = {"llama": ["q_proj", "v_proj"], "gpt2": ["c_attn"], "bert": ["value"]}[kind]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    adapted = peft.get_peft_model(theirs, config)
    shutil.copytree("lm", "merged")
    adapted.save_pretrained("lm")
    adapted.merge_and_unload().save_pretrained("merged")
    tokens[0][-1] = jumpflow.load("lm").tokenizer.vocab_size
    ours, expected = (jumpflow.load(folder).log_posterior(tokens, 0.5)[0, -1] for folder in ("lm", "merged"))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    assert (ours - before[0, -1]).abs().max() > 1e-4


def test_a_head_size_of_its_own_is_taken():
    write_causal_lm("lm", "qwen3")
    config = causal_config("qwen3", 260)
    config.update({"head_dim": 12, "hidden_size": 40, "num_attention_heads": 6, "eos_token_id": 259})
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.save_pretrained("lm")
    run = jumpflow.load("lm")
    expected = causal_nats(theirs, run.tokenizer.encode("an owl"), 2)
    assert run.score([" owl"], prompts=["an"])[0].nats == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_runs_in_16_bits(family):
    write_causal_lm("lm", family)
    exact, rough = jumpflow.load("lm"), jumpflow.load("lm", dtype="bfloat16")
    assert rough.score(["an owl"])[0].nats == pytest.approx(exact.score(["an owl"])[0].nats, rel=0.02)
    assert len(rough.sample(prompt="an", max_new_tokens=3, stop_at_eos=False)[0].generated) == 3


@pytest.mark.parametrize("write", [write_bytes_lm, write_masked_lm])
def test_writing_over_a_models_file_leaves_the_open_model_as_it_was(write):
    write("lm")
    run, file = jumpflow.load("lm"), Path("lm/model.safetensors")
    before = run.score(["an owl"], draws=2)[0].nats
    file.write_bytes(bytes(file.stat().st_size))
    assert run.score(["an owl"], draws=2)[0].nats == before


def test_the_length_comes_from_the_data_and_sampling_may_go_beyond_it(cli):
    write_causal_lm("lm", "llama")
    file = Path("lm/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": 512}))
    chats = [{"messages": turns("hi", "a" * size)} for size in (3, 200, 5, 7) * 3]
    keys = QUICK | {"init_from": "lm", "flow.block_size": 4, "flow.ar_weight": 1}
    plan = make_plan(keys | {"data.train": str(write_jsonl("chats.jsonl", chats))}, None)
    store, layout = plan.data.train[0], plan.blueprint.layout
    assert layout.length == 224 and store.summary["longest"] == 221
    given, text, _ = store.document(0)
    assert len(layout.sequence(text, given).tokens) == 24  # it is padded to its block, and not to the longest

    run = jumpflow.train(keys | {"model.length": 32, "work_dir": "run"}, texts=chats)
    assert saved("run")["config"]["model"]["length"] == 32
    options = {"prompt": "hi", "chat": True, "stop_at_eos": False, "num_samples": 1}
    assert len(run.sample(length=200, **options)[0].tokens) == 200
    assert len(jumpflow.load("run", row_length=256).sample(length=200, **options)[0].tokens) == 200
    assert "at most 512" in cli.error("sample", "work_dir=run", "prompt=hi", "length=600")


@pytest.mark.parametrize(
    ("family", "changed"),
    [
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_our_layers_follow_the_config_with_plain_and_with_packed_weights(monkeypatch, family, changed):
    monkeypatch.setattr("jumpflow.system.packing.LEAST_PACKED", 1)
    config = write_causal_lm("lm", family).config
    config.update(changed)
    randomised(transformers.AutoModelForCausalLM.from_config(config), 0.3).bfloat16().save_pretrained("lm")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("lm", dtype=torch.float32, attn_implementation="eager")
    run, tokens = jumpflow.load("lm"), torch.arange(30, 42)[None]
    view = clean_view(Sequences.of(tokens), torch.arange(12), 1)
    for packed in (None, PackedWeights()):
        with torch.no_grad(), fixed_weights(packed):
            ours = run.network.head(run.network.run(view))
        torch.testing.assert_close(ours, theirs(tokens).logits[0, :, :260], atol=1e-4, rtol=1e-4)
