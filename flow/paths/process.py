"""A `Process` owns all that differs between generative methods: the noise, the head's outputs, and how they are read.

`Path` is its token-wise case, and `EditPath` another. Noise is drawn on the CPU, with one generator per sequence. So a
sequence's noise does not depend on its batch or its device, and the positions that need logits are known without
asking the device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from ..losses import Scored, Targets, Term
from ..schedules import Polynomial, Schedule
from ..sequences import Noised, Sequences, TokenSequence

if TYPE_CHECKING:
    from ..chains import Ask, Draws
    from ..draw import LazyOutputs, Shaping


class Field(NamedTuple):
    """Positions that share a vocabulary: their part of the head's outputs, and the process that reads those.

    Their tokens are counted from 0 within the field, and the mask is V of the whole process at every position.
    """

    outputs: slice
    process: "Process"


class Process(ABC):
    """Ids below V are tokens, and V is the mask. Time is told by κ = schedule(t).

    A process also has the steps that it allows. Each is a generator like a sampler, for one step from κ_t to κ_s:

        flow_step(chain, kappa_t, kappa_s, greedy)               for the `flow` sampler
        corrector_step(chain, kappa_t, kappa_s, greedy, b)       for that sampler with `eta`
        ancestral_step(chain, kappa_t, kappa_s, greedy)          for the `ancestral` sampler
    """

    vocab_size: int
    schedule: Schedule = Polynomial()
    block_size: int | None = None
    """Makes a sequence a chain of blocks, each with a flow of its own that is given the clean blocks before it."""
    masks: bool = False
    """True if a position holds its clean token with probability κ, and else the mask. Time then tells nothing."""
    gives_logits: bool = False
    """True if the head's outputs are the logits of one distribution over the V tokens.

    If a `Path` sets it to False, a loss gets them as they are in `Scored.log_u`, without a softmax.
    """
    mends: bool = False
    """True if a token that shows late may be wrong, so that the network learns to correct one."""
    bounds: Mapping[str, Term] = {}
    """The integrand of each bound on the negative log-likelihood, by name. The first is the one that is reported."""
    why_no_bounds: str = ""
    """For a message."""
    loss_name: str = "cross_entropy"
    """What −`log_p_x` is called where it is reported, for lack of a bound."""
    bound_steps: int | None = None
    """Set if the bounds are those of sampling in so many steps.

    `with_bound_steps(steps)` then gives another process.
    """

    @property
    @abstractmethod
    def output_size(self) -> int:
        """The width of the network's head."""

    @cached_property
    def fields(self) -> Sequence[Field]:
        """Text has only one. `Sequences.fields` says which of several a position belongs to."""
        return [Field(slice(0, self.output_size), self)]

    @abstractmethod
    def noise(self, x_1: Sequences, levels: Sequence[float], rngs: Sequence[Generator], *, for_bound: bool) -> Noised:
        """Corrupt the free positions of each sequence, the more the higher its level, which is uniform on (0, 1)."""

    @abstractmethod
    def scored(self, outputs: Tensor, targets: Targets, index: slice | Tensor) -> Scored:
        """What a loss is given, from the head's outputs at some of the scored positions."""

    @abstractmethod
    def begin(self, start: TokenSequence, rng: Generator) -> TokenSequence:
        """A copy of the sequence, as it is at t = 0."""

    @abstractmethod
    def draw(
        self,
        asks: Sequence["Ask"],
        sequences: Sequence[TokenSequence],
        rngs: Sequence[Generator],
        outputs: "LazyOutputs",
        shaping: "Shaping",
    ) -> list["Draws"]:
        """Answer each sequence's ask, from the head's outputs at all the positions that are asked for."""

    def for_bounds(self, predicts_posterior: bool) -> "Process":
        """The process whose bounds are those of a network with this parameterisation."""
        return self

    def noised_as_given(self, x_t: Sequences, t: Tensor) -> Noised:
        """Sequences that stand at the times `t`, [B], and are scored everywhere. Earlier blocks count as clean."""
        length = x_t.tokens.shape[1]
        t = t.double().repeat_interleave(math.ceil(length / (self.block_size or length)))
        kappa, everywhere = torch.from_numpy(self.schedule.kappa(t.numpy())), torch.arange(x_t.tokens.numel())
        return Noised(
            x_t.tokens, x_t, t, kappa, 1 - kappa, torch.ones_like(t), everywhere, len(everywhere), self.block_size
        )
