"""A law small enough to enumerate, its exact denoiser, and the samplers' exact laws, all without jumpflow's maths."""

from itertools import pairwise, product

import numpy as np
import torch
from torch import nn

from jumpflow import flow

JOINT = np.array([[8, 1, 1], [1, 4, 1], [0.5, 0.5, 3]]) / 20
ENTROPY = 1.75656
P0 = {"mask": np.array([0, 0, 0, 1.0]), "uniform": np.array([1, 1, 1, 0]) / 3, "unigram": np.array([0.6, 0.3, 0.1, 0])}
SOURCES = {
    "mask": flow.MaskSource(3),
    "uniform": flow.TokenSource.uniform(3),
    "unigram": flow.TokenSource.unigram(torch.tensor([5, 2, 0])),
}
CLEAN = np.eye(4)[:3]  # [x, z]


def kernel(source, kappa):
    """p_t(z | x), as [x, z]."""
    return kappa * CLEAN + (1 - kappa) * P0[source]


class Exact:
    """The exact denoiser for rows that are independent pairs, each drawn from `JOINT`."""

    def __init__(self, source, schedule=None, predicts_posterior=False):
        self.p0, self.predicts_posterior = torch.tensor(P0[source]), predicts_posterior
        self.schedule = schedule or flow.Polynomial()
        self.head = nn.Linear(3, 3, bias=False, dtype=torch.float64)
        self.head.weight.data = torch.eye(3, dtype=torch.float64)
        self.calls = []

    def encode(self, tokens, t, at, free, present):
        self.calls.append((len(tokens), len(at)))
        kappa = torch.from_numpy(self.schedule.kappa(t.double().numpy())).clamp(1e-12, 1 - 1e-12)[:, None, None]
        seen = torch.tensor(CLEAN).T[tokens]
        evidence = kappa * seen + (1 - kappa) * self.p0[tokens][..., None]
        evidence = torch.where(free[..., None], evidence, seen + (tokens == 3)[..., None])
        joint, pairs = torch.tensor(JOINT), evidence.unflatten(1, (-1, 2))
        u = torch.stack([pairs[:, :, 1] @ joint.T, pairs[:, :, 0] @ joint], dim=2).flatten(1, 2)
        return (u * evidence if self.predicts_posterior else u).flatten(0, 1)[at].log()


def sampler_law(source, sampler, kappas, eta=0.0, first=None):
    """The law of the result, [3, 3], by following every state. With `first`, the first token is given."""
    p0 = P0[source]
    law = np.outer(p0 if first is None else np.eye(4)[first], p0)
    for now, then in pairwise(kappas):
        before, after, moved = kernel(source, now), kernel(source, then), np.zeros((4, 4))
        for state in product(range(4), repeat=2):
            if law[state] < 1e-15:
                continue
            weights = JOINT * np.outer(before[:, state[0]] if first is None else CLEAN[:, first], before[:, state[1]])
            moves = []
            for z, posterior in zip(
                state, (weights.sum(1) / weights.sum(), weights.sum(0) / weights.sum()), strict=True
            ):
                if sampler == "flow":
                    b = min(eta / (len(kappas) - 1), 1 - then)
                    a = (then - (1 - b) * now) / (1 - now)
                    moves.append(a * posterior @ CLEAN + b * p0 + (1 - a - b) * np.eye(4)[z])
                else:
                    stay = now / then * after[:, z] / np.maximum(before[:, z], 1e-300)
                    moves.append(posterior @ (stay[:, None] * np.eye(4)[z] + (1 - stay[:, None]) * after))
            moved += law[state] * np.outer(moves[0] if first is None else np.eye(4)[first], moves[1])
        law = moved
    return law[:3, :3]


def assert_drawn_from(pairs, law):
    """Pearson's test, at a level of about 1 in 100,000."""
    counts = np.bincount(pairs[:, 0] * 3 + pairs[:, 1], minlength=9)
    expected = law.ravel() * len(pairs)
    assert counts[expected < 1e-6].sum() == 0
    assert ((counts - expected) ** 2 / np.maximum(expected, 1e-6)).sum() < 37, (counts / len(pairs), law)
