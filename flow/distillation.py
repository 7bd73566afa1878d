"""Distillation through time (SDTT, arXiv 2410.21035): a student learns to do in one step what a teacher does in two."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from .denoiser import Denoiser, chunks, full_precision, hidden_states, moved
from .drawing import Shaping, inverted
from .path import MixturePath
from .rows import Noised
from .sources import MaskSource
from .terms import Scored, Term


@torch.no_grad()
def distillation_term(
    teacher: Denoiser, path: MixturePath, noised: Noised, steps: int, rngs: Sequence[Generator]
) -> Term:
    """KL(student ‖ target) at the masked positions, as a loss for `total_loss`.

    The teacher takes two steps of the `flow` sampler, each 1/`steps` long. A position's target is the teacher's
    posterior at the step that revealed it, or else at the second. Targets are kept as hidden states, not as logits.
    """
    if not isinstance(path.source, MaskSource):
        raise ValueError("distillation needs the mask source")
    head, at = teacher.head, noised.at
    counts = (at // noised.x_1.shape[1]).bincount(minlength=len(rngs)).tolist()
    jump, uniform = torch.from_numpy(np.hstack([1 - rng.random((2, n)) for rng, n in zip(rngs, counts, strict=True)]))
    t = (noised.t + 1 / steps).clamp_max(1)
    kappa = torch.from_numpy(path.schedule.kappa(t.numpy()))
    revealed = jump <= ((kappa - noised.kappa) / noised.rest)[noised.block]

    target = hidden_states(teacher, noised).to(head.weight.dtype)
    tokens, first = noised.x_t.tokens.flatten().clone(), revealed.nonzero()[:, 0]
    for chunk in chunks(len(first), head):
        probs = Shaping().probabilities(head(target[moved(first[chunk], target.device)]))
        tokens[at[first[chunk]]] = inverted(probs, uniform[first[chunk]])[:, 0].cpu()
    x_s, second = replace(noised.x_t, tokens=tokens.view_as(noised.x_1)), (~revealed).nonzero()[:, 0]
    later = replace(noised, x_t=x_s, t=t, kappa=kappa, rest=1 - kappa, at=at[second])
    target[moved(second, target.device)] = hidden_states(teacher, later).to(target.dtype)

    def term(s: Scored) -> Tensor:
        with torch.no_grad():
            log_target = full_precision(head(target[s.chunk])).log_softmax(-1)
        return (s.log_u.exp() * (s.log_u - log_target)).sum(-1)

    return term
