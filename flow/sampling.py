"""Jump first: run samplers so that the network works only where, and when, a token moves.

`sample` answers the pending asks of all rows with one network call. A step in which a row asks for nothing costs
nothing, so every row runs on its own clock.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.products import fixed_weights

from .calls import Calls, CallsAfterBlocks, CallsInWindow, ResizingCalls
from .causal import CausalCalls
from .chains import Ask, Sampler
from .constraints import Constrained, Constraint
from .denoiser import Denoiser
from .drawing import Shaping
from .particles import Particles
from .paths.path import Path
from .plain import as_denoiser
from .requirements import always_needs
from .rows import Sequences
from .runners import CausalRunners, Runners


def sample(
    denoiser: Denoiser,
    path: Path,
    sampler: Sampler,
    start: Sequences,
    rngs: Sequence[Generator],
    *,
    shaping: Shaping = Shaping(),
    guidance: float = 1.0,
    until: int | Sequence[int] | None = None,
    on_step: Callable[[Tensor, list[int]], None] | None = None,
    banned: Sequence[int | None] | None = None,
    approximate_cache: int | None = None,
) -> Tensor:
    """Fill the free positions of `start`, and return the tokens, [B, L]. Both are on the CPU.

    A row's result depends on its own generator alone. With blocks, the sampler runs on each in turn, and a row that has
    drawn `until`, or one of several, after its last given token stops: its later blocks are filled with that token.
    A sampler that needs "causal" gets the whole row, and stops at once. `on_step` gets the tokens and the rows that
    asked, at the start and after every network call. It must copy the tokens to keep them. `banned` has, for each row,
    a token that it never draws. `approximate_cache` draws a full-sequence model's rows in blocks of that size too, with
    one pass over the whole row for each.

    If the path resizes rows, their free positions are the room that they have, and the id V means no token.
    """

    def watch(state: Sequences, rows: list[int]) -> None:
        if on_step:
            on_step(state.tokens, rows)

    ends = [] if until is None else np.atleast_1d(until).tolist()
    banned = banned or [None] * len(start)
    filling = Filling(denoiser, path, sampler, rngs, shaping, guidance, ends, watch, banned, approximate_cache)
    return filling.filled(start).tokens


@dataclass
class Filling:
    """One batch on its way, with the arguments of `sample`. Each row may have a constraint, and be a particle."""

    denoiser: Denoiser
    path: Path
    sampler: Sampler
    rngs: Sequence[Generator]
    shaping: Shaping
    guidance: float
    ends: Sequence[int]
    on_step: Callable[[Sequences, list[int]], None]
    banned: Sequence[int | None]
    approximate_cache: int | None
    constraints: Sequence[Constraint] | None = None
    particles: Particles | None = None
    has_stopped: Callable[[int, np.ndarray], bool] | None = None
    """Whether a row can stop early, given its tokens with the id V wherever they are not final yet."""

    @torch.no_grad()
    @fixed_weights()
    def filled(self, start: Sequences) -> Sequences:
        """The whole rows: their tokens, where they are free, and how long they are."""
        for _ in self.steps(start):
            pass
        return self.state

    def steps(self, start: Sequences) -> Iterator[None]:
        """Fill the rows in `state`, and pause after each network call."""
        path, sampler = self.path, self.sampler
        if self.approximate_cache:
            check_approximate_cache(self.denoiser, path)
        state = self.state = path.begin(start, self.rngs)
        self.constrained = None
        if self.constraints:
            self.constrained = Constrained(self.constraints, state.tokens.numpy(), self.shaping, bool(self.particles))
        self.on_step(state, [])
        if always_needs(sampler, "causal"):
            calls = CausalCalls(self.denoiser, path, self.guidance, state)
            yield from self._run(calls, CausalRunners(sampler, path, state, self.rngs, self.ends, self.has_stopped))
            return

        length, rooms = state.tokens.shape[1], [len(tokens) for tokens, _ in start.unpadded()]
        block_size = path.block_size or self.approximate_cache or length
        kind = _kind_of_calls(path, self.approximate_cache)
        network = kind(as_denoiser(self.denoiser, path), path, self.guidance, state)
        for first in range(0, length, block_size):
            block = slice(first, first + block_size)
            network.move_to(block)
            runners = Runners(sampler, path, state, block, self.rngs, rooms, may_fork=bool(self.particles))
            yield from self._run(network, runners)
            if self.ends:
                _stop_rows(state, block.stop, self.ends)
            if self.has_stopped:
                _stop_rows_early(state, block.stop, self.has_stopped, path.vocab_size)
            if not state.free[:, block.stop :].any():
                return

    def _run(self, network: Calls | CausalCalls, runners: Runners) -> Iterator[None]:
        """Run the rows' samplers to their ends, in place."""
        while rows := list(runners.asks):
            runners.send(self._answers(network, runners.asks, runners.block))
            self.on_step(self.state, rows)
            if self.particles:
                self._steer(self.particles, network, runners, rows)
            yield

    def _answers(self, network: Calls | CausalCalls, asks: dict[int, Any], block: slice) -> dict[int, Any]:
        """From one network call."""
        if isinstance(network, CausalCalls):
            laws = network.answer(asks, self.banned, self.shaping)
            if self.constrained:
                for row, ask in asks.items():
                    self.constrained.restrict(row, ask, laws[row])
            return laws
        asks = {
            row: ask if self.banned[row] is None else replace(ask, banned=self.banned[row]) for row, ask in asks.items()
        }
        if self.constrained:
            draws = self.constrained.answer(network, asks, self.rngs, block)
        else:
            rngs = [self.rngs[row] for row in asks]
            draws = self.path.answer(list(asks.values()), rngs, network.logits(asks), self.shaping)
        return dict(zip(asks, draws, strict=True))

    def _steer(self, particles: Particles, network: Calls | CausalCalls, runners: Runners, moved: list[int]) -> None:
        if self.constrained:
            for row in moved:
                particles.add(row, self.constrained.log_weight(row))
        free, block = self.state.free.numpy(), runners.block
        done = free[:, : block.start].sum(1) + runners.shares_done() * free[:, block].sum(1)
        if not (due := particles.due(moved, done / free.sum(1).clip(1))):
            return
        estimates = np.zeros(len(due))
        if particles.estimate:
            estimates = particles.estimate(due, self._completed(network, runners, due))
        parents = particles.resample(dict(zip(due, estimates, strict=True)))
        for row, parent in parents.items():
            runners.fork(row, parent)
            particles.on_fork(row, parent)
            if self.constrained:
                self.constrained.constraints[row] = self.constrained.constraints[parent]
        if parents:
            network.rows_changed()

    def _completed(self, network: Calls | CausalCalls, runners: Runners, rows: list[int]) -> Sequences:
        """Copies of the rows, with a draw from the posterior wherever their block is still open, if there is one."""
        block, copies = runners.block, self.state[rows]
        copies.tokens[:, block.stop :][copies.free[:, block.stop :]] = self.path.vocab_size
        if isinstance(network, CausalCalls) or self.path.output_size:
            return copies
        tokens = dict(zip(rows, copies.tokens[:, block].numpy(), strict=True))
        asks = {}
        for row in sorted(tokens.keys() & runners.asks.keys()):
            is_open = self.state.free[row, block].numpy() & self.path.uncertain(tokens[row])
            asks[row] = Ask(np.flatnonzero(is_open), runners.asks[row].kappa)
        if asks:
            for row, draws in self._answers(network, asks, block).items():
                tokens[row][asks[row].at] = draws.tokens
            self.on_step(self.state, list(asks))
        return copies


def _kind_of_calls(path: Path, approximate_cache: int | None) -> type[Calls]:
    if path.block_size:
        return CallsAfterBlocks
    if path.resizes:
        return ResizingCalls
    return CallsInWindow if approximate_cache else Calls


def check_approximate_cache(denoiser: Denoiser, path: Path) -> None:
    if path.block_size:
        raise UserError("approximate_cache is for full-sequence models. One with flow.block_size has an exact cache.")
    if not path.masks:
        raise UserError("approximate_cache needs the mask source: no other is trained on rows that are half done.")
    if not hasattr(denoiser, "approximate_cache"):
        raise UserError("approximate_cache needs a network that keeps its keys and values: transformer or dit.")


def _stop_rows(state: Sequences, done: int, ends: Sequence[int]) -> None:
    """End the rows that have one of `ends` among their first `done` tokens, with nothing given after it."""
    given = ~state.free if state.present is None else ~state.free & state.present
    nothing_given_from = given.flip(1).cumsum(1).flip(1) == 0
    is_end = torch.isin(state.tokens, torch.tensor(ends)) & state.free & nothing_given_from
    ended = is_end[:, :done].any(1)
    state.tokens[ended, done:] = ends[-1]
    state.free[ended, done:] = False


def _stop_rows_early(state: Sequences, done: int, has_stopped: Callable[[int, np.ndarray], bool], blank: int) -> None:
    """End the rows that can stop after their first `done` tokens. The last of those fills the rest."""
    for row in state.free[:, done:].any(1).nonzero()[:, 0].tolist():
        final = state.tokens[row].numpy().copy()
        final[done:][state.free[row, done:].numpy()] = blank
        if has_stopped(row, final):
            state.tokens[row, done:], state.free[row, done:] = int(final[done - 1]), False
