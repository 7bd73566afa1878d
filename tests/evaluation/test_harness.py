"""The harness's model `jumpflow` against its own `hf`, on the same weights."""

from pathlib import Path
from types import SimpleNamespace

import lm_eval.tasks
import pytest
import transformers
from lm_eval.models.huggingface import HFLM
from support import write_bytes_lm, write_jsonl, write_llama2

import jumpflow
from jumpflow.harness import JumpflowLM

LONG = "i saw an owl, and it saw me. " * 6  # more than the context of 64 tokens
CONTEXTS = ["", "i saw an", "i saw an ", "is it an owl  ", "it is\n", "i saw an o", " an", LONG]


@pytest.fixture(scope="module", params=[write_bytes_lm, write_llama2], ids=["bytes", "llama2"])
def folder(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("lm"))
    return folder


def both(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    theirs = HFLM(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder))
    return JumpflowLM(str(folder), **options), theirs


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_likelihoods_are_equal(folder):
    asked = requests(*((context, text) for context in CONTEXTS for text in (" owl", "wl?", "an owl ", "\nit")))
    ours, theirs = (model.loglikelihood(asked) for model in both(folder, batch_size=5))
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=1e-3)
    assert [flag for _, flag in ours] == [flag for _, flag in theirs]


def test_rolling_likelihoods_are_equal(folder):
    asked = requests(("an owl",), (" it is ",), (LONG,), ("b" * 64,), ("b" * 65,))
    ours, theirs = (model.loglikelihood_rolling(asked) for model in both(folder))
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_generated_texts_are_equal_and_count_as_greedy(folder):
    stops = ([], ["a", "\n"], [" "])
    asked = requests(*((context, {"until": until, "max_gen_toks": 12}) for context in CONTEXTS[1:] for until in stops))
    ours, theirs = both(folder, batch_size=5)
    assert ours.generate_until(asked) == theirs.generate_until(asked)
    with pytest.raises(jumpflow.UserError, match="num_beams=4"):
        ours.generate_until(requests(("an", {"until": [], "num_beams": 4})))


@pytest.mark.parametrize("in_template", [False, True])
@pytest.mark.usefixtures("without_listing_packages")
def test_whole_tasks_with_few_shot_examples_are_equal(folder, in_template):
    rows = [{"q": q, "a": a, "b": b} for q, a, b in (("is it", "an", "no"), ("a", "owl", "me"), ("it ", "is", "saw"))]
    data = {"dataset_path": "json", "test_split": "train", "fewshot_split": "train", "doc_to_text": "q"}
    data["dataset_kwargs"] = {"data_files": str(Path(write_jsonl("task.jsonl", rows)).absolute()), "cache_dir": "hf"}
    stop = {"until": ["."], "max_gen_toks": 6}

    def answers(model):
        tasks = [
            data
            | {"task": "pick", "output_type": "multiple_choice", "doc_to_choice": "{{[a, b]}}", "doc_to_target": 0},
            data | {"task": "write", "output_type": "generate_until", "generation_kwargs": stop, "doc_to_target": "a"},
        ]
        options = {"task_manager": lm_eval.tasks.TaskManager(include_defaults=False), "bootstrap_iters": 0}
        results = lm_eval.simple_evaluate(model, tasks=tasks, num_fewshot=1, apply_chat_template=in_template, **options)
        picked, written = ([each["filtered_resps"] for each in results["samples"][name]] for name in ("pick", "write"))
        return [value for choices in picked for value, _ in choices], written

    (our_values, our_texts), (their_values, their_texts) = map(answers, both(folder))
    assert our_values == pytest.approx(their_values, abs=1e-3) and our_texts == their_texts


def test_with_chat_a_choice_is_a_reply_and_has_no_space_before_it(folder):
    ours, theirs = both(folder, chat=True)
    context = theirs.apply_chat_template([{"role": "user", "content": "is it"}])
    ((value, _),), ((expected, _),) = (
        ours.loglikelihood(requests(("is it", " an"))),
        theirs.loglikelihood(requests((context, "an"))),
    )
    assert value == pytest.approx(expected, abs=1e-3)


def test_a_converted_model_is_scored_by_its_causal_side_and_a_flow_by_its_bound(cli, folder):
    keys = {"init_from": str(folder), "flow.block_size": 4, "flow.ar_weight": 1, "model.length": 16, "work_dir": "run"}
    keys |= {"optim.n_iters": 2, "training.batch_size": 2, "training.num_samples": 0, "training.eval_freq": 0}
    run = jumpflow.train(keys, texts=[LONG] * 4)
    cli("export", "work_dir=run", "output=export")
    asked = requests(("i saw an", " owl"), (LONG, "it is"))
    ours, theirs = JumpflowLM("run"), both("export")[1]
    expected = [value for value, _ in theirs.loglikelihood(asked)]
    assert [value for value, _ in ours.loglikelihood(asked)] == pytest.approx(expected, abs=1e-3)
    ((bound, _),) = JumpflowLM("run", sampler="flow").loglikelihood(asked[:1])
    assert bound == pytest.approx(-run.score([" owl"], prompts=["i saw an"])[0].nats, abs=1e-4)
