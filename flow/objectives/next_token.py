"""The autoregressive term, which `flow.ar_weight` adds to any objective on blocks. It takes no pass of its own."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jumpflow.errors import UserError

from ..causal import scored_as_masks
from ..losses import cross_entropy
from ..network import BlockDenoiser, hidden_states
from ..view import View
from .objective import Batch, Loss, Objective


class WithNextTokens(Objective):
    """The loss of `inner`, plus `weight` times the mean cross-entropy of each free token given those before it."""

    def __init__(self, inner: Objective, weight: float) -> None:
        super().__init__()
        self.inner, self.weight = inner, weight

    def forward(self, network: Any, batch: Batch) -> Loss:
        x_1 = batch.x_1
        predicted = x_1.free.index_fill(1, torch.tensor(0), False)
        at = predicted.flatten().nonzero()[:, 0]
        sharing = _SharingItsPass(network, x_1.tokens.shape, at - 1)
        loss = self.inner(sharing, batch)
        if sharing.clean_outputs is None:
            raise UserError("flow.ar_weight trains the clean half of the objective's pass, and this one makes none.")

        # A sequence weighs as much here as in the objective's count, so that no split of the batch changes the sum.
        weights = _counts_by_sequence(loss.count, x_1.free.sum(1), sharing.scored) / predicted.sum(1).clamp_min(1)
        total = scored_as_masks(network, batch.path, x_1, at, sharing.clean_outputs, weights).total(cross_entropy)
        figures = {**loss.figures, "autoregressive": total.detach() / max(1, loss.count)}
        return replace(loss, total=loss.total + self.weight * total, figures=figures)


class _SharingItsPass(BlockDenoiser):
    """The network, but that its first pass with a gradient also keeps the outputs at the clean tokens `at`."""

    def __init__(self, network: Any, shape: torch.Size, at: Tensor) -> None:
        self.network, self.shape, self.at = network, shape, at
        self.causal, self.shifts, self.predicts_posterior = network.causal, network.shifts, network.predicts_posterior
        self.condition_names = network.condition_names
        self.clean_outputs: Tensor | None = None
        self.scored = torch.empty(0)  # the sequence of each position that the objective scored in that pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def __call__(self, *arguments: Any) -> Any:
        return self.network(*arguments)

    def device_of_weights(self) -> torch.device:
        """The CPU, so that a view comes here where reading it waits for no device."""
        return torch.device("cpu")

    def run(self, view: View) -> Tensor:
        if self.clean_outputs is not None or not (view.spans and torch.is_grad_enabled()):
            return hidden_states(self.network, view)
        count, length = self.shape
        if view.tokens.shape != (count, 2 * length):
            raise UserError("With flow.ar_weight, the objective's first pass must be on the batch's own sequences.")
        in_clean_half = (self.at + self.at // length * length).to(view.at.device)
        hidden = hidden_states(self.network, replace(view, at=torch.cat([view.at, in_clean_half])))
        self.clean_outputs, self.scored = hidden[len(view.at) :], view.at // (2 * length)
        return hidden[: len(view.at)]


def _counts_by_sequence(count: float, free: Tensor, scored: Tensor) -> Tensor:
    """An objective counts free positions, scored ones or sequences.

    Any other count is shared evenly, as the last is.
    """
    if count == int(free.sum()):
        return free
    if count == len(scored):
        return scored.cpu().bincount(minlength=len(free))
    return torch.full(free.shape, count / len(free))
