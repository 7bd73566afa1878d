"""An objective with a parameter of its own: it learns how large the loss is at each noise level, and evens that out.

python train.py flow.loss_function=examples/learned_weights.py:LearnedWeights flow.options.bins=8

It logs train/cross_entropy and train/largest_scale beside its loss.
"""

import torch
from torch import nn

from jumpflow import flow


class LearnedWeights(flow.Objective):
    """loss/e^s + s at each position, with one s for each bin of κ. That is least where e^s is the bin's mean loss."""

    def __init__(self, bins: int = 8) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(bins))

    def forward(self, network: flow.Denoiser, batch: flow.Batch) -> flow.Loss:
        noised = batch.noise()
        device, bins = self.log_scale.device, len(self.log_scale)
        row_loss = flow.row_losses(network, batch.path, noised, "cross_entropy")  # [B], summed over scored positions

        rows, length = noised.x_1.shape
        row_count = (noised.at // length).bincount(minlength=rows).to(device)
        row_kappa = noised.kappa.view(rows, -1).mean(1)  # with blocks, each has a κ of its own
        log_scale = self.log_scale[(row_kappa * bins).long().clamp_max(bins - 1).to(device)]

        total = (row_loss / log_scale.exp() + row_count * log_scale).sum()
        figures = {"cross_entropy": row_loss.sum() / noised.count, "largest_scale": self.log_scale.max().exp()}
        return flow.Loss(total, noised.count, figures)
