"""From a network's hidden states to the posterior, p(x | x_t) ∝ u(x)·p_t(z | x)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system import products

from .denoiser import DRAW_BYTES, Denoiser, chunks, full_precision, head_logits, hidden_states, linear_head, to_device
from .paths.path import Path
from .plain import as_denoiser
from .rows import Noised, Sequences

Guide = tuple[Tensor, float]  # the hidden states under the null condition, and the weight w
CERTAIN = 1e9  # a logit that leaves no probability to the others


def posterior_logits(
    denoiser: Denoiser, path: Path, hidden: Tensor, z: Tensor, kappa: Tensor, guide: Guide | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Logits of p(x | x_t), a chunk at a time. `hidden` is [n, D]. The positions' `z` and `kappa` are [n], on the CPU.

    With a `guide` they are w·log p_cond + (1 − w)·log p_null. The two weights sum to 1, so under a linear head, mixing
    the hidden states gives exactly that, and the head runs only once.
    """
    width = path.output_size or path.vocab_size
    linear = linear_head(denoiser, width)
    if linear and guide:
        null, weight = guide
        hidden, guide = null.lerp(hidden, weight), None

    def logits_of(states: Tensor) -> Tensor:
        if linear is None:
            return head_logits(denoiser, states, width)
        logits = full_precision(products.linear(states.to(linear.weight.dtype), linear.weight))
        return logits if linear.bias is None else logits.add_(linear.bias)

    for chunk in chunks(len(z), width, hidden.device, DRAW_BYTES):
        logits = logits_of(hidden[chunk])
        if guide:
            null, weight = guide
            logits = logits_of(null[chunk]).lerp(logits, weight)
        if not denoiser.predicts_posterior:
            path.add_log_likelihood(logits, z[chunk], kappa[chunk], (1 - kappa[chunk]).clamp_min(1e-30), +1)
        yield chunk, logits


@dataclass(frozen=True)
class Posteriors:
    """Those of n positions, before the head has run. The fields are the arguments of `posterior_logits`."""

    denoiser: Denoiser
    path: Path
    hidden: Tensor
    z: Tensor
    kappa: Tensor
    guide: Guide | None

    def __getitem__(self, positions: np.ndarray) -> "Posteriors":
        index = torch.from_numpy(positions)
        on_device = to_device(index, self.hidden.device)
        guide = self.guide and (self.guide[0][on_device], self.guide[1])
        return replace(self, hidden=self.hidden[on_device], z=self.z[index], kappa=self.kappa[index], guide=guide)

    def in_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        is_revealed = _is_revealed(self.path, self.z)
        for chunk, logits in posterior_logits(self.denoiser, self.path, self.hidden, self.z, self.kappa, self.guide):
            if is_revealed[chunk].any():  # the other logits stay finite, in case the revealed token is banned
                positions = torch.from_numpy(np.flatnonzero(is_revealed[chunk]))
                logits[positions, self.z[chunk][positions]] += CERTAIN
            yield chunk, logits

    def whole(self, tokens: Tensor | None = None) -> Tensor:
        """The logits of all tokens, or of these, on the CPU. A linear head computes no others, if they are many."""
        size = self.path.vocab_size
        columns = to_device(torch.arange(size) if tokens is None else tokens, self.hidden.device)
        linear = linear_head(self.denoiser, size)
        is_the_heads = (self.path.masks or self.denoiser.predicts_posterior) and not _is_revealed(
            self.path, self.z
        ).any()
        if linear and 2 * len(columns) < size and is_the_heads:
            hidden = self.guide[0].lerp(self.hidden, self.guide[1]) if self.guide else self.hidden
            logits = full_precision(products.linear(hidden.to(linear.weight.dtype), linear.weight[columns]))
            return (logits if linear.bias is None else logits + linear.bias[columns]).cpu()
        parts = [(logits if tokens is None else logits[:, columns]).cpu() for _, logits in self.in_chunks()]
        return torch.cat(parts) if parts else torch.zeros(0, len(columns))


def _is_revealed(path: Path, z: Tensor) -> np.ndarray:
    """Where a token is surely clean, and so is its own posterior."""
    return ~path.uncertain(z.numpy()) & (z.numpy() < path.vocab_size)


def _require_posterior(path: Path) -> None:
    if path.output_size:
        raise UserError("This path has no posterior over tokens: its network gives something else, such as edits.")


def position_logits(denoiser: Denoiser, path: Path, noised: Noised) -> Tensor:
    """Logits of p(x | x_t) at all n scored positions at once, [n, V], with their gradient.

    It is for a loss that compares passes of the network. `total_loss` takes far less memory.
    """
    _require_posterior(path)
    denoiser = as_denoiser(denoiser, path)
    logits = head_logits(denoiser, hidden_states(denoiser, noised), path.vocab_size)
    if not denoiser.predicts_posterior:
        z, block = noised.x_t.tokens.flatten()[noised.at], noised.block
        path.add_log_likelihood(logits, z, noised.kappa[block], noised.rest[block], +1)
    return logits


@torch.no_grad()
def log_posterior(denoiser: Denoiser, path: Path, x_t: Sequences, t: Tensor) -> Tensor:
    """log p(x | x_t) at every position, [B, L, V]. It is for inspection: nothing else builds a tensor this large.

    `t` is [B]. With blocks, each takes the blocks before it in `x_t` as clean.
    """
    _require_posterior(path)
    denoiser = as_denoiser(denoiser, path)
    z = x_t.tokens.flatten()
    rows, length = x_t.tokens.shape
    t = t.double().repeat_interleave(math.ceil(length / (path.block_size or length)))
    kappa = torch.from_numpy(path.schedule.kappa(t.numpy()))
    everywhere = Noised(
        x_1=x_t.tokens,
        x_t=x_t,
        t=t,
        kappa=kappa,
        rest=1 - kappa,
        weight=torch.ones_like(t),
        at=torch.arange(len(z)),
        count=len(z),
        block_size=path.block_size,
    )
    parts = posterior_logits(denoiser, path, hidden_states(denoiser, everywhere), z, kappa[everywhere.block])
    result = torch.cat([logits.log_softmax(-1) for _, logits in parts])

    certain = torch.from_numpy(np.flatnonzero(_is_revealed(path, z)))
    result[certain] = -torch.inf
    result[certain, z[certain]] = 0
    return rearrange(result, "(b l) v -> b l v", b=rows)
