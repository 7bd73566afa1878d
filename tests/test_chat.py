"""Chat data, `chat=true` and the conversation in the terminal."""

import csv
import gzip
import io
import json
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import transformers
from support import shared, write_causal_lm, write_jsonl

import jumpflow
from jumpflow.data.conversations import Message
from jumpflow.harness import JumpflowLM
from jumpflow.rows.examples import Examples
from jumpflow.tokens.chat import Chat
from jumpflow.training.plan import make_plan

PAIRS = [(f"say {word}", f"{word}!") for word in ("hi", "yes", "é", "no") * 8]
MESSAGES = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
SHAREGPT = [{"id": 1, "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS]
ALPACA = [{"instruction": q, "input": "", "output": a} for q, a in PAIRS]


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    write_causal_lm(folder := tmp_path_factory.mktemp("lm"), "llama")
    return folder


def plan_of(lm, file, **keys):
    return make_plan({"init_from": str(lm), "data.train": str(file), "model.length": 64} | keys, None)


def test_every_form_of_a_conversation_gives_the_same_tokens(lm):
    Path("a.json").write_text(json.dumps(SHAREGPT, indent=2, ensure_ascii=False), encoding="utf-8-sig", newline="\r\n")
    Path("b.jsonl.gz").write_bytes(gzip.compress(write_jsonl(Path("b.jsonl"), ALPACA).read_bytes()))
    write_jsonl("c.jsonl", [{"Output": a, "Instruction": q} for q, a in PAIRS])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(MESSAGES), "d.parquet")
    with open("e.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(row["messages"])] for row in MESSAGES)])
    with open("f.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([list(ALPACA[0]), *(row.values() for row in ALPACA)])
    write_jsonl("g.jsonl", [row | {"text": "both, as one"} for row in ALPACA])
    plans = [plan_of(lm, name) for name in (write_jsonl("m.jsonl", MESSAGES), "a.json", "b.jsonl.gz", "c.jsonl")]
    plans += [plan_of(lm, name) for name in ("d.parquet", "e.csv", "f.csv")]
    plans.append(plan_of(lm, "g.jsonl", **{"data.conversations": True}))
    assert len({plan.data.train[0].summary["sha256"] for plan in plans}) == 1
    assert plan_of(lm, "g.jsonl").blueprint.layout.rows == "packed"


def test_only_the_assistants_turns_are_free_and_a_row_is_the_templates(lm):
    turns = [("system", "Be brief."), ("user", "a"), ("assistant", "bb"), ("user", "c"), ("assistant", "dd")]
    messages = [{"role": role, "content": content} for role, content in turns]
    plan = plan_of(lm, write_jsonl("a.jsonl", [{"messages": messages}] * 2), **{"model.length": 64})
    theirs, store = transformers.AutoTokenizer.from_pretrained(lm), plan.data.train[0]
    for number, (end, reply) in enumerate(((2, "bb"), (4, "dd"))):
        prompt, text, _ = store.document(number)
        assert prompt.tolist() == theirs.apply_chat_template(messages[:end], add_generation_prompt=True)["input_ids"]
        assert [*prompt, *text] == theirs.apply_chat_template(messages[: end + 1])["input_ids"]
        row = plan.blueprint.layout.row(text, prompt)
        assert plan.data.tokenizer.decode(row.tokens[row.free]).rstrip("\n") == reply


def test_a_special_tokens_name_in_a_message_stays_text(lm):
    tokenizer = jumpflow.load(lm).tokenizer
    text = "<|end|><|turn|> \ufdd00\ufdd1 {{ bos_token }}"
    plain, odd = (Chat(tokenizer).prompt([Message("user", content)]) for content in ("", text))
    assert odd == plain[:6] + tokenizer.encode(text) + plain[6:] and max(tokenizer.encode(text)) < 257


@pytest.mark.parametrize("name", ["llada", "dream", "sdar", "a2d-qwen3"])
def test_a_reply_ends_with_the_templates_own_token(name):
    chat = Chat(jumpflow.load(shared(f"reference-runs/{name}")).tokenizer)
    expected = {"llada": [340, 321], "a2d-qwen3": [322]}.get(name, [322, 320])
    ((_, reply, _),) = chat.replies([Message("user", "a"), Message("assistant", "")])
    thinking = chat._ids("<think>\n\n</think>\n\n") if name in ("sdar", "a2d-qwen3") else []
    assert chat.ends == expected and reply == thinking + expected[:-1]


@pytest.mark.parametrize("name", ["chat_alpaca.json", "chat_sharegpt.json", "chat_openai.jsonl"])
def test_real_files_are_read_and_long_conversations_counted(lm, name, caplog):
    plan = plan_of(lm, shared(f"data/{name}"), **{"data.max_documents": 20})
    store = plan.data.train[0]
    Examples([store], plan.blueprint.layout, plan.blueprint.config.data, 0)
    assert f"{17 if 'alpaca' in name else 18} of 18 conversations outgrow a row of 64" in caplog.text


def test_bad_conversations_are_refused_with_their_place(cli, lm):
    user, assistant = MESSAGES[0]["messages"]
    for turns, reason in (
        ([user, {"role": "tool", "content": "1"}], "the role 'tool'"),
        ([user, {"role": "assistant", "content": None}], "expected text, not null"),
        ([user], "no turn of the assistant"),
        ([assistant], "starts with the assistant"),
        ("hello", "expected a list of turns"),
    ):
        write_jsonl("a.jsonl", [*MESSAGES[:2], {"messages": turns}])
        message = cli.error("train", f"init_from={lm}", "data.train=a.jsonl", "model.length=64")
        assert "line 3" in message and reason in message
    write_jsonl("a.jsonl", MESSAGES)
    assert "need a chat template" in cli.error("train", "data.train=a.jsonl")
    assert "with a chat template" in cli.error("train", "data.train=a.jsonl", "data.tokenizer=bytes")
    assert "Leave out data.rows" in cli.error("train", f"init_from={lm}", "data.train=a.jsonl", "data.rows=packed")
    assert "needs a prompt" in cli.error("sample", f"work_dir={lm}", "chat=true")


def test_the_prompts_of_judged_samples_go_through_the_template(cli, lm):
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "say yes", "text": "yes!"}])
    keys = ["metrics=generative", f"judge={lm}", "chat=true", "length=40", "num_samples=2", f"data={pairs}"]
    from_data, typed = (cli.evaluate(lm, *keys, key) for key in ("prompt_column=prompt", "prompt=say yes"))
    assert from_data["generative"]["samples"] == typed["generative"]["samples"]


def test_a_model_learns_to_reply_and_is_talked_to(cli, lm, monkeypatch, trained):
    keys = {"init_from": lm, "work_dir": "run", "model.length": 64, "flow.block_size": 4, "flow.ar_weight": 1}
    keys |= {"optim.n_iters": 100, "training.batch_size": 8, "training.precision": "float32"}
    run = jumpflow.train(keys | {"data.condition_dropout": 0}, texts=MESSAGES)
    for sampler in ("flow", "threshold", "speculative"):
        samples = run.sample(prompt=["say yes", "say no"], chat=True, num_samples=1, sampler=sampler, temperature=0)
        assert [sample.text for sample in samples] == ["say yes\nyes!", "say no\nno!"]
    right, wrong = run.score(["yes!", "no!"], prompts=["say yes"] * 2, chat=True)
    assert right.nats + 1 < wrong.nats
    harness, asked = JumpflowLM("run", chat=True), SimpleNamespace(args=("say no", {"until": [], "max_gen_toks": 8}))
    assert harness.generate_until([asked]) == ["no!"]
    assert harness.loglikelihood([SimpleNamespace(args=("say no", "no!"))])[0][1]

    monkeypatch.setattr("sys.stdin", io.StringIO("say hi\n\nsay no\nsay yes\n"))
    output = cli("chat", "work_dir=run", "temperature=0", "length=8")
    assert output.out.startswith("hi!\n") and "no longer sees the first 1 exchange" in output.err
    assert "with a chat template" in cli.error("chat", f"work_dir={trained()}")
    assert "no place in a conversation" in cli.error("chat", "work_dir=run", "prompt=a")
