"""What a standard error costs, beside plain uniform draws of t, and whether the reported error is the real one.

python benchmarks/estimator.py RUN DATA
"""

import argparse
import math

import numpy as np
import torch

from jumpflow import flow
from jumpflow.batches.scoring import ScoredSequences
from jumpflow.checkpoints.loading import load_checkpoint
from jumpflow.config.inference import EvalConfig
from jumpflow.evaluation.datasets import find_data
from jumpflow.evaluation.likelihood import measure
from jumpflow.flow.losses import block_losses
from jumpflow.parts.model import Model
from jumpflow.system.console import print_table
from jumpflow.system.ranks import Ranks

TARGET = 0.005


def plain_pass(model: Model, rows: ScoredSequences, rng: np.random.Generator) -> np.ndarray:
    """The usual estimator, for each row: t uniform below 0.999, independent masks, and a weight of 1/(1 − t)."""
    nats = []
    for first in range(0, len(rows), 32):
        x_1 = rows[range(first, min(first + 32, len(rows)))]
        t = torch.from_numpy(rng.random(len(x_1))) * 0.999
        hit = (torch.from_numpy(rng.random(x_1.tokens.shape)) >= t[:, None]) & x_1.free
        x_t = flow.Sequences(x_1.tokens.masked_fill(hit, model.tokenizer.vocab_size), x_1.free, x_1.present)
        noised = flow.Noised(x_1.tokens, x_t, t, t, 1 - t, 1 / (1 - t), hit.flatten().nonzero()[:, 0], 0)
        nats.append(block_losses(model.network, model.path, noised, ["elbo"])[0])
    return torch.cat(nats).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run with the mask source")
    parser.add_argument("data", help="at least 250,000 tokens")
    parser.add_argument("--seeds", type=int, default=200)
    options = parser.parse_args()
    checkpoint = load_checkpoint(options.run)
    model = checkpoint.ready(dtype="float32")
    store = find_data(EvalConfig(data=options.data), checkpoint, model)[0].store
    rows = ScoredSequences.of(store, model.layout, 250_000)
    tokens = int(rows.counts.sum())

    ours = measure(model, rows, 16, 0, 32, Ranks()).summary()["elbo"]
    # Plain draws are independent between rows, so the rows' own variances add up to that of the total.
    plain = np.stack([plain_pass(model, rows, np.random.default_rng(seed)) for seed in range(4)])
    plain_error = math.sqrt(plain.var(axis=0, ddof=1).sum() / 16) / tokens
    results = [
        ("ours", ours["nats_per_token"], ours["stderr"]),
        ("uniform t", plain.mean(0).sum() / tokens, plain_error),
    ]
    print_table(
        [f"estimator, on {tokens:,} tokens", "nats per token", "error at 16 passes", f"passes for {TARGET}"],
        [
            [name, f"{mean:.4f}", f"{error:.4f}", str(math.ceil(16 * (error / TARGET) ** 2))]
            for name, mean, error in results
        ],
    )

    few = ScoredSequences.of(store, model.layout, 512)
    repeats = [measure(model, few, 16, seed, 32, Ranks()).summary()["elbo"] for seed in range(options.seeds)]
    means, errors = np.array([(bound["nats_per_token"], bound["stderr"]) for bound in repeats]).T
    print(
        f"Over {options.seeds} seeds on {few.counts.sum():,} tokens, the estimates spread by {means.std(ddof=1):.4f}, "
        f"and the reported error is {math.sqrt((errors**2).mean()):.4f} (root mean square)."
    )


if __name__ == "__main__":
    main()
