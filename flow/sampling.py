"""Jump first: run samplers so that the network works only where, and when, a token moves.

`sample` answers the pending asks of all rows with one network call. A step in which a row asks for nothing costs
nothing, so every row runs on its own clock.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError

from .chains import Ask, Chain, Draws, Sampler
from .denoiser import BlockCache, BlockDenoiser, Denoiser, checked_states, device_of, full_precision, inputs, to_device
from .drawing import Shaping, answer
from .paths.path import Path
from .plain import as_denoiser
from .posterior import posterior_logits
from .rows import Sequences


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    path: Path,
    sampler: Sampler,
    start: Sequences,
    rngs: Sequence[Generator],
    *,
    shaping: Shaping = Shaping(),
    guidance: float = 1.0,
    until: int | None = None,
    on_step: Callable[[Tensor, list[int]], None] | None = None,
    banned: Sequence[int | None] | None = None,
) -> Tensor:
    """Fill the free positions of `start`, and return the tokens, [B, L]. Both are on the CPU.

    A row's result depends on its own generator alone. With blocks, the sampler runs on each in turn, and a row that has
    drawn `until` after its last given token stops: its later blocks are filled with that token. `on_step` gets the
    tokens and the rows that asked, at the start and after every network call. It must copy the tokens to keep them.
    `banned` has, for each row, a token that it never draws.
    """
    state = replace(start, tokens=start.tokens.clone(), free=start.free.clone())
    for tokens, free, rng in zip(state.tokens.numpy(), state.free.numpy(), rngs, strict=True):
        tokens[free] = path.start(rng, int(free.sum()))
    on_step = on_step or (lambda tokens, rows: None)
    on_step(state.tokens, [])

    length = state.tokens.shape[1]
    block_size = path.block_size or length
    network = _Calls(as_denoiser(denoiser, path), path, guidance, state)
    for first in range(0, length, block_size):
        block = state.columns(slice(first, first + block_size))
        for rows in _fill(network, sampler, block, rngs, shaping, banned or [None] * len(state)):
            on_step(state.tokens, rows)
        network.finish(block)
        if until is not None:
            _stop_rows(state, first + block_size, until)
    return state.tokens


def _fill(
    network: "_Calls",
    sampler: Sampler,
    x_t: Sequences,
    rngs: Sequence[Generator],
    shaping: Shaping,
    banned: Sequence[int | None],
) -> Iterator[list[int]]:
    """Run the rows' samplers to their ends, in place. Yields the rows of each network call, after it."""
    path = network.path
    running = {}
    for row, (tokens, free) in enumerate(zip(x_t.tokens.numpy(), x_t.free.numpy(), strict=True)):
        if free.any():
            running[row] = sampler(Chain(tokens, np.flatnonzero(free), getattr(path, "source", None), rngs[row], path))

    asks = _next_asks(running, dict.fromkeys(running))
    while rows := list(asks):
        with_bans = [ask if banned[row] is None else replace(ask, banned=banned[row]) for row, ask in asks.items()]
        draws = answer(with_bans, [rngs[row] for row in rows], network.logits(x_t, asks), shaping)
        asks = _next_asks(running, dict(zip(rows, draws, strict=True)))
        yield rows


def _next_asks(running: dict[int, Any], answers: dict[int, Draws | None]) -> dict[int, Ask]:
    """Send each row's sampler its answer. Those that have not ended ask again."""
    asks = {}
    for row, draws in answers.items():
        if not hasattr(running[row], "send"):
            raise UserError("The sampler must be a generator: a function that yields an Ask.")
        try:
            asks[row] = running[row].send(draws)
        except StopIteration:
            continue
        if not isinstance(asks[row], Ask):
            raise UserError(f"The sampler must yield an Ask, not a {type(asks[row]).__name__}.")
    return asks


def _stop_rows(state: Sequences, done: int, until: int) -> None:
    """End the rows that have `until` among their first `done` tokens, with nothing given after it."""
    given = ~state.free if state.present is None else ~state.free & state.present
    nothing_given_from = given.flip(1).cumsum(1).flip(1) == 0
    is_end = (state.tokens == until) & state.free & nothing_given_from
    ended = is_end[:, :done].any(1)
    state.tokens[ended, done:] = until
    state.free[ended, done:] = False


class _Calls:
    """The denoiser as a sampler meets it: guided, and after the blocks that are finished.

    The null condition of guidance is the same row with the id V at every given position.
    """

    def __init__(self, denoiser: Denoiser, path: Path, guidance: float, state: Sequences) -> None:
        self.denoiser, self.path, self.guidance = denoiser, path, guidance
        self.device = device_of(denoiser)
        self.cache: BlockCache | None = None
        if path.block_size is not None:
            rows, length = self._with_nulls(state).tokens.shape
            self.cache = cast(BlockDenoiser, denoiser).cache(path.block_size, rows, length)

    def finish(self, block: Sequences) -> None:
        if self.cache:
            self.cache.append(to_device(self._with_nulls(block).tokens, self.device))

    def logits(self, x_t: Sequences, asks: dict[int, Ask]) -> Iterator[tuple[slice, Tensor]]:
        """One network call for all asks, which are by row."""
        rows, asking = torch.tensor(list(asks)), x_t[list(asks)]
        length = x_t.tokens.shape[1]
        positions = _flat_positions(list(asks.values()), length)
        kappa = np.array([ask.kappa for ask in asks.values()], float)
        t = torch.from_numpy(self.path.schedule.time(kappa))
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
        return posterior_logits(
            self.denoiser, self.path, hidden, z, torch.from_numpy(kappa)[positions // length], guide
        )

    def _hidden(self, rows: Tensor, x_t: Sequences, t: Tensor, positions: Tensor) -> Tensor:
        arguments = inputs(self.denoiser, x_t, t, positions)
        if self.cache:
            return checked_states(self.cache.encode(to_device(rows, self.device), *arguments), positions)
        return checked_states(self.denoiser.encode(*arguments), positions)

    def _with_nulls(self, x: Sequences) -> Sequences:
        if self.guidance == 1:
            return x
        both = x[[*range(len(x))] * 2]
        both.tokens[len(x) :][~x.free] = self.path.vocab_size
        return both


def _flat_positions(asks: Sequence[Ask], length: int) -> Tensor:
    """The asks' positions, as indices into their flattened rows."""
    own = [np.asarray(ask.at) for ask in asks]
    if any(each.ndim != 1 or each.dtype.kind not in "iu" for each in own):
        raise UserError("The sampler must ask at an array of indices, [n]: not at one number, nor at a mask.")
    positions = np.concatenate(own).astype(np.int64)
    if len(positions) and not 0 <= positions.min() <= positions.max() < length:
        raise UserError(f"The sampler must ask at indices from 0 to {length - 1}.")
    starts = np.repeat(np.arange(len(asks)) * length, [len(each) for each in own])
    return torch.from_numpy(positions + starts)
