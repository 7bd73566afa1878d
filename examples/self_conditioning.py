"""Self-conditioning: each call sees the last hidden states of the call before (loopholing, arXiv 2510.19304).

python train.py model.architecture=examples/self_conditioning.py:Looping work_dir=runs/looping \
    flow.loss_function=examples/self_conditioning.py:SelfConditioning
python sample.py work_dir=runs/looping trust_code=true

Every sampler carries the state from call to call. The run's bound is for `two_passes`, which does not.
"""

from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jumpflow import flow
from jumpflow.model import Shape, Transformer


class Looping(Transformer):
    """Its state is its normalised last hidden states. The gain starts at zero, so it starts as the plain network."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.gain = nn.Parameter(torch.zeros(shape.hidden_size))
        self.heads = nn.ModuleDict({"state": nn.Identity()})

    def with_inputs(self, h: Tensor, state: Tensor | None = None) -> Tensor:
        return h if state is None else h + self.gain * state


@flow.needs("state")
class SelfConditioning(flow.Objective):
    """In this `share` of the steps, the state comes from a first pass without gradient. The others have none."""

    def __init__(self, share: float = 0.9) -> None:
        super().__init__()
        self.share = share

    def forward(self, network: Any, batch: flow.Batch) -> flow.Loss:
        noised = batch.noise()
        if np.random.default_rng(batch.step).random() < self.share:  # all ranks must make equally many passes
            with torch.no_grad():
                noised = noised.with_inputs(**flow.named_outputs(network, batch.path, noised, "state"))
        return flow.Loss(flow.total_loss(network, batch.path, noised, "cross_entropy"), noised.count)


@flow.needs("masks", "state")
def two_passes(chain: flow.Chain, kappas: Sequence[float]) -> Generator[flow.Ask, flow.Draws, None]:
    """The flow, with a state that is made anew in each step. So a step depends on the tokens alone."""
    for kappa_t, kappa_s in pairwise(kappas):
        masked = chain.masked()
        if len(due := masked[chain.rng.random(len(masked)) < (kappa_s - kappa_t) / (1 - kappa_t)]):
            yield flow.Ask(due[:0], kappa_t, inputs={"state": None})
            draws = yield flow.Ask(due, kappa_t)
            chain.tokens[due] = draws.tokens
