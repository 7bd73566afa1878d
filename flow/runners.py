"""The running samplers of a batch: each row's generator, and what it waits for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from jumpflow.errors import UserError

from .causal import AskNext
from .chains import Ask, Chain, Sampler
from .paths.path import Path
from .rows import ResizableRow, Sequences


@dataclass
class _History:
    """All that a sampler has been given: its row, and each answer, with the state that its generator then had."""

    start: Sequences
    answers: list[tuple[Any, Mapping[str, Any]]] = field(default_factory=list)


class Runners:
    """They write to `state`, within the columns `block`. `rooms` has the most tokens that each row may hold."""

    kind: type = Ask

    def __init__(
        self,
        sampler: Sampler,
        path: Path,
        state: Sequences,
        block: slice,
        rngs: Sequence[Generator],
        rooms: Sequence[int],
        may_fork: bool,
    ) -> None:
        self.sampler, self.path, self.state, self.block, self.rngs, self.rooms = (
            sampler,
            path,
            state,
            block,
            rngs,
            rooms,
        )
        self.x_t = state.columns(block)
        rows = np.flatnonzero(self.x_t.free.any(1)).tolist()
        self.histories = {row: _History(state[[row]]) for row in rows} if may_fork else {}
        self.running = {row: sampler(self._chain(row)) for row in rows}
        self.asks: dict[int, Any] = {}
        """By rising row, for those that have not ended."""
        self.send(dict.fromkeys(rows))

    def _chain(self, row: int) -> Chain:
        path, free = self.path, np.flatnonzero(self.x_t.free.numpy()[row])
        resizable = ResizableRow.of(self.x_t, row, self.rooms[row], path.vocab_size) if path.resizes else None
        return Chain(self.x_t.tokens.numpy()[row], free, getattr(path, "source", None), self.rngs[row], path, resizable)

    def send(self, answers: Mapping[int, Any]) -> None:
        """Give each row's sampler its answer. Those that have not ended ask again."""
        for row, answer in answers.items():
            if not hasattr(self.running[row], "send"):
                raise UserError("The sampler must be a generator: a function that yields an Ask.")
            if row in self.histories:
                self.histories[row].answers.append((answer, self.rngs[row].bit_generator.state))
            try:
                ask = self.asks[row] = self.running[row].send(answer)
            except StopIteration:
                self.asks.pop(row, None)
                continue
            if not isinstance(ask, self.kind):
                raise UserError(f"The sampler must yield an {self.kind.__name__}, not a {type(ask).__name__}.")

    def shares_done(self) -> np.ndarray:
        """Of each row's block, from 0 to 1."""
        return np.array([self.asks[row].kappa if row in self.asks else 1.0 for row in range(len(self.state))])

    def fork(self, row: int, parent: int) -> None:
        """Make a row a copy of another, but for its random numbers."""
        self.asks.pop(row, None)
        if parent in self.asks:
            self._catch_up(row, parent)
            self.asks = dict(sorted(self.asks.items()))
        else:
            self.state.write(row, self.state[[parent]])

    def _catch_up(self, row: int, parent: int) -> None:
        """A generator cannot be copied, so a new one is given all that the parent's was."""
        history, bits = self.histories[parent], self.rngs[row].bit_generator
        own_bits = bits.state
        self.state.write(row, history.start)
        self.histories[row], self.running[row] = _History(history.start), self.sampler(self._chain(row))
        for answer, bits.state in history.answers:
            self.send({row: answer})
        bits.state = own_bits
        if not self.state.tokens[row].equal(self.state.tokens[parent]):
            raise UserError("particles needs a sampler that takes all its random numbers from chain.rng.")


class CausalRunners(Runners):
    """For a sampler that asks for the next token's distribution.

    A row stops at the first of `ends` that it draws, or once it `has_stopped`. Its last token then fills the rest.
    """

    kind = AskNext

    def __init__(
        self,
        sampler: Sampler,
        path: Path,
        state: Sequences,
        rngs: Sequence[Generator],
        ends: Sequence[int],
        has_stopped: Callable[[int, np.ndarray], bool] | None,
    ) -> None:
        if any(np.ptp(free) >= len(free) for free in map(np.flatnonzero, state.free.numpy()) if len(free)):
            raise UserError("This sampler draws from left to right, so it cannot be given text between two gaps.")
        self.ends, self.has_stopped = ends, has_stopped
        super().__init__(sampler, path, state, slice(0, state.tokens.shape[1]), rngs, (), may_fork=False)

    def send(self, answers: Mapping[int, Any]) -> None:
        super().send(answers)
        for row in answers:
            tokens, free = self.state.tokens.numpy()[row], np.flatnonzero(self.state.free.numpy()[row])
            found = np.flatnonzero(np.isin(tokens[free], self.ends))
            if not len(found) and self.has_stopped and self.has_stopped(row, tokens):
                found = np.flatnonzero(tokens[free] < self.path.vocab_size)[-1:]
            if len(found):
                tokens[free[found[0] :]] = tokens[free[found[0]]]
                self.asks.pop(row, None)

    def shares_done(self) -> np.ndarray:
        is_waiting = self.state.free & (self.state.tokens == self.path.vocab_size)
        return 1 - (is_waiting.sum(1) / self.state.free.sum(1).clamp_min(1)).numpy()

    def _catch_up(self, row: int, parent: int) -> None:
        """The text so far is all that the rest depends on. Old answers would be large."""
        self.state.write(row, self.state[[parent]])
        chain = self._chain(row)
        self.running[row] = self.sampler(replace(chain, free=chain.masked()))
        self.send({row: None})
