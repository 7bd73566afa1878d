"""The four orders in which a sequence is decoded: whole, by blocks, in windows, and from left to right.

Each wraps a sampler, and builds the view that answers its asks. `view.py` has a table of those views.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from .chains import Ask, AskNext, Chain, NextTokens, Sampler
from .draw import LazyOutputs, Shaping, draw_next
from .kv_cache import KVCache
from .network import Network
from .paths.process import Process
from .requirements import needs_of
from .sequences import Sequences, TokenSequence, stacked_inputs
from .view import Group, Span, View, whole_view

HasEnded = Callable[[np.ndarray], bool]
"""Whether a sample is complete, given those of its first tokens that are final."""


class Query(NamedTuple):
    """One sequence's part in a call of the network."""

    sequence: TokenSequence
    ask: Any
    slot: int


@dataclass(frozen=True)
class Decoding:
    """The sampler has the whole sequence, and every call runs the network on all of it."""

    needs_history: ClassVar[bool] = True
    """A copy of a running sampler must be given all its answers again. Otherwise the tokens so far are enough."""

    def run(self, sampler: Sampler, chain: Chain, has_ended: HasEnded | None) -> Generator[Any, Any, None]:
        """Run the sampler, and pass its asks on. The sequence is cut short once it `has_ended`, if that saves work."""
        if len(chain.free):
            steps, draws = _generator(sampler, chain), None
            while (ask := _next_ask(steps, draws, Ask)) is not None:
                at = _as_indices(ask.at)
                draws = yield ask if at is ask.at else replace(ask, at=at)

    def view(self, queries: Sequence[Query], network: Network, path: Process, cache: KVCache) -> tuple[View, list[int]]:
        """The view, and how many of its outputs each query has."""
        x_t, asks = Sequences.padded([query.sequence for query in queries]), [query.ask for query in queries]
        counts = [len(ask.at) for ask in asks]
        at = _checked_positions(queries) + np.arange(0, x_t.tokens.numel(), x_t.tokens.shape[1]).repeat(counts)
        t = path.schedule.time(np.array([ask.kappa for ask in asks], float))
        return whole_view(x_t, torch.from_numpy(t), torch.from_numpy(at), network.shifts), counts

    def answers(
        self, queries: Sequence[Query], rngs: Sequence[np.random.Generator], outputs: LazyOutputs, shaping: Shaping
    ) -> list[Any]:
        asks, sequences = [query.ask for query in queries], [query.sequence for query in queries]
        return outputs.process.draw(asks, sequences, rngs, outputs, shaping)

    def progress(self, sequence: TokenSequence, ask: Any) -> float:
        """How far the sequence has come, from 0 to 1. Earlier blocks are clean, and later ones are noise."""
        block = ask.block or range(len(sequence))
        before, within = sequence.free[: block.start].sum(), sequence.free[block.start : block.stop].sum()
        return float((before + ask.kappa * within) / sequence.free.sum())


class Inputs(NamedTuple):
    """One sequence's part of a view with a cache."""

    span: Span
    tokens: np.ndarray
    free: np.ndarray
    kappas: Sequence[float]
    """Of its groups."""
    at: np.ndarray
    """Where outputs are wanted, among these inputs."""


def cached_view(parts: Sequence[Inputs], path: Process, cache: KVCache, clean_block: int) -> View:
    """The inputs of all sequences, end to end and without padding. Their slots must be in rising order."""
    starts = np.cumsum([0, *(len(part.tokens) for part in parts[:-1])])
    at = np.concatenate([part.at for part in parts]) + starts.repeat([len(part.at) for part in parts])
    t = path.schedule.time(np.array([kappa for part in parts for kappa in part.kappas], float))
    return View(
        tokens=torch.from_numpy(np.concatenate([part.tokens for part in parts])[None]),
        free=torch.from_numpy(np.concatenate([part.free for part in parts])[None]),
        t=torch.from_numpy(np.append(1, t)[None].astype(np.float32)),
        at=torch.from_numpy(at),
        spans=tuple(part.span for part in parts),
        clean_block=clean_block,
        cache=cache,
    )


@dataclass(frozen=True)
class Cached(Decoding):
    """The network runs only on the inputs that the KV cache does not stand in for."""

    size: int
    """Of a block."""

    def inputs(self, query: Query, network: Network, path: Process, cache: KVCache) -> Inputs:
        raise NotImplementedError

    def view(self, queries: Sequence[Query], network: Network, path: Process, cache: KVCache) -> tuple[View, list[int]]:
        if queries[0].sequence.fields is not None:
            raise UserError("Sequences with several fields are decoded whole, without blocks or a cache.")
        parts = [self.inputs(query, network, path, cache) for query in queries]
        view = cached_view(parts, path, cache, clean_block=1 if network.causal else self.size)
        if named := stacked_inputs([query.sequence for query in queries]):
            view = replace(view, inputs=named)
        return view, [len(part.at) for part in parts]


class ByBlocks(Cached):
    """The sampler runs on each block in turn. A finished block never changes, so the cache is exact.

    It goes through the network beside the first call for the next block, and so costs no call of its own.
    """

    def run(self, sampler: Sampler, chain: Chain, has_ended: HasEnded | None) -> Generator[Any, Any, None]:
        length = len(chain.tokens)
        for first in np.unique(chain.free // self.size * self.size).tolist():
            block = range(first, min(first + self.size, length))
            free = np.flatnonzero(chain.sequence.free[block.start : block.stop])
            steps = _generator(sampler, replace(chain, tokens=chain.tokens[block.start : block.stop], free=free))
            draws = None
            while (ask := _next_ask(steps, draws, Ask)) is not None:
                draws = yield replace(ask, at=_as_indices(ask.at) + first, block=block)
            if has_ended and has_ended(chain.tokens[: block.stop]):
                chain.sequence.cut(block.stop)
                return

    def view(self, queries: Sequence[Query], network: Network, path: Process, cache: KVCache) -> tuple[View, list[int]]:
        _checked_positions(queries)
        return super().view(queries, network, path, cache)

    def inputs(self, query: Query, network: Network, path: Process, cache: KVCache) -> Inputs:
        (sequence, ask, slot), shift = query, int(network.shifts)
        first, stop = ask.block.start, ask.block.stop
        start = cache.shared_length(slot, sequence.tokens[:first]) // self.size * self.size
        if start < first:
            cache.tokens[slot] = sequence.tokens[:first].copy()
        if shift:  # as in `block_training_view`, the token before the block is needed, and a mask that ends it is not
            start = min(start, max(0, first - 1))
            stop -= stop - first == self.size and stop > 1 and int(sequence.tokens[stop - 1]) == path.vocab_size
        free = sequence.free[start:stop].copy()
        free[: first - start] = False
        span = Span(start, first, (Group(first, stop - first, horizon=first),), slot)
        return Inputs(span, sequence.tokens[start:stop], free, [ask.kappa], np.maximum(ask.at - start - shift, 0))


class InWindows(ByBlocks):
    """The approximate cache, for a model without blocks (Fast-dLLM, arXiv 2505.22618).

    A block's first call runs on the whole sequence, and is exact. Later ones run on the block alone, and see every
    other position as it was then.
    """

    def inputs(self, query: Query, network: Network, path: Process, cache: KVCache) -> Inputs:
        (sequence, ask, slot), shift, length = query, int(network.shifts), len(query.sequence)
        first, stop = max(0, ask.block.start - shift), ask.block.stop
        has_earlier_blocks = cache.shared_length(slot, sequence.tokens[: ask.block.start]) == ask.block.start
        if not has_earlier_blocks or len(cache.tokens[slot]) < length:
            cache.tokens[slot], first, stop = sequence.tokens.copy(), 0, length
        span = Span(first, first, (Group(first, stop - first, horizon=length),), slot)
        kappa, at = self.progress(sequence, ask), np.maximum(ask.at - first - shift, 0)
        return Inputs(span, sequence.tokens[first:stop], sequence.free[first:stop], [kappa], at)


class LeftToRight(Cached):
    """For a sampler that asks for the next token's distribution, of a model that has a causal side."""

    needs_history = False

    def run(self, sampler: Sampler, chain: Chain, has_ended: HasEnded | None) -> Generator[Any, Any, None]:
        if not len(masked := chain.masked()):
            return
        if np.ptp(masked) >= len(masked):
            raise UserError("This sampler draws from left to right, so it cannot be given text between two gaps.")
        steps, answer = _generator(sampler, replace(chain, free=masked)), None
        while (ask := _next_ask(steps, answer, AskNext)) is not None:
            if has_ended and ask.position > masked[0] and has_ended(chain.tokens[: ask.position]):
                chain.sequence.cut(ask.position)
                return
            answer = yield ask

    def inputs(self, query: Query, network: Network, path: Process, cache: KVCache) -> Inputs:
        sequence, ask, slot = query
        known = np.concatenate([sequence.tokens[: ask.position], np.array(ask.drafts, np.int64)])
        if not ask.position:  # a block of masks predicts the first token
            first_block = self.drafts_after(known, 0, [-1], network, path, slot)
            return first_block._replace(at=np.zeros(1, np.int64))
        start = min(cache.shared_length(slot, known), ask.position - 1)
        cache.tokens[slot] = known
        predictors = np.arange(ask.position - 1, len(known))
        inputs = self.drafts_after(known, start, predictors.tolist() * self._drafts(ask), network, path, slot)
        return inputs._replace(at=np.concatenate([predictors - start, inputs.at]))

    def _drafts(self, ask: AskNext) -> bool:
        return ask.drafting and ask.position > 0 and self.size > 1

    def drafts_after(
        self, clean: np.ndarray, start: int, anchors: Sequence[int], network: Network, path: Process, slot: int
    ) -> Inputs:
        """The `clean` tokens from `start` on, and a block of masks after each of the positions `anchors`.

        The clean token predicts the block's first position. So the outputs are those that draft the others.
        """
        masks, drafts = max(1, self.size - network.shifts), self.size - 1
        groups = tuple(Group(anchor + 1, masks, horizon=anchor + 1) for anchor in anchors)
        tokens = np.concatenate([clean[start:], np.full(len(groups) * masks, path.vocab_size)])
        group_ends = len(clean) - start + masks * np.arange(1, len(groups) + 1)
        at = (group_ends[:, None] + np.arange(-drafts, 0)).ravel()
        return Inputs(Span(start, len(clean), groups, slot), tokens, tokens == path.vocab_size, [0.0] * len(groups), at)

    def answers(
        self, queries: Sequence[Query], rngs: Sequence[np.random.Generator], outputs: LazyOutputs, shaping: Shaping
    ) -> list[NextTokens]:
        return self.with_draws(queries, rngs, *self.distributions(queries, outputs, shaping))

    def distributions(
        self, queries: Sequence[Query], outputs: LazyOutputs, shaping: Shaping
    ) -> tuple[Tensor, list[NextTokens]]:
        """All the logits, and answers that are views of them. They stay on the device."""
        chunks = [shaping.without_banned(each) for _, each in outputs.in_chunks()]
        logits = chunks[0] if len(chunks) == 1 else torch.cat(chunks)
        answers, done = [], 0
        for query in queries:
            outcomes, drafts = 1 + len(query.ask.drafts), (self.size - 1) * self._drafts(query.ask)
            own = logits[done : done + outcomes * (1 + drafts)]
            answers.append(NextTokens(own[:outcomes], own[outcomes:].view(outcomes, drafts, logits.shape[1]), shaping))
            done += len(own)
        return logits, answers

    def with_draws(
        self, queries: Sequence[Query], rngs: Sequence[np.random.Generator], logits: Tensor, answers: list[NextTokens]
    ) -> list[NextTokens]:
        """Add the tokens that can be drawn for all the sequences at once. The host waits for the device once."""
        shaping, shapes = answers[0].shaping, [answer.draft_logits.shape[:2] for answer in answers]
        starts = np.cumsum([0, *(outcomes * (1 + drafts) for outcomes, drafts in shapes)])
        if shaping.temperature == 0:
            by_answer = np.split(_on_the_host(*logits.max(-1)), starts[1:-1])
            tables = [
                np.column_stack([own[: shape[0]], own[shape[0] :].reshape(shape)]).tolist()
                for own, shape in zip(by_answer, shapes, strict=True)
            ]
            return [replace(each, token=best[0][0], best=best) for each, best in zip(answers, tables, strict=True)]
        drawing = [number for number, query in enumerate(queries) if query.ask.draw]
        tokens = logits.new_zeros(0, dtype=torch.long)
        if drawing:
            firsts = to_device(torch.from_numpy(starts[drawing]), logits.device)
            own = logits if len(firsts) == len(logits) else logits[firsts]
            tokens = draw_next(own, [rngs[number] for number in drawing], shaping)
        drawn = dict(zip(drawing, _on_the_host(logits.amax(), tokens).tolist(), strict=True))
        return [replace(answer, token=drawn.get(number)) for number, answer in enumerate(answers)]

    def progress(self, sequence: TokenSequence, ask: Any) -> float:
        return float(sequence.free[: ask.position].sum() / sequence.free.sum())


def _on_the_host(largest_logits: Tensor, tokens: Tensor) -> np.ndarray:
    """The tokens, if the logits that they were drawn from are numbers."""
    both = torch.cat([largest_logits.isnan().any()[None].to(tokens), tokens]).cpu().numpy()
    if both[0]:
        raise FloatingPointError("the denoiser's logits are not finite")
    return both[1:]


def decoding_for(path: Process, sampler: Sampler, approximate_cache: int | None = None) -> Decoding:
    """The order that follows from the model and the sampler, or windows of `approximate_cache` positions."""
    if approximate_cache:
        return InWindows(approximate_cache)
    if not path.block_size:
        return Decoding()
    return (LeftToRight if "causal" in needs_of(sampler) else ByBlocks)(path.block_size)


def _generator(sampler: Sampler, chain: Chain) -> Generator[Any, Any, None]:
    if not hasattr(steps := sampler(chain), "send"):
        raise UserError("The sampler must be a generator: a function that yields an Ask.")
    return steps


def _next_ask(steps: Generator[Any, Any, None], answer: Any, kind: type) -> Any:
    """Give a sampler its answer, and return what it asks next, or None if it has finished."""
    try:
        ask = steps.send(answer)
    except StopIteration:
        return None
    if not isinstance(ask, kind):
        raise UserError(f"The sampler must yield an {kind.__name__}, not a {type(ask).__name__}.")
    return ask


def _as_indices(at: Any) -> np.ndarray:
    indices = np.asarray(at)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise UserError("The sampler must ask at an array of indices, [n]: not at one number, nor at a mask.")
    return indices.astype(np.int64, copy=False)


def _checked_positions(queries: Sequence[Query]) -> np.ndarray:
    """All the positions that are asked for, each of which must be within its sampler's chain."""
    own = [query.ask.at for query in queries]
    blocks = [query.ask.block or range(len(query.sequence.tokens)) for query in queries]
    positions = np.concatenate(own)
    starts, stops = np.array([(block.start, block.stop) for block in blocks]).repeat([*map(len, own)], axis=0).T
    if len(outside := ((positions < starts) | (positions >= stops)).nonzero()[0]):
        raise UserError(f"The sampler must ask at indices from 0 to {(stops - starts)[outside[0]] - 1}.")
    return positions
