"""The denoiser as a sampler meets it: one call answers the asks of all rows, guided, and within one block."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from jumpflow.errors import UserError

from .chains import Ask
from .denoiser import BlockDenoiser, Denoiser, Inputs, checked_states, device_of, full_precision, inputs, to_device
from .paths.path import Path
from .posterior import Posteriors
from .rows import Sequences


class Calls:
    """Every call runs the network on whole rows.

    The null condition of guidance is the same row with the id V at every given position.
    """

    def __init__(self, denoiser: Denoiser, path: Path, guidance: float, state: Sequences) -> None:
        self.denoiser, self.path, self.guidance, self.state = denoiser, path, guidance, state
        self.device = device_of(denoiser)
        self.x_t = state  # what the network is given
        self.block = range(state.tokens.shape[1])  # where in that the samplers work

    def move_to(self, columns: slice) -> None:
        """The asks that follow are for this block of the state."""

    def rows_changed(self) -> None:
        """Rows of the state have been overwritten, their finished blocks included."""

    def check(self, asks: dict[int, Ask]) -> None:
        _flat_positions(list(asks.values()), self.block, self.x_t.tokens.shape[1])

    def logits(self, asks: dict[int, Ask]) -> Iterator[tuple[slice, Tensor]]:
        return self.posteriors(asks).in_chunks()

    def posteriors(self, asks: dict[int, Ask]) -> Posteriors:
        """One network call for all asks, which are by row."""
        rows, x_t = torch.tensor(list(asks)), self.x_t
        asking = x_t[list(asks)]
        length = x_t.tokens.shape[1]
        positions = _flat_positions(list(asks.values()), self.block, length)
        kappa = np.array([ask.kappa for ask in asks.values()], float)
        t = torch.from_numpy(self.path.schedule.time(self._whole_inputs_kappa(asking, kappa)))
        if self.guidance == 1:
            hidden, guide = self._hidden(rows, asking, t, positions), None
        else:
            both = self._hidden(
                torch.cat([rows, rows + len(x_t)]),
                self._with_nulls(asking),
                t.repeat(2),
                torch.cat([positions, positions + asking.tokens.numel()]),
            )
            hidden, null = full_precision(both).tensor_split(2)
            guide = (null, self.guidance)
        z = asking.tokens.flatten()[positions]
        return Posteriors(self.denoiser, self.path, hidden, z, torch.from_numpy(kappa)[positions // length], guide)

    def _whole_inputs_kappa(self, x_t: Sequences, kappa: np.ndarray) -> np.ndarray:
        return kappa

    def _hidden(self, rows: Tensor, x_t: Sequences, t: Tensor, positions: Tensor) -> Tensor:
        return checked_states(self._encode(rows, inputs(self.denoiser, x_t, t, positions)), positions)

    def _encode(self, rows: Tensor, arguments: Inputs) -> Tensor:
        return self.denoiser.encode(*arguments)

    def _with_nulls(self, x: Sequences) -> Sequences:
        if self.guidance == 1:
            return x
        both = x[[*range(len(x))] * 2]
        both.tokens[len(x) :][~x.free] = self.path.vocab_size
        return both


class CallsAfterBlocks(Calls):
    """For a path with blocks: the network runs on one block, and its cache has the finished ones."""

    def __init__(self, denoiser: Denoiser, path: Path, guidance: float, state: Sequences) -> None:
        super().__init__(denoiser, path, guidance, state)
        self.finished: list[Sequences] = []
        self.rows_changed()

    def move_to(self, columns: slice) -> None:
        if columns.start:
            self.finished.append(self.x_t)
            self._append(self.x_t)
        self.x_t = self.state.columns(columns)
        self.block = range(self.x_t.tokens.shape[1])

    def rows_changed(self) -> None:
        assert self.path.block_size is not None
        shape = self._with_nulls(self.state).tokens.shape
        self.cache = cast(BlockDenoiser, self.denoiser).cache(self.path.block_size, *shape)
        for block in self.finished:
            self._append(block)

    def _append(self, block: Sequences) -> None:
        self.cache.append(to_device(self._with_nulls(block).tokens, self.device))

    def _encode(self, rows: Tensor, arguments: Inputs) -> Tensor:
        return self.cache.encode(to_device(rows, self.device), *arguments)


class CallsInWindow(Calls):
    """The approximate cache: a block's first call runs on whole rows, and its others on the block alone."""

    def move_to(self, columns: slice) -> None:
        self.block = range(self.state.tokens.shape[1])[columns]
        self.cache = cast(Any, self.denoiser).approximate_cache(self.block)

    def _whole_inputs_kappa(self, x_t: Sequences, kappa: np.ndarray) -> np.ndarray:
        """The earlier blocks are clean, and the later ones are noise."""
        free = x_t.free.numpy()
        earlier, own = free[:, : self.block.start].sum(1), free[:, self.block.start : self.block.stop].sum(1)
        return (earlier + kappa * own) / free.sum(1)

    def _encode(self, rows: Tensor, arguments: Inputs) -> Tensor:
        return self.cache.encode(to_device(rows, self.device), *arguments)


class ResizingCalls(Calls):
    """For a path that resizes rows: the network never sees the room that none of them has taken yet."""

    def posteriors(self, asks: dict[int, Ask]) -> Posteriors:
        assert self.state.present is not None
        self.block = range(int(self.state.present[list(asks)].sum(1).max()))
        self.x_t = self.state.columns(slice(self.block.stop))
        return super().posteriors(asks)


def _flat_positions(asks: Sequence[Ask], block: range, length: int) -> Tensor:
    """The asks' positions within the block, as indices into their flattened rows."""
    own = [np.asarray(ask.at) for ask in asks]
    if any(each.ndim != 1 or each.dtype.kind not in "iu" for each in own):
        raise UserError("The sampler must ask at an array of indices, [n]: not at one number, nor at a mask.")
    positions = np.concatenate(own).astype(np.int64)
    if len(positions) and not 0 <= positions.min() <= positions.max() < len(block):
        raise UserError(f"The sampler must ask at indices from 0 to {len(block) - 1}.")
    starts = np.repeat(np.arange(len(asks)) * length + block.start, [len(each) for each in own])
    return torch.from_numpy(positions + starts)
