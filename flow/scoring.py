"""From hidden states to the `Scored` that a loss is given, a chunk of positions at a time."""

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from jumpflow.system.products import product

from .denoiser import Denoiser, check_shape, chunks, full_precision, head_logits, to_device
from .paths.path import Path
from .rows import Noised
from .terms import Scored, Term

ALIGNMENT = 64  # rows of logits are padded to a multiple of this: with V = 50,257 the product takes a third less time


def values_of(term: Term, scored: Scored) -> Tensor:
    """The term at each position, [n], in full precision."""
    with torch.autocast(scored.x.device.type, enabled=False):
        return check_shape(term(scored), "flow.loss_function must give a loss for each position,", {"n": len(scored.x)})


class Scoring:
    """The n scored positions of a noised batch, whose hidden states are `hidden`, [n, D]."""

    def __init__(self, denoiser: Denoiser, path: Path, noised: Noised, hidden: Tensor) -> None:
        self.denoiser, self.path, self.noised = denoiser, path, noised
        self.chunks = list(chunks(len(hidden), path.output_size or path.vocab_size, hidden.device))
        dtype = torch.promote_types(hidden.dtype, torch.float32)

        def placed(part: Tensor) -> Tensor:
            return to_device(part.to(dtype) if part.is_floating_point() else part, hidden.device)

        block = noised.block
        self.noise = (noised.x_t.tokens.flatten()[noised.at], noised.kappa[block], noised.rest[block])  # on the CPU
        self.z, self.kappa, self.rest = map(placed, self.noise)
        self.x = placed(noised.x_1.flatten()[noised.at])
        self.weights = placed(noised.weight[block])
        self.log_p0 = placed(path.log_p0)

    def through_head(self, hidden: Tensor, chunk: slice) -> Scored:
        """One chunk, from its own hidden states. It calls the head, and autograd can follow it."""
        if width := self.path.output_size:
            return cast(Any, self.path).scored(head_logits(self.denoiser, hidden, width), self.noised, chunk)
        logits = head_logits(self.denoiser, hidden, self.path.vocab_size)
        self._posterior_to_u(logits, chunk)
        return self._scored(chunk, logits.log_softmax(-1))

    def in_one_buffer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[Scored, Tensor]]:
        """Every chunk under a linear head, with the padded tensor that its `log_u` is a view of.

        The next chunk overwrites it, and there is no gradient.
        """
        vocab_size = len(weight)
        most_positions = len(hidden[self.chunks[0]]) if self.chunks else 0
        alignment = 1 if hidden.is_mps else ALIGNMENT  # there, a product into a strided view is reported to go wrong
        buffer = hidden.new_empty(most_positions, math.ceil(vocab_size / alignment) * alignment)
        for chunk in self.chunks:
            padded = buffer[: len(self.x[chunk])]
            padded[:, vocab_size:] = -torch.inf
            product(hidden[chunk], weight.T, out=padded[:, :vocab_size])
            padded = full_precision(padded)
            logits = padded[:, :vocab_size]
            if bias is not None:
                logits += bias
            self._posterior_to_u(logits, chunk)
            torch.log_softmax(padded, -1, out=padded)
            yield self._scored(chunk, log_u=logits), padded

    def _posterior_to_u(self, logits: Tensor, chunk: slice) -> None:
        """u(x) ∝ p(x | x_t) / p_t(z | x), for a network whose logits are the posterior's."""
        if self.denoiser.predicts_posterior:
            z, kappa, one_minus_kappa = (part[chunk] for part in self.noise)
            self.path.add_log_likelihood(logits, z, kappa, one_minus_kappa, -1)

    def _scored(self, chunk: slice, log_u: Tensor) -> Scored:
        x, z, vocab_size = self.x[chunk], self.z[chunk], self.path.vocab_size
        log_u_z = log_u.gather(1, z.clamp_max(vocab_size - 1)[:, None])[:, 0]
        return Scored(
            chunk=chunk,
            x=x,
            z=z,
            kappa=self.kappa[chunk],
            rest=self.rest[chunk],
            log_p0=self.log_p0,
            log_u=log_u,
            log_u_x=log_u.gather(1, x[:, None])[:, 0],
            log_u_z=log_u_z.masked_fill(z >= vocab_size, -torch.inf),
            path=self.path,
        )
