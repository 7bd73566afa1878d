"""Reinforcement learning on whole samples (ESPO, arXiv 2512.03759), with the bound in place of the likelihood.

A sample's advantage A is its reward less the mean of the others in its group. E is its negative bound, and L its
length. With ρ = exp((E − E_old)/L), its loss is

    −min(ρ·A, clip(ρ, 1 ± ε)·A) + β·(E − E_ref)²/(2L)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from einops import rearrange, reduce
from numpy.random import Generator
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from ..losses import row_losses
from ..requirements import needs
from ..sequences import Noised, Sequences
from .objective import Batch, Loss, Objective


@dataclass(frozen=True)
class Rollouts:
    """A group of samples for each sequence of a batch, one group after the other."""

    rows: Sequences
    responses: Sequence[str]
    rewards: np.ndarray


@needs("masks")
class Reinforcement(Objective):
    """A round is `updates` steps on the same samples. They are drawn by `old`, the averaged network as it then was."""

    inherits = ("flow.block_size", "flow.ar_weight")

    @staticmethod
    def default_keys(stated: Mapping[str, Any]) -> dict[str, Any]:
        """AdamW's rate was tuned at a width of 128. A step of equal rate moves a wider network's outputs further."""
        width = max(128, stated.get("model.hidden_size", 128))
        return {"optim.lr": 7e-4 * 128 / width} if stated.get("optim.optimizer") == "adamw" else {}

    def __init__(
        self,
        reference: nn.Module,
        rollouts: Callable[[nn.Module, Batch, int], Rollouts],
        init_from: str | None,
        ar_weight: float,
        group_size: int = 8,
        updates: int = 4,
        clip: float = 0.2,
        kl_weight: float = 0.013,
    ) -> None:
        """It takes `ar_weight`, so that no autoregressive term on the data's own texts is added."""
        super().__init__()
        if not init_from:
            raise UserError("Reinforcement learning starts from a trained model. Set init_from.")
        for name, value, least in (("group_size", group_size, 2), ("updates", updates, 1)):
            if type(value) is not int or not least <= value <= 2**16:
                raise UserError(f"flow.options.{name} must be a whole number from {least} to {2**16:,}.")
        for name, number in (("clip", clip), ("kl_weight", kl_weight)):
            if type(number) not in (int, float) or not 0 <= number < np.inf:
                raise UserError(f"flow.options.{name} must be a number, from 0 up.")
        self.reference: Any = reference
        self.old: Any = None
        self.rollouts, self.group_size, self.clip, self.kl_weight = rollouts, group_size, clip, kl_weight
        self.steps_a_batch = updates
        self.drawn: dict[tuple[int, ...], Rollouts] = {}  # it is not saved: after a resume, `old` draws the same again

    def before_step(self, step: int, ema: Callable[[], nn.Module]) -> None:
        if (step - 1) % self.steps_a_batch == 0:
            self.old, self.drawn = ema(), {}

    def forward(self, network: Any, batch: Batch) -> Loss:
        if (key := tuple(batch.examples)) not in self.drawn:
            self.drawn[key] = self.rollouts(self.old, batch, self.group_size)
        samples, size = self.drawn[key], self.group_size
        noised = complementary_masks(replace(batch, x_1=samples.rows), [rng for rng in batch.rngs for _ in range(size)])

        def negative_bounds(weights: Any) -> Tensor:
            return -reduce(
                row_losses(weights, batch.path, noised, "cross_entropy"), "(two sequence) -> sequence", "mean", two=2
            )

        with torch.no_grad():
            old, reference = negative_bounds(self.old), negative_bounds(self.reference)
        new = negative_bounds(network.eval())  # with dropout, ρ would not start at 1
        rewards = rearrange(samples.rewards, "(group sample) -> group sample", sample=size)
        advantages = (rewards - rewards.mean(1, keepdims=True)) * size / (size - 1)
        advantage = to_device(torch.from_numpy(advantages.ravel()).to(new.dtype), new.device)
        length = to_device(samples.rows.free.sum(1), new.device)

        ratio = ((new - old) / length).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
        penalty = (new - reference) ** 2 / (2 * length)
        figures: dict[str, Tensor | float] = {"reward": float(rewards.mean()), "distance": penalty.detach().mean()}
        return Loss((self.kl_weight * penalty - gain).sum(), len(new), figures | _variety(samples.responses, size))


def complementary_masks(batch: Batch, rngs: Sequence[Generator]) -> Noised:
    """The sequences twice: with k of each block's n free positions masked, and then with the other n − k.

    k is uniform on 0..n and the weight is (n + 1)/k, so each of the two gives an unbiased estimate of the bound.
    """
    x_1, path = batch.x_1, batch.path
    count, length = x_1.tokens.shape
    starts = range(0, length, path.block_size or length)
    is_masked = np.zeros((2, count, length), bool)
    kappa, weight = np.zeros((2, 2, count, len(starts)))
    for number, (free, rng) in enumerate(zip(x_1.free.numpy(), rngs, strict=True)):
        for block, start in enumerate(starts):
            if n := len(places := start + np.flatnonzero(free[start : start + starts.step])):
                own_time, times = rng.random(), rng.random(n)
                for side, masked in enumerate((times > own_time, times <= own_time)):
                    is_masked[side, number, places[masked]] = True
                    kappa[side, number, block] = rng.beta(n - masked.sum() + 1, max(1, masked.sum()))
                    weight[side, number, block] = (n + 1) / max(1, masked.sum())
    twice = x_1[[*range(count)] * 2]
    x_t = twice.tokens.masked_fill(torch.from_numpy(is_masked).flatten(0, 1), path.vocab_size)
    noised = replace(batch, x_1=twice).noised_as(x_t, torch.from_numpy(kappa.ravel()))
    return replace(noised, weight=torch.from_numpy(weight.ravel()))


def _variety(responses: Sequence[str], group_size: int) -> dict[str, float]:
    """Within a group: the share of responses that are distinct, and the mean edit distance of two, from 0 to 1."""
    groups = [responses[first : first + group_size] for first in range(0, len(responses), group_size)]
    distances = [Levenshtein.normalized_distance(*pair) for group in groups for pair in combinations(group, 2)]
    return {
        "distinct": sum(len(set(group)) for group in groups) / len(responses),
        "diversity": float(np.mean(distances)),
    }
