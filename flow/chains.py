"""What a sampler is: a generator over one row, a `Chain`.

It decides without the network which positions need the posterior, yields an `Ask` for those, and gets `Draws` back.
With blocks, a chain is one block of a row.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jumpflow.errors import UserError

from .rows import ResizableRow


@dataclass(frozen=True)
class Chain:
    """One row on its way from noise to data. A sampler writes to `tokens`, at the `free` indices only."""

    tokens: np.ndarray
    free: np.ndarray
    source: Any
    """The `Source` of a mixture, or None."""
    rng: np.random.Generator
    path: Any = None
    """The `Path`. By default it is the mixture of `source`."""
    row: ResizableRow | None = None
    """If the path `resizes`, the row is read and written here, and `free` says only how it began."""

    def __post_init__(self) -> None:
        if self.path is None:
            object.__setattr__(self, "path", self.source.mixture())

    def masked(self) -> np.ndarray:
        """The indices that are still to be revealed."""
        if not self.path.masks:
            raise UserError("This sampler reveals masked tokens, so it needs the mask source.")
        return self.free[self.tokens[self.free] == self.path.vocab_size]

    def revealed_share(self) -> float:
        """The mean of κ over the rows that have this many masks, for a network that takes time."""
        return 1 - len(self.masked()) / (len(self.free) + 1)


@dataclass(frozen=True)
class Ask:
    """A request for one draw from p(x | x_t) at each of the rising indices `at`, with the row standing at `kappa`."""

    at: np.ndarray
    kappa: float
    greedy: bool = False
    """Take the most probable tokens instead of drawing."""
    entropy: bool = False
    """Also give each posterior's entropy."""
    probability_of: int | None = None
    """Give the probability of this token, in place of the drawn one's."""
    banned: int | None = None
    """A token that is taken out of the posterior first."""
    temperature: float | None = None
    """A positive one, in place of the sampling's own."""
    top_two: bool = False
    """Also give each posterior's two largest probabilities."""


@dataclass(frozen=True)
class Draws:
    """The answer to an `Ask`: a token for each index, its probability, and what else was asked for.

    All figures are those of the posterior before any `Shaping`, so they still rank positions at temperature 0.
    """

    tokens: np.ndarray
    probability: np.ndarray
    entropy: np.ndarray
    top_two: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)), kw_only=True)
    """[n, 2], the larger first."""


Steps = Generator[Ask, Draws, None]
Sampler = Callable[[Chain], Generator[Any, Any, None]]
