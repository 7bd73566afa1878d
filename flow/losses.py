"""The losses, and how they are summed over a noised batch. This is the plain form; `fused.py` has its fast twin."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jumpflow.system.kernels import full_precision, product_type, to_device

from . import fused
from .adapters import as_network
from .network import (
    LOSS_BYTES,
    Chunk,
    Chunks,
    Network,
    head_outputs,
    hidden_states,
    linear_head,
    training_view,
)
from .sequences import Noised

if TYPE_CHECKING:
    from .paths.path import Path
    from .paths.process import Process

MOST_WIDENED = 2**27  # weights of a frozen head


@dataclass(frozen=True)
class Scored:
    """n scored positions. Tensors are [n], unless they say otherwise."""

    chunk: slice | Tensor
    """Which of the batch's scored positions these are."""
    x: Tensor
    """The clean token."""
    z: Tensor
    """The noisy one. The mask is V."""
    kappa: Tensor
    rest: Tensor
    """1 − κ."""
    log_p0: Tensor
    """A mixture's source: [V], or [V + 1] with the mask last."""
    log_u: Tensor
    """[n, V]: the network's distribution of the token, given all other positions."""
    log_u_x: Tensor
    """`log_u` at x. A term that reads nothing of size V has a cheap gradient."""
    log_u_z: Tensor
    """`log_u` at z, which is −∞ for a mask."""
    path: "Path"
    noise: tuple[Tensor, Tensor, Tensor]
    """z, κ and 1 − κ again, on the CPU and unrounded, so that no one need wait for the device to read them."""

    @property
    def log_p_x(self) -> Tensor:
        """log p(x | x_t): the posterior of the clean token, under any path."""
        return self.path.log_p_x(self)

    @property
    def log_p(self) -> Tensor:
        """[n, V]: the whole posterior, p(· | x_t) ∝ u(·)·p_t(z | ·)."""
        logits = self.log_u.clone()
        self.path.add_log_likelihood(logits, *self.noise, +1)
        return logits.log_softmax(-1)

    @property
    def log_odds(self) -> Tensor:
        """log(κ / (1 − κ))."""
        return self.kappa.log() - self.rest.log()

    def c(self, y: Tensor) -> Tensor:
        """log(1 + κ / ((1 − κ)·p0(y))), for a mixture."""
        return self.g(y, 0.0)

    def g(self, y: Tensor, log_u_y: Tensor | float) -> Tensor:
        """log(1 + κ·u(y) / ((1 − κ)·p0(y))), for a mixture."""
        return F.softplus(log_u_y + self.log_odds - self.log_p0[y])


Term = Callable[[Scored], Tensor]


def cross_entropy(s: Scored) -> Tensor:
    """−log p(x | x_t)."""
    return -s.log_p_x


def generalized_kl(s: Scored) -> Tensor:
    """The integrand of the path's generalized-KL bound."""
    return s.path.bounds["flow_bound"](s)


def elbo(s: Scored) -> Tensor:
    """The integrand of the path's ELBO."""
    return s.path.bounds["elbo"](s)


TERMS: dict[str, Term] = {"cross_entropy": cross_entropy, "generalized_kl": generalized_kl, "elbo": elbo}


class Targets:
    """A noised batch at its n scored positions.

    The tensors are [n], beside the `hidden` states and in their precision.
    """

    def __init__(self, noised: Noised, process: "Process", hidden: Tensor, predicts_posterior: bool) -> None:
        self.noised, self.process, self.predicts_posterior = noised, process, predicts_posterior
        self.device, self.dtype = hidden.device, torch.promote_types(hidden.dtype, torch.float32)
        block = noised.block
        self.noise = (noised.x_t.tokens.flatten()[noised.at], noised.kappa[block], noised.rest[block])
        """z, κ and 1 − κ, on the CPU and unrounded."""
        self.z, self.kappa, self.rest = map(self.placed, self.noise)
        self.x, self.weights = self.placed(noised.x_1.flatten()[noised.at]), self.placed(noised.weight[block])

    def placed(self, tensor: Tensor) -> Tensor:
        return to_device(tensor.to(self.dtype) if tensor.is_floating_point() else tensor, self.device)


class Scoring:
    """The n scored positions of a noised batch, once the network has given their `hidden` states, [n, D]."""

    def __init__(self, network: Network, process: "Process", noised: Noised, hidden: Tensor) -> None:
        self.network, self.process, self.hidden = network, process, hidden
        self.targets = Targets(noised, process, hidden, network.predicts_posterior)
        fields = None if noised.x_t.fields is None else noised.x_t.fields.flatten()[noised.at]
        self.chunks = Chunks(process, len(hidden), fields, hidden.device, LOSS_BYTES)

    @classmethod
    def of(cls, module: Any, process: "Process", noised: Noised) -> "Scoring":
        """Run the network on the batch."""
        network = as_network(module, process)
        return cls(network, process, noised, hidden_states(network, training_view(network, process, noised)))

    def position_losses(self, term: Term) -> Tensor:
        """weight·term at each position, [n]. If there are several chunks, the backward pass computes each again."""

        def losses(chunk: Chunk, hidden: Tensor) -> Tensor:
            return fused.checked_values(term, self.scored(chunk, hidden)) * self.targets.weights[chunk.positions]

        if not len(self.hidden):
            return self.hidden.sum(1)
        if len(self.chunks.parts) == 1:
            return losses(*next(self.chunks.of(self.hidden)))
        return self.chunks.joined(
            [checkpoint(losses, *each, use_reentrant=False) for each in self.chunks.of(self.hidden)]
        )

    def scored(self, chunk: Chunk, hidden: Tensor) -> Scored:
        outputs = head_outputs(self.network, self.process, hidden, chunk.field.outputs)
        return chunk.field.process.scored(outputs, self.targets, chunk.positions)

    def total(self, term: Term) -> Tensor:
        """Σ weight·term."""
        if (head := self._head_to_fuse()) and torch.is_grad_enabled():
            with suppress(fused.CannotFuse):
                return fused.HeadAndLoss.apply(self.hidden, head.weight, head.bias, self, term)
        return self.position_losses(term).sum()

    @torch.no_grad()
    def block_sums(self, terms: Sequence[Term]) -> Tensor:
        """Each block's weighted sum of each term: [len(terms), B·blocks], in float64, on the CPU."""
        if head := self._head_to_fuse():
            weight = full_precision(head.weight)
            buffered = fused.in_one_buffer(self, self.hidden.to(weight.dtype), weight, head.bias)
            all_scored = (each.scored(self.targets)[0] for each in buffered)
        else:
            all_scored = (self.scored(*each) for each in self.chunks.of(self.hidden))
        noised = self.targets.noised
        sums, block = torch.zeros(len(terms), len(noised.t), dtype=torch.float64), noised.block
        for scored in all_scored:
            values = torch.stack([fused.checked_values(term, scored) for term in terms])
            sums.index_add_(1, block[scored.chunk], values.cpu().double())
        return sums * noised.weight

    def _head_to_fuse(self) -> torch.nn.Linear | None:
        """The fast twin is for a linear head whose outputs go through a softmax. It converts the whole head at once."""
        gives_logits = all(field.process.gives_logits for field in self.process.fields)
        head = linear_head(self.network, self.process) if gives_logits else None
        would_widen = head is not None and head.weight.itemsize < product_type(full_precision(self.hidden[:0])).itemsize
        return None if head is None or (would_widen and head.weight.numel() > MOST_WIDENED) else head


def total_loss(network: Any, path: "Process", noised: Noised, loss: str | Term) -> Tensor:
    """Σ weight·loss over the scored positions. Divide it by `noised.count` for nats per token.

    `loss` is `cross_entropy`, or `generalized_kl` or `elbo` for a batch that was noised with `for_bound`, or a function
    from `Scored` to a loss for each position.
    """
    return Scoring.of(network, path, noised).total(_term(loss))


def row_losses(network: Any, path: "Process", noised: Noised, loss: str | Term) -> Tensor:
    """Each sequence's share of `total_loss`, [B], with its gradient. With `elbo`, that is an estimate of its bound."""
    losses = Scoring.of(network, path, noised).position_losses(_term(loss))
    count, length = noised.x_1.shape
    return losses.new_zeros(count).index_add(0, to_device(noised.at // length, losses.device), losses)


@torch.no_grad()
def block_losses(network: Any, path: "Process", noised: Noised, losses: Sequence[str | Term]) -> Tensor:
    """`Scoring.block_sums`, from one pass of the network."""
    return Scoring.of(network, path, noised).block_sums([*map(_term, losses)])


def _term(loss: str | Term) -> Term:
    if callable(loss):
        return loss
    if loss not in TERMS:
        raise ValueError(f"the loss must be one of {', '.join(TERMS)}, not {loss!r}")
    return TERMS[loss]
