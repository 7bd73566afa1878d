"""A path for sequences whose positions have vocabularies of their own, such as the columns of a table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError

from ..sequences import Noised, Sequences, TokenSequence
from .mixture import LastDraw, MaskSource, MixturePath
from .path import Corruption, Path
from .process import Field, Process
from .tokens import TokenSource


class Fields(Path):
    """Each field has a path of one kind, and a slice of the head. V is the size of the largest vocabulary.

    The mask source treats all fields alike, so the widest one's path serves the whole sequence. A source over tokens
    draws its noise field by field, and allows only the flow's own step, which needs no further noise.
    """

    def __init__(self, paths: Sequence[Any]) -> None:
        if not all(map(_has_the_usual_noise, paths)):
            raise UserError(
                "A record with several vocabularies, such as a table's row or a graph, needs the mixture path with "
                "the mask, uniform or unigram source. Any other noise is made for one vocabulary."
            )
        self.paths, self.widest = paths, max(paths, key=lambda path: path.vocab_size)
        ends = accumulate(path.vocab_size for path in paths)
        self.fields = [Field(slice(end - path.vocab_size, end), path) for end, path in zip(ends, paths, strict=True)]
        for name in ("vocab_size", "schedule", "masks", "mends", "bounds", "flow_step"):
            setattr(self, name, getattr(self.widest, name))
        for name in ("corrector_step", "ancestral_step") if self.masks else ():
            setattr(self, name, getattr(self.widest, name))

    @property
    def output_size(self) -> int:
        return int(self.fields[-1].outputs.stop)

    def start(self, rng: Generator, count: int) -> np.ndarray:
        return self.widest.start(rng, count)

    def corrupt(
        self, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        return self.widest.corrupt(x, block, level, rng, for_bound)

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        raise UserError("These logits belong to several vocabularies, each of which has its own path.")

    def uncertain(self, z: np.ndarray) -> np.ndarray:
        return self.widest.uncertain(z)

    def noise(self, x_1: Sequences, levels: Sequence[float], rngs: Sequence[Generator], *, for_bound: bool) -> Noised:
        """A source over tokens gives the same times and weights in every field, so only its tokens are drawn again."""
        noised = super().noise(x_1, levels, rngs, for_bound=for_bound)
        if self.masks:
            return noised
        assert x_1.fields is not None
        tokens, free, fields = x_1.tokens.numpy().copy(), x_1.free.numpy(), x_1.fields.numpy()
        for number, (rest, rng) in enumerate(zip(noised.rest.tolist(), rngs, strict=True)):
            is_noise = free[number] & (rng.random(tokens.shape[1]) < rest)
            self._draw_from_sources(tokens[number], fields[number], is_noise, rng)
        return replace(noised, x_t=replace(x_1, tokens=torch.from_numpy(tokens)))

    def begin(self, start: TokenSequence, rng: Generator) -> TokenSequence:
        sequence = super().begin(start, rng)
        if not self.masks:
            assert start.fields is not None
            self._draw_from_sources(sequence.tokens, start.fields, start.free, rng)
        return sequence

    def _draw_from_sources(self, tokens: np.ndarray, fields: np.ndarray, where: np.ndarray, rng: Generator) -> None:
        for field in np.unique(fields[where]):
            places = where & (fields == field)
            tokens[places] = self.paths[field].start(rng, int(places.sum()))

    def for_bounds(self, predicts_posterior: bool) -> Process:
        return Fields([path.for_bounds(predicts_posterior) for path in self.paths])


def _has_the_usual_noise(path: Any) -> bool:
    """A subclass may read the network's outputs in its own way. Its own noise or draws would be passed over here."""
    if not isinstance(path, MixturePath) or type(path.source) not in (MaskSource, TokenSource):
        return False
    usual = LastDraw if isinstance(path, LastDraw) else MixturePath
    methods = ("start", "corrupt", "noise", "begin", "draw")
    return all(getattr(type(path), name) is getattr(usual, name) for name in methods)
