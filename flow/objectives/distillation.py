"""Distillation through time (SDTT, arXiv 2410.21035): a student learns to do in one step what a teacher does in two."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from ..adapters import as_network
from ..draw import Shaping, inverted
from ..losses import Scored, Term, total_loss
from ..network import DRAW_BYTES, head_outputs, hidden_states, slices, training_view
from ..paths.path import Path
from ..requirements import needs
from ..sequences import Noised
from .objective import Batch, Loss, Objective


@needs("masks", "one vocabulary")
class Distillation(Objective):
    """The rounds share the steps evenly. Each makes the student's EMA the teacher, at twice the step size."""

    # A teacher has to sample as it was trained to, and cannot teach a condition or a label that it has never seen.
    inherits = ("flow.block_size", "flow.ar_weight", "data.conditions")

    def __init__(
        self,
        reference: nn.Module,
        distillation_rounds: int,
        sampling_steps: int | None,
        block_size: int | None,
        length: int,
        n_iters: int,
        init_from: str | None,
        patience: int | None,
    ) -> None:
        super().__init__()
        tokens_drawn = block_size or length
        if not init_from:
            raise UserError("Distillation needs a teacher. Set init_from to a trained run.")
        if not sampling_steps or sampling_steps >= tokens_drawn:
            raise UserError(
                f"Set flow.sampling_steps to the student's steps, fewer than the {tokens_drawn} token(s) they draw."
            )
        if not 0 < distillation_rounds <= n_iters:
            raise UserError("Distillation needs flow.distillation_rounds from 1 to optim.n_iters.")
        if patience:
            raise UserError("A student gives up some likelihood, so training.patience would stop it. Leave that out.")
        self.teacher: Any = reference
        self.rounds, self.final_steps, self.n_iters = distillation_rounds, sampling_steps, n_iters

    def round(self, step: int) -> int:
        """The round that a step belongs to. Rounds are counted from 0, and steps from 1."""
        return (step - 1) * self.rounds // self.n_iters

    def before_step(self, step: int, ema: Callable[[], nn.Module]) -> None:
        if step > 1 and self.round(step) != self.round(step - 1):
            self.teacher.load_state_dict(ema().state_dict())

    def forward(self, network: Any, batch: Batch) -> Loss:
        noised = batch.noise()
        teacher_steps = self.final_steps * 2 ** (self.rounds - self.round(batch.step))
        term = distillation_term(self.teacher, batch.path, noised, teacher_steps, batch.rngs)
        return Loss(total_loss(network, batch.path, noised, term), noised.count)


@torch.no_grad()
def distillation_term(teacher: Any, path: Path, noised: Noised, steps: int, rngs: Sequence[Generator]) -> Term:
    """KL(student ‖ target) at the masked positions, as a loss for `total_loss`.

    The teacher takes two steps of the `flow` sampler, each 1/`steps` long. A position's target is the teacher's
    posterior at the step that revealed it, or else at the second. Targets are kept as hidden states, not as logits.
    """
    if not path.masks:
        raise ValueError("distillation needs the mask source")
    teacher, all_tokens = as_network(teacher, path), slice(0, path.vocab_size)
    mask_counts = (noised.at // noised.x_1.shape[1]).bincount(minlength=len(rngs)).tolist()
    uniforms = np.hstack([1 - rng.random((2, count)) for rng, count in zip(rngs, mask_counts, strict=True)])
    for_jumps, for_tokens = torch.from_numpy(uniforms)

    # The first step, from t to s.
    s = (noised.t + 1 / steps).clamp_max(1)
    kappa_s = torch.from_numpy(path.schedule.kappa(s.numpy()))
    is_revealed = for_jumps <= ((kappa_s - noised.kappa) / noised.rest)[noised.block]
    revealed, waiting = is_revealed.nonzero()[:, 0], (~is_revealed).nonzero()[:, 0]
    targets = hidden_states(teacher, training_view(teacher, path, noised))
    tokens = to_device(noised.x_t.tokens.flatten().clone(), targets.device)
    for chunk in slices(len(revealed), path.vocab_size, targets.device, DRAW_BYTES):
        positions = revealed[chunk]
        logits = head_outputs(teacher, path, targets[to_device(positions, targets.device)], all_tokens)
        drawn = inverted(Shaping().probabilities(logits), for_tokens[positions])[:, 0]
        tokens[to_device(noised.at[positions], tokens.device)] = drawn.to(tokens.device)

    # The second step gives the targets of the positions that still wait.
    x_s = replace(noised.x_t, tokens=tokens.view_as(noised.x_1))
    later = replace(noised, x_t=x_s, t=s, kappa=kappa_s, rest=1 - kappa_s, at=noised.at[waiting])
    targets[to_device(waiting, targets.device)] = hidden_states(teacher, training_view(teacher, path, later))

    def divergence(scored: Scored) -> Tensor:
        with torch.no_grad():
            log_target = head_outputs(teacher, path, targets[scored.chunk], all_tokens).log_softmax(-1)
        return (scored.log_u.exp() * (scored.log_u - log_target)).sum(-1)

    return divergence
