"""Losses of a noised batch, with the output layer run in chunks and only at the scored positions."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .denoiser import Denoiser, hidden_states, linear_head, to_device
from .fused import CannotFuse, HeadAndLoss
from .paths.mixture import Source
from .paths.path import Path
from .plain import as_denoiser
from .rows import Noised
from .scoring import Scoring, values_of
from .terms import TERMS, Scored, Term


def total_loss(denoiser: Denoiser, source: Path | Source, noised: Noised, loss: str | Term) -> Tensor:
    """Σ weight·loss over the scored positions. Divide it by `noised.count` for nats a token.

    `source` is the path, or the source of a mixture. `loss` is `cross_entropy`, or `generalized_kl` or `elbo` for a
    batch that was noised with `for_bound`, or a function from `Scored` to a loss for each position.
    """
    scoring, hidden = _encode(denoiser, source, noised)
    term = _term(loss)
    head = linear_head(scoring.denoiser, scoring.path.vocab_size)
    if head and torch.is_grad_enabled():
        with suppress(CannotFuse):
            return HeadAndLoss.apply(hidden, head.weight, head.bias, scoring, term)
    return _position_losses(scoring, hidden, term).sum()


def row_losses(denoiser: Denoiser, path: Path, noised: Noised, loss: str | Term) -> Tensor:
    """Each row's share of `total_loss`, [B], with its gradient. With `elbo`, that is an estimate of the row's bound."""
    scoring, hidden = _encode(denoiser, path, noised)
    losses = _position_losses(scoring, hidden, _term(loss))
    rows, length = noised.x_1.shape
    return losses.new_zeros(rows).index_add(0, to_device(noised.at // length, losses.device), losses)


@torch.no_grad()
def block_losses(denoiser: Denoiser, source: Path | Source, noised: Noised, losses: Sequence[str | Term]) -> Tensor:
    """Each block's weighted sum of each loss, from one pass: [len(losses), B·blocks], in float64, on the CPU."""
    scoring, hidden = _encode(denoiser, source, noised)
    all_scored: Iterable[Scored]
    if head := linear_head(scoring.denoiser, scoring.path.vocab_size):
        buffered = scoring.in_one_buffer(hidden.to(head.weight.dtype), head.weight, head.bias)
        all_scored = (scored for scored, _ in buffered)
    else:
        all_scored = (scoring.through_head(hidden[chunk], chunk) for chunk in scoring.chunks)

    sums = torch.zeros(len(losses), len(noised.t), dtype=torch.float64)
    block = noised.block
    for scored in all_scored:
        values = torch.stack([values_of(_term(loss), scored) for loss in losses])
        sums.index_add_(1, block[scored.chunk], values.cpu().double())
    return sums * noised.weight


def _term(loss: str | Term) -> Term:
    if callable(loss):
        return loss
    if loss not in TERMS:
        raise ValueError(f"the loss must be one of {', '.join(TERMS)}, not {loss!r}")
    return TERMS[loss]


def _encode(network: Denoiser, source: Path | Source, noised: Noised) -> tuple[Scoring, Tensor]:
    path = source if isinstance(source, Path) else source.mixture()
    denoiser = as_denoiser(network, path)
    hidden = hidden_states(denoiser, noised)
    return Scoring(denoiser, path, noised, hidden), hidden


def _position_losses(scoring: Scoring, hidden: Tensor, term: Term) -> Tensor:
    """weight·term at each position, [n], by plain autograd. Several chunks are made again in the backward pass."""

    def losses(states: Tensor, chunk: slice) -> Tensor:
        return values_of(term, scoring.through_head(states, chunk)) * scoring.weights[chunk]

    if len(scoring.chunks) <= 1:
        return losses(hidden, slice(0, len(hidden)))
    pieces = hidden.split(scoring.chunks[0].stop)
    parts = zip(pieces, scoring.chunks, strict=True)
    return torch.cat([checkpoint(losses, states, chunk, use_reentrant=False) for states, chunk in parts])
