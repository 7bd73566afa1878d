from functools import partial

import numpy as np
import torch

from jumpflow import flow
from jumpflow.model import Shape, Transformer

torch.manual_seed(0)
network, path, rng = Transformer(Shape(4, 32, 1, 2)), flow.MixturePath(flow.MaskSource(4)), np.random.default_rng(0)
optimizer = torch.optim.Adam(network.parameters(), 0.003)
x_1 = flow.Sequences.of((torch.arange(32)[:, None] + torch.arange(8)) % 4)  # rows that count, modulo 4
for _ in range(300):
    noised = path.noise(x_1, flow.stratified_levels(32, rng), rng.spawn(32), for_bound=False)
    (flow.total_loss(network, path, noised, "cross_entropy") / noised.count).backward()
    optimizer.step()
    optimizer.zero_grad()

print(flow.mean_and_stderr(flow.estimate_bounds(network, path, x_1).elbo.mean(1)))  # near ln 4, a row
sampler = partial(flow.samplers.flow, kappas=path.schedule.grid(1000))
print(tokens := flow.sample(network, path, sampler, x_1[[0, 1]], rng.spawn(2)))
