"""The autoregressive term, which `flow.ar_weight` adds to any objective on blocks. It takes no pass of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jumpflow.errors import UserError

from ..causal import summed_loss
from ..denoiser import Denoiser, to_device
from .objective import Batch, Loss


class _Listening:
    """The network, but that its first pass over the blocks also gives the clean half's states at `clean_at`."""

    def __init__(self, network: Any, shape: torch.Size, clean_at: Tensor) -> None:
        self._network, self._shape, self._clean_at = network, shape, clean_at
        self.clean_states: Tensor | None = None
        self.scored_rows = torch.empty(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, *arguments: Any) -> Any:
        return self._network(*arguments)

    def encode_blocks(
        self, block_size: int, clean: Tensor, tokens: Tensor, t: Tensor, at: Tensor, *more: Any
    ) -> Tensor:
        if self.clean_states is not None or not torch.is_grad_enabled():
            return self._network.encode_blocks(block_size, clean, tokens, t, at, *more)
        if clean.shape != self._shape:
            raise UserError("With flow.ar_weight, the objective's first pass must be on the batch's own rows.")
        clean_at = to_device(self._clean_at, tokens.device)
        hidden = self._network.encode_both(block_size, clean, tokens, t, at, *more, clean_at)
        self.clean_states, self.scored_rows = hidden[len(at) :], at // tokens.shape[1]
        return hidden[: len(at)]


def with_next_tokens(forward: Callable[[Any, Batch], Loss], weight: float, network: Denoiser, batch: Batch) -> Loss:
    """The loss of `forward`, plus `weight` times the mean cross-entropy of each free token given those before it."""
    x_1 = batch.x_1
    predicted = x_1.free.index_fill(1, torch.tensor(0), False)
    at = predicted.flatten().nonzero()[:, 0]
    listening = _Listening(network, x_1.tokens.shape, at - 1)
    loss = forward(listening, batch)
    if listening.clean_states is None:
        raise UserError("flow.ar_weight trains the clean half of the objective's pass, and this one makes none.")

    # A row weighs as much here as it does in the objective's count, so that no split of the batch changes the sum.
    counts = _counts_by_row(loss.count, x_1.free.sum(1), listening.scored_rows)
    total = summed_loss(network, batch.path, x_1, at, listening.clean_states, counts / predicted.sum(1).clamp_min(1))
    figures = {**loss.figures, "autoregressive": total.detach() / max(1, loss.count)}
    return replace(loss, total=loss.total + weight * total, figures=figures)


def _counts_by_row(count: float, free: Tensor, scored_rows: Tensor) -> Tensor:
    """An objective counts free positions, scored ones or rows. Any other count is shared evenly, as that of rows is."""
    if count == int(free.sum()):
        return free
    if count == len(scored_rows):
        return scored_rows.cpu().bincount(minlength=len(free))
    return torch.full(free.shape, count / len(free))
