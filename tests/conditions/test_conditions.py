"""`data.conditions`, from the files to the samples."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import networkx
import numpy as np
import pytest
from filelock import FileLock
from support import KEYS, assert_same_run, losses, write_causal_lm, write_jsonl, write_masked_lm

import jumpflow
from jumpflow import UserError
from jumpflow.conditions import cache
from jumpflow.conditions.encoders import Encoder

TEXTS = {"data.tokenizer": "char", "model.length": 6, "training.batch_size": 32, "training.eval_freq": 0}
TINY = {"model.hidden_size": 16, "model.n_blocks": 1, "optim.n_iters": 2, "training.num_samples": 2}


def letters(count):
    """`number` tells the first letter, and `track` all the others, which are 2 to 4."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        first, rest = rng.integers(2), rng.integers(3, size=rng.integers(2, 5))
        text = "xy"[first] + "".join("abc"[each] for each in rest)
        yield {"text": text, "number": 1000 + 50.0 * first, "track": [[0, 0, 0], *np.eye(3)[rest].tolist()]}


def track_of(text):
    return np.array([[letter == each for each in "abc"] for letter in text], float)


def train(folder="run", texts=None, records=None, **keys):
    config = (TINY if records is not None else KEYS | TEXTS) | {"work_dir": folder} | keys
    return jumpflow.train(config, texts=texts, records=records)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conditioned")
    keys = {"data.train": write_jsonl(folder / "letters.jsonl", letters(400)), "optim.n_iters": 150}
    return train(folder / "run", **keys, **{"data.conditions": {"number": "vector", "track": "aligned"}})


def test_samples_obey_any_subset_of_the_conditions_each_with_its_own(run):
    wanted = ["xab", "ycca", "xbbac", "yac"]
    both = {"number": [1000, 1050, 1000, 1050], "track": [track_of(text) for text in wanted]}
    samples = run.sample(conditions=both, num_samples=1, temperature=0)
    assert [sample.text for sample in samples] == wanted and samples[1].conditions["number"] == 1050
    mixed = run.sample(conditions=[{"number": 1050}, {"track": track_of("xcb")}, {}], num_samples=24)
    assert sum(each.text[0] == "y" for each in mixed[:24]) > 20 and {each.text[0] for each in mixed[48:]} >= {"x", "y"}
    assert sum(each.text[1:] == "cb" for each in mixed[24:48]) > 20
    assert mixed == run.sample(
        conditions=[{"number": 1050}, {"track": track_of("xcb")}, {}], num_samples=24, batch_size=5
    )
    assert run.sample(prompt="ya", conditions={"track": track_of("yabc")}, temperature=0)[0].text == "yabc"


def test_guidance_acts_on_a_condition(run):
    def share(guidance):
        samples = run.sample(conditions={"number": 1050}, guidance=guidance, num_samples=40, sampler="random_order")
        return np.mean([sample.text.startswith("y") for sample in samples])

    assert share(2) > 0.9 and 0.2 < share(0) < 0.8 and share(-1) < 0.1


def test_bounds_are_given_the_conditions_and_say_which_are_not(run, cli):
    conditions = {"number": [1000, 1050], "track": [track_of("xab"), track_of("xab")]}
    (right, wrong), (without,) = run.score(["xab"] * 2, conditions=conditions), run.score(["xab"])
    assert right.nats < 0.3 and wrong.nats > 3 and without.nats > 3
    assert (right.network, without.network) == ("", "without number and without track")
    assert cli.evaluate(run.config.work_dir)["elbo"]["nats_per_token"] < 0.1
    write_jsonl("plain.jsonl", ({"text": row["text"], "number": row["number"]} for row in letters(8)))
    assert cli.evaluate(run.config.work_dir, "data=plain.jsonl")["elbo"]["network"] == "without track"
    Path("plain.txt").write_text("xab")
    assert cli.evaluate(run.config.work_dir, "data=plain.txt")["elbo"]["network"] == without.network
    assert [each.network for each in run.score(["xab"] * 2, conditions=[{}, {"number": 1000}])] == [
        "without track and without number",
        "without track",
    ]
    write_jsonl("holed.jsonl", [*letters(2), {"text": "xab"}])
    assert "(record 3): number is missing" in cli.error("eval", f"work_dir={run.config.work_dir}", "data=holed.jsonl")


def test_the_commands_take_conditions_from_keys_and_files_and_an_export_keeps_them(run, cli):
    cli("export", f"work_dir={run.config.work_dir}", "output=export")
    np.save("track.npy", track_of("yca"))
    (sample,) = cli.sample(
        "export", "conditions.number=1.05e3", "conditions.track=track.npy", "num_samples=1", "temperature=0"
    )
    assert (sample["text"], sample["conditions"]) == ("yca", {"number": 1050})
    Path("asked.csv").write_text('Number,track\n1000,\n,"[[0,0,0],[0,1,0],[0,1,0]]"\n')
    first, second = cli.sample("export", "prompt_file=asked.csv", "num_samples=1", "temperature=0")
    assert first["text"][0] == "x" and second["text"][1:] == "bb"
    write_jsonl("asked.jsonl", [{"prompt": "y", "track": track_of("yaac").tolist()}])
    assert cli.sample("export", "prompt_file=asked.jsonl", "temperature=0")[0]["text"] == "yaac"
    assert "condition track | aligned, of width 3" in Path("export/README.md").read_text()


def test_metrics_and_rewards_get_each_samples_conditions(run):
    def obeys(texts, conditions):
        pairs = zip(texts, conditions, strict=True)
        return [
            (track_of(text) == own["track"]).all() and (text[0] == "y") == (own["number"] > 1025) for text, own in pairs
        ]

    keys = {"experiment": "rl", "init_from": run.config.work_dir, "rl.reward": obeys, "training.metrics": obeys}
    keys |= {"optim.n_iters": 2, "training.eval_freq": 2, "training.metric_samples": 16, "flow.options.group_size": 2}
    jumpflow.train(keys | {"work_dir": "tuned"})
    last = losses("tuned")[-1]
    assert last["train/reward"] > 0.8 and last["valid/obeys"] > 0.8


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"numbr": 1}, "no condition 'numbr'. It has number, track"),
        ({"number": [1000, np.nan]}, "record 2: number has a NaN"),
        ({"track": np.zeros((3, 2))}, "track has a width of 2, and the model takes 3"),
        ({"track": np.zeros((9, 3))}, "needs 9 tokens"),
        ({"number": [1000, 1050, 1000], "track": np.zeros((2, 3, 3))}, "number has 3 and track has 2"),
        ({"number": "1000,5"}, "decimal point"),
    ],
)
def test_a_bad_value_is_rejected_in_sampling(run, conditions, message):
    with pytest.raises(UserError, match=message):
        run.sample(conditions=conditions)


def test_a_value_far_outside_the_training_range_gets_a_warning(run, caplog):
    run.sample(conditions={"number": 1055})
    assert not caplog.text
    run.sample(conditions={"number": 0.6})
    assert "number is 0.6, far outside the training range of 1000 to 1050" in caplog.text


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"number": np.nan}, r"line 8 \(record 8\): number has a NaN"),
        ({"number": None}, r"\(record 8\): number is missing"),
        ({"number": 1e99}, r"\(record 8\): number has an infinite"),
        ({"number": [1, 2]}, "record 8: number has a width of 2"),
        ({"track": [[0, 0, 0]]}, "record 8: track has 1 vectors. It is aligned, so it needs"),
        ({"track": [[0, 0, 0], [0]]}, r"\(record 8\): track must be numbers, in rows of one length"),
    ],
)
def test_a_bad_value_in_the_data_is_rejected_with_its_record(cells, message):
    rows = list(letters(30))
    rows[2], rows[7] = {"text": "", "number": None, "track": None}, rows[7] | cells  # a blank text is not used
    with pytest.raises(UserError, match=message):
        train(texts=rows, **{"data.conditions": {"number": "vector", "track": "aligned"}})
    assert not Path("run/checkpoints").exists()


def test_windows_of_a_long_text_keep_their_part_of_the_track():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*"abc"], rng.integers(4, 20))) for _ in range(100)]
    keys = {"data.conditions.track": "aligned", "optim.n_iters": 80, "flow.block_size": 3}
    run = train(texts=[{"text": text, "track": track_of(text)} for text in texts], **keys)
    long = "abccbaacbbcaabcb"
    assert run.sample(conditions={"track": track_of(long)}, temperature=0)[0].text == long
    assert run.score([long], conditions={"track": [track_of(long)]})[0].nats_per_token < 0.1


def test_a_sequence_is_read_in_its_order():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*"abc"], 4)) for _ in range(400)]
    keys = {"data.conditions.source": "sequence", "optim.n_iters": 250, "model.length": 4}
    run = train(texts=[{"text": text, "source": track_of(text)} for text in texts], **keys)
    samples = run.sample(conditions={"source": [track_of(text) for text in texts[:40]]}, num_samples=1, temperature=0)
    assert np.mean([sample.text == text for sample, text in zip(samples, texts, strict=False)]) > 0.9


def test_a_run_resumes_exactly_and_two_ranks_agree_with_one(cli, run):
    keys = [f"data.train={run.config.data.train}", "data.conditions.number=vector", "data.conditions.track=sequence"]
    cli.train("whole", *keys)
    cli.train("broken", *keys, "training.stop_at=3")
    cli("train", "work_dir=broken")
    assert_same_run("whole", "broken")
    cli.on_ranks(2, "train", *cli.small, *keys, "work_dir=ranks", "training.strategy=fsdp")
    assert_same_run("whole", "ranks", 1e-3)
    assert "different data.conditions.track" in cli.error("train", "work_dir=whole", "data.conditions.track=aligned")


def test_a_condition_is_added_to_a_trained_run_without_a_jump(cli, run):
    plain = cli.train("plain", f"data.train={run.config.data.train}", "data.rows=document", "training.eval_freq=8")
    cli(
        "train",
        "init_from=plain",
        "data.conditions.number=vector",
        "optim.n_iters=2",
        "work_dir=grown",
        "training.eval_tokens=128",
    )
    assert losses("grown")[0]["valid/nats_per_token"] == pytest.approx(losses(plain)[-1]["valid/nats_per_token"])
    assert cli.sample("grown", "conditions.number=1000")
    assert "fixes" in cli.error("train", "init_from=grown", "data.conditions.number=sequence")


def records_with_a_size(kind):
    sizes = [3 + number % 2 for number in range(40)]
    graphs = [networkx.path_graph(size) for size in sizes]
    for graph in graphs:
        graph.graph["size"] = len(graph)
    return {
        "table": [{"kind": "ab"[size - 3], "other": "uv"[n // 20], "size": size} for n, size in enumerate(sizes)],
        "array": {"tokens": np.array(sizes)[:, None].repeat(3, 1), "size": sizes},
        "graph": graphs,
        "molecule": [{"smiles": "C" * size, "size": size} for size in sizes],
    }[kind]


@pytest.mark.parametrize("kind", ["table", "array", "graph", "molecule"])
def test_every_structure_takes_a_condition(kind, cli):
    keys = {"data.structure": kind, "data.conditions.size": "vector", "optim.n_iters": 80, "training.eval_freq": 80}
    run = train(records=records_with_a_size(kind), **keys)
    size_of = {"table": lambda row: 3 + "ab".index(row["kind"]), "array": lambda cells: cells[0]}.get(kind, len)
    samples = run.sample(conditions={"size": [4, 3, 4]}, num_samples=1, temperature=0)
    assert [size_of(sample.value) for sample in samples] == [4, 3, 4]
    right, wrong = run.score([samples[0].value] * 2, conditions={"size": [4, 3]})
    assert right.nats < wrong.nats - 1 and (kind != "table" or "size" not in samples[0].value)
    Path("sizes.csv").write_text("size\n4\n3\n")
    lines = cli("sample", "work_dir=run", "prompt_file=sizes.csv", "num_samples=1", "temperature=0").out.splitlines()
    assert lines[0] == samples[0].text or kind == "table"
    assert len(lines) == 2 and lines[0] != lines[1]


def test_each_sample_has_its_own_label():
    records = {"tokens": np.arange(40)[:, None].repeat(2, 1) % 2, "parity": ["even", "odd"] * 20}
    run = train(records=records, **{"data.structure": "array", "data.label_column": "parity", "optim.n_iters": 40})
    samples = run.sample(label=["odd", "even", "odd"], num_samples=1, temperature=0)
    assert [(sample.label, sample.value[0]) for sample in samples] == [("odd", 1), ("even", 0), ("odd", 1)]


OWN = """
import os
import numpy as np
import torch
from torch import nn

def size_of_file(path):
    with open("calls", "a") as calls:
        calls.write(".")
    return [os.path.getsize(path)]

class Net(nn.Module):
    def __init__(self, input_size, vocab_size):
        super().__init__()
        self.tokens, self.track = nn.Embedding(input_size, vocab_size), nn.Linear(3, vocab_size)

    def forward(self, x_t, t, track=None):
        return self.tokens(x_t) + (0 if track is None else self.track(track.nan_to_num()))
"""


def test_a_function_runs_once_for_a_cell_and_again_when_its_file_changes(cli):
    Path("my.py").write_text(OWN)
    for name in "ab":
        Path(name).write_text(name * ord(name))
    write_jsonl("data.jsonl", ({"text": "ab"[n % 2] * 3, "file": "ab"[n % 2]} for n in range(30)))
    keys = [*cli.small, "data.train=data.jsonl", "data.conditions.file=my.py:size_of_file"]
    cli("prepare", *keys)
    cli("train", *keys, "work_dir=run")
    assert Path("calls").read_text() == ".."
    assert "trust_code" in cli.error("sample", "work_dir=run")
    assert cli.sample("run", "conditions.file=a", "trust_code=true")[0]["conditions"] == {"file": "a"}
    assert "fixes" in cli.error("train", "init_from=run", "data.conditions.file=my.py:Net")
    Path("a").write_text("longer" * 99)
    cli("prepare", *keys)
    assert Path("calls").read_text() == "....."
    Path("b").unlink()
    assert "(record 2): file made its function raise FileNotFoundError" in cli.error("prepare", *keys)


def test_a_network_of_ones_own_gets_a_condition_by_its_name(run):
    Path("my.py").write_text(OWN)
    keys = {"data.train": run.config.data.train, "model.architecture": "my.py:Net", "optim.lr": 0.1}
    with pytest.raises(UserError, match="needs an argument number=None"):
        train(**keys, **{"data.conditions.number": "vector"})
    own = train(**keys, **{"data.conditions.track": "aligned", "optim.n_iters": 60})
    assert own.sample(conditions={"track": track_of("xbca")}, temperature=0)[0].text[1:] == "bca"


def test_a_text_encoder_is_frozen_named_and_needed_only_for_texts(cli):
    write_masked_lm("encoder")
    rows = [{"text": text, "about": about} for text, about in [("aaa", "first"), ("bbb", "the second")] * 20]
    run = train(texts=rows, **{"data.conditions.about": "./encoder", "optim.n_iters": 60})
    assert train(texts=rows, **{"data.conditions.about": "./encoder", "optim.n_iters": 60}).step == 60  # it resumes
    samples = run.sample(conditions={"about": ["the second", "first"]}, num_samples=1, temperature=0)
    assert [sample.text for sample in samples] == ["bbb", "aaa"]
    cli("export", "work_dir=run", "output=export")
    (stored,) = json.loads(Path("export/config.json").read_text())["conditions"]
    assert f"through encoder at {stored['revision']}" in Path("export/README.md").read_text()
    assert "has over 30 tokens" in cli.error("sample", "work_dir=export", f"conditions.about={'${x} ' * 9}")
    shutil.rmtree("encoder")
    write_masked_lm("encoder")
    assert "not those that the model was trained with" in cli.error("sample", "work_dir=run", "conditions.about=first")
    assert cli.sample("run")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.conditions.number=float"], "must be vector, aligned, sequence"),
        (["data.conditions.state=vector"], "needs another name"),
        (["data.conditions.missing=vector"], "has no column 'missing'"),
        (["data.conditions.number=vector", "data.rows=packed"], "belongs to one document"),
        (["data.conditions.track=aligned", "flow.path=edit"], "positions that stay in place"),
        (["data.conditions.track=aligned", "flow.block_size=2", "flow.ar_weight=1"], "not aligned"),
    ],
)
def test_what_cannot_work_is_rejected(cli, run, keys, message):
    assert message in cli.error("train", *cli.small, f"data.train={run.config.data.train}", *keys)


@pytest.mark.parametrize(
    "keys", [["flow.path=edit"], ["flow.block_size=2", "flow.ar_weight=1"], ["flow.source_distribution=uniform"]]
)
def test_other_flows_take_conditions(cli, run, keys):
    given = [
        f"data.train={run.config.data.train}",
        "data.conditions.number=vector",
        "optim.n_iters=100",
        "model.length=8",
    ]
    cli.train("run", *keys, *given)
    samples = cli.sample("run", "conditions.number=1050", "guidance=2", "num_samples=8", "temperature=0.3")
    assert sum("y" in sample["text"] and "x" not in sample["text"] for sample in samples) >= 6


def test_a_pretrained_model_says_that_it_takes_none(cli, run):
    write_causal_lm("lm", "llama")
    keys = ["init_from=lm", f"data.train={run.config.data.train}", "data.conditions.number=vector"]
    assert "no place for data.conditions" in cli.error("train", *keys)


def test_processes_share_the_shards_and_a_full_cache_reads_nothing(monkeypatch):
    monkeypatch.setattr(cache, "SHARD", 4)
    monkeypatch.setattr(cache, "AT_ONCE", 2)
    Path("column").mkdir()
    other, made = FileLock("column/0.lock"), []

    class Recording(Encoder):
        def encoded(self, cells):
            made.extend(cells)
            if 9 in cells:  # the other process gives its shard up
                other.release()
            return super().encoded(cells)

    other.acquire()
    cache.Column("x", Path("column"), lambda: (("", n) for n in range(10)), Recording("vector"), np.arange(10))
    assert made == [4, 5, 6, 7, 8, 9, 0, 1, 2, 3]
    column = cache.Column("x", Path("column"), None, Recording("vector"), np.arange(10))
    assert [column[record].cell for record in range(10)] == list(range(10)) and len(made) == 10


def test_arrays_in_an_archive_read_alike_however_they_are_saved():
    rng = np.random.default_rng(0)
    tokens, track = rng.integers(3, size=(20, 4)), rng.normal(size=(20, 4, 2))
    np.savez("plain.npz", tokens=tokens, track=track)
    np.savez_compressed("other.npz", Track=np.asfortranarray(track.astype(">f8")), tokens=tokens)
    keys = TINY | {"data.structure": "array", "data.conditions.track": "aligned"}
    for name in ("plain", "other"):
        jumpflow.train(keys | {"data.train": f"{name}.npz", "work_dir": name})
    assert_same_run("plain", "other")


def test_the_harness_scores_under_its_conditions(run):
    pytest.importorskip("lm_eval")
    from jumpflow.harness import JumpflowLM

    def scored(number):
        model = JumpflowLM(run.config.work_dir, **{"conditions.number": number})
        return model.loglikelihood([SimpleNamespace(args=("", "y"))])[0]

    (right, is_greedy), (wrong, is_wrong_greedy) = scored(1050), scored(1000)
    assert right > -0.5 > -2 > wrong and is_greedy and not is_wrong_greedy


def test_what_takes_no_conditions_rejects_a_model_that_needs_them():
    run = train(texts=letters(40), **{"data.conditions.number": "vector", "data.condition_dropout": 0})
    for call in (lambda: run.embed(["xa"]), lambda: run.log_odds("xa", ["x1y"]), lambda: run.log_posterior([[0]], 0)):
        with pytest.raises(UserError, match="condition_dropout=0"):
            call()


def test_a_teacher_cannot_teach_a_condition_or_a_label_that_it_never_had():
    rows = [row | {"kind": row["text"][0]} for row in letters(40)]
    train("teacher", texts=rows)
    keys = {"experiment": "distill", "init_from": "teacher", "flow.sampling_steps": 2, "work_dir": "student"}
    for more, message in (
        ({"data.conditions.number": "vector"}, "Leave out"),
        ({"data.label_column": "kind"}, "a new one"),
    ):
        with pytest.raises(UserError, match=message):
            jumpflow.train(keys | more, texts=rows)


TRACKED = """
from torch import nn

class Tracked(nn.Module):
    def __init__(self, input_size, vocab_size):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(input_size, vocab_size), nn.Linear(3, vocab_size)

    def forward(self, x_t, t, track=None):
        return self.embedding(x_t) + self.linear(track.nan_to_num())
"""


def test_a_users_forward_gets_a_track_as_long_as_its_tokens():
    Path("my.py").write_text(TRACKED)
    run = train(texts=letters(40), **{"data.conditions.track": "aligned", "model.architecture": "my.py:Tracked"})
    together, alone = run.score(["xa", "xabc"], whole=False), run.score(["xa"], whole=False)
    assert together[0].nats == pytest.approx(alone[0].nats)


def test_a_saved_data_set_gives_the_conditions_of_the_same_rows_in_a_file():
    import datasets

    rows, keys = list(letters(40)), {"data.conditions": {"number": "vector", "track": "aligned"}, "optim.n_iters": 2}
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    train("one", **keys, **{"data.train": "saved"})
    train("other", **keys, **{"data.train": write_jsonl("rows.jsonl", rows)})
    assert_same_run("one", "other")
