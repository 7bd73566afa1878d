"""Cached decoding against transformers:  python benchmarks/decoding.py greedy|replies|drafting|harness PROMPTS [MODEL]

PROMPTS is a text file with a prompt on each line, and for `harness` a file of GSM8K's. MODEL is a name on the hub, and
for `drafting` a run of experiment=draft. All is greedy and in float32, and the sides take turns.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jumpflow  # before torch, as in the commands

# isort: split
import torch
import transformers
from measuring import in_turn, print_table, seconds

from jumpflow.system.hardware import keep_freed_memory
from jumpflow.tokens.chat import has_template

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = 3
Replies = list[list[int]]


class Sides:
    """One model, in transformers and in jumpflow. A reply is its tokens, without the one that ends it."""

    def __init__(self, name: str, run: jumpflow.Run) -> None:
        self.run, self.is_chat = run, has_template(run.tokenizer)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(run.device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.passes = 0

    def theirs(self, prompts: Sequence[str], count: int, batch_size: int = 8, **options: Any) -> Replies:
        replies, end = [], self.tokenizer.eos_token_id
        for first in range(0, len(prompts), batch_size):
            texts = [self._as_given(prompt) for prompt in prompts[first : first + batch_size]]
            given = self.tokenizer(texts, return_tensors="pt", padding=True).to(self.run.device)
            output = self.model.generate(**given, max_new_tokens=count, do_sample=False, pad_token_id=end, **options)
            replies += [[*own, end][: [*own, end].index(end)] for own in output[:, given.input_ids.shape[1] :].tolist()]
        return replies

    def _as_given(self, prompt: str) -> str:
        turns = [{"role": "user", "content": prompt}]
        return (
            self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            if self.is_chat
            else prompt
        )

    def ours(self, prompts: Sequence[str], count: int, **options: Any) -> Replies:
        keys = {"chat": self.is_chat, "temperature": 0, "num_samples": 1, "max_new_tokens": count}
        samples = self.run.sample(prompt=prompts, **keys, **options)
        self.passes = sum(sample.calls for sample in samples)
        return [sample.generated for sample in samples]


def compared(name: str, theirs: Callable[[], Replies], ours: Callable[[], Replies], turns: int = TURNS) -> list[str]:
    replies: dict[Any, Replies] = {}

    def timed(side: Callable[[], Replies]) -> float:
        return seconds(lambda: replies.update({side: side()}))

    before, after = in_turn([partial(timed, theirs), partial(timed, ours)], turns)
    tokens, same = sum(map(len, replies[ours])), sum(a == b for a, b in zip(*replies.values(), strict=True))
    speeds = [f"{tokens / before:.1f}", f"{tokens / after:.1f}", f"**{before / after:.2f}×**"]
    return [name, *speeds, f"{same} of {len(replies[ours])}"]


HEADER = ["`generate`, tokens/s", "ours", "our speed", "equal replies"]


def opened(name: str, prompts: Sequence[str]) -> Sides:
    sides = Sides(name, jumpflow.load(f"hf://{name}", dtype="float32"))
    sides.theirs(prompts[:1], 2)
    print(f"Our first call, which packs the weights, takes {seconds(lambda: sides.ours(prompts[:1], 2)):.1f} s.")
    return sides


def greedy(file: Path, name: str = MODEL) -> None:
    """The prompts must be such that all replies run to 64 tokens, so that no side idles on a finished sequence."""
    prompts = file.read_text().splitlines()
    sides = opened(name, prompts)
    long = [prompt for prompt, reply in zip(prompts, sides.ours(prompts[:32], 64), strict=False) if len(reply) == 64]
    table = [
        compared(f"{count} at once", partial(sides.theirs, long[:count], 64), partial(sides.ours, long[:count], 64))
        for count in (1, 8)
    ]
    print_table(["replies of 64 tokens", *HEADER], table)


def replies(file: Path, name: str = MODEL) -> None:
    prompts = file.read_text().splitlines()[:64]
    sides = opened(name, prompts)
    row = compared("64, of up to 128 tokens", partial(sides.theirs, prompts, 128), partial(sides.ours, prompts, 128), 1)
    print_table(["replies", *HEADER], [row])


def drafting(file: Path, folder: str) -> None:
    """The prompts must not be those that the drafter was trained on."""
    run, prompts = jumpflow.load(folder, dtype="float32"), file.read_text().splitlines()[:16]
    sides = Sides(run.config.data.tokenizer, run)
    ways: dict[str, Callable[..., Replies]] = {
        "`generate`": sides.theirs,
        "`generate`, with prompt lookup": partial(sides.theirs, prompt_lookup_num_tokens=3),
        "`sampler=autoregressive`": partial(sides.ours, sampler="autoregressive"),
        "`sampler=speculative`": partial(sides.ours, sampler="speculative"),
    }
    found: dict[str, Replies] = {name: [] for name in ways}
    times, passes = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0)
    sides.model.register_forward_pre_hook(lambda *_: setattr(sides, "passes", sides.passes + 1))
    for way in ways.values():
        way(prompts[:1], 4)
    for prompt in prompts:
        for name, way in ways.items():
            sides.passes = 0
            times[name] += seconds(lambda: found[name].extend(way([prompt], 96)))  # noqa: B023
            passes[name] += sides.passes
    table = []
    for name, own in found.items():
        tokens = sum(min(96, len(reply) + 1) for reply in own)  # with the token that ends a reply
        same = sum(a == b for a, b in zip(own, found["`generate`"], strict=True))
        table.append([name, f"{tokens / passes[name]:.2f}", f"{tokens / times[name]:.1f}", f"{same} of {len(own)}"])
    print_table(["", "tokens per pass", "tokens/s", "replies as `generate`'s"], table)


def harness(file: Path, name: str = MODEL) -> None:
    """Requests of three shapes, which are made from GSM8K's questions and answers."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from jumpflow.harness import JumpflowLM

    records = [json.loads(line) for line in file.read_text().splitlines()[:32]]
    contexts = [f"Question: {record['question']}\nAnswer:" for record in records]
    answers = [" " + record["answer"].splitlines()[0] for record in records]
    until = {"until": ["\n\n", "Question:"], "do_sample": False, "max_gen_toks": 64}
    kinds = {
        "likelihoods: 32 answers": ("loglikelihood", list(zip(contexts, answers, strict=True))),
        "32 questions, with 4 letters each": ("loglikelihood", [(c, f" {x}") for c in contexts for x in "ABCD"]),
        "8 questions, with 4 answers each": ("loglikelihood", [(c, a) for c in contexts[:8] for a in answers[:4]]),
        "generation: 32 answers": ("generate_until", [(context, until) for context in contexts]),
    }
    models = HFLM(name, dtype="float32", batch_size=16, device="cpu"), JumpflowLM(f"hf://{name}", device="cpu")
    table = []
    for title, (kind, arguments) in kinds.items():
        requests, results = [Instance(kind, {}, each, 0) for each in arguments], {}

        def timed(model: Any) -> float:
            return seconds(lambda: results.update({model: getattr(model, kind)(requests, True)}))  # noqa: B023

        theirs, ours = in_turn([partial(timed, model) for model in models], 1 if kind == "generate_until" else TURNS)
        same = sum(
            a == b or (isinstance(a, tuple) and abs(a[0] - b[0]) < 1e-3 and a[1] == b[1])
            for a, b in zip(*results.values(), strict=True)
        )
        table.append([title, f"{theirs:.1f}", f"{ours:.1f}", f"**{theirs / ours:.2f}×**", f"{same} of {len(requests)}"])
    print_table(["lm-eval, at batch 16", "`hf`, seconds", "ours", "our speed", "equal results"], table)


def main() -> None:
    parts: dict[str, Callable[..., None]] = {each.__name__: each for each in (greedy, replies, drafting, harness)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("model", nargs="*")
    options = parser.parse_args()
    keep_freed_memory()
    parts[options.part](options.prompts, *options.model)


if __name__ == "__main__":
    main()
