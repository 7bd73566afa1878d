"""The export of a converted causal model opens with transformers alone, and with jumpflow as the flow."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import ROOT, causal_nats, write_causal_lm, write_llama2

import jumpflow

CHATS = [{"messages": [{"role": "user", "content": f"say {w}"}, {"role": "assistant", "content": w}]} for w in "abcd"]
KEYS = {"init_from": "lm", "work_dir": "run", "flow.block_size": 4, "flow.ar_weight": 1, "optim.optimizer": "adamw"}
KEYS |= {"optim.lr": 0.02, "optim.n_iters": 4, "training.batch_size": 4, "training.precision": "float32"}
KEYS |= {"training.eval_freq": 0, "training.num_samples": 0}
QUESTION = CHATS[0]["messages"][:1]


def with_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def stock_reply(folder):
    model, tokenizer = with_transformers(folder)
    given = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    unused = list(range(len(tokenizer), model.config.vocab_size)) or None
    ids = model.generate(**given, max_new_tokens=8, suppress_tokens=unused)[0, given["input_ids"].shape[1] :].tolist()
    return ids


def our_reply(folder):
    (sample,) = jumpflow.load(folder).sample(messages=QUESTION, max_new_tokens=8, temperature=0, num_samples=1)
    return sample.generated + [sample.stop_token] * (sample.finish_reason == "stop")


@pytest.mark.parametrize(
    ("family", "rank"), [("llama", None), ("qwen2", 2), ("qwen3", None), ("gpt2", 2), ("llama2", 2)]
)
def test_transformers_runs_the_causal_side_and_jumpflow_the_flow(cli, family, rank):
    write_llama2("lm") if family == "llama2" else write_causal_lm("lm", family)
    run = jumpflow.train(KEYS | {"model.lora_rank": rank}, texts=CHATS * 2)
    cli("export", "work_dir=run", "output=export")
    assert stock_reply("export") == our_reply("run") == our_reply("export") != our_reply("lm")
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in ("export", "lm"))
    assert ours(" an owl, 12  é").input_ids == theirs(" an owl, 12  é").input_ids
    assert ours.chat_template == theirs.chat_template and ours.eos_token == theirs.eos_token

    x_t = [[5, 6, 7, 8, 9, *[run.tokenizer.vocab_size] * 3]]
    exported = jumpflow.load("export")
    torch.testing.assert_close(exported.log_posterior(x_t, 0.5), run.log_posterior(x_t, 0.5), atol=1e-4, rtol=0)
    assert exported.path.block_size == 4
    assert not Path("export/adapter_config.json").exists() and Path("export/adapter").exists() == bool(rank)
    card = Path("export/README.md").read_text()
    assert "| base model | lm |" in card and "compute the model's causal side" in card


def test_an_export_in_16_bits_goes_on_training(cli):
    write_causal_lm("lm", "llama")
    jumpflow.train(KEYS | {"model.lora_rank": 2}, texts=CHATS * 2)
    for dtype in ("float32", "bfloat16"):
        cli("export", "work_dir=run", f"output={dtype}", f"dtype={dtype}")
    (exact, _), (rough, _) = map(with_transformers, ("float32", "bfloat16"))
    assert rough.dtype == torch.bfloat16
    assert causal_nats(rough, [5, 6, 7, 8], 1) == pytest.approx(causal_nats(exact, [5, 6, 7, 8], 1), rel=0.02)
    more = jumpflow.train(KEYS | {"init_from": "bfloat16", "work_dir": "more"}, texts=CHATS * 2)
    assert more.config.model.lora_rank == 2


def test_a_drafters_adapter_is_not_merged(cli):
    theirs = write_causal_lm("lm", "llama")
    Path("prompts.txt").write_text("a\nb\nc\nd\n")
    keys = ["experiment=draft", "init_from=lm", "data.train=prompts.txt", "flow.options.reply_length=8"]
    cli("train", *keys, "model.length=64", "optim.lr=0.05", "optim.n_iters=3", "training.num_samples=0", "work_dir=run")
    cli("export", "work_dir=run", "output=export")
    theirs.resize_token_embeddings(260)  # outputs that are no token are left out
    torch.testing.assert_close(with_transformers("export")[0].state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert cli.sample("export", "prompt=a", "max_new_tokens=12") == cli.sample("run", "prompt=a", "max_new_tokens=12")
    assert "is not merged" in Path("export/README.md").read_text()


def test_the_card_of_a_flow_without_a_causal_side_says_so(cli):
    write_causal_lm("lm", "llama")
    jumpflow.train(KEYS | {"flow.ar_weight": 0}, texts=CHATS * 2)
    cli("export", "work_dir=run", "output=export")
    assert "expect poor text" in Path("export/README.md").read_text()


def test_an_export_that_transformers_saved_again_opens_as_a_causal_model_and_says_so(cli, caplog):
    write_causal_lm("lm", "llama")
    jumpflow.train(KEYS, texts=CHATS * 2)
    cli("export", "work_dir=run", "output=export")
    for part in with_transformers("export"):
        part.save_pretrained("again")
    assert our_reply("again") == our_reply("run") and "not as a flow" in caplog.text


def test_an_export_of_format_2_with_its_adapter_at_the_root_opens():
    stored = shutil.copytree(ROOT / "tests/released/0.2/adapter", "run")
    old, run = jumpflow.load(ROOT / "tests/fixtures/format2_adapter_export"), jumpflow.load(stored)
    x_t = [[5, 6, 7, run.tokenizer.vocab_size]]
    assert old.log_posterior(x_t, 0.5).equal(run.log_posterior(x_t, 0.5))
