"""Losses of a noised batch, with the output layer run in chunks and only at the scored positions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .denoiser import Denoiser, chunks, copy_bonus, full_precision, hidden_states, moved
from .rows import Noised
from .sources import MaskSource, Source, TokenSource
from .terms import TERMS, Scored, Term, masked

ALIGNMENT = 64  # rows of logits are padded to a multiple of this: with V = 50,257 the product takes a third less time


def total_loss(denoiser: Denoiser, source: Source, noised: Noised, loss: str | Term) -> Tensor:
    """The weighted sum of `loss` over the scored positions. Divide it by `noised.count` for nats a token.

    `loss` is `cross_entropy`, or `generalized_kl` or `elbo` for a batch that was noised with `for_bound`,
    or a term of your own.
    """
    hidden = hidden_states(denoiser, noised)
    return _HeadAndLoss.apply(hidden, denoiser.head.weight, denoiser.head.bias, denoiser, source, noised, loss)


@torch.no_grad()
def block_losses(denoiser: Denoiser, source: Source, noised: Noised, losses: Sequence[str]) -> Tensor:
    """Each block's weighted sum of each loss, from one pass: [len(losses), B·blocks], in float64, on the CPU."""
    head = denoiser.head
    hidden = hidden_states(denoiser, noised).to(head.weight.dtype)
    sums = torch.zeros(len(losses), len(noised.t), dtype=torch.float64)
    block = noised.block
    for scored, _ in _scored_chunks(hidden, head.weight, head.bias, denoiser, source, noised):
        with torch.autocast(hidden.device.type, enabled=False):
            values = torch.stack([_term(source, loss)(scored) for loss in losses])
        sums.index_add_(1, block[scored.chunk], values.cpu().double())
    return sums * noised.weight


def _term(source: Source, loss: str | Term) -> Term:
    if callable(loss):
        return loss
    if loss not in TERMS:
        raise ValueError(f"the loss must be one of {', '.join(TERMS)}, not {loss!r}")
    return masked if isinstance(source, MaskSource) else TERMS[loss]


def _scored_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, denoiser: Denoiser, source: Source, noised: Noised
) -> Iterator[tuple[Scored, Tensor]]:
    """Each chunk, with the padded tensor that its `log_u` is a view of. The next chunk overwrites it."""
    dtype, device = torch.promote_types(weight.dtype, torch.float32), weight.device

    def placed(part: Tensor) -> Tensor:
        return moved(part.to(dtype) if part.is_floating_point() else part, device)

    x, kappa, rest = noised.x_1.flatten()[noised.at], noised.kappa[noised.block], noised.rest[noised.block]
    z, log_p0, bonus = x, torch.empty(0), None  # the mask has no logit, and its term reads neither z nor p0
    if isinstance(source, TokenSource):
        z, log_p0 = noised.x_t.tokens.flatten()[noised.at], source.log_probs
        bonus = placed(copy_bonus(source, z, kappa, rest)) if denoiser.predicts_posterior else None
    x, z, kappa, rest, log_p0 = map(placed, (x, z, kappa, rest, log_p0))

    parts, size = list(chunks(len(hidden), denoiser.head)), len(weight)
    buffer = hidden.new_empty(len(hidden[parts[0]]) if parts else 0, -(-size // ALIGNMENT) * ALIGNMENT)
    for chunk in parts:
        padded = buffer[: len(x[chunk])]
        padded[:, size:] = -torch.inf
        torch.mm(hidden[chunk], weight.T, out=padded[:, :size])
        padded = full_precision(padded)
        log_u = padded[:, :size]
        if bias is not None:
            log_u += bias
        if bonus is not None:
            log_u.scatter_add_(1, z[chunk, None], -bonus[chunk, None])
        torch.log_softmax(padded, -1, out=padded)
        at_x, at_z = (log_u.gather(1, y[chunk, None])[:, 0] for y in (x, z))
        yield Scored(chunk, x[chunk], z[chunk], kappa[chunk], rest[chunk], log_p0, log_u, at_x, at_z), padded


def _value_leaving_gradient(term: Term, s: Scored, weights: Tensor) -> Tensor:
    """The weighted sum of the term. `s.log_u` is overwritten by its gradient with respect to the logits.

    Autograd differentiates the term; the step back through the softmax is done in place.
    """
    leaves = {name: getattr(s, name).detach().requires_grad_() for name in ("log_u_x", "log_u_z", "log_u")}
    with torch.enable_grad():
        value = (term(replace(s, **leaves)) * weights).sum()
    at_x, at_z, dense = torch.autograd.grad(value, [*leaves.values()], allow_unused=True)
    sparse = torch.stack([torch.zeros_like(weights) if part is None else part for part in (at_x, at_z)], dim=1)
    total = sparse.sum(1) if dense is None else sparse.sum(1) + dense.sum(1)
    s.log_u.exp_().mul_(-total[:, None]).scatter_add_(1, torch.stack([s.x, s.z], dim=1), sparse)
    if dense is not None:
        s.log_u.add_(dense)
    return value.detach()


class _HeadAndLoss(torch.autograd.Function):
    """The output layer, the loss and their gradients in one pass. No chunk of logits is kept, or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        denoiser: Denoiser,
        source: Source,
        noised: Noised,
        loss: str | Term,
    ) -> Tensor:
        term, device = _term(source, loss), hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        d_hidden, d_weight = torch.empty_like(hidden), full_precision(torch.zeros_like(weight))
        d_bias = None if bias is None else d_weight.new_zeros(len(bias))
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        weights = moved(noised.weight[noised.block].to(d_weight.dtype), hidden.device)
        total = d_weight.new_zeros(())
        with torch.autocast(device, enabled=False):
            for scored, padded in _scored_chunks(hidden, weight, bias, denoiser, source, noised):
                chunk = scored.chunk
                total += _value_leaving_gradient(term, scored, weights[chunk])
                if d_bias is not None:
                    d_bias += scored.log_u.sum(0)
                d_logits = padded.to(dtype)[:, : len(weight)]
                d_hidden[chunk] = d_logits @ weight
                if dtype == d_weight.dtype:
                    d_weight.addmm_(d_logits.T, hidden[chunk])
                else:
                    d_weight += d_logits.T @ hidden[chunk]
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part.mul_(scale) for part in ctx.saved_tensors), None, None, None, None
