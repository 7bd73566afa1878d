"""An edit flow from data to data: it learns to correct typos in the lines of a text, and is tried on held-out lines.

python examples/typos.py shakespeare.txt
"""

import random
import string
import sys
from pathlib import Path

from rapidfuzz.distance import Levenshtein

import jumpflow


def mistyped(line: str, rng: random.Random, rate: float = 0.06) -> str:
    """Each character is dropped, replaced or followed by a stray one, each with a third of `rate`."""
    typed = ""
    for character in line:
        stray = rng.choice(string.ascii_lowercase)
        typed += rng.choice(["", stray, character + stray]) if rng.random() < rate else character
    return typed


def error_rate(texts: list[str], lines: list[str]) -> float:
    return sum(map(Levenshtein.distance, texts, lines)) / sum(map(len, lines))


def consensus(texts: list[str]) -> str:
    """The one that is nearest to the others. A single draw also makes the edits that the model is unsure of."""
    return min(texts, key=lambda text: sum(Levenshtein.distance(text, other) for other in texts))


def corrected(run: jumpflow.Run, typed: list[str], draws: int = 16) -> list[list[str]]:
    """Several draws for each line."""
    samples = run.sample(prompt=typed, num_samples=draws, steps=8, temperature=0, batch_size=128)
    return [[sample.response for sample in samples[first : first + draws]] for first in range(0, len(samples), draws)]


def main(file: str, steps: int | str = 2400) -> None:
    text = Path(file).read_text(encoding="utf-8-sig")
    lines = list(dict.fromkeys(line for line in text.splitlines() if 10 <= len(line) <= 50 and "<" not in line))
    rng, cut = random.Random(0), len(lines) * 9 // 10
    pairs = [{"typed": mistyped(line, rng), "text": line} for line in lines[:cut] for _ in range(2)]
    config = {
        "flow.path": "edit",
        "data": {"source_column": "typed", "tokenizer": "bytes", "condition_dropout": 0},
        "optim.n_iters": int(steps),
    }
    run = jumpflow.train(config, texts=pairs)

    held_out = lines[cut:][-300:]
    typed = [mistyped(line, rng) for line in held_out]
    print(f"character error rate before: {error_rate(typed, held_out):.2%}")
    drawn = corrected(run, typed)
    agreed = list(map(consensus, drawn))
    print(f"after one draw: {error_rate([texts[0] for texts in drawn], held_out):.2%}")
    print(f"after the consensus of all: {error_rate(agreed, held_out):.2%}")
    for before, after in zip(typed[:5], agreed, strict=False):
        print(f"{before:55}{after}")


if __name__ == "__main__":
    main(*sys.argv[1:])
