"""What a sampler is: a generator over one sequence, a `Chain`.

It decides without the network which positions need the posterior, yields an `Ask` for those, and gets `Draws` back.
A causal sampler yields an `AskNext`, and gets `NextTokens` back. With blocks, a chain is one block of a sequence.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from jumpflow.errors import UserError

from .sequences import TokenSequence

if TYPE_CHECKING:
    from .draw import Shaping

ROUNDING = 1e-6


@dataclass(frozen=True)
class Chain:
    """One sequence on its way from noise to data. A sampler writes to `tokens`, at the `free` indices only."""

    tokens: np.ndarray
    free: np.ndarray
    rng: np.random.Generator
    path: Any
    """The `Process`."""
    sequence: TokenSequence
    """The whole sequence. A process that changes its length works on this, and not on `tokens`."""
    carries_state: bool = False
    """Whether the network takes the `state` that its last call on this sequence gave."""

    def idle_step(self, kappa: float) -> "Steps":
        """A step in which no token moves. It takes no call, unless the network carries state, which a call advances."""
        if self.carries_state:
            yield Ask(self.free[:0], kappa)

    def masked(self) -> np.ndarray:
        """The indices that are still to be revealed."""
        if not self.path.masks:
            raise UserError("This sampler reveals masked tokens, so it needs the mask source.")
        return self.free[self.tokens[self.free] == self.path.vocab_size]

    def revealed_share(self) -> float:
        """The mean of κ over the sequences that have this many masks, for a network that takes time."""
        return 1 - len(self.masked()) / (len(self.free) + 1)


@dataclass(frozen=True)
class Ask:
    """A request for one draw from p(x | x_t) at each of the rising indices `at`, with the chain standing at `kappa`."""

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
    want: Sequence[str] = field(default=(), kw_only=True)
    """Names for `Draws.outputs`: `log_p`, `logits`, or any further output of the network."""
    inputs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Arrays for the network's arguments of these names. One named `state` replaces the carried one, also if None."""
    block: range | None = field(default=None, kw_only=True)
    """The block that the sampler is at. The wrapper that runs it block by block sets this, and shifts `at`."""

    def __post_init__(self) -> None:
        if isinstance(self.want, str):
            raise UserError(f"The sampler must want a list of names, as in want=[{self.want!r}].")
        if callable(self.kappa) or not -ROUNDING <= self.kappa <= 1 + ROUNDING:
            raise UserError(f"The sampler must ask at a kappa from 0 to 1, not {str(self.kappa)[:40]}.")


class Outputs(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> np.ndarray:
        raise KeyError(f"{name} is not among the outputs. Ask for it with want=[{name!r}].")


@dataclass(frozen=True)
class Draws:
    """The answer to an `Ask`: a token for each index, its probability, and what else was asked for.

    All numbers are those of the posterior before any `Shaping`, so they still rank positions at temperature 0.
    """

    tokens: np.ndarray
    probability: np.ndarray
    entropy: np.ndarray
    top_two: np.ndarray
    """[n, 2], the larger first."""
    outputs: Outputs = field(default_factory=Outputs, kw_only=True)
    """What the ask wanted, each [n, ...]."""


@dataclass(frozen=True)
class AskNext:
    """A request for the next token's distribution: at `position`, and after each of the `drafts` too."""

    position: int
    drafts: Sequence[int] = ()
    drafting: bool = False
    """Also let the flow draft what follows each of those tokens."""
    draw: bool = field(default=False, kw_only=True)
    """Also draw the token at `position`. All the sequences of a call are drawn at once, on the device."""
    want: ClassVar[Sequence[str]] = ()
    inputs: ClassVar[Mapping[str, Any]] = {}


@dataclass(frozen=True)
class NextTokens:
    """The answer to an `AskNext`. Its distributions are [V], in float64 on the CPU, after all shaping."""

    logits: Tensor
    """[1 + drafts, V]."""
    draft_logits: Tensor
    """[1 + drafts, new drafts, V]."""
    shaping: "Shaping"
    token: int | None = None
    """The one that was drawn, if the ask said so."""
    best: Sequence[Sequence[int]] | None = None
    """At temperature 0: once so many of the drafts are kept, the next token and then the new drafts."""

    def after(self, drafts: int) -> Tensor:
        """The next token's distribution, once so many of the drafts are kept."""
        return self.shaping.probabilities(self.logits[drafts : drafts + 1])[0].cpu()

    def drafted_after(self, drafts: int) -> Tensor:
        """The flow's distributions for the positions beyond that token, [new drafts, V]."""
        return self.shaping.probabilities(self.draft_logits[drafts]).cpu()


Steps = Generator[Ask, Draws, None]
Sampler = Callable[[Chain], Generator[Any, Any, None]]
