"""A minibatch optimal-transport coupling (arXiv 2411.00759): each data sequence starts from the noise nearest to it.

python train.py flow.loss_function=examples/coupling.py:OptimalTransport flow.source_distribution=uniform \
    model.predicts_posterior=true

Noise and data are no longer independent, so the network must predict the posterior itself. The run's bound noises the
data independently. It still bounds this network's sampler, but is looser than for a network that was trained so.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from jumpflow import flow


@flow.needs("predicts_posterior", "one vocabulary")
class OptimalTransport(flow.Objective):
    def before_split(self, batch: flow.Batch) -> Sequence[np.ndarray]:
        """The source sequence of each data sequence. Together, the pairs have the least Hamming distance."""
        x_1, free = batch.x_1.tokens.numpy(), batch.x_1.free.numpy()
        x_0 = np.stack([batch.path.start(rng, x_1.shape[1]) for rng in batch.rngs])
        distances = ((x_1[:, None] != x_0) & free[:, None]).sum(2)
        return list(x_0[linear_sum_assignment(distances)[1]])

    def forward(self, network: Any, batch: flow.Batch) -> flow.Loss:
        x_1, kappa = batch.x_1.tokens.numpy(), batch.path.schedule.kappa(1 - np.array(batch.levels))
        length = x_1.shape[1]  # a micro-batch has less padding than the whole batch
        is_clean = np.stack([rng.random(length) for rng in batch.rngs]) < kappa[:, None]
        x_t = np.where(is_clean, x_1, np.stack(batch.assigned)[:, :length])
        noised = batch.noised_as(torch.from_numpy(x_t), torch.from_numpy(kappa))
        return flow.Loss(flow.total_loss(network, batch.path, noised, "cross_entropy"), noised.count)
