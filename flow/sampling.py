"""Jump first: run samplers so that the network works only where, and when, a token moves.

`sample` answers the pending asks of all rows with one network call. A step in which a row asks for nothing costs
nothing, so every row runs on its own clock.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.products import fixed_weights

from .calls import Calls, CallsAfterBlocks, CallsInWindow, ResizingCalls
from .causal import AskNext, CausalCalls
from .chains import Ask, Chain, Sampler
from .denoiser import Denoiser
from .drawing import Shaping
from .paths.path import Path
from .plain import as_denoiser
from .requirements import always_needs
from .rows import ResizableRow, Sequences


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
    return filled(
        denoiser, path, sampler, start, rngs, shaping, guidance, ends, watch, banned, approximate_cache
    ).tokens


@torch.no_grad()
@fixed_weights()
def filled(
    denoiser: Denoiser,
    path: Path,
    sampler: Sampler,
    start: Sequences,
    rngs: Sequence[Generator],
    shaping: Shaping,
    guidance: float,
    ends: Sequence[int],
    on_step: Callable[[Sequences, list[int]], None],
    banned: Sequence[int | None] | None,
    approximate_cache: int | None,
) -> Sequences:
    """As `sample`, but with the whole rows: where they are free, and how long they are."""
    if approximate_cache:
        check_approximate_cache(denoiser, path)
    state = path.begin(start, rngs)
    on_step(state, [])

    length, rooms = state.tokens.shape[1], [len(tokens) for tokens, _ in start.unpadded()]
    banned = banned or [None] * len(state)
    if always_needs(sampler, "causal"):
        calls = CausalCalls(denoiser, path, guidance, state)
        for rows in _run_causally(calls, sampler, _chains(path, state, rngs, rooms), shaping, banned, ends):
            on_step(state, rows)
        return state

    block_size = path.block_size or approximate_cache or length
    network = _kind_of_calls(path, approximate_cache)(as_denoiser(denoiser, path), path, guidance, state)
    for first in range(0, length, block_size):
        columns = slice(first, first + block_size)
        network.move_to(columns)
        chains = _chains(path, state.columns(columns), rngs, rooms)
        for rows in _run(network, sampler, chains, shaping, banned):
            on_step(state, rows)
        if ends:
            _stop_rows(state, first + block_size, ends)
    return state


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


def _chains(path: Path, x_t: Sequences, rngs: Sequence[Generator], rooms: Sequence[int]) -> dict[int, Chain]:
    """By row, for those that have a free position."""
    chains = {}
    for row, (tokens, free) in enumerate(zip(x_t.tokens.numpy(), x_t.free.numpy(), strict=True)):
        if free.any():
            resizable = ResizableRow.of(x_t, row, rooms[row], path.vocab_size) if path.resizes else None
            chains[row] = Chain(tokens, np.flatnonzero(free), getattr(path, "source", None), rngs[row], path, resizable)
    return chains


def _run(
    network: Calls, sampler: Sampler, chains: dict[int, Chain], shaping: Shaping, banned: Sequence[int | None]
) -> Iterator[list[int]]:
    """Run the rows' samplers to their ends, in place. Yields the rows of each network call, after it."""
    running = {row: sampler(chain) for row, chain in chains.items()}
    asks = _next_asks(running, dict.fromkeys(running))
    while rows := list(asks):
        with_bans = [ask if banned[row] is None else replace(ask, banned=banned[row]) for row, ask in asks.items()]
        draws = network.path.answer(with_bans, [chains[row].rng for row in rows], network.logits(asks), shaping)
        asks = _next_asks(running, dict(zip(rows, draws, strict=True)))
        yield rows


def _run_causally(
    network: CausalCalls,
    sampler: Sampler,
    chains: dict[int, Chain],
    shaping: Shaping,
    banned: Sequence[int | None],
    ends: Sequence[int],
) -> Iterator[list[int]]:
    """As `_run`, for a sampler that asks for the next token's law."""
    if any(np.ptp(chain.free) >= len(chain.free) for chain in chains.values()):
        raise UserError("This sampler draws from left to right, so it cannot be given text between two gaps.")
    running = {row: sampler(chain) for row, chain in chains.items()}
    asks = _next_asks(running, dict.fromkeys(running), AskNext)
    while rows := list(asks):
        asks = _next_asks(running, network.answer(asks, banned, shaping), AskNext)
        for row in rows:
            tokens, free = chains[row].tokens, chains[row].free
            if len(found := np.flatnonzero(np.isin(tokens[free], ends))):
                tokens[free[found[0] :]] = tokens[free[found[0]]]
                asks.pop(row, None)
        yield rows


def _next_asks(running: dict[int, Any], answers: Mapping[int, Any], kind: type = Ask) -> dict[int, Any]:
    """Send each row's sampler its answer. Those that have not ended ask again."""
    asks = {}
    for row, draws in answers.items():
        if not hasattr(running[row], "send"):
            raise UserError("The sampler must be a generator: a function that yields an Ask.")
        try:
            asks[row] = running[row].send(draws)
        except StopIteration:
            continue
        if not isinstance(asks[row], kind):
            raise UserError(f"The sampler must yield an {kind.__name__}, not a {type(asks[row]).__name__}.")
    return asks


def _stop_rows(state: Sequences, done: int, ends: Sequence[int]) -> None:
    """End the rows that have one of `ends` among their first `done` tokens, with nothing given after it."""
    given = ~state.free if state.present is None else ~state.free & state.present
    nothing_given_from = given.flip(1).cumsum(1).flip(1) == 0
    is_end = torch.isin(state.tokens, torch.tensor(ends)) & state.free & nothing_given_from
    ended = is_end[:, :done].any(1)
    state.tokens[ended, done:] = ends[-1]
    state.free[ended, done:] = False
