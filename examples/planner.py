"""A planner on a trained run: a second head finds the wrong tokens, and they are drawn again (DDPD, arXiv 2410.06264).

python train.py init_from=runs/quickstart model.architecture=examples/planner.py:WithPlanner work_dir=runs/planner \
    flow.loss_function=examples/planner.py:Planning
python sample.py work_dir=runs/planner trust_code=true sampler=examples/planner.py:planned

The denoiser is frozen, so its bound stays as it was. That bound does not hold for `planned`.
"""

from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from jumpflow import flow
from jumpflow.model import Shape, Transformer


class WithPlanner(Transformer):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.requires_grad_(False)  # all that comes from init_from
        size = shape.hidden_size
        planner = nn.Sequential(nn.Linear(size, 4 * size), nn.ReLU(), nn.Linear(4 * size, 1), nn.Flatten(0))
        self.heads = nn.ModuleDict({"wrong": planner})


@flow.needs("masks", "one vocabulary")
class Planning(flow.Objective):
    """The denoiser fills a `share` of the masks at once, as a sampler does. Which tokens are then not the data's?"""

    def __init__(self, share: float = 0.25) -> None:
        super().__init__()
        self.share = share

    def forward(self, network: Any, batch: flow.Batch) -> flow.Loss:
        noised, x_1, mask = batch.noise(), batch.x_1.tokens, batch.path.vocab_size
        with torch.no_grad():
            cumulative = flow.position_logits(network, batch.path, noised).softmax(-1).cumsum(-1).cpu()
        uniform = torch.from_numpy(np.stack([rng.random((x_1.shape[1], 2)) for rng in batch.rngs]))
        which, whether = uniform.flatten(0, 1)[noised.at].T
        drawn = (cumulative < which[:, None]).sum(1).clamp_max(mask - 1)
        x_t = noised.x_t.tokens.flatten().index_put([noised.at], drawn.where(whether < self.share, mask)).view_as(x_1)

        filled, is_shown = batch.noised_as(x_t, noised.kappa), batch.x_1.free & (x_t != mask)
        logits = flow.named_outputs(network, batch.path, filled, "wrong")["wrong"][is_shown].float()
        total = F.binary_cross_entropy_with_logits(logits, (x_t != x_1)[is_shown].to(logits), reduction="sum")
        return flow.Loss(total, int(is_shown.sum()))


@flow.needs("masks")
def planned(chain: flow.Chain, kappas: Sequence[float], strength: float = 0.5) -> Generator[flow.Ask, flow.Draws, None]:
    """The flow, in which each step also masks a token again, with `strength` times the probability that it is wrong."""
    free, mask = chain.free, chain.path.vocab_size
    for kappa_t, kappa_s in pairwise(kappas):
        draws = yield flow.Ask(free, chain.revealed_share(), want=["wrong"])
        is_masked, uniform = chain.tokens[free] == mask, chain.rng.random(len(free))
        shows = is_masked & (uniform < (kappa_s - kappa_t) / (1 - kappa_t))
        chain.tokens[free[shows]] = draws.tokens[shows]
        if kappa_s < 1:
            chain.tokens[free[~is_masked & (uniform < strength / (1 + np.exp(-draws.outputs["wrong"])))]] = mask
