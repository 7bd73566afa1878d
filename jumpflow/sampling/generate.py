"""Drawing many samples: in batches, over the ranks, and through a sliding window where they outgrow a row."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from .. import flow
from ..blueprint import Model
from ..config.inference import SampleOptions
from ..data.layout import Row, collate
from ..data.tokenizers import Identity
from ..errors import UserError
from ..ranks import Ranks
from .choice import bind_sampler
from .prompts import Prompt, canvas

# Gets the numbers of a batch's samples, and their tokens and free positions as they stand, after every network call.
Watcher = Callable[[Sequence[int], Sequence[Row]], None]


@dataclass(frozen=True)
class Sample:
    text: str
    """The prompt's text included."""
    tokens: list[int]
    prompt: str | None = None
    label: str | None = None
    generated: list[int] = field(default_factory=list, repr=False)
    """The tokens that were drawn, not given."""

    def record(self) -> dict[str, Any]:
        values = {"text": self.text, "tokens": self.tokens, "prompt": self.prompt, "label": self.label}
        return {name: value for name, value in values.items() if value is not None}


@dataclass
class Cost:
    """`calls` counts calls of the network, each on a batch, and `rows` the rows in them. `tokens` were drawn."""

    calls: int = 0
    rows: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Sampling:
    """Iterate over it for `num_samples` samples of each prompt, in order. Making it checks all options and prompts."""

    def __init__(self, model: Model, options: SampleOptions, prompts: Sequence[Prompt], ranks: Ranks = Ranks()) -> None:
        self.model, self.options, self.prompts, self.ranks, self.layout = model, options, prompts, ranks, model.layout
        self.watchers: list[Watcher] = []
        self.cost = Cost()
        data, length = model.config.data, options.length or model.layout.width
        if length > self.layout.width and self.layout.rows == "document" and data.crop != "random":
            raise UserError(f"This model was trained on whole documents, so length is at most {self.layout.width}.")
        self.canvases = [canvas(prompt, self.layout, length, data.paired) for prompt in prompts]
        self.heads = [self.layout.head(prompt.label) for prompt in prompts]
        self.sampler = bind_sampler(options, model.config.flow, min(length, self.layout.width))
        self.shaping = flow.Shaping(options.temperature, options.top_k, options.top_p)
        self._check_conditions()
        self.denoiser: flow.Denoiser = _Counted(model.network, self.cost)
        if options.guidance != 1:
            self.denoiser = flow.Guided(self.denoiser, options.guidance)

    def _check_conditions(self) -> None:
        """A blank means nothing to a model that never saw one there. In text, the mask source knows it as its mask."""
        data, guided = self.model.config.data, self.options.guidance != 1
        unlabelled = any(prompt.label is None for prompt in self.prompts)
        if self.layout.labels and not data.condition_dropout and (guided or unlabelled):
            raise UserError(
                "This model was trained with data.condition_dropout=0, so it needs label= and takes no guidance."
            )
        if guided and any(
            p.label is None and row.free.all() for p, row in zip(self.prompts, self.canvases, strict=True)
        ):
            raise UserError("Guidance steers towards a prompt or a label. Give one of them.")
        saw_blanks = data.condition_dropout and (
            data.paired or self.layout.labels or data.prefix_rate or data.span_rate
        )
        if guided and not saw_blanks and not isinstance(self.model.path.source, flow.MaskSource):
            raise UserError(
                "With this source, guidance needs a model that was trained with conditions, and with dropping them: "
                "prompts, labels, data.prefix_rate or data.span_rate, and data.condition_dropout."
            )

    def __len__(self) -> int:
        return len(self.prompts) * self.options.num_samples

    def __iter__(self) -> Iterator[Sample]:
        for first in range(0, len(self), self.options.batch_size * self.ranks.size):
            started = time.perf_counter()
            numbers = np.arange(first, min(len(self), first + self.options.batch_size * self.ranks.size))
            mine = self._batch(np.array_split(numbers, self.ranks.size)[self.ranks.rank].tolist())
            batches = self.ranks.gathered(mine)
            self.cost.seconds += time.perf_counter() - started
            yield from (sample for batch in batches for sample in batch)

    def total_cost(self) -> Cost:
        """Over all ranks. Every rank must ask."""
        costs = self.ranks.gathered(self.cost)
        calls, rows, tokens = np.sum([(cost.calls, cost.rows, cost.tokens) for cost in costs], axis=0).tolist()
        return Cost(calls, rows, tokens, self.cost.seconds)

    def _batch(self, numbers: list[int]) -> list[Sample]:
        prompts = [number // self.options.num_samples for number in numbers]
        rngs = [np.random.default_rng([self.options.seed, number]) for number in numbers]
        rows = [Row(self.canvases[prompt].tokens.copy(), self.canvases[prompt].free) for prompt in prompts]
        windows = [self._windows(row, self.heads[prompt]) for row, prompt in zip(rows, prompts, strict=True)]
        while current := {i: window for i, pending in enumerate(windows) if (window := next(pending, None))}:
            starts, places = zip(*current.values(), strict=True)
            on_step = partial(self._show, numbers, rows, places)
            with self.model.autocast():
                own = [rngs[i] for i in current]
                flow.sample(self.denoiser, self.model.path, self.sampler, collate(starts), own, self.shaping, on_step)
        self.cost.tokens += sum(int(row.free.sum()) for row in rows)
        return [self._finished(row, self.prompts[prompt]) for row, prompt in zip(rows, prompts, strict=True)]

    def _show(self, numbers: list[int], rows: list[Row], places: Sequence[np.ndarray], tokens: Tensor) -> None:
        """Copy the windows' tokens into their canvases, and let the watchers see them."""
        for drawn, place in zip(tokens.numpy()[:, len(self.heads[0]) :], places, strict=True):
            place[:] = drawn[: len(place)]
        for watch in self.watchers:
            watch(numbers, rows)

    def _windows(self, row: Row, head: list[int]) -> Iterator[tuple[Row, np.ndarray]]:
        """The rows that fill a canvas, each with its part of the canvas. Each sees half of the one before."""
        width, size, done = self.layout.width, len(row.tokens), 0
        while done < size:
            start = max(0, min(done - width // 2, size - width))
            place = row.tokens[start : start + width]
            free = row.free[start : start + width] & (np.arange(start, start + len(place)) >= done)
            # A document that is shorter than its row is told that it ends there.
            ending = self.layout.eos * (width - len(place)) if self.layout.rows == "document" else self.layout.tail
            window = Row.join((head, False), (place, False), (ending, False))
            window.free[len(head) : len(head) + len(place)] = free
            yield window, place
            done = start + len(place)

    def _finished(self, row: Row, prompt: Prompt) -> Sample:
        """A document ends at the first EOS after its last given token."""
        tokenizer, keep = self.model.tokenizer, np.ones_like(row.free)
        if self.layout.rows == "document":
            given = np.flatnonzero(~row.free)
            after = given[-1] + 1 if len(given) else 0
            keep[after:] = np.cumsum(row.tokens[after:] == tokenizer.eos) == 0
        if isinstance(tokenizer, Identity):
            keep &= row.tokens < tokenizer.size  # an EOS of our own is not in the user's vocabulary
        tokens = row.tokens[keep].tolist()
        return Sample(tokenizer.decode(tokens), tokens, prompt.text, prompt.label, row.tokens[keep & row.free].tolist())


class _Counted:
    """A denoiser that counts its work."""

    def __init__(self, network: flow.Denoiser, cost: Cost) -> None:
        self.network, self.cost = network, cost
        self.head, self.predicts_posterior = network.head, network.predicts_posterior

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        self.cost.calls += 1
        self.cost.rows += len(tokens)
        return self.network.encode(tokens, t, at, free, present)
