"""Batches of rows, clean and noisy. They are on the CPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """A batch of rows. Every tensor is [B, L]."""

    tokens: Tensor
    free: Tensor
    """True where a token is noised, scored or sampled. The other tokens are given, or padding."""
    present: Tensor | None = None
    """False at the padding that ends a row, which the network must not see. None means that there is none."""

    @classmethod
    def of(cls, tokens: Tensor) -> "Sequences":
        """Rows in which every position is free."""
        return cls(tokens, torch.ones_like(tokens, dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Sequence[int]) -> "Sequences":
        return self._part(list(rows))

    def columns(self, columns: slice) -> "Sequences":
        """A view of these positions of every row."""
        return self._part((slice(None), columns))

    def write(self, row: int, other: "Sequences") -> None:
        """Make a row the only one of `other`, in place."""
        self.tokens[row], self.free[row] = other.tokens[0], other.free[0]
        if self.present is not None and other.present is not None:
            self.present[row] = other.present[0]

    def unpadded(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Views of each row's tokens, and of where they are free."""
        lengths = [self.tokens.shape[1]] * len(self) if self.present is None else self.present.sum(1).tolist()
        for tokens, free, length in zip(self.tokens.numpy(), self.free.numpy(), lengths, strict=True):
            yield tokens[:length], free[:length]

    def _part(self, index: list[int] | tuple[slice, slice]) -> "Sequences":
        return Sequences(self.tokens[index], self.free[index], None if self.present is None else self.present[index])


def padded(rows: Sequence[tuple[np.ndarray, np.ndarray]]) -> Sequences:
    """The opposite of `Sequences.unpadded`."""
    lengths = np.array([len(tokens) for tokens, _ in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    tokens, free = np.zeros(present.shape, np.int64), np.zeros_like(present)
    tokens[present], free[present] = (np.concatenate(parts) for parts in zip(*rows, strict=True))
    return Sequences(
        torch.from_numpy(tokens), torch.from_numpy(free), None if present.all() else torch.from_numpy(present)
    )


@dataclass(frozen=True)
class ResizableRow:
    """Views of one row of a batch, which may hold up to `room` tokens. Its padding is `filler`."""

    tokens: np.ndarray
    free: np.ndarray
    present: np.ndarray
    room: int
    filler: int

    @classmethod
    def of(cls, batch: Sequences, row: int, room: int, filler: int) -> "ResizableRow":
        assert batch.present is not None
        return cls(batch.tokens[row].numpy(), batch.free[row].numpy(), batch.present[row].numpy(), room, filler)

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Copies of its tokens, and of where they are free."""
        return self.tokens[self.present], self.free[self.present]

    def write(self, tokens: np.ndarray, free: np.ndarray) -> None:
        self.tokens[:], self.free[:], self.present[:] = self.filler, False, np.arange(len(self.present)) < len(tokens)
        self.tokens[: len(tokens)], self.free[: len(tokens)] = tokens, free


def block_of(at: Tensor, length: int, block_size: int | None) -> Tensor:
    """From indices into the flattened [B·L] to indices into the flattened [B·blocks]."""
    size = block_size or length
    row, position = at // length, at % length
    return row * math.ceil(length / size) + position // size


@dataclass(frozen=True)
class Noised:
    """Clean rows, their noisy copies, and the positions at which a loss is due."""

    x_1: Tensor
    x_t: Sequences
    t: Tensor
    """[B·blocks], like `kappa`, `rest` and `weight`. Without a `block_size`, a row is one block."""
    kappa: Tensor
    rest: Tensor
    """1 − κ. It is carried, since near κ = 1 subtraction would lose it."""
    weight: Tensor
    """What a position's term is multiplied by, so that the block's sum estimates the loss without bias."""
    at: Tensor
    """[n]: the scored positions, as indices into the flattened [B·L]."""
    count: int
    """What to divide the summed loss by: scored positions for cross-entropy, free positions for a bound."""
    block_size: int | None = None

    @property
    def block(self) -> Tensor:
        """[n]: the block of each scored position."""
        return block_of(self.at, self.x_1.shape[1], self.block_size)
