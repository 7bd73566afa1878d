"""`jumpflow.train`."""

import csv
import logging
import os
import runpy
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import KEYS, ROOT, SMALL, assert_same_run, losses, read_jsonl, saved, write_jsonl

import jumpflow


@pytest.fixture
def texts(corpus):
    return corpus.read_text().splitlines()


def surroundings():
    log = logging.getLogger("jumpflow")
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    process = [os.getcwd(), dict(os.environ), list(sys.argv), torch.get_rng_state().tolist()]
    return [handlers, list(log.handlers), log.level, log.propagate, list(logging.root.handlers), process]


def test_it_gives_the_commands_run_twice_in_a_row_and_leaves_nothing_behind(cli, texts, capsys):
    cli.train("command", f"data.train={write_jsonl('a.jsonl', [{'text': text} for text in texts])}", "model=tiny")
    before, lines = surroundings(), []
    nested = {"model": "tiny", "optim": {"n_iters": np.int64(8)}, "work_dir": Path("first")}
    run = jumpflow.train(KEYS | nested, texts=texts, callbacks=[lines.append])
    jumpflow.train(KEYS | {"work_dir": "second"}, texts=iter(texts))
    assert surroundings() == before and capsys.readouterr().out == ""
    for folder in ("first", "second"):
        assert_same_run(folder, "command")
        assert {file.relative_to(folder) for file in Path(folder).rglob("*")} == {
            file.relative_to("command") for file in Path("command").rglob("*")
        }
    assert lines == read_jsonl("first/metrics.jsonl") and run.sample() == jumpflow.load("command").sample()
    assert "Finished" in Path("first/train.log").read_text() and cli.evaluate("first", "draws=2")["elbo"]


def test_a_dataset_gives_its_columns(cli, texts):
    import datasets

    rows = [{"body": text, "kind": len(text) % 2, "picture": b"\xff"} for text in texts]
    columns = {"data.text_column": "body", "data.label_column": "kind"}
    assert jumpflow.train(KEYS | columns | {"work_dir": "a"}, texts=datasets.Dataset.from_list(rows)).labels == (
        "0",
        "1",
    )
    write_jsonl("a.jsonl", [row | {"picture": None} for row in rows])
    assert_same_run("a", cli.train("b", "data.train=a.jsonl", *(f"{key}={name}" for key, name in columns.items())))
    with pytest.raises(jumpflow.UserError, match="it has 'body', 'kind'"):
        jumpflow.train(KEYS, texts=rows)


def test_a_loss_is_the_function_itself_and_is_given_again_to_resume(cli, texts):
    def scaled(s, by):
        return -by * s.log_p_x

    own = KEYS | {"flow": {"loss_function": scaled, "options": {"by": 2}}}
    for name, config in {"plain": KEYS, "whole": own, "parts": own | {"training.stop_at": 3}}.items():
        jumpflow.train(config | {"work_dir": name}, texts=texts)
    assert losses("whole")[0]["train/loss"] == pytest.approx(2 * losses("plain")[0]["train/loss"], rel=0.01)
    assert cli.sample("parts") and "Give it there again" in cli.error("train", "work_dir=parts")
    with pytest.raises(jumpflow.UserError, match=r"different flow\.loss_function"):
        jumpflow.train({"work_dir": "parts", "flow.loss_function": lambda s: -s.log_p_x})
    jumpflow.train({"work_dir": "parts", "flow.loss_function": scaled})
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("stop", "raised", "step"),
    [(lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, 5), (lambda: 1 / 0, ZeroDivisionError, 4)],
)
def test_an_interrupt_or_a_failing_callback_is_raised_after_a_save(texts, stop, raised, step):
    before = surroundings()
    with pytest.raises(raised):
        jumpflow.train(KEYS | {"work_dir": "run"}, texts=texts, callbacks=[lambda line: line["step"] == 4 and stop()])
    assert saved("run")["step"] == step and surroundings() == before
    thread = threading.Thread(target=jumpflow.train, args=({"work_dir": "run"},))
    thread.start(), thread.join()
    jumpflow.train(KEYS | {"work_dir": "whole"}, texts=texts)
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("config", "more", "expected"),
    [
        ({"optim": {"n_iter": 3}}, {}, "Did you mean optim.n_iters"),
        ({"model": "huge"}, {}, "The choices are"),
        ({"model.architecture": torch.nn.Linear}, {}, "must be in a file"),
        ({"flow.options.x": object()}, {}, "to be stored"),
        ({"data.train": "a.txt"}, {"texts": ["a"]}, "only one of"),
        ({}, {"texts": "one text"}, "list of texts"),
        ({}, {"texts": []}, "is empty"),
        ({}, {"texts": ["a", None]}, "line 2"),
        ({}, {"callbacks": [3]}, "list of functions"),
    ],
)
def test_a_mistake_is_an_exception(config, more, expected):
    with pytest.raises(jumpflow.UserError, match=expected):
        jumpflow.train(config, **more)
    assert not list(Path().iterdir())


def test_it_runs_inside_another_hydra_program(texts):
    from hydra import compose, initialize
    from hydra.core.global_hydra import GlobalHydra

    with initialize(version_base="1.3"):
        config = compose(overrides=[f"+{word}" for word in SMALL])
        assert jumpflow.train(config, texts=texts).step == 8 and GlobalHydra.instance().is_initialized()


def test_the_example_learns_its_sentences():
    result = runpy.run_path(str(ROOT / "examples/from_python.py"))
    assert result["run"].score(result["texts"][:1])[0].bits_per_byte < 2 and len(result["samples"]) == 8


def weighted(s, power):
    return -(s.rest**power) * s.log_p_x


def other(s, power):
    return -power * s.log_p_x


def closure(power, secret="a secret"):
    calls = 0

    def loss(s):
        nonlocal calls
        calls += bool(secret)
        return weighted(s, power)

    return loss


class Weighted:
    def __init__(self, power):
        self.power = torch.tensor(power)

    def __call__(self, s):
        return weighted(s, self.power)


@pytest.mark.parametrize(
    "losses_of",
    [
        lambda: (partial(weighted, power=0), partial(weighted, power=8)),
        lambda: (partial(weighted, power=1), partial(other, power=1)),
        lambda: (closure(0), closure(8)),
        lambda: (Weighted(0), Weighted(8)),
        lambda: (eval("lambda s: -s.log_p_x"), eval("lambda s: -2 * s.log_p_x")),
    ],
)
def test_losses_that_differ_only_in_their_values_are_told_apart(cli, texts, losses_of):
    first, second = losses_of()
    keys = KEYS | {"work_dir": "runs/a", "optim.n_iters": 2}
    jumpflow.train(keys | {"flow.loss_function": first, "training.stop_at": 1}, texts=texts)
    with pytest.raises(jumpflow.UserError, match="its source or its values"):
        jumpflow.train(keys | {"flow.loss_function": second}, texts=texts)
    jumpflow.train(keys | {"flow.loss_function": first}, texts=texts)
    for seed, loss in enumerate([second, losses_of()[0]], 1):
        jumpflow.train(
            keys | {"flow.loss_function": loss, "work_dir": f"runs/b{seed}", "training.seed": seed}, texts=texts
        )
    cli("report", "runs", "output=t.csv")
    assert [row["seeds"] for row in csv.DictReader(Path("t.csv").read_text().splitlines())] == ["2", "1"]
    assert "a secret" not in str(saved("runs/a")["code"])
