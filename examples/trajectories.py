"""Training on the sampler's own trajectories (progressive unmasking, PUMA), in place of random masks.

python train.py flow.loss_function=examples/trajectories.py:OnTrajectories work_dir=runs/trajectories
python sample.py work_dir=runs/trajectories sampler=confidence

A sequence is kept for several passes. After each, its true tokens are revealed where the model was most confident, as
`sampler=confidence` would reveal its draws. A network that takes a state has it carried along.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jumpflow import flow


@flow.needs("masks")
class OnTrajectories(flow.Objective):
    def __init__(self, stages: int = 4) -> None:
        super().__init__()
        self.stages = stages

    def forward(self, network: Any, batch: flow.Batch) -> flow.Loss:
        x_1, free, mask = batch.x_1.tokens, batch.x_1.free, batch.path.vocab_size
        is_masked, offsets = free, torch.tensor(batch.levels)
        total, count, state = torch.zeros(()), 0, None
        for stage in range(self.stages):
            kappa = 1 - is_masked.sum(1) / free.sum(1).clamp_min(1)
            noised = batch.noised_as(x_1.masked_fill(is_masked, mask), kappa).with_inputs(state=state)
            outputs = flow.named_outputs(network, batch.path, noised, "logits")
            logits, state = outputs["logits"], outputs["state"].detach() if "state" in outputs else None
            total = total + F.cross_entropy(logits[is_masked], x_1[is_masked].to(logits.device), reduction="sum")
            count += noised.count
            # The stages are evenly spaced, from an offset that differs between sequences, so every κ is trained.
            to_keep = (free.sum(1) * (1 - (stage + offsets) / max(1, self.stages - 1))).ceil()
            is_masked = least_confident(logits.detach().softmax(-1).amax(-1).cpu(), is_masked, to_keep)
        return flow.Loss(total, count)


def least_confident(confidence: Tensor, is_masked: Tensor, count: Tensor) -> Tensor:
    """The `count`, [B], masked positions of each sequence that have the least confidence. The others are [B, L]."""
    rank = confidence.masked_fill(~is_masked, torch.inf).argsort(dim=1, stable=True).argsort(dim=1)
    return is_masked & (rank < count[:, None])
