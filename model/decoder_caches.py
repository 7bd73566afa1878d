"""A pretrained decoder on a part of its rows, with the keys and values that it kept of the rest."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .passes import Kept, Pass
from .scopes import picked

if TYPE_CHECKING:
    from .decoder import Decoder


def _first_columns(tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` inputs of every row, for `Pass.stored`."""
    index = torch.arange(len(tokens) * count, device=tokens.device)
    return index // max(1, count), index % max(1, count)


class DecoderCache:
    """The finished blocks of a batch. As in `Cache`, one waits, and goes through beside the next noisy block."""

    def __init__(self, network: "Decoder", block_size: int, kept: Kept) -> None:
        self.network, self.block_size, self.kept, self.length = network, block_size, kept, 0
        self.waiting = network.head.weight.new_empty(kept.rows, 0, dtype=torch.long)
        self.last: Tensor | None = None  # [rows, 1, D]: the output of the last finished token

    def append(self, tokens: Tensor) -> None:
        self.waiting = torch.cat([self.waiting, tokens], dim=1)

    def encode(
        self, rows: Tensor, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None
    ) -> Tensor:
        has_all = len(rows) == self.kept.rows
        if not has_all and self.waiting.numel():  # the rows that sit this call out must move on too
            self._run(None, self.waiting[:, :0], None)
        outputs = self._run(None if has_all else rows, tokens, present)
        if self.network.shifts:
            outputs = torch.cat([outputs[:, :1] if self.last is None else self.last[rows], outputs[:, :-1]], dim=1)
        return picked(outputs, at)

    def _run(self, rows: Tensor | None, noisy: Tensor, present: Tensor | None) -> Tensor:
        clean, start = self.waiting[: len(noisy)], self.length
        count, tokens = clean.shape[1], torch.cat([clean, noisy], dim=1)
        self.waiting, self.length = self.waiting[:, :0], start + count
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        present = None if present is None else F.pad(present, (count, 0), value=True)
        visible = self.network.sees(self.block_size, tokens, positions, positions >= self.length, present)
        visible, stored = F.pad(visible, (start, 0), value=True), _first_columns(tokens, count)
        outputs = self.network.run(Pass(tokens, positions.expand_as(tokens), visible, self.kept, start, rows, stored))
        if count:
            self.last = outputs[:, count - 1 : count]
        return outputs[:, count:]


class DecoderWindow:
    """As `ApproximateCache`: the first call runs on the whole rows, and later ones on the window alone."""

    def __init__(self, network: "Decoder", window: range) -> None:
        self.network, self.window = network, range(max(0, window.start - network.shifts), window.stop)
        self.first_rows: Tensor | None = None

    def encode(
        self, rows: Tensor, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None
    ) -> Tensor:
        length, at = tokens.shape[1], self.network.predictors(at, tokens.shape[1])
        positions = torch.arange(length, device=tokens.device).expand_as(tokens)
        is_there = torch.ones_like(free) if present is None else present
        if self.first_rows is None:
            self.first_rows, self.kept = rows, Kept(len(rows), length)
            whole = Pass(tokens, positions, is_there[:, None, None], self.kept, stored=_first_columns(tokens, length))
            return picked(self.network.run(whole), at)

        start, columns = self.window.start, slice(self.window.start, self.window.stop)
        is_outside = (positions < start) | (positions >= self.window.stop)
        visible = torch.cat([is_there & is_outside, is_there[:, columns]], dim=1)[:, None, None]
        own_rows = torch.searchsorted(self.first_rows, rows)
        outputs = self.network.run(
            Pass(tokens[:, columns], positions[:, columns], visible, self.kept, length, own_rows)
        )
        return picked(outputs, at // length * len(self.window) + at % length - start)
