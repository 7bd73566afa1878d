"""Task metrics, in evaluation and in training."""

import math
import random
import runpy
import statistics
from pathlib import Path

import pytest
from support import ROOT, SMALL, assert_same_run, losses, read_jsonl, saved, write_jsonl

import jumpflow
from jumpflow.errors import UserError

METRICS = """
import numpy, torch
def size(responses): return numpy.array([len(each) for each in responses])
def echo(texts, responses, prompts, references):
    return {"paired": all(t == f"{p}\\n{r}" for t, p, r in zip(texts, prompts, responses)),
            "reversed": all(p[::-1] == r for p, r in zip(prompts, references))}
def as_a_set(texts, prompts, references):
    return {"samples": len(texts), "references": len(references), "none": torch.tensor(set(prompts) == {None})}
def raises(texts): return 1 / 0
def nan(texts): return [float("nan")] * len(texts)
def nan_in_a_dict(texts): return {"a": float("nan")}
def short(texts): return [1.0]
def one(texts): return 0.5
def words(texts): return ["1"] * len(texts)
def greedy(texts, answers): pass
def seed(texts): pass
"""
PAIRS = ["data.prompt_column=word", "model.length=8", "data.condition_dropout=0"]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    rng = random.Random(0)
    drawn = ["".join(rng.choices("abc", k=rng.randint(1, 3))) for _ in range(200)]
    return write_jsonl(tmp_path_factory.mktemp("words") / "words.jsonl", [{"word": w, "text": w[::-1]} for w in drawn])


@pytest.fixture(scope="module")
def reverser(cli, words):
    """Half trained, so that it is right on some words and wrong on others."""
    return cli.train(words.with_name("run"), f"data.train={words}", *PAIRS, "optim.n_iters=60")


@pytest.fixture(autouse=True)
def metrics_file(in_scratch_folder):
    Path("my.py").write_text(METRICS)


def test_every_prompt_is_answered_and_scored_with_a_standard_error(cli, reverser, words):
    result = cli.evaluate(reverser, f"data={words}", "metrics=[exact_match,my.py:size,my.py:echo]", "scores=s.jsonl")
    lines, rows = read_jsonl("s.jsonl"), read_jsonl(words)
    assert [(line["prompt"], line["reference"]) for line in lines] == [(row["word"], row["text"]) for row in rows]
    direct = jumpflow.load(reverser).sample(prompt=[row["word"] for row in rows], num_samples=1)
    assert [line["response"] for line in lines] == [sample.response for sample in direct]
    right = [float(line["response"] == line["reference"]) for line in lines]
    assert [line["exact_match"] for line in lines] == right and 0 < sum(right) < 200
    expected = {"mean": statistics.mean(right), "stderr": statistics.stdev(right) / math.sqrt(200)}
    assert result["exact_match"] == result["datasets"]["words"]["exact_match"] == pytest.approx(expected)
    assert result["size"]["mean"] == pytest.approx(statistics.mean(len(line["response"]) for line in lines))
    assert result["echo"] == {"paired": 1, "reversed": 1} and "elbo" not in result


def test_several_responses_to_a_prompt_count_as_one_and_scores_has_the_bound_too(cli, reverser):
    keys = ["metrics=[elbo,my.py:size]", "max_documents=5", "num_samples=15", "scores=s.jsonl", "draws=2"]
    result, lines = cli.evaluate(reverser, *keys), read_jsonl("s.jsonl")
    means = [statistics.mean(line["size"] for line in lines if line["document"] == number) for number in range(5)]
    assert result["size"]["stderr"] == pytest.approx(statistics.stdev(means) / math.sqrt(5))
    assert len(lines) == 15 and all(line["nats_per_token"] > 0 for line in lines)


def test_unprompted_samples_are_judged_as_a_set_beside_the_data(cli, trained, words):
    result = cli.evaluate(trained(), f"data={words}", "metrics=my.py:as_a_set", "num_samples=3", "steps=2")
    assert result["as_a_set"] == {"samples": 3, "references": 200, "none": 1}
    assert "prompt_column" in cli.error("eval", f"work_dir={trained()}", "metrics=exact_match")


def test_a_model_that_was_not_trained_on_prompts_continues_their_text(cli, trained, words):
    options = {"length": 8, "steps": 2}
    keys = [f"data={words}", "prompt_column=word", "max_documents=4", *(f"{k}={v}" for k, v in options.items())]
    cli.evaluate(trained(), *keys, "metrics=exact_match", "scores=s.jsonl")
    lines = read_jsonl("s.jsonl")
    direct = jumpflow.load(trained()).sample(prompt=[line["prompt"] for line in lines], num_samples=1, **options)
    assert [line["response"] for line in lines] == [sample.response for sample in direct]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("metrics=my.py:raises", r"my.py:raises raised ZeroDivisionError(.|\n)*my.py\", line 9"),
        ("metrics=my.py:nan", "gave NaN for sample 1"),
        ("metrics=my.py:nan_in_a_dict", "gave NaN for a"),
        ("metrics=my.py:short", "gave 1 numbers for 2"),
        ("metrics=my.py:one", "gave one float for 2"),
        ("metrics=my.py:words", "must give a finite number"),
        ("metrics=my.py:greedy", "has an argument answers.*texts, responses, prompts, references"),
        ("metrics=my.py:seed", "Rename the function"),
        ("metrics=[my.py:size,./my.py:size]", "two functions called size"),
        ("metrics=accuracy", "must be one of elbo, generative, mauve, exact_match"),
        ("metrics=exact_match judge=gpt2", "judge would have no effect"),
        ("metrics=exact_match scores=my.py metrics=my.py:size", "is an input"),
    ],
)
def test_a_bad_metric_gets_a_clear_error(cli, reverser, keys, message):
    with pytest.raises(SystemExit, match=message):
        cli("eval", f"work_dir={reverser}", "num_samples=2", *keys.split())


def in_python(words, folder, **keys):
    small = dict(key.split("=") for key in (*SMALL, *PAIRS))
    config = {key: int(value) if value.isdigit() else value for key, value in small.items()}
    return jumpflow.train(config | {"data.train": words, "work_dir": folder, "training.eval_freq": 2} | keys)


@pytest.mark.parametrize(("best", "step"), [("valid/score", 4), ("min:valid/score", 6), ("valid/nats_per_token", 8)])
def test_the_best_checkpoint_is_picked_by_any_figure_in_its_direction(cli, words, best, step):
    scores = iter([2.0, 5.0, 1.0, 3.0])

    def score(texts):
        return [next(scores)] * len(texts)

    in_python(words, "run", **{"training.metrics": [score, "exact_match"], "training.best": best})
    assert [line["valid/score"] for line in losses("run")] == [2, 5, 1, 3]
    assert saved("run", "best.pth")["step"] == step and "valid/exact_match_stderr" in losses("run")[0]
    assert jumpflow.load("run").sample(prompt="a")  # it needs neither the metric nor consent

    cli("eval", "work_dir=run", "metrics=my.py:size", "temperature=0")
    cli("report", "run", "output=[table.csv,page.html]")
    header, row = Path("table.csv").read_text().splitlines()[:2]
    assert "eval, words, size, 19 samples (temperature=0.0)" in header
    assert f",{[2.0, 5.0, 1.0, 3.0][step // 2 - 1]}," in row
    assert 'alt="valid/score"' in Path("page.html").read_text()
    cli("export", "work_dir=run", "output=export")
    assert "| words | size |" in Path("export/README.md").read_text()


def test_patience_counts_by_that_figure(words):
    keys = {"training.metrics": lambda texts: {"x": 1}, "training.best": "valid/lambda/x", "training.patience": 2}
    assert in_python(words, "run", **keys).step == 6


@pytest.mark.parametrize("broken", ["raises", "nan", "short"])
def test_a_metric_that_fails_loses_no_training_and_can_be_mended(cli, words, broken):
    keys = [f"data.train={words}", *PAIRS, "training.eval_freq=4", "training.metrics=mine.py:f"]
    Path("mine.py").write_text(f"from my import {broken} as f")
    with pytest.raises(SystemExit, match="The run is saved at step 4"):
        cli.train("run", *keys)
    assert saved("run")["step"] == 4 and "valid/nats_per_token" in losses("run")[-1]
    assert "trust_code" in cli.error("train", "work_dir=run")
    Path("mine.py").write_text("from my import size as f")
    cli.train("run", *keys, "training.stop_at=6")
    assert Path("run/code/training.metrics.f/mine.py").read_text() == "from my import size as f"
    Path("mine.py").unlink()
    cli("train", "work_dir=run", "trust_code=true")
    cli.train("plain", *keys[:-1])
    assert "valid/f" in losses("run")[-1]
    assert all(tensor.equal(saved("plain")["model"][name]) for name, tensor in saved("run")["model"].items())


def test_a_resume_with_another_criterion_measures_the_best_anew(cli, words):
    keys = [f"data.train={words}", *PAIRS, "training.eval_freq=2"]
    cli.train("run", *keys, "training.stop_at=4")
    cli.train("run", *keys, "training.metrics=my.py:size", "training.best=valid/size")
    sizes = [line["valid/size"] for line in losses("run")[1:]]
    assert saved("run")["training"]["history"]["best"] == -max(sizes) and len(sizes) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"training.best": "valid/exact_match"}, "needs training.metrics"),
        *(({"training.best": f"valid/{name}"}, "no metric") for name in ("elbo", "flow_bound", "autoregressive")),
        ({"training.best": "samples/entropy"}, "training.perplexity_freq"),
        ({"training.metrics": "exact_match", "training.eval_freq": 0}, "need validations"),
        ({"training.sampling.sampler": "my.yaml"}, "must be FILE.py:NAME"),
        ({"training.sampling.scheduler_type": "my.py:size"}, "only built-in schedules"),
        ({"training.sampling.sampler": "speculative"}, "flow.ar_weight"),
        ({"training.sampling.temprature": 1}, "Did you mean temperature"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_training(words, keys, message):
    with pytest.raises(UserError, match=message):
        in_python(words, "run", **keys)
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize("key", ["training.sampling.foo=1", "training.metrics=my.py:typo", "rl.reward=my.py:typo"])
def test_a_mistake_that_needs_no_vocabulary_is_refused_before_the_data_is_read(cli, key):
    Path("my.py").write_text("")
    assert key.partition("=")[0].removesuffix(".foo") in cli.error("train", "data.train=missing.txt", key)


def test_a_figure_that_turns_out_not_to_be_logged_is_an_error_that_loses_nothing(words):
    with pytest.raises(UserError, match=r"not among the logged metrics: .*train/loss"):
        in_python(words, "run", **{"training.best": "train/los"})
    assert saved("run")["step"] == 2


def test_two_ranks_give_the_figures_of_one(cli, reverser, words):
    def jobs(name):
        metrics = ["training.metrics=[exact_match,my.py:size]", "training.best=valid/size", "training.eval_freq=4"]
        yield ["train", *SMALL, *PAIRS, f"data.train={words}", f"work_dir={name}", *metrics]
        yield ["eval", f"work_dir={reverser}", "metrics=exact_match", "batch_size=3", f"scores={name}.jsonl"]

    failing = [*next(jobs("failed")), "training.metrics=my.py:raises", "training.best=valid/raises"]
    Path("jobs.py").write_text(f"from jumpflow.cli import main\nfor job in {[*jobs('two'), failing]!r}:\n    main(job)")
    assert "The run is saved at step 4" in cli.on_ranks(2, script="jobs.py", status=1).err
    for job in jobs("one"):
        cli(*job)
    assert_same_run("one", "two", 1e-4)
    assert read_jsonl("one.jsonl") == read_jsonl("two.jsonl") and saved("failed")["step"] == 4


def test_the_gsm8k_metric_compares_last_numbers():
    correct = runpy.run_path(str(ROOT / "examples/gsm8k.py"))["correct"]
    responses = ["3 + 4 is $1,200.", "1200.0", "12 or 7", "none"]
    assert correct(responses, ["2 * 600\n#### 1200"] * 4) == [True, True, False, False]
