"""Every response matches, and with particles the samples have the model's law given a match."""

import json
import re
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from oracle import JOINT, SOURCES, Exact, assert_drawn_from
from support import run_to_the_end, write_causal_lm, write_jsonl

import jumpflow
from jumpflow import flow
from jumpflow.errors import UserError
from jumpflow.flow.engine import Engine, Request
from jumpflow.flow.sequences import TokenSequence
from jumpflow.flow.steering.automata import START, TokenAutomaton
from jumpflow.flow.steering.particles import ParticleGroup
from jumpflow.flow.steering.regex import MatchesAnywhere
from jumpflow.flow.steering.stretches import Constraint
from jumpflow.tokens import patterns
from jumpflow.tokens.patterns import byte_automaton
from jumpflow.tokens.spelling import spelling
from jumpflow.tokens.tokenizers import Atoms, Bytes, Identity, Subwords, train_bpe

ALLOWED = np.array([[0, 1, 1], [1, 0, 0], [0, 0, 1]])


def weighed_pairs(pattern, sampler, rows, ends=(), open_ended=False):
    """Pairs from the exact denoiser, with the tokens spelt a, b and c, and their weights."""
    automaton = TokenAutomaton(byte_automaton(pattern), {0: [b"a", b"b", b"c"]}, ends, open_ended)
    constraint = Constraint(automaton, START, np.arange(2), [automaton.class_of[0]] * 2, [automaton.accepts] * 3)
    engine, start = Engine(Exact("mask"), flow.MixturePath(SOURCES["mask"])), TokenSequence.join(([0, 0], True))
    requests = [
        Request(start, sampler, rng, filter=MatchesAnywhere(constraint, engine.path, weighs=True))
        for rng in np.random.default_rng(0).spawn(rows)
    ]
    group = ParticleGroup(requests, None, resamplings=0, estimate=None)
    return run_to_the_end(engine, requests, lambda: group.after_step(engine)), np.exp(group.log_weights)


def weighted_law(pairs, weights):
    return np.bincount(pairs[:, 0] * 3 + pairs[:, 1], weights, 9).reshape(3, 3) / len(pairs)


def test_the_draws_and_their_weights_are_those_of_an_enumeration():
    first, second = JOINT.sum(1), JOINT.sum(0)
    independent, true = np.outer(first, second) * ALLOWED, JOINT * ALLOWED
    z = independent.sum()
    by_order = [independent.sum(axis, keepdims=True) / z * true / true.sum(axis, keepdims=True) for axis in (0, 1)]
    proposed = np.mean(by_order, axis=0)
    assert abs(proposed - true / true.sum()).sum() / 2 == pytest.approx(0.30082, abs=1e-5)

    pairs, weights = weighed_pairs("ab|ac|ba|cc", flow.samplers.random_order, 1500)
    assert_drawn_from(pairs, proposed)
    for (a, b), weight in zip(pairs[:100], weights, strict=False):
        assert min(abs(weight - JOINT[a, b] / own[a, b]) for own in by_order) < 1e-9
    assert weights.mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    ("pattern", "keys", "allowed"),
    [
        ("ab|ba|bb", {}, [[0, 1, 0], [1, 1, 0], [0, 0, 0]]),  # c is in no match, and has no logit at most positions
        ("a?", {"ends": [2]}, [[0, 0, 1], [0, 0, 0], [0, 0, 1]]),
        ("a?", {"ends": [2], "open_ended": True}, [[0, 0, 1], [0, 0, 0], [1, 1, 1]]),
    ],
)
@pytest.mark.parametrize("sampler", ["random_order", "entropy_bounded", "in_one_step"])
def test_weighted_samples_have_the_samplers_law_given_a_match(pattern, keys, allowed, sampler):
    samplers = {
        "random_order": flow.samplers.random_order,
        "entropy_bounded": partial(flow.samplers.entropy_bounded, gamma=0),  # it keeps one of two draws
        "in_one_step": partial(flow.samplers.flow, kappas=[0, 1]),
    }
    law = np.outer(JOINT.sum(1), JOINT.sum(0)) if sampler == "in_one_step" else JOINT
    pairs, weights = weighed_pairs(pattern, samplers[sampler], 500, **keys)
    error = np.sqrt(weighted_law(pairs, weights**2) / len(pairs))
    assert (abs(weighted_law(pairs, weights) - law * allowed) <= 4 * error).all()


@pytest.mark.parametrize(
    "pattern",
    [
        *("a|ab", "^a*$", "", "(?i)é+", r"[^a]{2}", "a*?b", r"\w\d?", "^a|^b", r"\{1\}|\n", ".{0,2}", "[[a&&b]+"),
        *(r"\A\<[\<a]", "(?x)[a b] 1"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_automaton_matches_what_python_does(pattern):
    for text in ("".join(letters) for size in range(4) for letters in product("abÉ1٣{}\n <", repeat=size)):
        assert byte_automaton(pattern).matches(text) == bool(re.fullmatch(pattern, text)), text


def pieces_with_byte_fallback():
    names = ["</s>", "▁", "▁a", "a", "b", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(names, range(999), strict=False)), [], byte_fallback=True)
    )
    steps = tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return Subwords(backend.to_str(), 0, 0)


def word_pieces():
    names = ["[SEP]", "[UNK]", "a", "##b", "b", ",", "é", "##é", "[unused7]"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(zip(names, range(99), strict=False))))
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.BertPreTokenizer(),
        tokenizers.decoders.WordPiece(),
    )
    backend.add_special_tokens(names[:2])
    return Subwords(backend.to_str(), 0, 0)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (Bytes, "é 😀"),
        (lambda: train_bpe(["é é 😀 😁 aé"] * 9, 264), " aé 😀 😂"),
        (pieces_with_byte_fallback, " ab é😀 a"),
        (word_pieces, "ab, béb a"),
        (lambda: Atoms(["C", "Cl", "[nH]"]), "Cl[nH]C"),
        (lambda: Identity(20, 20), "3 14 1"),
    ],
)
def test_a_text_is_its_tokens_bytes_in_a_row(make, text):
    tokenizer = make()
    first, *others = ids = tokenizer.encode(text)
    spelt = spelling(tokenizer, True)[first] + b"".join(spelling(tokenizer, False)[token] for token in others)
    assert spelt.decode() == tokenizer.decode(ids)


@pytest.mark.parametrize(
    "keys",
    [
        *({"sampler": name} for name in ("flow", "spread", "confidence", "margin", "entropy_bounded", "threshold")),
        {"temperature": 0},
        {"temperature": 0.01, "top_k": 2, "top_p": 0.5, "greedy_last": True},
        {"eta": 5, "steps": 8},
        {"prompt": ["the", "one bird "], "guidance": 2},
        {"prompt": "a<mask:5> and <mask:9>", "particles": 3},
        {"approximate_cache": 4},
        {"stop_at_eos": False, "particles": 3},
        {"source": "uniform", "steps": 4},
        {"source": "uniform", "sampler": "ancestral", "steps": 4},
    ],
    ids=str,
)
def test_every_response_matches(trained, keys):
    keys, pattern = dict(keys), r"[a-z]+ (é|😀)[0-9]{2}"
    for sample in jumpflow.load(trained(keys.pop("source", "mask"))).sample(regex=pattern, length=24, **keys):
        assert re.fullmatch(pattern, sample.response)


def test_a_match_may_be_longer_than_a_row_and_less_likely_than_any_float(trained):
    run = jumpflow.load(trained())
    (sample,) = run.sample(regex="(#[$%]){35}", length=70, num_samples=1, particles=2, temperature=0.1, steps=4)
    assert re.fullmatch("(#[$%]){35}", sample.response)


@pytest.mark.parametrize("keys", ["flow.source_distribution=hybrid", "flow.path=metric", "data.tokenizer=words.json"])
def test_other_paths_and_tokenizers_match_too(cli, keys):
    word_pieces().backend.save("words.json")
    Path("a.txt").write_text("ab, b é a bé\n" * 200)
    run = jumpflow.load(cli.train("run", "data.train=a.txt", "optim.n_iters=1", "training.eval_freq=0", keys))
    for prompt in (None, "b ", "b <mask:3>, <mask:2>"):
        for sample in run.sample(regex="a[ab ,]*é", prompt=prompt, steps=3):
            assert re.fullmatch("a[ab ,]*é", sample.response)
    for sample in run.sample(regex=" a[ab ,]*", prompt="a", steps=3):
        assert re.fullmatch(" a[ab ,]*", sample.response)


@pytest.mark.parametrize("sampler", ["random_order", "autoregressive", "speculative"])
def test_particles_give_a_block_models_law_given_a_match(cli, sampler):
    """Left to itself, a constrained sampler starts half of its texts with a, and few of those match."""
    write_jsonl("a.jsonl", [{"text": text} for text in ["aaa"] * 36 + ["aab"] * 4 + ["bab"] * 20 + ["bb"] * 20])
    keys = ["data.train=a.jsonl", "data.rows=document", "model.length=4", "flow.block_size=2", "flow.ar_weight=1"]
    run = jumpflow.load(cli.train("run", *keys, "optim.n_iters=60", "training.batch_size=32", "training.eval_freq=0"))

    def share_of_a(samples):
        return np.mean([each.text[0] == "a" for each in samples if re.fullmatch("[ab]*b", each.text)])

    common = {"sampler": sampler, "batch_size": 200}
    exact = share_of_a(run.sample(num_samples=600, **common))
    assert share_of_a(run.sample(num_samples=100, regex="[ab]*b", **common)) > exact + 0.25
    weighed = run.sample(num_samples=50, regex="[ab]*b", particles=12, **common)
    assert share_of_a(weighed) == pytest.approx(exact, abs=0.17)


def test_gaps_hold_whole_characters_however_unlikely(trained):
    run = jumpflow.load(trained())
    for sample in run.sample(prompt="a<mask:3> and <mask:5>", regex="[а-я]*a[а-я]*b", steps=3):
        assert re.fullmatch("a([а-я]a|a[а-я]) and [а-я]{2}b", sample.text)
    (sample,) = run.sample(prompt="x<mask:20>", regex="([a-z][0-9])+", temperature=0.01, num_samples=1, steps=3)
    assert re.fullmatch("([a-z][0-9]){10}", sample.response)


def test_ids_match_after_a_prompt(cli):
    write_jsonl("a.jsonl", [{"q": [n % 5], "text": [1, n % 7]} for n in range(40)])
    keys = ["data.train=a.jsonl", "data.prompt_column=q", "data.tokenizer=ids", "data.vocab_size=8", "optim.n_iters=1"]
    samples = jumpflow.load(cli.train("run", *keys)).sample(prompt="3", regex=" ?2 [34]")
    assert {sample.response.strip() for sample in samples} <= {"2 3", "2 4"}


@pytest.mark.parametrize("keys", [{"sampler": "speculative"}, {"sampler": "random_order", "prompt": "<mask:3>"}])
def test_a_pattern_that_rules_nothing_out_leaves_the_weights_equal(cli, keys):
    Path("a.txt").write_text("ab\nb\naab\n" * 30)
    shape = ["data.train=a.txt", "data.split_by=line", "model.length=4", "flow.block_size=4", "flow.ar_weight=1"]
    samples = jumpflow.load(cli.train("run", *shape)).sample(regex="[ab]*", particles=16, **keys)
    assert [sample.effective_size for sample in samples] == pytest.approx([16] * 4)


def test_a_sampler_gets_its_figures_from_before_the_temperature(trained):
    """With a pattern that rules nothing out, a cold draw is no surer than it is without one."""
    sure = {"sampler": "threshold", "temperature": 0.05, "length": 16}
    plain, matched = (jumpflow.load(trained()).sample(**sure, regex=regex) for regex in (None, r"[\s\S]{16}"))
    assert min(sample.calls for sample in matched) >= min(sample.calls for sample in plain) - 2 > 2


def test_a_chat_model_replies_with_json(cli):
    write_causal_lm("lm", "llama")
    keys = ["init_from=lm", "flow.block_size=4", "flow.ar_weight=1", "model.length=64", "optim.n_iters=1"]
    cli("train", *keys, cli.small[-1], "work_dir=run", "training.eval_freq=0", "training.batch_size=2")
    for sampler in ("speculative", "confidence"):
        pattern = r'regex=\{"a": "[^"\\\x00-\x1f]{1,5}", "b": [1-9]\}'
        for sample in cli.sample("run", pattern, "chat=true", "prompt=Hi", f"sampler={sampler}", "num_samples=2"):
            assert list(json.loads(sample["response"])) == ["a", "b"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"regex": "a)|(b"}, "no regular expression: unbalanced"),
        ({"regex": r"(a)\1"}, "back-reference"),
        ({"regex": "(?=a)a"}, "look-ahead"),
        *(({"regex": pattern}, "no possessive repeat") for pattern in ("a{1,2}+", "a?+a", "a{1, 2}", "[+--]")),
        ({"regex": "a$b"}, "no text matches"),
        ({"regex": "(a|b)*a(a|b){13}"}, "16,384 states"),
        ({"regex": "a{33}"}, "no match of at most 32"),
        ({"regex": "aa", "prompt": "<mask:3>"}, "no match of exactly 3"),
        ({"regex": "aa", "ban": ["a"]}, "ban forbids"),
        ({"regex": "a", "particles": 2, "top_k": 3}, "reach every match"),
        ({"regex": "a", "particles": 2, "eta": 1}, "tokens that stay"),
    ],
    ids=str,
)
def test_what_cannot_match_is_refused_with_its_cause(trained, keys, reason):
    with pytest.raises(UserError, match=reason):
        jumpflow.load(trained()).sample(**keys)


def test_an_automaton_that_explodes_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "MOST_SECONDS", 0.3)
    with pytest.raises(UserError, match="too many states"):
        byte_automaton("(a|b)*a(a|b){40}")


@pytest.mark.parametrize("pattern", [r"\Aa|\Ab", r"(\Aa|^b)c?$", r"a$|b$", r"\A[a\n]b$"])
def test_anchors_mean_what_they_mean_in_python(pattern):
    for text in map("".join, product(["", "a", "b", "c", "\n"], repeat=3)):
        assert byte_automaton(pattern).matches(text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(("pattern", "message"), [(r"a\n^b", "only at its ends"), ("a{100000000}", "too many states")])
def test_an_anchor_after_a_line_break_and_a_huge_repeat_are_rejected(pattern, message):
    with pytest.raises(jumpflow.UserError, match=message):
        byte_automaton(pattern)
