from functools import partial

import numpy as np
import torch
from torch import nn

from jumpflow import flow


class Convolution(nn.Module):
    predicts_posterior = False

    def __init__(self, vocab_size):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(vocab_size + 1, 32), nn.Conv1d(32, 64, 15, padding=7)
        self.head = nn.Linear(64, vocab_size)

    def encode(self, tokens, t, at, free, present):
        return self.mix(self.embedding(tokens).mT).mT.relu().flatten(0, 1)[at]


torch.manual_seed(0)
network, path, rng = Convolution(4), flow.MixturePath(flow.MaskSource(4)), np.random.default_rng(0)
optimizer = torch.optim.Adam(network.parameters(), 0.003)
x_1 = flow.Sequences.of((torch.arange(32)[:, None] + torch.arange(8)) % 4)  # rows that count, modulo 4
for _ in range(200):
    noised = path.noise(x_1, flow.stratified_levels(32, rng), rng.spawn(32), for_bound=False)
    (flow.total_loss(network, path.source, noised, "cross_entropy") / noised.count).backward()
    optimizer.step()
    optimizer.zero_grad()

print(flow.mean_and_stderr(flow.estimate_bounds(network, path, x_1).elbo.mean(1)))  # near ln 4, a row
sampler = partial(flow.samplers.flow, kappas=path.schedule.grid(1000))
print(tokens := flow.sample(network, path, sampler, x_1[[0, 1]], rng.spawn(2)))
