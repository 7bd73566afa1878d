"""Jump first: run samplers so that the network works only where, and when, a token moves.

`sample` answers the pending asks of all rows with one network call. A step in which a row asks for nothing costs
nothing, so every row runs on its own clock.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from .chains import Ask, Chain, Sampler
from .denoiser import BlockCache, BlockDenoiser, Denoiser, full_precision, inputs, moved, posterior_logits
from .drawing import Shaping, answer
from .path import MixturePath
from .rows import Sequences


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    path: MixturePath,
    sampler: Sampler,
    start: Sequences,
    rngs: Sequence[Generator],
    *,
    shaping: Shaping = Shaping(),
    guidance: float = 1.0,
    until: int | None = None,
    on_step: Callable[[Tensor, list[int]], None] | None = None,
) -> Tensor:
    """Fill the free positions of `start`, and return the tokens, [B, L]. Both are on the CPU.

    A row's result depends on its own generator alone. With blocks, the sampler runs on each in turn, and a row that has
    drawn `until` after its last given token stops: its later blocks are filled with that token. `on_step` gets the
    tokens and the rows that asked, at the start and after every network call. It must copy the tokens to keep them.
    """
    state = replace(start, tokens=start.tokens.clone(), free=start.free.clone())
    for tokens, free, rng in zip(state.tokens.numpy(), state.free.numpy(), rngs, strict=True):
        tokens[free] = path.source.sample(rng, int(free.sum()))
    on_step = on_step or (lambda tokens, rows: None)
    on_step(state.tokens, [])

    length, size = state.tokens.shape[1], path.block_size or state.tokens.shape[1]
    network = _Calls.start(denoiser, path, guidance, state)
    for first in range(0, length, size):
        block = state.columns(slice(first, first + size))
        for rows in _fill(network, sampler, block, rngs, shaping):
            on_step(state.tokens, rows)
        network.finish(block)
        if until is not None:
            _stop_rows(state, first + size, until)
    return state.tokens


def _fill(
    network: "_Calls", sampler: Sampler, x_t: Sequences, rngs: Sequence[Generator], shaping: Shaping
) -> Iterator[list[int]]:
    """Run the rows' samplers to their ends, in place. Yields the rows of each network call, after it."""
    running = {
        row: sampler(Chain(tokens, np.flatnonzero(free), network.path.source, rngs[row]))
        for row, (tokens, free) in enumerate(zip(x_t.tokens.numpy(), x_t.free.numpy(), strict=True))
        if free.any()
    }
    asks = {row: ask for row, steps in running.items() if (ask := next(steps, None))}
    while rows := list(asks):
        answers = answer([*asks.values()], [rngs[row] for row in rows], network.logits(x_t, asks), shaping)
        for row, draws in zip(rows, answers, strict=True):
            try:
                asks[row] = running[row].send(draws)
            except StopIteration:
                del asks[row]
        yield rows


def _stop_rows(state: Sequences, done: int, until: int) -> None:
    """End the rows that have `until` among their first `done` tokens, with nothing given after it."""
    given = ~state.free if state.present is None else ~state.free & state.present
    nothing_given_from = given.flip(1).cumsum(1).flip(1) == 0
    ended = ((state.tokens == until) & state.free & nothing_given_from)[:, :done].any(1)
    state.tokens[ended, done:], state.free[ended, done:] = until, False


@dataclass(frozen=True)
class _Calls:
    """The denoiser as a sampler meets it: guided, and after the blocks that are finished.

    With guidance the posterior is softmax(w·log p_cond + (1 − w)·log p_null), where the null condition is the same row
    with the id V at every given position. The head is linear and the two weights sum to 1, so mixing the hidden states
    gives exactly that posterior, and the head runs only once.
    """

    denoiser: Denoiser
    path: MixturePath
    guidance: float
    cache: BlockCache | None = None

    @classmethod
    def start(cls, denoiser: Denoiser, path: MixturePath, guidance: float, state: Sequences) -> "_Calls":
        calls = cls(denoiser, path, guidance)
        if path.block_size is None:
            return calls
        cache = cast(BlockDenoiser, denoiser).cache(path.block_size, *calls._with_nulls(state).tokens.shape)
        return replace(calls, cache=cache)

    def finish(self, block: Sequences) -> None:
        if self.cache:
            self.cache.append(moved(self._with_nulls(block).tokens, self.denoiser.head.weight.device))

    def logits(self, x_t: Sequences, asks: dict[int, Ask]) -> Iterator[tuple[slice, Tensor]]:
        """One network call for all asks, which are by row."""
        rows, asking, length = torch.tensor(list(asks)), x_t[list(asks)], x_t.tokens.shape[1]
        at = torch.from_numpy(np.concatenate([ask.at + i * length for i, ask in enumerate(asks.values())]))
        kappa = np.array([ask.kappa for ask in asks.values()], float)
        t = torch.from_numpy(self.path.schedule.time(kappa))
        if self.guidance == 1:
            hidden = self._hidden(rows, asking, t, at)
        else:
            rows, twice = torch.cat([rows, rows + len(x_t)]), torch.cat([at, at + asking.tokens.numel()])
            given, null = full_precision(self._hidden(rows, self._with_nulls(asking), t.repeat(2), twice)).chunk(2)
            hidden = null.lerp(given, self.guidance)
        z = asking.tokens.flatten()[at]
        return posterior_logits(self.denoiser, self.path.source, hidden, z, torch.from_numpy(kappa)[at // length])

    def _hidden(self, rows: Tensor, x_t: Sequences, t: Tensor, at: Tensor) -> Tensor:
        arguments = inputs(self.denoiser, x_t, t, at)
        if self.cache:
            return self.cache.encode(moved(rows, arguments[0].device), *arguments)
        return self.denoiser.encode(*arguments)

    def _with_nulls(self, x: Sequences) -> Sequences:
        if self.guidance == 1:
            return x
        both = x[[*range(len(x))] * 2]
        both.tokens[len(x) :][~x.free] = self.path.source.vocab_size
        return both
