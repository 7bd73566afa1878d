"""Drawing many samples, in batches and over the ranks."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from .. import flow
from ..config.inference import SampleOptions
from ..errors import UserError
from ..flow.graphs import Replayed
from ..flow.requirements import always_needs
from ..flow.sampling import check_approximate_cache, filled
from ..parts.model import Model
from ..rows.layout import Row, collate
from ..system.ranks import Ranks
from ..tokens.chat import Chat
from ..tokens.tokenizers import Identity
from .choice import bind_sampler
from .drafts import Draft, ResizingDraft
from .prompts import Prompt, canvas, chat_canvas
from .windows import check_order

log = logging.getLogger(__name__)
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
    response: str = ""
    """Their text. That of several gaps is joined."""
    calls: int = 0
    """The network passes that it took. With guidance, each call takes two."""

    def record(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("text", "tokens", "prompt", "label", "response", "calls")}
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
        chat = model.chat if options.chat else None
        self.canvases = [
            chat_canvas(prompt, self.layout, length, chat) if chat else canvas(prompt, self.layout, length, data.paired)
            for prompt in prompts
        ]
        self.heads = [self.layout.head(prompt.label) for prompt in prompts]
        self.sampler = bind_sampler(options, model, min(length, self.layout.width))
        self.shaping = flow.Shaping(options.temperature, options.top_k, options.top_p)
        self._check_conditions()
        if options.approximate_cache:
            check_approximate_cache(model.network, model.path)
        self.network = self._replayed() if options.cuda_graph else model.network
        self._check_order()
        if self.layout.resizes:
            self._check_resizing()
        self.ends, self.length = self._ends(chat), length

    def _check_order(self) -> None:
        is_causal = always_needs(self.sampler, "causal")
        if block_size := self.model.path.block_size:
            for own, head in zip(self.canvases, self.heads, strict=True):
                check_order(own.row, head, self.layout, block_size, is_causal)
        if getattr(self.model.network, "frozen_causal", False) and not is_causal:
            log.warning("This model was trained to draft, and not to sample as a flow. Use sampler=speculative.")

    def _ends(self, chat: Chat | None) -> list[int]:
        """The tokens at which a sample stops."""
        stops = self.options.stop_at_eos
        if stops is None:
            stops = self.layout.rows == "document" or self.options.chat
        if stops and not self.layout.eos:
            raise UserError("stop_at_eos needs an EOS, and this model was trained without data.eos_id.")
        if not stops or self.layout.resizes:
            return []
        return chat.ends if chat else self.layout.eos

    def _check_resizing(self) -> None:
        """With masks, any revealed token stands for given text. Here the network must have seen some."""
        data = self.model.config.data
        if self.options.stop_at_eos is False:
            raise UserError("This model chooses where a text ends, so stop_at_eos cannot be turned off.")
        for own in self.canvases:
            first, *others = (given for given, _ in own.sizes)
            if any(others) and not data.span_rate:
                raise UserError("This model was trained with data.span_rate=0, so it takes no text after a gap.")
            if first and not (data.prefix_rate or data.span_rate or data.paired):
                raise UserError("This model was trained with data.prefix_rate=0, so it takes no prompt.")

    def _replayed(self) -> Replayed:
        model = self.model
        if model.path.block_size or model.path.resizes or self.options.approximate_cache:
            raise UserError("cuda_graph needs calls of one shape, and those with a cache or with edits keep changing.")
        if not getattr(model.network, "fits_a_graph", False):
            raise UserError("cuda_graph needs a network with fits_a_graph = True, such as transformer or dit.")
        if model.device.type != "cuda":
            raise UserError(f"cuda_graph needs a CUDA device, and this model is on the {model.device.type}.")
        return Replayed(model.network)

    def _check_conditions(self) -> None:
        """A blank means nothing to a model that never saw one there, as a dropped condition or as a mask."""
        data, guided = self.model.config.data, self.options.guidance != 1
        unlabelled = any(prompt.label is None for prompt in self.prompts)
        if self.layout.labels and not data.condition_dropout and (guided or unlabelled):
            raise UserError(
                "This model was trained with data.condition_dropout=0, so it needs label= and takes no guidance."
            )
        pairs = zip(self.prompts, self.canvases, strict=True)
        has_no_condition = any(prompt.label is None and own.row.free.all() for prompt, own in pairs)
        if guided and has_no_condition:
            raise UserError("Guidance steers towards a prompt or a label. Give one of them.")
        had_prompts = data.paired or (self.options.chat and self.layout.rows == "document")
        had_conditions = had_prompts or self.layout.labels or data.prefix_rate or data.span_rate
        saw_blanks = had_conditions and data.condition_dropout
        knows_masks = self.model.path.masks and not self.model.path.block_size
        if guided and not saw_blanks and not knows_masks:
            raise UserError(
                "With blocks or this source, guidance needs a model that was trained with conditions that drop out: "
                "prompts, labels, data.prefix_rate or data.span_rate, and data.condition_dropout."
            )

    def __len__(self) -> int:
        return len(self.prompts) * self.options.num_samples

    def __iter__(self) -> Iterator[Sample]:
        out_of_room = 0
        for first in range(0, len(self), self.options.batch_size * self.ranks.size):
            started = time.perf_counter()
            numbers = np.arange(first, min(len(self), first + self.options.batch_size * self.ranks.size))
            mine = self._batch(np.array_split(numbers, self.ranks.size)[self.ranks.rank].tolist())
            batches = self.ranks.gathered(mine)
            self.cost.seconds += time.perf_counter() - started
            out_of_room += sum(count for _, count in batches)
            if out_of_room and numbers[-1] == len(self) - 1:
                log.warning(
                    f"{out_of_room:,} of {len(self):,} sample(s) reached length={self.length:,}, and could grow no "
                    "further. They may lack tokens."
                )
            yield from (sample for batch, _ in batches for sample in batch)

    def total_cost(self) -> Cost:
        """Over all ranks. Every rank must ask."""
        costs = self.ranks.gathered(self.cost)
        calls, rows, tokens = np.sum([(cost.calls, cost.rows, cost.tokens) for cost in costs], axis=0).tolist()
        return Cost(calls, rows, tokens, self.cost.seconds)

    def _batch(self, numbers: list[int]) -> tuple[list[Sample], int]:
        """The samples, and how many of them ran out of room."""
        drafts = [self._draft(number) for number in numbers]
        while rows := {draft: row for draft in drafts if (row := draft.next_row())}:
            self._fill(rows, drafts)
        samples = [self._finished(draft) for draft in drafts]
        self.cost.rows += sum(sample.calls for sample in samples)
        self.cost.tokens += sum(len(sample.generated) for sample in samples)
        return samples, sum(draft.ran_out_of_room for draft in drafts)

    def _draft(self, number: int) -> Draft:
        prompt, rng = number // self.options.num_samples, np.random.default_rng([self.options.seed, number])
        kind = ResizingDraft if self.layout.resizes else Draft
        block_size = self.model.path.block_size
        return kind(number, self.prompts[prompt], self.canvases[prompt], self.layout, rng, block_size, self.ends)

    def _fill(self, rows: dict[Draft, Row], batch: list[Draft]) -> None:
        """Draw one row of each of these samples, into its place there."""
        drafts = list(rows)

        def copy_back(state: flow.Sequences) -> None:
            for draft, (tokens, free) in zip(drafts, state.unpadded(), strict=True):
                draft.take(Row(tokens, free))

        def on_step(state: flow.Sequences, asked: list[int]) -> None:
            self.cost.calls += bool(asked)
            for row in asked:
                drafts[row].calls += 1 if self.options.guidance == 1 else 2
            if self.watchers or self.layout.resizes:  # a row may fill its room, and then shrink
                copy_back(state)
            for watch in self.watchers:
                watch([draft.number for draft in batch], [draft.row for draft in batch])

        start = collate(list(rows.values()))
        with self.model.running():
            state = filled(
                self.network,
                self.model.path,
                self.sampler,
                start,
                [draft.rng for draft in drafts],
                shaping=self.shaping,
                guidance=self.options.guidance,
                ends=self.ends,
                on_step=on_step,
                banned=[self.model.tokenizer.eos if draft.canvas.has_gaps else None for draft in drafts],
                approximate_cache=self.options.approximate_cache,
            )
        if not self.layout.resizes:
            self._check_drawn(start, state.tokens)
        copy_back(state)

    def _check_drawn(self, start: flow.Sequences, tokens: Tensor) -> None:
        drawn, sampler = tokens[start.free], f"sampler={self.options.sampler}"
        if left := int(((drawn < 0) | (drawn >= self.model.tokenizer.vocab_size)).sum()):
            raise UserError(f"{sampler} ended with {left} position(s) masked, or at an id that is no token.")
        given = ~start.free if start.present is None else ~start.free & start.present
        if not tokens[given].equal(start.tokens[given]):
            raise UserError(f"{sampler} changed a given token. It may write at chain.free only.")

    def _finished(self, draft: Draft) -> Sample:
        tokenizer, (row, canvas) = self.model.tokenizer, draft.result()
        tokens, is_drawn = row.tokens, row.free
        text, response = canvas.written_out(tokens.tolist(), tokenizer)
        if isinstance(tokenizer, Identity):  # an EOS of our own is not in the user's vocabulary
            is_theirs = tokens < tokenizer.size
            tokens, is_drawn = tokens[is_theirs], is_drawn[is_theirs]
        return Sample(
            text=text,
            tokens=tokens.tolist(),
            prompt=draft.prompt.text,
            label=draft.prompt.label,
            generated=tokens[is_drawn].tolist(),
            response=response,
            calls=draft.calls,
        )
