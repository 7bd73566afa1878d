"""Chat data, `chat=true` and the conversation in the terminal."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import transformers
from support import shared, write_causal_lm, write_jsonl

import jumpflow
from jumpflow.batches.examples import Examples
from jumpflow.config.data import DataConfig
from jumpflow.data.conversations import Conversation, read_conversation
from jumpflow.data.corpora import locate
from jumpflow.data.documents import documents
from jumpflow.harness import JumpflowLM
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
        row = plan.blueprint.layout.sequence(text, prompt)
        assert plan.data.tokenizer.decode(row.tokens[row.free]).rstrip("\n") == reply


def test_a_special_tokens_name_in_a_message_stays_text(lm):
    tokenizer = jumpflow.load(lm).tokenizer
    text = "<|end|><|turn|> \ufdd00\ufdd1 {{ bos_token }}"
    plain, odd = (Chat(tokenizer).prompt(Conversation.of(content)) for content in ("", text))
    assert odd == plain[:6] + tokenizer.encode(text) + plain[6:] and max(tokenizer.encode(text)) < 257


@pytest.mark.parametrize("name", ["llada", "dream", "sdar", "a2d-qwen3"])
def test_a_reply_ends_with_the_templates_own_token(name):
    chat = Chat(jumpflow.load(shared(f"reference-runs/{name}")).tokenizer)
    _, reply = chat.exchange(Conversation.of("a", ""), 1)
    thinking = chat._ids("<think>\n\n</think>\n\n", []) if name in ("sdar", "a2d-qwen3") else []
    assert chat.end_of_turn == (340 if name == "llada" else 322) and reply == thinking


@pytest.mark.parametrize("name", ["chat_alpaca.json", "chat_sharegpt.json", "chat_openai.jsonl"])
def test_real_files_are_read_and_long_conversations_counted(lm, name, caplog):
    plan = plan_of(lm, shared(f"data/{name}"), **{"data.max_documents": 20})
    store = plan.data.train[0]
    Examples([store], plan.blueprint.layout, plan.blueprint.config.data, 0)
    assert f" of {len(store.documents)} documents, of up to {store.lengths.max() - 1:,} tokens" in caplog.text


def test_bad_conversations_are_refused_with_their_place(cli, lm):
    question, reply = MESSAGES[0]["messages"]
    for turns, reason in (
        ([question, {"role": "judge", "content": "1"}], "the role 'judge'"),
        ([question, {"role": "assistant", "content": None}], "expected text, not null"),
        ([question], "no turn of the assistant"),
        ([reply], "starts with the assistant"),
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


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def with_template(lm, template):
    Path(shutil.copytree(lm, "templated"), "chat_template.jinja").write_text(template)
    return "templated"


def learned(lm, record, **keys):
    """What is given and what is learned, as text, for each reply of a record."""
    file = write_jsonl("a.jsonl", [record, {"messages": [user("-"), assistant("-")]}])
    data = plan_of(lm, file, **{"data.holdout": 1} | keys).data
    documents = map(data.train[0].document, range(len(data.train[0].documents)))
    return [tuple(data.tokenizer.backend.decode(ids.tolist(), False) for ids in each[:2]) for each in documents]


ASKED = "<|turn|>user\nq<|end|><|turn|>assistant\n"
CORRECTED = [(f"{ASKED}six<|end|>{ASKED}", "eight<|end|>")]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "q", "output": "eight", "history": [["q", "six"]]},
        {"prompt": [user("q"), assistant("six"), user("q")], "completion": [assistant("eight")]},
        {"prompt": [user("q"), assistant("six"), user("q")], "chosen": "eight", "rejected": "seven"},
        *(
            {"messages": [user("q"), assistant("six", **off), user("q"), assistant("eight")]}
            for off in ({"weight": 0}, {"train": False}, {"loss": "false"}, {"loss_mask": 0}, {"masked": True})
        ),
    ],
    ids=str,
)
def test_history_and_switched_off_turns_are_context(lm, record):
    assert learned(lm, record) == CORRECTED


def test_a_reply_that_is_marked_as_bad_is_not_learned(lm):
    rows = [{"prompt": [user("q")], "completion": [assistant(a)], "label": a == "eight"} for a in ("six", "eight") * 3]
    data = plan_of(lm, write_jsonl("a.jsonl", rows)).data
    assert "six" not in data.tokenizer.decode([*data.train[0].tokens, *next(iter(data.valid.values())).tokens])


TOOLS = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% if enable_thinking is false %}(){% endif %}{% endif %}"
)
CALL = assistant(None, tool_calls=[{"function": {"name": "tide", "arguments": {}}}])


def test_reasoning_and_tools_reach_a_template_that_takes_them(lm):
    turns = [user("q"), CALL, {"role": "tool", "content": "9"}, assistant("nine", reasoning_content="hm")]
    first = f'<|turn|>tools\n[{{"name": "tide"}}]<|end|>{ASKED}'
    assert learned(with_template(lm, TOOLS), {"tools": [{"name": "tide"}], "messages": turns}) == [
        (first, "tide()<|end|>"),
        (f"{first}tide()<|end|><|turn|>tool\n9<|end|><|turn|>assistant\n", "(hm)nine<|end|>"),
    ]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": [user("q"), assistant("a", reasoning_content="hm")]}, "reasoning_content"),
        ({"messages": [user("q"), CALL]}, "tool_calls"),
        ({"messages": [user("q"), assistant("a")], "tools": [{"name": "tide"}]}, "tools"),
        ({"messages": [user("q"), assistant("a")], "images": ["a.png"]}, "images"),
        ({"messages": [user([{"type": "image_url"}]), assistant("a")]}, "image_url"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, "weight"),
    ],
)
def test_what_the_template_would_leave_out_is_rejected_by_name(lm, record, name):
    with pytest.raises(jumpflow.UserError, match=f"line 1: .*{name}"):
        learned(lm, record)


def test_a_field_that_the_template_never_reads_is_named(lm, caplog):
    learned(lm, {"id": 3, "source": "web", "messages": [user("q", name="x"), assistant("a")]})
    assert [name in caplog.text for name in ("field source", "field name", "field id")] == [True, True, False]


@pytest.mark.parametrize("reply", ["<think>\nhm\n</think>\nten", "ten"])
def test_reasoning_that_the_template_opens_is_closed_once(lm, reply):
    template = (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n<think>\n{% endif %}"
    )
    (pair,) = learned(with_template(lm, template), {"messages": [user("q"), assistant(reply)]})
    assert "".join(pair) == f"{ASKED}{reply}<|end|>"


def test_prompts_alone_serve_where_the_model_writes_the_replies(cli, lm):
    write_jsonl("a.jsonl", [{"messages": [user(word)]} for word in "abcd"])
    keys = {"flow.loss_function": "drafting", "flow.options.reply_length": 4, "flow.block_size": 4, "flow.ar_weight": 1}
    keys |= {"model.lora_rank": 2, "model.options.frozen_causal": True, "training.eval_freq": 0}
    data = plan_of(lm, "a.jsonl", **keys).data
    assert data.tokenizer.backend.decode(data.train[0].document(0)[0].tolist(), False) == ASKED.replace("q", "a")


def test_a_conversation_from_python_has_the_ids_of_transformers(lm):
    folder = with_template(lm, TOOLS)
    run, theirs = jumpflow.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    long, short = [user("<mask:3>"), assistant("c"), user("e")], [user("d")]
    options = {"system": "f", "template_options": {"enable_thinking": False}, "max_new_tokens": 1}
    for turns, sample in zip((long, short), run.sample(messages=[long, short], num_samples=1, **options), strict=True):
        turns = [{"role": "system", "content": "f"}, *turns]
        expected = theirs.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=False)["input_ids"]
        assert sample.tokens == expected + sample.generated
    for keys, reason in (
        ({"messages": short, "prompt": "a"}, "not both"),
        ({"messages": long[:2]}, "ends with a turn of the user"),
        ({"messages": short, "template_options": {"thinking": False}}, "never reads it"),
        ({"messages": short, "length": 40, "max_new_tokens": 3}, "not both"),
        ({"prompt": short}, "as messages"),
        ({"messages": [user("a" * 64)], "max_new_tokens": 3}, "Shorten it"),
    ):
        with pytest.raises(jumpflow.UserError, match=reason):
            run.sample(**keys)


@pytest.mark.parametrize("sampler", ["speculative", "flow"])
def test_a_stop_string_ends_a_response_and_a_stream_joins_to_it(lm, sampler):
    run = jumpflow.load(lm)
    options = {"messages": [user("hi")], "max_new_tokens": 30, "seed": 1, "ban": list(range(100, 259))}
    options["sampler"] = sampler
    (whole,) = run.sample(num_samples=1, **options)
    pieces = list(run.stream(**options))
    assert whole.finish_reason == "length" and "".join(pieces) == whole.response and len(pieces) > 5
    stop = whole.response[12:15]
    (stopped,) = run.sample(num_samples=1, stop=["never", stop], **options)
    assert stopped.response == whole.response[:12] and stopped.finish_reason == "stop" and stopped.calls < whole.calls
    assert "".join(run.stream(stop=stop, **options)) == stopped.response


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
    right, wrong = harness.loglikelihood([SimpleNamespace(args=("say no", text)) for text in ("no!", "hi!")])
    assert right[0] > wrong[0] + 1

    monkeypatch.setattr("sys.stdin", io.StringIO("say hi\n\nsay no\nsay yes\n"))
    output = cli("chat", "work_dir=run", "temperature=0", "length=8")
    assert output.out.startswith("hi!\n") and "no longer sees the first 1 exchange" in output.err
    assert "with a chat template" in cli.error("chat", f"work_dir={trained()}")
    assert "no place in a conversation" in cli.error("chat", "work_dir=run", "prompt=a")


def test_a_conversation_beyond_the_context_loses_its_oldest_exchanges_and_keeps_every_reply():
    write_causal_lm("lm", "llama")
    exchanges = [({"role": "user", "content": f"{n}"}, {"role": "assistant", "content": f"{n}!"}) for n in range(100)]
    record = {"messages": [{"role": "system", "content": "S"}, *(turn for pair in exchanges for turn in pair)]}
    keys = {"init_from": "lm", "data.train": str(write_jsonl("a.jsonl", [record] * 2)), "data.holdout": 1}
    (store,) = make_plan(keys, None).data.train
    assert [store.pairs[index][1] for index in range(100)] == [f"{n}!" for n in range(100)]
    assert [turn["content"] for turn in store.pairs[99][0].messages] == ["S", "98", "98!", "99"]
    assert store.summary["longest"] <= 64


def test_a_prompt_file_may_hold_conversations(cli):
    write_causal_lm("lm", "llama")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    write_jsonl("a.jsonl", [{"messages": turns}, {"messages": turns[:2]}])
    options = {"num_samples": 1, "temperature": 0, "max_new_tokens": 4}
    samples = cli.sample("lm", "prompt_file=a.jsonl", *(f"{key}={value}" for key, value in options.items()))
    expected = jumpflow.load("lm").sample(messages=[turns, turns[:1]], **options)
    assert [sample["tokens"] for sample in samples] == [sample.tokens for sample in expected]


def test_a_model_that_was_tuned_on_conversations_replies_in_its_template_by_default(lm):
    keys = {"init_from": str(lm), "optim.n_iters": 1, "training.num_samples": 0, "flow.block_size": 4}
    run = jumpflow.train(keys | {"data.train": write_jsonl("m.jsonl", MESSAGES)})
    assert run.score(["hi!"], prompts=["say hi"]) == run.score(["hi!"], prompts=["say hi"], chat=True)
    assert run.score(["hi!"], prompts=["say hi"]) != run.score(["hi!"], prompts=["say hi"], chat=False)


def test_a_tool_call_in_parquet_has_no_arguments_of_other_rows():
    calls = [[{"function": {"name": "f", "arguments": {name: "v"}}}] for name in ("city", "zip")]
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": own}]} for own in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    found = documents(locate("a.parquet", DataConfig(), "valid"))
    assert [each.conversation.messages[1]["tool_calls"] for each in found] == calls


def test_a_system_message_beside_a_column_of_prompts_is_not_dropped_silently(lm, caplog):
    write_jsonl("a.jsonl", [{"system": "Be brief.", "prompt": q, "completion": a, "label": True} for q, a in PAIRS])
    with pytest.raises(jumpflow.UserError, match=r"data\.conversations=true"):
        plan_of(lm, "a.jsonl")
    plan_of(lm, "a.jsonl", **{"data.prompt_column": "prompt", "data.text_column": "completion"})
    assert "system, label is not read" in caplog.text


def test_the_rarer_forms_are_read_as_the_same_conversation():
    system = {"role": "system", "content": "Be brief."}
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    in_parts = turns[3] | {"content": [{"type": "text", "text": "d"}]}
    for record, replies in (
        ({"system": "Be brief.", "history": turns[:2], "instruction": "c", "output": "d"}, (4,)),
        ({"messages": [system, *turns[:3], in_parts]}, (2, 4)),
        ({"chosen": [system, *turns], "rejected": [system, *turns[:3], turns[1]]}, (2, 4)),
    ):
        assert read_conversation(record) == Conversation([system, *turns], replies=replies)
    assert read_conversation({"messages": turns, "tools": '[{"name": "f"}]'}).variables == {"tools": [{"name": "f"}]}
