"""The sampling engine: it answers the pending asks of many sequences with one call of the network.

A sampler asks only where, and when, a token may move, so every sequence runs on its own clock. Each is a `Request` with
all of its own state, and can join or leave at any step.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from .adapters import as_network
from .chains import Chain, Sampler
from .decoding import Decoding, HasEnded, Query, decoding_for
from .draw import LazyOutputs, Shaping
from .kv_cache import KVCache
from .named import OF_THE_HEAD, shapes_of_inputs, wanted_outputs, with_inputs
from .network import STATE, hidden_and_named
from .paths.process import Process
from .sequences import Sequences, TokenSequence
from .view import View

T = TypeVar("T")


class Filter:
    """Stands between the network and one request's sampler. This one changes nothing; those in `steering/` do."""

    log_weight: Callable[[], float] | None = None
    """Gives what the last answer adds to a particle's weight, once the sampler has written what it keeps."""

    @property
    def kind(self) -> Any:
        """Requests can share a draw if their filters have the same."""
        return type(self)

    def widened(self, request: "Request", ask: Any) -> Any:
        """What the network is asked in place of `ask`."""
        return ask

    @staticmethod
    def answers(
        requests: Sequence["Request"], asks: Sequence[Any], queries: Sequence[Query], outputs: LazyOutputs
    ) -> list[Any]:
        """Answer the `asks` of requests that have the same shaping. `outputs` is for the widened `queries`."""
        return requests[0].decoding.answers(queries, [each.rng for each in requests], outputs, requests[0].shaping)


@dataclass(eq=False)
class Request:
    """One sequence to sample. Its result depends on its own generator alone."""

    given: TokenSequence
    """Its free positions are to be drawn."""
    sampler: Sampler
    rng: Generator
    decoding: Decoding = field(default_factory=Decoding)
    shaping: Shaping = Shaping()
    guidance: float = 1.0
    filter: Filter = field(default_factory=Filter)
    has_ended: HasEnded | None = None
    can_fork: bool = False
    context: Any = None
    """For the caller. A fork has the same."""
    carries_state: bool = False
    """The engine sets this, as its network does or does not."""
    states: Sequence[Tensor] = ()
    """What its last call gave, [L, ...], on the network's device. With guidance, its twin has one of its own."""
    sequence: TokenSequence = field(init=False)
    """What the sampler writes to."""
    ask: Any = field(default=None, init=False)
    """What the sampler waits for, or None once it has finished."""
    passes: int = field(default=0, init=False)
    """The network passes that it has taken. With guidance, each call takes two."""

    def begin(self, path: Process, sequence: TokenSequence) -> None:
        self.sequence = sequence
        chain = Chain(sequence.tokens, np.flatnonzero(sequence.free), self.rng, path, sequence, self.carries_state)
        self._steps = self.decoding.run(self.sampler, chain, self.has_ended)
        self._start = sequence.copy() if self.can_fork else sequence
        self._history: list[tuple[Any, Any]] = []  # each answer, with the state that the generator then had

    def send(self, answer: Any) -> None:
        if self.can_fork and self.decoding.needs_history:
            self._history.append((answer, self.rng.bit_generator.state))
        try:
            self.ask = self._steps.send(answer)
        except StopIteration:
            self.ask = None

    def forked(self, path: Process, rng: Generator) -> "Request":
        """A copy that goes on with its own random numbers. A running sampler cannot be copied, so it is run again."""
        assert self.can_fork, "only a request with can_fork keeps what a copy needs"
        child = replace(self, rng=rng, filter=copy.copy(self.filter))
        child.sequence = self.sequence.copy()
        if self.ask is None:
            return child
        if not self.decoding.needs_history:
            child.begin(path, child.sequence)
            child.send(None)
            return child
        own_state = rng.bit_generator.state
        child.begin(path, self._start.copy())
        for answer, state in self._history:
            rng.bit_generator.state = state
            child.send(answer)
        rng.bit_generator.state = own_state
        if not np.array_equal(child.sequence.tokens, self.sequence.tokens):
            raise UserError("particles needs a sampler that takes all its random numbers from chain.rng.")
        return child


class Engine:
    """A call of the network takes at most `batch_size` requests. Use it without gradients."""

    def __init__(self, network: Any, path: Process, batch_size: int | None = None) -> None:
        self.network, self.path, self.batch_size = as_network(network, path), path, batch_size
        self.slots: dict[Request, list[int]] = {}
        """The running requests. With guidance, a request has a second slot, for its unconditional twin."""
        self.caches: dict[int, KVCache] = defaultdict(KVCache)
        """By the number of slots per request, so that a request's slots are always neighbours."""
        self.calls = 0
        self.idle_inputs = set(self.network.input_names) - {STATE}
        """Those of the network's inputs that no call has had."""

    def add(self, request: Request) -> None:
        request.carries_state = self.network.carries_state
        request.begin(self.path, self.path.begin(request.given, request.rng))
        request.send(None)
        self._admit(request)

    def fork(self, parent: Request, rng: Generator) -> Request:
        child = parent.forked(self.path, rng)
        self._admit(child)
        for source, target in zip(self.slots.get(parent, ()), self.slots.get(child, ()), strict=False):
            self.caches[len(self.slots[child])].copy(source, target)
        return child

    def cancel(self, request: Request) -> None:
        slots = self.slots.pop(request, [])
        for slot in slots:
            self.caches[len(slots)].release(slot)

    def step(self) -> None:
        """Answer every running request's ask, and let its sampler go on to the next. Those that finish leave."""
        for request, answer in self.answers({request: request.ask for request in self.slots}, advance=True).items():
            request.send(answer)
            if request.ask is None:
                self.cancel(request)

    def answers(self, asks: dict[Request, Any], advance: bool = False) -> dict[Request, Any]:
        """Requests share a call if they are decoded and guided alike. Their states stay as they are, or `advance`."""

        def kind_of_call(each: Request) -> Any:
            return each.decoding, each.guidance, shapes_of_inputs(asks[each]), *each.given.inputs

        answers: dict[Request, Any] = {}
        for alike in _grouped(sorted(asks, key=self.slots.__getitem__), kind_of_call):
            size = self.batch_size or len(alike)
            for first in range(0, len(alike), size):
                answers |= self._answers_of_one_call(alike[first : first + size], asks, advance)
        return answers

    def _answers_of_one_call(self, batch: list[Request], asks: dict[Request, Any], advance: bool) -> dict[Request, Any]:
        """Answer the asks of one call of the network. Asks that are shaped and filtered alike share a draw too."""
        queries = [Query(each.sequence, each.filter.widened(each, asks[each]), self.slots[each][0]) for each in batch]
        outputs, counts = self._call(batch, queries, advance)
        answers: dict[Request, Any] = {}
        for numbers in _grouped(range(len(batch)), lambda number: (batch[number].shaping, batch[number].filter.kind)):
            requests, own_queries = [batch[number] for number in numbers], [queries[number] for number in numbers]
            own_outputs = outputs if len(requests) == len(batch) else outputs[_outputs_of(numbers, counts)]
            own_asks = [asks[each] for each in requests]
            drawn = requests[0].filter.answers(requests, own_asks, own_queries, own_outputs)
            if any(ask.want for ask in own_asks):
                wanted = wanted_outputs(own_asks, own_queries, own_outputs, requests[0].shaping)
                drawn = [replace(draws, outputs=own) for draws, own in zip(drawn, wanted, strict=True)]
            answers |= zip(requests, drawn, strict=True)
        return answers

    def _call(self, requests: list[Request], queries: list[Query], advance: bool) -> tuple[LazyOutputs, list[int]]:
        """Run the network once. Returns its outputs, and how many of them each request has."""
        decoding, guidance, copies = requests[0].decoding, requests[0].guidance, len(self.slots[requests[0]])
        if copies == 2:
            twins = (
                Query(each.sequence.unconditional(self.path.vocab_size), each.ask, each.slot + 1) for each in queries
            )
            queries = [each for pair in zip(queries, twins, strict=True) for each in pair]
        view, counts = decoding.view(queries, self.network, self.path, self.caches[copies])
        hidden, named = self._run(view, requests, [each.ask for each in queries], advance)
        fields = None
        if view.fields is not None:
            fields = torch.from_numpy(np.concatenate([each.sequence.fields[each.ask.at] for each in queries[::copies]]))  # type: ignore[index]
        if copies == 2:
            pairs = np.stack([_outputs_of(range(twin, len(queries), 2), counts) for twin in (0, 1)], axis=1)
            index = to_device(torch.from_numpy(pairs), hidden.device)
            hidden, named = hidden[index], {name: values[index[:, 0]] for name, values in named.items()}
        self.calls += 1
        for request in requests:
            request.passes += copies
        return LazyOutputs(self.network, self.path, hidden, fields, guidance, named), counts[::copies]

    def _run(
        self, view: View, requests: list[Request], asks: list[Any], advance: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The hidden states, and the further outputs that are wanted. There is an ask for each sequence of the view."""
        copies, carries_state = len(asks) // len(requests), self.network.carries_state
        if carries_state or any(ask.inputs for ask in asks):
            states = [state for each in requests for state in each.states or [None] * copies]  # type: ignore[list-item]
            view = with_inputs(view, asks, states, self.network.device_of_weights())
        self.idle_inputs.difference_update(view.inputs)
        names = {name for ask in asks for name in ask.want if name not in OF_THE_HEAD}
        hidden, named, state = hidden_and_named(self.network, view, names, with_state=carries_state and advance)
        if state is not None:
            for request, own in zip(requests, state.split(copies), strict=True):
                request.states = own[:, : len(request.sequence)].unbind()
        return hidden, named

    def _admit(self, request: Request) -> None:
        if request.ask is not None:
            copies = 1 if request.guidance == 1 else 2
            self.slots[request] = [self.caches[copies].take_slot() for _ in range(copies)]


def _grouped(items: Iterable[T], key: Callable[[T], Any]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _outputs_of(numbers: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    """The indices of some queries' outputs, where each query has so many, one after the other."""
    return np.flatnonzero(np.isin(np.arange(len(counts)), numbers).repeat(counts))


@torch.no_grad()
def sample(
    network: Any,
    path: Process,
    sampler: Sampler,
    start: Sequences,
    rngs: Sequence[Generator],
    *,
    shaping: Shaping = Shaping(),
    guidance: float = 1.0,
    approximate_cache: int | None = None,
) -> Tensor:
    """Draw the free positions of `start`, and return the tokens, [B, L], with the id V as padding.

    Both are on the CPU.
    """
    engine = Engine(network, path)
    decoding = decoding_for(path, sampler, approximate_cache)
    requests = [
        Request(each, sampler, rng, decoding, shaping, guidance)
        for each, rng in zip(start.unpadded(), rngs, strict=True)
    ]
    for request in requests:
        engine.add(request)
    while engine.slots:
        engine.step()
    tokens = torch.full_like(start.tokens, path.vocab_size)
    for own, request in zip(tokens.numpy(), requests, strict=True):
        own[: len(request.sequence)] = request.sequence.tokens
    return tokens
