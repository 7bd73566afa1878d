"""The hybrid source, the metric path and a path from a function, through the commands."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, assert_same_run, losses, read_jsonl, write_jsonl

import jumpflow
from jumpflow.errors import UserError

TRUST = "trust_code=true"
PATHS = {
    "hybrid": ["flow.source_distribution=hybrid", "flow.uniform_share=0.1"],
    "metric": ["flow.path=metric", "flow.options.scale=0.5"],
    "function": [f"flow.path={ROOT}/examples/token_wise.py:frequent_first"],
}
BOUND = {"hybrid": "elbo", "metric": "step_bound", "function": "step_bound"}
IDS = ["data.tokenizer=ids", "data.vocab_size=5", "data.train=ids.npy", "data.rows=document", "flow.path=metric"]


@pytest.mark.parametrize("blocks", [[], ["flow.block_size=4", "flow.sampling_steps=4"]], ids=["whole", "blocks"])
@pytest.mark.parametrize("name", PATHS)
def test_it_resumes_exports_and_takes_labels_gaps_and_guidance(cli, name, blocks):
    write_jsonl("a.jsonl", [{"text": "the cat sees"[: 6 + i % 7], "kind": "xy"[i % 2]} for i in range(40)])
    keys = [*PATHS[name], *blocks, "data.train=a.jsonl", "data.label_column=kind", "optim.n_iters=4"]
    cli.train("whole", *keys)
    cli.train("parts", *keys, "training.stop_at=2")
    cli("train", "work_dir=parts", TRUST)
    assert_same_run("whole", "parts")
    cli("export", "work_dir=whole", "output=export")
    options = [TRUST, "label=x", "guidance=2", "prompt=t<mask:1>e<mask:4>", "num_samples=2"]
    samples = cli.sample("whole", *options)
    assert samples == cli.sample("export", *options, "batch_size=1")
    assert all(len(sample["text"]) == 7 and sample["text"][:3:2] == "te" for sample in samples)
    assert {"elbo", "step_bound"} & set(cli.evaluate("export", TRUST, "draws=2")) == {BOUND[name]}


def test_every_figure_says_that_it_is_a_step_bound(cli):
    assert "(step bound at 16 steps)" in cli("train", *cli.small, *PATHS["metric"], "work_dir=run").err
    line = losses("run")[-1]
    assert line["valid/step_bound"] == line["valid/nats_per_token"] and line["valid/bound_steps"] == 16
    assert "step at 4 steps" in cli("eval", "work_dir=run", "draws=2", "steps=4", "scores=scores.jsonl").out
    assert read_jsonl("scores.jsonl")[0]["bound"] == jumpflow.load("run").score(["a dog"])[0].bound == "step_bound"
    cli("export", "work_dir=run", "output=export")
    assert "the step bound at 16 steps was" in Path("export/README.md").read_text()
    cli("report", "run", cli.train("mask"), "output=table.md")
    table = Path("table.md").read_text()
    assert "| step bound at 16 steps (nats" in table and "step bound at 4 steps (nats" in table
    assert "differ in their bound" in table
    assert "measured anew" in cli("train", "work_dir=run", "optim.n_iters=9", "flow.sampling_steps=2").err
    assert "steps would have no effect" in cli.error("eval", "work_dir=mask", "steps=4")


def test_past_the_limit_validation_reports_the_cross_entropy(cli):
    np.save("ids.npy", np.random.default_rng(0).integers(5, size=(30, 16)))
    log = cli("train", *cli.small, *IDS, "data.vocab_size=3000", "optim.n_iters=2", "work_dir=run").err
    assert "takes V up to 2,048" in log and "(cross-entropy, which is no bound)" in log
    assert losses("run")[-1]["valid/cross_entropy"] == losses("run")[-1]["valid/nats_per_token"]
    result = cli.evaluate("run", "draws=2")
    assert result["cross_entropy"]["perplexity_bound"] is None and not {"elbo", "step_bound"} & set(result)
    assert "takes V up to 2,048" in cli.error("eval", "work_dir=run", "scores=scores.jsonl")
    with pytest.raises(UserError, match="no bounds"):
        jumpflow.load("run").score(["1 2"])


def test_embeddings_are_kept_with_the_model(cli):
    rng = np.random.default_rng(0)
    np.save("ids.npy", rng.integers(5, size=(30, 16)))
    np.save("e.npy", np.asfortranarray(rng.normal(size=(5, 3))))
    cli.train("whole", *IDS, "flow.metric=e.npy")
    cli.train("parts", *IDS, "flow.metric=e.npy", "training.stop_at=3")
    np.save("e.npy", rng.normal(size=(5, 3)))
    assert "has changed" in cli.error("train", "work_dir=parts", "flow.metric=e.npy")
    Path("e.npy").unlink()
    cli("train", "work_dir=parts")
    assert_same_run("whole", "parts")
    assert losses("whole") != losses(cli.train("index", *IDS))
    cli("train", "init_from=whole", "work_dir=tuned", "optim.n_iters=1")
    assert jumpflow.load("tuned").path.kernel.table(0.5).equal(jumpflow.load("whole").path.kernel.table(0.5))
    cli("export", "work_dir=whole", "output=export")
    assert cli.sample("export") == cli.sample("whole")
    shutil.copy("export/model.safetensors", "export/tensors.safetensors")
    assert "tensors.safetensors is damaged" in cli.error("sample", "work_dir=export")


def saved_by(save, *arrays, **options):
    save(file := io.BytesIO(), *arrays, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (saved_by(np.save, np.ones((4, 3))), "each of the 5 token ids"),
        (saved_by(np.save, np.arange(5.0)), "two or more numbers"),
        (saved_by(np.save, np.full((5, 3), np.nan)), "not finite"),
        (saved_by(np.save, np.array([{}] * 5), allow_pickle=True), "no array as np.save writes it"),
        (saved_by(np.savez, np.ones((5, 3))), "no array as np.save writes it"),
        (saved_by(np.save, np.ones((5, 3)))[:-9], "no array as np.save writes it"),
        (b"", "no array as np.save writes it"),
        (None, "there is no such file"),
    ],
    ids=["rows", "flat", "nan", "pickle", "npz", "cut", "empty", "absent"],
)
def test_a_bad_file_of_embeddings_is_refused(cli, contents, message):
    np.save("ids.npy", np.zeros((30, 16), int))
    if contents is not None:
        Path("e.npy").write_bytes(contents)
    assert message in cli.error("train", *cli.small, *IDS, "flow.metric=e.npy", "work_dir=run")
    assert not Path("run").exists()


def test_corrections_revise_a_sample_and_never_its_prompt(trained):
    run, options = jumpflow.load(trained("hybrid")), {"prompt": "the qzx <mask:12> moon", "num_samples": 16, "steps": 1}
    plain, revised = run.sample(**options), run.sample(**options, corrections=3)
    changes = [np.count_nonzero(np.subtract(a.tokens, b.tokens)) for a, b in zip(plain, revised, strict=True)]
    assert 0 < max(changes) <= 3 and all(2 <= sample.calls <= 4 for sample in revised)
    assert all(sample.text.startswith("the qzx ") and sample.text.endswith(" moon") for sample in revised)


def test_what_a_path_cannot_do_is_refused(cli, trained):
    metric = cli.train("metric", *PATHS["metric"], "training.eval_freq=0")
    for run, key, reason in [
        (trained(), "corrections=1", "trained on wrong tokens"),
        (metric, "corrections=1", "trained on wrong tokens"),
        (metric, "sampler=ancestral", "needs ancestral_step"),
        (metric, "sampler=confidence", "needs the mask source"),
        (trained("hybrid"), "eta=1", "needs corrector_step"),
    ]:
        assert reason in cli.error("sample", f"work_dir={run}", key)
    Path("my.py").write_text("def f(vocab_size): ...\ndef g(x, t, vocab_size): return x.new_zeros(len(x), vocab_size)")
    for keys, reason in [
        (["flow.uniform_share=0.1"], "flow.uniform_share would have no effect"),
        (["flow.metric=e.npy"], "flow.metric would have no effect"),
        (["flow.path=metric", "flow.source_distribution=uniform"], "flow.source_distribution would have no effect"),
        (["flow.path=metric", "flow.loss_function=elbo"], "needs elbo"),
        (["flow.path=metric", "flow.options.scale=-1"], "positive numbers"),
        (["flow.source_distribution=hybrid", "flow.loss_function=generalized_kl"], "needs flow_bound"),
        (["flow.path=my.py:f"], "a function of x and t"),
        (["flow.path=my.py:g"], "flow.path=my.py:g: p_t(· | x) must sum to one"),
    ]:
        assert reason in cli.error("train", *cli.small, *keys, "work_dir=run")
    assert not Path("run").exists()
