"""`jumpflow eval`, `score`, the judge, the frontier, the harness and the report."""

import base64
import json
import math
import re
from pathlib import Path

import pytest
import torch
from support import from_hub, losses, read_jsonl, snapshot, write_jsonl

import jumpflow
from jumpflow.evaluation.quality import Judge, entropy, repetition

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A random causal model over bytes, with a context of 16."""
    import transformers

    from jumpflow.tokens.tokenizers import EOS, train_bpe

    folder = tmp_path_factory.mktemp("judge")
    transformers.PreTrainedTokenizerFast(tokenizer_object=train_bpe([], 257).backend, eos_token=EOS).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        folder
    )
    return str(folder)


def keys_of(value):
    return {name for key, item in value.items() for name in (key, *keys_of(item))} if isinstance(value, dict) else set()


def test_a_result_has_its_units_and_all_that_reproduces_it(cli, trained):
    Path("é.txt").write_text("the café sees a tree\n" * 5)
    result = cli.evaluate(trained("uniform"), "data=é.txt", "seed=3")
    for bound in (result["elbo"], result["flow_bound"]):
        assert bound["tokens"] == 111 and bound["stderr"] > 0  # 110 bytes, and EOS
        assert bound["bits_per_byte"] == pytest.approx(bound["nats_per_token"] * 111 / 110 / math.log(2))
        assert bound["perplexity_bound"] == pytest.approx(math.exp(bound["nats_per_token"]))
    assert {"path", "split", "tokenizer", "packing", "length", "weights", "seed", "tokens_sha256"} < keys_of(result)
    assert "perplexity" not in keys_of(result) and "flow_bound" not in cli.evaluate(trained())
    assert cli.evaluate(trained("uniform"), "data=é.txt", "seed=3")["elbo"] == result["elbo"]
    assert cli.evaluate(trained("uniform"), "data=é.txt", "seed=4")["elbo"] != result["elbo"]


def test_ranks_and_batch_sizes_change_nothing(cli, trained):
    """Seven rows, the last one short; and one row, which is fewer than the ranks."""
    Path("seven.txt").write_text(("a dog sees the moon.\n" * 10)[:200])
    Path("one.txt").write_text("a")
    keys = [f"work_dir={trained('uniform')}", "data=[seven.txt,one.txt]", "draws=2"]
    table = cli("eval", *keys, "output=1.json", "batch_size=1").out
    assert "seven" in table and "one" in table and "ELBO" in table
    for ranks in (2, 3):
        cli.on_ranks(ranks, "eval", *keys, f"output={ranks}.json", f"batch_size={ranks + 2}")
    one, *others = (json.loads(Path(f"{n}.json").read_text())["datasets"] for n in (1, 2, 3))
    assert (one["seven"]["elbo"]["tokens"], one["one"]["elbo"]["tokens"]) == (201, 2)
    for other in others:
        for name in one:
            assert other[name]["elbo"] == pytest.approx(one[name]["elbo"], rel=1e-4)


def test_a_target_error_is_reached_with_as_many_passes_as_it_takes(cli, trained):
    loose, tight = (cli.evaluate(trained(), f"target_stderr={target}")["elbo"] for target in (1, 0.01))
    assert loose["draws"] == 8 < tight["draws"] and tight["stderr"] <= 0.01 < loose["stderr"]


def test_document_scores_in_a_file_are_those_of_score(cli, trained):
    texts = ["the cat sees a tree.", "ee rta aes ctseht.e ", "a dog finds some fish.\n" * 3]
    write_jsonl("a.jsonl", [{"body": text} for text in texts])
    cli.evaluate(trained(), "data=a.jsonl", "text_column=body", "scores=scores.jsonl")
    scores = jumpflow.load(trained()).score(texts)
    assert [line["nats"] for line in read_jsonl("scores.jsonl")] == pytest.approx([score.nats for score in scores])
    assert [score.tokens for score in scores] == [20, 20, 69] and scores[0].nats < scores[1].nats / 2


def test_score_takes_empty_texts_and_long_prompts_and_refuses_a_bare_string(trained):
    run = jumpflow.load(trained())
    empty, moon, wrong = run.score(["", "oon.", "oon."], prompts=["a", "x" * 99 + "a dog sees the m", "a dog sees a t"])
    assert (empty.nats, empty.tokens) == (0, 0) and moon.tokens == 4 and moon.nats < wrong.nats
    assert run.score([""])[0].tokens == 0 and run.score([]) == []
    with pytest.raises(jumpflow.UserError, match="list of texts"):
        run.score("text")


def test_results_are_saved_in_the_run_unless_it_is_read_only(cli, monkeypatch):
    run = cli.train("run")
    cli("eval", "work_dir=run/checkpoints/best.pth")
    assert len(list(run.glob("evals/*.json"))) == 1
    before, open_file = snapshot(run), Path.open

    def refuse(path, mode="r", *arguments, **options):  # permissions do not bind root, who runs CI
        if "r" not in mode and "run" in path.parts:
            raise PermissionError(13, "Read-only file system")
        return open_file(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", refuse)
    output = cli("eval", "work_dir=run")
    assert "ELBO" in output.out and "output=" in output.err and snapshot(run) == before


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["steps=4"], "no effect"),
        (["draws=4", "target_stderr=0.1"], "not both"),
        (["text_column=x"], "need data="),
        (["metrics=perplexity"], "one of elbo, generative"),
        (["output=."], "is a folder"),
        (["metrics=generative", "judge=./nowhere"], "Cannot load the judge"),
    ],
)
def test_mistakes_are_refused(cli, trained, keys, expected):
    assert expected in cli.error("eval", f"work_dir={trained()}", *keys)


def test_the_judge_defines_empty_short_and_long_texts_at_any_batch_size(judge):
    texts = ["", "a", "abcdefghijklmnopqrstuvwxyz", "abcdefghijklmno", "pqrstuvwxyz", "<|endoftext|>"]
    one, many = (Judge(judge, size).read(texts, CPU)[0] for size in (1, 4))
    torch.testing.assert_close(one, many, atol=1e-4, rtol=0)
    assert one[:, 1].tolist() == [0, 1, 26, 15, 11, 13] and one[0, 0] == 0
    torch.testing.assert_close(one[2], one[3] + one[4])


def test_a_real_judge_agrees_with_its_own_loss():
    judge, text = Judge(from_hub("distilbert/distilgpt2")), "The cat sat on the mat."
    ids = torch.tensor([[50256, *judge.tokenizer(text)["input_ids"]]])
    ((nats, count),) = judge.read([text], CPU)[0].tolist()
    assert nats / count == pytest.approx(judge.model(ids, labels=ids).loss.item(), rel=1e-5)


def test_entropy_and_repetition():
    assert (entropy([]), entropy([7, 7]), entropy([1, 2, 3, 3])) == pytest.approx((0, 0, 1.5 * math.log(2)))
    assert (repetition([1, 2, 3]), repetition(range(9)), repetition([1, 2] * 4)) == pytest.approx((0, 0, 0.6))


def test_generative_perplexity_stands_beside_entropy_and_real_text(cli, trained, judge):
    keys = [f"work_dir={trained()}", f"judge={judge}", "num_samples=24", "output=a.json"]
    table = cli("eval", *keys, "metrics=[generative,mauve]").out
    assert all(word in table for word in ("generative perplexity", judge, "entropy (nats)", "24 real", "MAUVE"))
    plain = json.loads(Path("a.json").read_text())["generative"]
    texts = [sample.text for sample in jumpflow.load(trained()).sample(num_samples=24)]
    nats, count = Judge(judge).read(texts, CPU)[0].sum(0).tolist()
    assert plain["samples"]["generative_perplexity"] == pytest.approx(math.exp(nats / count))
    hot = cli.evaluate(trained(), *keys[1:3], "metrics=mauve", "temperature=9")["generative"]
    assert hot["samples"]["entropy"] > plain["samples"]["entropy"] + 0.3 and hot["real"] == plain["real"]
    assert "24 samples (top_k=2)" in cli("eval", *keys, "metrics=generative", "top_k=2").out
    assert hot["samples"]["mauve"] < plain["samples"]["mauve"]


def test_the_real_text_beside_samples_of_documents_is_whole_documents(cli, judge):
    write_jsonl("a.jsonl", [{"text": "abcd"}] * 30)
    cli.train("run", "data.train=a.jsonl", "data.rows=document", "optim.n_iters=1", "training.eval_freq=0")
    real = cli.evaluate("run", f"judge={judge}", "metrics=generative", "num_samples=3")["generative"]["real"]
    assert (real["entropy"], real["judge_tokens"]) == pytest.approx((math.log(4), 12))


def test_generative_perplexity_can_be_measured_in_training(cli, judge):
    lines = losses(
        cli.train("run", "training.perplexity_freq=4", f"training.judge={judge}", "training.perplexity_samples=2")
    )
    assert [line["step"] for line in lines if {"samples/generative_perplexity", "samples/entropy"} < set(line)] == [
        4,
        8,
    ]


def test_the_frontier_has_a_point_for_each_setting_that_a_sampler_can_use(cli, trained, judge):
    keys = ["sampler=[flow,random_order]", "steps=[1,4]", "temperature=[0.5,1]", "eta=1", "num_samples=4"]
    cli("frontier", f"work_dir={trained()}", f"judge={judge}", *keys)
    points = json.loads(Path("frontier.points.json").read_text())["points"]
    assert [point["network_calls"] for point in points] == [1, 1, 4, 4, 32, 32]
    assert Path("frontier.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("without_listing_packages")
def test_the_harness_runs_all_three_kinds_of_request(trained):
    import lm_eval.tasks

    from jumpflow.harness import JumpflowLM

    rows = [{"q": "a dog sees the moo", "a": "n", "b": "h"}, {"q": "the cat likes some fis", "a": "h", "b": "n"}]
    data = {
        "dataset_path": "json",
        "test_split": "train",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "target_delimiter": "",
    }
    data["dataset_kwargs"] = {"data_files": str(Path(write_jsonl("task.jsonl", rows)).absolute()), "cache_dir": "hf"}
    stop = {"until": ["."], "max_new_tokens": 2}
    tasks = [
        data | {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "{{[a, b]}}", "doc_to_target": 0},
        data | {"task": "greedy", "output_type": "loglikelihood"},
        data | {"task": "roll", "output_type": "loglikelihood_rolling", "doc_to_target": "q"},
        data | {"task": "write", "output_type": "generate_until", "generation_kwargs": stop},
    ]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(JumpflowLM(trained()), tasks=tasks, task_manager=manager, bootstrap_iters=0)[
        "results"
    ]
    assert results["choose"]["acc,none"] == results["greedy"]["acc,none"] == results["write"]["exact_match,none"] == 1
    nats = sum(score.nats for score in jumpflow.load(trained()).score([row["q"] for row in rows]))
    assert results["roll"]["bits_per_byte,none"] == pytest.approx(nats / 40 / math.log(2))


def test_the_report_is_self_contained_and_its_samples_stay_text(cli, trained):
    run = cli.train("<i>$x$", "flow.source_distribution=uniform")
    write_jsonl(run / "samples/step_000008.jsonl", [{"text": "</pre><script>alert(1)</script>\u2028"}])
    cli("eval", f"work_dir={run}")
    cli("report", trained(), run, "output=page.html")
    page = Path("page.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert not re.search(r"https?:|//|href|url\(|@import", re.sub(r'src="data:[^"]*"', "", page))
    assert "flow.source_distribution" in page and "model.n_blocks" not in page and "<td>ELBO</td>" in page
    images = re.findall(r'src="([^"]*)"', page)
    assert len(images) == 4 and all(b"<svg" in base64.b64decode(image.split(",")[1]) for image in images)
    assert "is no work directory" in cli.error("report", "nowhere")


def test_the_frontier_draws_several_runs_and_says_if_they_do_not_compare(cli, trained, judge):
    keys = [f"judge={judge}", "steps=[1,2]", "temperature=1", "num_samples=2"]
    output = cli("frontier", trained(), cli.train("other"), *keys, "output=both.svg")
    points = json.loads(Path("both.points.json").read_text())["points"]
    assert [(point["run"], point["steps"]) for point in points] == [("run", 1), ("run", 2), ("other", 1), ("other", 2)]
    assert "differ in their tokenizer" in output.err and "run other: flow" in Path("both.svg").read_text()


def test_a_model_of_pairs_can_be_evaluated_on_plain_text(cli, corpus):
    write_jsonl("a.jsonl", [{"q": line[:5], "a": line[5:] + "\n"} for line in corpus.read_text().splitlines()])
    cli.train("run", "data.train=a.jsonl", "data.prompt_column=q", "data.text_column=a")
    Path("b.txt").write_text("the cat sees")
    assert cli.evaluate("run", "data=b.txt", "draws=2")["elbo"]["tokens"] == 13
