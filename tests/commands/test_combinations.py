"""The tables of docs/choosing.md are true: each cell, and each pair of rows, works or is refused as they say."""

import math
import re
from itertools import combinations, count, product
from pathlib import Path

import pytest
from features import BANNED, MODELS, PATTERN, PROMPT, SAMPLING, TRAINING
from support import ROOT, write_causal_lm, write_jsonl, write_masked_lm

import jumpflow

WORKS = "✓"
MESSAGES = {
    "B": "from left to right|has an exact cache",
    "C": "autoregressive too",
    "F": "needs (elbo among|(flow_bound|ancestral_step|corrector_step), which neither)",
    "M": "the mask source",
    "N": "takes no labels|needs a network|would have no effect: none of model.architecture",
    "P": "positions that stay in place|flow.block_size would have no effect",
    "W": "trained on wrong tokens",
}
PAIR_MESSAGES = "as it was trained|a new one|writes the responses|no use for eta|tokens that stay|undo a match"
BRIEFLY = ["optim.n_iters=2", "optim.optimizer=adamw", "training.eval_freq=0", "training.batch_size=2"]


def table(corner):
    """The cells of the table whose first is `corner`, by row."""
    text = (ROOT / "docs/choosing.md").read_text()
    header, _, *rows = text[text.index(f"| {corner} |") :].partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in (header, *rows)]


def cells(corner):
    (_, *models), *rows = table(corner)
    return {
        (name, model): cell
        for names, *row in rows
        for name in names.split(", ")
        for model, cell in zip(models, row, strict=True)
    }


CELLS = cells("in training") | cells("in sampling")
CLASHES = {
    frozenset(pair) for these, those, *_ in table("this")[1:] for pair in product(these.split(", "), those.split(", "))
}
MASK_MODELS = [model for model in MODELS if CELLS["`spread`", model] == WORKS]


@pytest.fixture(scope="module")
def train(cli, corpus, tmp_path_factory):
    """Train a kind of model with further keys, or only check them. It gives the folder, or raises the message."""
    root, numbers = tmp_path_factory.mktemp("combinations"), count()
    lines = corpus.read_text().splitlines()[:40]
    data = write_jsonl(root / "a.jsonl", [{"text": line[6:15], "start": line[:6], "kind": line[0]} for line in lines])
    write_masked_lm(root / "encoder")
    write_causal_lm(root / "decoder", "llama")

    def run(model, keys, name=None, command="train"):
        folder = root / (name or f"run{next(numbers)}")
        origin = root / (model if model in ("encoder", "decoder") else f"base-{model}")
        if any("{run}" in key for key in keys) or ("{origin}" in "".join(keys) and not origin.exists()):
            run.base(model)
        words = [key.format(lms=root, run=root / f"base-{model}", origin=origin) for key in (*MODELS[model], *keys)]
        try:
            cli(command, f"work_dir={folder}", f"data.train={data}", *BRIEFLY, *words)
        except SystemExit as error:
            assert not folder.exists()
            raise jumpflow.UserError(error.code) from None
        return folder

    def base(model):
        folder = root / f"base-{model}"
        return folder if folder.exists() else run(model, ["data.prefix_rate=0.3"], folder.name)

    run.base = base
    return run


def check_training(train, model, *names):
    run = jumpflow.load(train(model, [key for name in names for key in TRAINING[name]]), trust_code=True)
    label = "a" if "labels" in names else None
    (sample,) = run.sample(prompt=PROMPT, label=label, length=8, num_samples=1)
    assert sample.text.startswith(PROMPT)
    (score,) = run.score(["cat"], prompts=[PROMPT], labels=label and [label], draws=16, whole=model == "edit")
    assert 0.3 < score.nats_per_token / math.log(run.tokenizer.vocab_size) < 3  # it has hardly learned anything


def check_sampling(run, *names):
    options = {"prompt": PROMPT, "length": 12, "num_samples": 1}
    for name in names:
        options |= SAMPLING[name]
    has_gap = "<mask:" in options["prompt"]
    if run.config.flow.path == "edit":
        options["prompt"] = options["prompt"].replace(":5", ":?")
    (sample,) = run.sample(**options)
    assert sample.text.startswith(PROMPT) and (sample.text.endswith("og") or not has_gap)
    assert "regex" not in options or re.fullmatch(PATTERN, sample.response)
    assert "ban" not in options or BANNED not in sample.response
    assert (sample.reward is None) == ("reward" not in options)


def check_cell(name, model, check):
    if CELLS[name, model] == WORKS:
        check(name)
    else:
        with pytest.raises(jumpflow.UserError, match=MESSAGES[CELLS[name, model]]):
            check(name)


def check_pair(pair, model, check):
    """No pair in training is tried from a run that has blocks already, which is the page's other exception."""
    is_excepted = set(pair) == {"`regex`", "`reward`"} and model in MASK_MODELS
    if frozenset(pair) in CLASHES and not is_excepted:
        with pytest.raises(jumpflow.UserError, match=PAIR_MESSAGES):
            check(*pair)
    else:
        check(*pair)


def test_the_tables_have_every_model_feature_and_sampler():
    assert set(CELLS) == set(product([*TRAINING, *SAMPLING], MODELS))
    assert [*map(set, zip(*covering_cells(), strict=True))] == [set(TRAINING), set(MODELS)]
    assert {row[0] for row in table("column")[1:]} == set(MODELS)
    samplers = {f"`{file.stem}`" for file in Path(ROOT, "configs/sampler").glob("*.yaml")}
    assert samplers - set(SAMPLING) == {"`flow`", "`coarse_to_fine`"}  # that is for codebooks, and these are of text


@pytest.mark.parametrize("model", MODELS)
def test_each_cell_of_training_is_accepted_or_rejected_before_any_step(train, model):
    for name, keys in TRAINING.items():
        check_cell(name, model, lambda _, keys=keys: train(model, keys, command="prepare"))


def covering_cells():
    """Each feature, and each kind of model, is in one of them at least."""
    working = [cell for cell in product(TRAINING, MODELS) if CELLS[cell] == WORKS]
    for number, name in enumerate(TRAINING):
        yield from [cell for cell in working if cell[0] == name][number % 3 :: 3] or [
            next(c for c in working if c[0] == name)
        ]


@pytest.mark.parametrize(("name", "model"), list(covering_cells()))
def test_a_covering_set_of_cells_trains_samples_and_scores(train, name, model):
    check_training(train, model, name)


def pairs_in_training():
    """Each on the first model that takes both. A run has one objective."""
    objectives = {name for name, keys in TRAINING.items() if re.search("loss_function|init_from", "".join(keys))}
    for pair in combinations(TRAINING, 2):
        models = [model for model in MODELS if all(CELLS[name, model] == WORKS for name in pair)]
        if models and not objectives.issuperset(pair):
            yield pytest.param(pair, models[0], id=" with ".join(pair))


@pytest.mark.parametrize(("pair", "model"), list(pairs_in_training()))
def test_each_pair_in_training(train, pair, model):
    check_pair(pair, model, lambda *names: check_training(train, model, *names))


@pytest.mark.parametrize("model", MODELS)
def test_each_cell_and_each_pair_in_sampling(train, model):
    run = jumpflow.load(train.base(model), trust_code=True)
    for name in SAMPLING:
        check_cell(name, model, lambda name: check_sampling(run, name))
    for pair in combinations([name for name in SAMPLING if CELLS[name, model] == WORKS], 2):
        if not all("sampler" in SAMPLING[name] for name in pair):
            check_pair(pair, model, lambda *names: check_sampling(run, *names))
