"""Tokens that are not text: scikit-learn's 8 × 8 digits, as rows of 64 grey levels from 0 to 16, on the metric path.

python examples/digits.py
"""

import sys
from typing import Any

import numpy as np
from einops import rearrange
from matplotlib.image import imsave
from sklearn.datasets import load_digits

import jumpflow


def trained(images: np.ndarray, digits: np.ndarray, flow: dict[str, Any], **keys: Any) -> jumpflow.Run:
    config = {
        "flow": flow,
        "data": {"tokenizer": "ids", "vocab_size": 17, "label_column": "digit"},
        "model.hidden_size": 64,
        "optim.n_iters": 1000,
    }
    rows = [{"text": image, "digit": digit} for image, digit in zip(images.astype(int), digits, strict=True)]
    return jumpflow.train(config | keys, texts=rows)


def drawn(run: jumpflow.Run, count: int, steps: int) -> np.ndarray:
    """[10, count, 64]. In a gap of 64 tokens no EOS is drawn, so every image is whole."""
    options = {"prompt": "<mask:64>", "num_samples": count, "steps": steps, "batch_size": 100}
    by_digit = [run.sample(label=str(digit), seed=digit, **options) for digit in range(10)]
    return np.array([[sample.tokens for sample in samples] for samples in by_digit])


def as_picture(images: np.ndarray) -> np.ndarray:
    """A column for each digit."""
    framed = np.pad(rearrange(images, "digit n (h w) -> digit n h w", h=8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return rearrange(framed, "digit n h w -> (n h) (digit w)")


def main(steps: int | str = 1000) -> None:
    run = trained(*load_digits(return_X_y=True), {"path": "metric"}, **{"optim.n_iters": int(steps)})
    imsave("digits.png", np.kron(as_picture(drawn(run, count=5, steps=8)), np.ones((6, 6))), cmap="gray_r")
    print("Wrote digits.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
