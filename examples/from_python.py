"""Training from Python, on texts in memory and with a loss that is just a function.

python examples/from_python.py
"""

import random
from typing import Any

from torch import Tensor

import jumpflow
from jumpflow.flow import Scored


def smoothed(s: Scored, share: float = 0.0) -> Tensor:
    """Cross-entropy against a target that gives `share` of its mass to all tokens alike."""
    return -(1 - share) * s.log_p_x - share * s.log_p.mean(1)


def show(line: dict[str, Any]) -> None:
    if "valid/bits_per_byte" in line:
        print(f"step {line['step']}: {line['valid/bits_per_byte']:.2f} bits per byte")


rng = random.Random(0)
words = [["the cat", "a dog", "one bird"], ["sees", "likes", "finds"], ["the moon", "a tree", "some fish"]]
texts = [" ".join(map(rng.choice, words)) for _ in range(1000)]

config = {
    "data": {"tokenizer": "char", "rows": "document"},
    "model": {"length": 32, "hidden_size": 64},
    "flow": {"loss_function": smoothed, "options": {"share": 0.001}},
    "optim.n_iters": 200,
    "training.eval_freq": 100,
}
run = jumpflow.train(config, texts=texts, callbacks=[show])
samples = [sample.text for sample in run.sample(num_samples=8, sampler="random_order")]
print(*samples, sep="\n")
