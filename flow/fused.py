"""The fast way to a loss: a linear head, the loss and their gradients in one pass over each chunk of logits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.products import product

from .denoiser import full_precision
from .scoring import Scoring, values_of
from .terms import Scored, Term


class CannotFuse(Exception):
    """The term has parameters of its own, whose gradients the one pass would lose."""


def other_leaves(value: Tensor, scored: Scored) -> Iterator[Tensor]:
    """The tensors that `value` sends a gradient to, other than through `scored`."""
    given = [each for each in vars(scored).values() if isinstance(each, Tensor)]
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in given)}
    pending: list[Any] = [value.grad_fn]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if leaf is not None and not any(leaf is tensor for tensor in given):
            yield leaf


def _value_leaving_gradient(term: Term, scored: Scored, weights: Tensor) -> Tensor:
    """The weighted sum of the term. `scored.log_u` is overwritten by its gradient with respect to the logits.

    Autograd gives d, the gradient with respect to log u. The step back through the softmax, d − u·Σd, is done in place.
    """
    leaves = {name: getattr(scored, name).detach().requires_grad_() for name in ("log_u_x", "log_u_z", "log_u")}
    watched = replace(scored, **leaves)
    with torch.enable_grad():
        value = (values_of(term, watched) * weights).sum()
    if not value.requires_grad:
        raise UserError("flow.loss_function gives a loss that has no gradient, so it would train nothing.")
    if next(other_leaves(value, watched), None) is not None:
        raise CannotFuse
    d_at_x, d_at_z, d_dense = torch.autograd.grad(value, list(leaves.values()), allow_unused=True)

    vocab_size, zeros = scored.log_u.shape[1], torch.zeros_like(weights)
    d_at_x = zeros if d_at_x is None else d_at_x
    d_at_z = zeros if d_at_z is None else d_at_z.masked_fill(scored.z >= vocab_size, 0)  # a mask has no logit
    d_sparse = torch.stack([d_at_x, d_at_z], dim=1)
    d_sum = d_sparse.sum(1) if d_dense is None else d_sparse.sum(1) + d_dense.sum(1)

    d_logits = scored.log_u.exp_().mul_(-d_sum[:, None])
    d_logits.scatter_add_(1, torch.stack([scored.x, scored.z.clamp_max(vocab_size - 1)], dim=1), d_sparse)
    if d_dense is not None:
        d_logits.add_(d_dense)
    return value.detach()


class HeadAndLoss(torch.autograd.Function):
    """Σ weight·term, from hidden states [n, D] and the head's weights. No chunk of logits is kept, or made twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: Scoring, term: Term) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        d_hidden = torch.empty_like(hidden)
        d_weight = full_precision(torch.zeros_like(weight)) if trains_weight else None
        d_bias = full_precision(torch.zeros_like(bias)) if trains_bias and bias is not None else None
        total = scoring.weights.new_zeros(())

        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        with torch.autocast(device, enabled=False):
            for scored, padded in scoring.in_one_buffer(hidden, weight, bias):
                chunk = scored.chunk
                total += _value_leaving_gradient(term, scored, scoring.weights[chunk])
                d_logits = padded.to(dtype)[:, : len(weight)]
                d_hidden[chunk] = product(d_logits, weight)
                if d_bias is not None:
                    d_bias += scored.log_u.sum(0)
                if d_weight is not None and d_weight.dtype == dtype:
                    d_weight.addmm_(d_logits.T, hidden[chunk])
                elif d_weight is not None:
                    d_weight += d_logits.T @ hidden[chunk]
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # One of them is as large as the head, so they are scaled in place unless a second pass may follow.
        scaled = Tensor.mul if torch._C._autograd._get_current_graph_task_keep_graph() else Tensor.mul_
        gradients = [None if part is None else scaled(part, scale) for part in ctx.saved_tensors]
        return *gradients, None, None
