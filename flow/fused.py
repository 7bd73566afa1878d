"""The fast twin of `Scoring.position_losses`: a linear head, a loss and their gradients, in one pass per chunk."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import full_precision, product

from .network import Chunk

if TYPE_CHECKING:
    from .losses import Scored, Scoring, Term
    from .paths.path import Path

ALIGNMENT = 64  # rows of logits are padded to a multiple of this: with V = 50,257 the product takes a third less time


class CannotFuse(Exception):
    """The term has parameters of its own, whose gradients the one pass would lose."""


def other_leaves(value: Tensor, scored: "Scored") -> Iterator[Tensor]:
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


class Buffered(NamedTuple):
    chunk: Chunk
    hidden: Tensor
    scored: "Scored"
    padded: Tensor
    """The tensor that `scored.log_u` is a view of."""


def in_one_buffer(scoring: "Scoring", hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Buffered]:
    """Score every chunk, without a gradient. Each overwrites the logits of the one before."""
    alignment = 1 if hidden.is_mps else ALIGNMENT  # there, a product into a strided view is reported to go wrong
    buffer = hidden.new_empty(0)
    for chunk, states in scoring.chunks.of(hidden):
        path, outputs = cast("Path", chunk.field.process), chunk.field.outputs
        shape = (len(states), math.ceil(path.vocab_size / alignment) * alignment)
        if len(buffer) < math.prod(shape):
            buffer = hidden.new_empty(math.prod(shape))
        padded = buffer[: math.prod(shape)].view(shape)
        padded[:, path.vocab_size :] = -torch.inf
        product(states, weight[outputs].T, out=padded[:, : path.vocab_size])
        padded = full_precision(padded)
        logits = padded[:, : path.vocab_size]
        if bias is not None:
            logits += bias[outputs]
        path.make_logits_of_u(logits, scoring.targets, chunk.positions)
        torch.log_softmax(padded, -1, out=padded)
        yield Buffered(chunk, states, path.scored_from_log_u(logits, scoring.targets, chunk.positions), padded)


def _value_leaving_gradient(scoring: "Scoring", term: "Term", scored: "Scored") -> Tensor:
    """The weighted sum of the term. `scored.log_u` is overwritten by its gradient with respect to the logits.

    Autograd gives d, the gradient with respect to log u. The step back through the softmax, d − u·Σd, is done in place.
    """
    leaves = {name: getattr(scored, name).detach().requires_grad_() for name in ("log_u_x", "log_u_z", "log_u")}
    watched, weights = replace(scored, **leaves), scoring.targets.weights[scored.chunk]
    with torch.enable_grad():
        value = (scoring.values(term, watched) * weights).sum()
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
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: "Scoring", term: "Term"
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        d_hidden = torch.empty_like(hidden)
        d_weight = full_precision(torch.zeros_like(weight)) if trains_weight else None
        d_bias = full_precision(torch.zeros_like(bias)) if trains_bias and bias is not None else None
        total = scoring.targets.weights.new_zeros(())

        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        with torch.autocast(device, enabled=False):
            for (index, field), states, scored, padded in in_one_buffer(scoring, hidden, weight, bias):
                total += _value_leaving_gradient(scoring, term, scored)
                d_logits, outputs = padded.to(dtype)[:, : field.process.vocab_size], field.outputs
                d_hidden[index] = product(d_logits, weight[outputs]).to(d_hidden.dtype)
                if d_bias is not None:
                    d_bias[outputs].add_(scored.log_u.sum(0))
                if d_weight is not None and d_weight.dtype == dtype:
                    d_weight[outputs].addmm_(d_logits.T, states)
                elif d_weight is not None:
                    d_weight[outputs].add_(d_logits.T @ states)
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # One of them is as large as the head, so they are scaled in place unless a second pass may follow.
        scaled = Tensor.mul if torch._C._autograd._get_current_graph_task_keep_graph() else Tensor.mul_
        gradients = [None if part is None else scaled(part, scale) for part in ctx.saved_tensors]
        return *gradients, None, None
