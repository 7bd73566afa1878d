"""Arrays: scikit-learn's 8 × 8 digits, with 17 grey levels and a label each.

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
    config = {"flow": flow, "data": {"structure": "array", "label_column": "digit"}}
    return jumpflow.train(config | keys, records={"tokens": images, "digit": digits})


def drawn(run: jumpflow.Run, count: int, steps: int) -> np.ndarray:
    """[10, count, 8, 8]."""
    by_digit = [run.sample(label=digit, num_samples=count, steps=steps, seed=digit) for digit in range(10)]
    return np.array([[sample.value for sample in samples] for samples in by_digit])


def as_picture(images: np.ndarray) -> np.ndarray:
    """A column for each digit."""
    return rearrange(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), "digit n h w -> (n h) (digit w)")


def main(steps: str | None = None) -> None:
    """The picture has four rows of new digits. Below them are the upper halves of real ones, and their completions."""
    data = load_digits()
    keys = {"optim.n_iters": int(steps)} if steps else {}
    run = trained(data.images[10:], data.target[10:], {}, **keys)
    halves = data.images[:10].copy()
    halves[:, 4:] = -1
    completed = np.array([sample.value for sample in run.sample(given=halves, num_samples=1)])
    images = np.concatenate([drawn(run, count=4, steps=32), halves.clip(0)[:, None], completed[:, None]], axis=1)
    imsave("digits.png", np.kron(as_picture(images), np.ones((6, 6))), cmap="gray_r")
    print("Wrote digits.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
