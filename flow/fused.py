"""The fast twin of `Scoring.position_losses`: a linear head, a loss and their gradients, in one pass per chunk."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.compiling import compiled, is_worth_compiling
from jumpflow.system.kernels import full_precision, product, product_type

from .network import Chunk, check_shape

if TYPE_CHECKING:
    from .losses import Scored, Scoring, Targets, Term
    from .paths.path import Path

ALIGNMENT = 64  # rows of logits are padded to a multiple of this: with V = 50,257 the product takes a third less time


class CannotFuse(Exception):
    """The term has parameters of its own, whose gradients the one pass would lose."""


def checked_values(term: "Term", scored: "Scored") -> Tensor:
    """The term at each position of a chunk, in full precision."""
    with torch.autocast(scored.x.device.type, enabled=False):
        return check_shape(term(scored), "flow.loss_function must give a loss for each position,", {"n": len(scored.x)})


def other_leaves(value: Tensor, inputs: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that `value` sends a gradient to, other than through the `inputs`."""
    given = [each for each in inputs if isinstance(each, Tensor)]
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
    """A chunk's logits of u, [n, V], in a wider tensor that has −∞ beyond them."""

    chunk: Chunk
    hidden: Tensor
    padded: Tensor

    @property
    def path(self) -> "Path":
        return cast("Path", self.chunk.field.process)

    def scored(self, targets: "Targets") -> tuple["Scored", Tensor]:
        """Turn the logits into log u, in place if they have full precision. The tensor is log u with its padding."""
        padded = full_precision(self.padded)
        torch.log_softmax(padded, -1, out=padded)
        return self.path.scored_from_log_u(padded[:, : self.path.vocab_size], targets, self.chunk.positions), padded


def in_one_buffer(scoring: "Scoring", hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Buffered]:
    """Every chunk's logits, without a gradient. Each overwrites those of the one before."""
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
        if bias is not None or scoring.targets.predicts_posterior:
            padded = full_precision(padded)
        logits = padded[:, : path.vocab_size]
        if bias is not None:
            logits += bias[outputs]
        path.make_logits_of_u(logits, scoring.targets, chunk.positions)
        yield Buffered(chunk, states, padded)


def _check_gradient(value: Tensor, *inputs: Tensor) -> None:
    if not value.requires_grad:
        raise UserError("flow.loss_function gives a loss that has no gradient, so it would train nothing.")
    if next(other_leaves(value, inputs), None) is not None:
        raise CannotFuse


def _weighted_sum(padded: Tensor, term: "Term", given: "Scored", weights: Tensor) -> Tensor:
    """The plain formula, for the compiler. A token is picked by a sum, since a gather's gradient is not fused."""
    vocab_size = given.path.vocab_size
    ids = torch.arange(padded.shape[1], device=padded.device)
    logits = full_precision(padded)
    log_sum = logits.logsumexp(-1)
    log_u_x, log_u_z = (logits.where(ids == token[:, None], 0).sum(-1) - log_sum for token in (given.x, given.z))
    log_u_z = log_u_z.masked_fill(given.z >= vocab_size, -torch.inf)
    scored = replace(given, log_u=(logits - log_sum[:, None])[:, :vocab_size], log_u_x=log_u_x, log_u_z=log_u_z)
    return (checked_values(term, scored) * weights).sum()


def _by_the_compiler(scoring: "Scoring", term: "Term", logits: Buffered) -> tuple[Tensor, Tensor]:
    """The weighted sum of the term, and its gradient with respect to the logits. No wider copy of them is made."""
    padded, index = logits.padded.detach().requires_grad_(), logits.chunk.positions
    given = logits.path.scored_from_log_u(logits.padded, scoring.targets, index)
    with torch.enable_grad():
        value = compiled(_weighted_sum)(padded, term, given, scoring.targets.weights[index])
    _check_gradient(value, padded)
    return value.detach(), torch.autograd.grad(value, padded)[0]


def _by_hand(scoring: "Scoring", term: "Term", logits: Buffered) -> tuple[Tensor, Tensor]:
    """The loss and its gradient, which is written over log u.

    Autograd gives d, the gradient with respect to log u. The step back through the softmax, d − u·Σd, is done in place.
    """
    scored, padded = logits.scored(scoring.targets)
    leaves = {name: getattr(scored, name).detach().requires_grad_() for name in ("log_u_x", "log_u_z", "log_u")}
    weights = scoring.targets.weights[scored.chunk]
    with torch.enable_grad():
        value = (checked_values(term, replace(scored, **leaves)) * weights).sum()
    _check_gradient(value, *leaves.values())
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
    return value.detach(), padded


class HeadAndLoss(torch.autograd.Function):
    """Σ weight·term, from hidden states [n, D] and the head's weights. No chunk of logits is kept, or made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scoring: "Scoring", term: "Term"
    ) -> Tensor:
        device, dtype = hidden.device.type, product_type(full_precision(hidden))
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        d_hidden = torch.empty_like(hidden)
        d_weight = full_precision(torch.zeros_like(weight)) if trains_weight else None
        d_bias = full_precision(torch.zeros_like(bias)) if trains_bias and bias is not None else None
        total = scoring.targets.weights.new_zeros(())

        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        with torch.autocast(device, enabled=False):
            for logits in in_one_buffer(scoring, hidden, weight, bias):
                differentiated = _by_the_compiler if is_worth_compiling(logits.padded) else _by_hand
                value, padded = differentiated(scoring, term, logits)
                total += value
                (index, field), states, vocab_size = logits.chunk, logits.hidden, logits.path.vocab_size
                d_logits, outputs = padded.to(dtype)[:, :vocab_size], field.outputs
                d_hidden[index] = product(d_logits, weight[outputs]).to(d_hidden.dtype)
                if d_bias is not None:
                    d_bias[outputs].add_(padded[:, :vocab_size].sum(0))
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
