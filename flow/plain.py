"""A network that has only `forward(x_t, t)`, as a denoiser."""

import inspect
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from .denoiser import Denoiser, check_shape
from .paths.path import Path


def can_take(function: Any, count: int) -> bool:
    """Whether it can be called with so many arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def has_two_halves(network: object) -> bool:
    """A plain network may have a `head` too, and a helper that it calls `encode`."""
    encodes = can_take(getattr(network, "encode", None), 5) or hasattr(network, "encode_blocks")
    return hasattr(network, "head") and (encodes or not isinstance(network, nn.Module))


def as_denoiser(network: Any, path: Path) -> Denoiser:
    return network if has_two_halves(network) else Plain(network, path)


class Plain(nn.Module):
    """Its hidden states are the logits themselves, so they are built at every position: [B, L, V].

    The network cannot be told where padding is, so it never gets any: rows of unequal length go through it apart.
    If it has a `row_length`, shorter rows are filled up to that with noise, which is the same in every call.
    """

    def __init__(self, network: nn.Module, path: Path) -> None:
        super().__init__()
        self.network, self.path = network, path
        self.head = nn.Identity()
        self.predicts_posterior = getattr(network, "predicts_posterior", False)

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        if present is None:
            logits = self._logits(tokens, t)
        else:
            logits = self._logits_by_length(tokens, t, present.sum(1))
        return rearrange(logits, "b l v -> (b l) v").index_select(0, at)

    def _logits_by_length(self, tokens: Tensor, t: Tensor, lengths: Tensor) -> Tensor:
        logits = None
        for length in lengths.unique().tolist():
            rows = lengths == length
            part = self._logits(tokens[rows, :length], t[rows])
            if logits is None:
                logits = part.new_zeros(*tokens.shape, part.shape[2])
            logits[rows, :length] = part
        assert logits is not None
        return logits

    def _logits(self, tokens: Tensor, t: Tensor) -> Tensor:
        rows, length = tokens.shape
        missing = getattr(self.network, "row_length", length) - length
        if missing > 0:
            noise = torch.from_numpy(self.path.start(np.random.default_rng(0), missing))
            tokens = torch.cat([tokens, noise.to(tokens).expand(rows, -1)], dim=1)
        shape: dict[str, int | None] = {
            "B": rows,
            "L": tokens.shape[1],
            "V": self.path.output_size or self.path.vocab_size,
        }
        return check_shape(self.network(tokens, t), "model.architecture: forward must give logits", shape)[:, :length]
