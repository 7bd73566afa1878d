"""Token sequences, alone and in batches, clean and noisy. They are on the CPU."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jumpflow.errors import UserError


@dataclass
class TokenSequence:
    """One sequence, as NumPy arrays of its length. `Sequences` says what each of them means."""

    tokens: np.ndarray
    free: np.ndarray
    fields: np.ndarray | None = None
    inputs: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def join(cls, *parts: tuple[Any, bool]) -> Self:
        """Join runs of ids, each of which comes with whether it is free."""
        tokens = np.concatenate([np.asarray(ids, np.int64) for ids, _ in parts])
        return cls(tokens, np.repeat([free for _, free in parts], [len(ids) for ids, _ in parts]))

    def __len__(self) -> int:
        return len(self.tokens)

    def copy(self) -> Self:
        return replace(self, tokens=self.tokens.copy(), free=self.free.copy())

    def cut(self, length: int) -> None:
        """Drop all that comes after the first `length` tokens."""
        self.tokens, self.free = self.tokens[:length], self.free[:length]
        self.fields = None if self.fields is None else self.fields[:length]

    def unconditional(self, mask: int) -> Self:
        """The same sequence with nothing given, for condition dropout and for guidance.

        The given tokens become the id `mask`, and the inputs become NaN.
        """
        inputs = {name: torch.full_like(value, torch.nan) for name, value in self.inputs.items()}
        return replace(self, tokens=np.where(self.free, self.tokens, mask), inputs=inputs)


@dataclass(frozen=True)
class Sequences:
    """A batch of sequences. Every tensor but the inputs is [B, L]."""

    tokens: Tensor
    free: Tensor
    """True where a token is noised, scored or sampled. The other tokens are given, or padding."""
    present: Tensor | None = None
    """False at the padding that ends a sequence, which the network must not see. None means that there is none."""
    fields: Tensor | None = None
    """For each position, the index of its vocabulary in `Process.fields`. None means that there is only one."""
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """Float arrays by name, [B, ...], which only the network reads. NaN stands where there is no value."""

    @classmethod
    def of(cls, tokens: Tensor) -> "Sequences":
        """Sequences in which every position is free."""
        return cls(tokens, torch.ones_like(tokens, dtype=torch.bool))

    @classmethod
    def padded(cls, sequences: Sequence[TokenSequence]) -> "Sequences":
        """A batch of copies of the sequences, which are padded to the longest."""
        lengths = [len(each.tokens) for each in sequences]
        shape = (len(lengths), max(lengths))
        present = None if min(lengths) == shape[1] else np.arange(shape[1]) < np.array(lengths)[:, None]

        def stacked(arrays: list[Any]) -> Tensor:
            joined = np.concatenate(arrays)
            if present is None:
                return torch.from_numpy(joined.reshape(shape))
            whole = np.zeros(shape, joined.dtype)
            whole[present] = joined
            return torch.from_numpy(whole)

        return cls(
            tokens=stacked([each.tokens for each in sequences]),
            free=stacked([each.free for each in sequences]),
            present=None if present is None else torch.from_numpy(present),
            fields=None if sequences[0].fields is None else stacked([each.fields for each in sequences]),
            inputs=stacked_inputs(sequences),
        )

    def unpadded(self) -> Iterator[TokenSequence]:
        """Each sequence without its padding. They share their memory with the batch."""
        lengths = [self.tokens.shape[1]] * len(self) if self.present is None else self.present.sum(1).tolist()
        tokens, free = self.tokens.numpy(), self.free.numpy()
        for number, length in enumerate(lengths):
            fields = None if self.fields is None else self.fields[number, :length].numpy()
            inputs = {name: value[number] for name, value in self.inputs.items()}
            yield TokenSequence(tokens[number, :length], free[number, :length], fields, inputs)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, numbers: Sequence[int]) -> "Sequences":
        index = list(numbers)
        present, fields = (None if each is None else each[index] for each in (self.present, self.fields))
        inputs = {name: value[index] for name, value in self.inputs.items()}
        return Sequences(self.tokens[index], self.free[index], present, fields, inputs)


def as_input(value: Any) -> Tensor:
    """NumPy's floats are twice as wide as a network's."""
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def stacked_inputs(sequences: Sequence[TokenSequence]) -> dict[str, Tensor]:
    """Each input of all the sequences, [B, ...]. Those that differ in length are padded with NaN."""
    return {
        name: pad_sequence([each.inputs[name] for each in sequences], batch_first=True, padding_value=torch.nan)
        for name in sequences[0].inputs
    }


@dataclass(frozen=True)
class Noised:
    """Clean sequences, their noisy copies, and the positions at which a loss is due."""

    x_1: Tensor
    x_t: Sequences
    t: Tensor
    """[B·blocks], like `kappa`, `rest` and `weight`. Without a `block_size`, a sequence is one block."""
    kappa: Tensor
    rest: Tensor
    """1 − κ. It is carried along, since near κ = 1 a subtraction would lose it."""
    weight: Tensor
    """What a position's term is multiplied by, so that the block's sum estimates the loss without bias."""
    at: Tensor
    """[n]: the scored positions, as indices into the flattened [B·L]."""
    count: int
    """What to divide the summed loss by: scored positions for cross-entropy, free positions for a bound."""
    block_size: int | None = None

    def with_inputs(self, **inputs: Any) -> "Noised":
        """The same batch, with these further inputs for the network, each [B, ...]. One that is None is not given."""
        merged = {**self.x_t.inputs, **inputs}
        given = {name: as_input(value) for name, value in merged.items() if value is not None}
        for name, value in given.items():
            if value.shape[:1] != (len(self.x_t),):
                raise UserError(f"The input {name} must have the shape [B={len(self.x_t)}, ...], not {[*value.shape]}.")
        return replace(self, x_t=replace(self.x_t, inputs=given))

    @property
    def block(self) -> Tensor:
        """[n]: the block of each scored position, as an index into the flattened [B·blocks]."""
        length = self.x_1.shape[1]
        size = self.block_size or length
        return self.at // length * math.ceil(length / size) + self.at % length // size
