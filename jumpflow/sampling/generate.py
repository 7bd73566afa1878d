"""Drawing many samples, in batches and over the ranks."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import flow
from ..config.fields import listed
from ..config.inference import SampleOptions
from ..errors import UserError
from ..flow.graphs import Replayed
from ..flow.particles import Population
from ..flow.requirements import always_needs
from ..flow.sampling import Filling, check_approximate_cache
from ..parts.model import Model
from ..rows.layout import Row, collate
from ..system.products import PackedWeights, fixed_weights
from ..system.ranks import Ranks
from ..tokens.bans import banned_ids
from ..tokens.tokenizers import Identity
from .canvas import canvas
from .choice import bind_sampler, sampler_name
from .conditions import check_conditions, check_resizing
from .drafts import Draft, ResizingDraft
from .matching import Matching
from .prompts import Prompt
from .steering import Contest, Steering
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
    """The network passes that it took. With guidance, each call takes two. Those of all its particles count."""
    reward: float | None = None
    effective_size: float | None = None
    """Of its particles, at its least."""
    finish_reason: str = "stop"
    """`stop` if it ended by itself, at a stop string or with its last gap, and `length` if it ran out of room."""
    stop_token: int | None = field(default=None, repr=False)
    """The one that it ended at, which is not among its `tokens`."""

    def record(self) -> dict[str, Any]:
        names = ("text", "tokens", "prompt", "label", "response", "finish_reason", "calls", "reward", "effective_size")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass
class Cost:
    """`calls` counts calls of the network, each on a batch, and `rows` the rows in them. `tokens` were drawn."""

    calls: int = 0
    rows: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Sampling:
    """Iterate over it for `num_samples` samples of each prompt, in order. Making it checks all options and prompts.

    With `seeds`, a prompt's samples follow from its own one, wherever it stands.
    """

    def __init__(
        self,
        model: Model,
        options: SampleOptions,
        prompts: Sequence[Prompt],
        ranks: Ranks = Ranks(),
        seeds: Sequence[int] = (),
    ) -> None:
        self.seeds, self.steering = seeds, Steering(options, model.path)
        self.model, self.options, self.prompts, self.ranks, self.layout = model, options, prompts, ranks, model.layout
        self.watchers: list[Watcher] = []
        self.cost, self.cut_off = Cost(), 0
        self.format, self.stop = model.prompt_format(options), listed(options.stop)
        self.is_chat = self.format.style == "chat" or any(prompt.conversation for prompt in prompts)
        self._check_options()
        self.ends = self._ends()
        self.canvases = [canvas(prompt, self.format, self.layout, options, bool(self.ends)) for prompt in prompts]
        self.sampler_name = sampler_name(options, model)
        length = min(options.length or options.max_new_tokens or self.layout.width, self.layout.widest.width)
        self.sampler = bind_sampler(options, model, length, self.steering.particles)
        banned = banned_ids(options.ban, model.tokenizer)
        needs_text = self.layout.resizes or any(own.has_gaps for own in self.canvases)
        if needs_text and len({*banned, *self.layout.eos}) == model.tokenizer.vocab_size:
            raise UserError("ban leaves only the EOS, which is not drawn in a gap or by an edit flow.")
        self.shaping = flow.Shaping(options.temperature, options.top_k, options.top_p, banned)
        check_conditions(model, options, prompts, self.canvases, self.is_chat)
        if options.approximate_cache:
            check_approximate_cache(model.network, model.path)
        self.network = self._replayed() if options.cuda_graph else model.network
        self._check_order()
        if self.layout.resizes:
            check_resizing(model, options, self.canvases)
        self.matching = None
        if options.regex is not None:
            open_ended = self.layout.rows != "document"
            self.matching = Matching(options.regex, model.tokenizer, self.canvases, banned, self.ends, open_ended)

    def _check_options(self) -> None:
        options, widest = self.options, self.layout.widest.width
        if options.length and options.max_new_tokens:
            raise UserError("Give length or max_new_tokens, not both: length counts the prompt too.")
        if (options.length or 0) > widest and self.layout.holds_whole_documents:
            raise UserError(f"This model was trained on whole documents, so length is at most {widest}.")
        if options.chat is False and self.is_chat:
            raise UserError("A conversation always goes through the chat template. Leave out chat=false.")
        if "" in self.stop:
            raise UserError("stop has an empty text, which would end every response at once.")
        if self.stop and options.regex is not None:
            raise UserError("stop could cut a response short of matching regex. Give one of them.")
        if any("\\n" in stop for stop in self.stop):
            log.warning("In stop, \\n is a backslash and an n. In bash, a line break is written stop=$'\\n'.")

    def _check_order(self) -> None:
        is_causal = always_needs(self.sampler, "causal")
        if block_size := self.model.path.block_size:
            for own, prompt in zip(self.canvases, self.prompts, strict=True):
                check_order(own.row, own.layout.head(prompt.label), own.layout, block_size, is_causal)
        if getattr(self.model.network, "frozen_causal", False) and not is_causal:
            log.warning("This model was trained to draft, and not to sample as a flow. Use sampler=speculative.")

    def _ends(self) -> list[int]:
        """The tokens at which a sample stops. A match ends at one, whatever `stop_at_eos` says.

        By default, all but running text stops: a document, a reply, the response to a prompt of the data, and whatever
        a pretrained decoder writes after a prompt.
        """
        stops = self.options.stop_at_eos
        if stops is None:
            responds = any(prompt.ids or (prompt.text and self.model.blueprint.context) for prompt in self.prompts)
            stops = bool(self.layout.eos) and (self.layout.rows == "document" or self.is_chat or responds)
        if stops and not self.layout.eos:
            raise UserError("stop_at_eos needs an EOS, and this model was trained without data.eos_id.")
        if (not stops and self.options.regex is None) or self.layout.resizes:
            return []
        return self.layout.stop_tokens

    def _replayed(self) -> Replayed:
        model = self.model
        if model.path.block_size or model.path.resizes or self.options.approximate_cache:
            raise UserError("cuda_graph needs calls of one shape, and those with a cache or with edits keep changing.")
        if not getattr(model.network, "fits_a_graph", False):
            raise UserError("cuda_graph needs a network with fits_a_graph = True, such as transformer or dit.")
        if model.device.type != "cuda":
            raise UserError(f"cuda_graph needs a CUDA device, and this model is on the {model.device.type}.")
        return Replayed(model.network)

    def __len__(self) -> int:
        return len(self.prompts) * self.options.num_samples

    def __iter__(self) -> Iterator[Sample]:
        effective_sizes: list[float] = []
        longest = max((own.layout.length for own in self.canvases), default=0)
        rows = self.model.rows_at_once(self.options.batch_size, longest)
        at_once = max(1, rows // self.steering.particles) * self.ranks.size
        for first in range(0, len(self), at_once):
            started = time.perf_counter()
            numbers = np.arange(first, min(len(self), first + at_once))
            mine = self._batch(np.array_split(numbers, self.ranks.size)[self.ranks.rank].tolist())
            samples = [sample for batch in self.ranks.gathered(mine) for sample in batch]
            self.cost.seconds += time.perf_counter() - started
            self.cut_off += sum(sample.finish_reason == "length" for sample in samples)
            effective_sizes += [sample.effective_size for sample in samples if sample.effective_size]
            if numbers[-1] == len(self) - 1 and effective_sizes:
                self.steering.report(effective_sizes)
            yield from samples

    def warn_if_cut_off(self) -> None:
        """Running text has no end to miss, and nor has a document that fills the row that it was trained in."""
        is_limited = self.options.length or self.options.max_new_tokens or self.model.blueprint.context
        if self.cut_off and (
            self.layout.resizes or (self.ends and (is_limited or not self.layout.holds_whole_documents))
        ):
            log.warning(
                f"{self.cut_off:,} of {len(self):,} sample(s) were cut off before they ended. "
                "To give them more room, raise max_new_tokens or length."
            )

    def total_cost(self) -> Cost:
        """Over all ranks. Every rank must ask."""
        costs = self.ranks.gathered(self.cost)
        calls, rows, tokens = np.sum([(cost.calls, cost.rows, cost.tokens) for cost in costs], axis=0).tolist()
        return Cost(calls, rows, tokens, self.cost.seconds)

    def _batch(self, numbers: list[int]) -> list[Sample]:
        contests = [self._contest(number) for number in numbers]
        with self._running(PackedWeights()):
            for _ in self._steps(contests):
                pass
        return self._winners(numbers, contests)

    def partial_responses(self) -> Iterator[str | Sample]:
        """The first sample's response so far, after each network call, and at last the sample itself."""
        contest, packed, over = self._contest(0), PackedWeights(), object()
        self.watchers.append(lambda numbers, rows: None)  # a draft is kept up to date only while it is watched
        steps = self._steps([contest])
        while True:
            with self._running(packed):  # none of this may hold while the caller's own code runs
                if next(steps, over) is over:
                    break
            yield contest.drafts[0].written_out()[1]
        (sample,) = self._winners([0], [contest])
        self.cut_off += sample.finish_reason == "length"
        yield sample

    @contextmanager
    def _running(self, packed: PackedWeights) -> Iterator[None]:
        with self.model.running(), torch.no_grad(), fixed_weights(packed):
            yield

    def _steps(self, contests: list[Contest]) -> Iterator[None]:
        """Draw these samples, a window at a time, and pause after each network call."""
        drafts = [draft for contest in contests for draft in contest.drafts]
        while rows := {draft: row for draft in drafts if (row := draft.next_row())}:
            yield from self._fill(rows, contests)

    def _winners(self, numbers: list[int], contests: list[Contest]) -> list[Sample]:
        winners = self.steering.decide(contests)
        for watch in self.watchers if self.steering.particles > 1 else ():  # they have followed the first particles
            watch(numbers, [draft.row for draft, _ in winners])
        samples = [self._finished(*each) for each in zip(contests, winners, strict=True)]
        self.cost.rows += sum(sample.calls for sample in samples)
        self.cost.tokens += sum(len(sample.generated) for sample in samples)
        return samples

    def _contest(self, number: int) -> Contest:
        prompt, repeat = divmod(number, self.options.num_samples)
        seed = [self.seeds[prompt], repeat] if self.seeds else [self.options.seed, number]
        rng, count = np.random.default_rng(seed), self.steering.particles
        kind, block_size = ResizingDraft if self.layout.resizes else Draft, self.model.path.block_size
        drafts = [
            kind(number, self.prompts[prompt], self.canvases[prompt], own, block_size, self.ends, self.stop)
            for own in ([rng] if count == 1 else rng.spawn(count))
        ]
        return Contest(drafts, Population(count, rng))

    def _fill(self, rows: dict[Draft, Row], contests: list[Contest]) -> Iterator[None]:
        """Draw one row of each of these drafts, into its place there."""
        drafts, shown = list(rows), [contest.drafts[0] for contest in contests]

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
                watch([draft.number for draft in shown], [draft.row for draft in shown])

        def has_stopped(row: int, tokens: np.ndarray) -> bool:
            return drafts[row].supposing(Row(tokens, rows[drafts[row]].free)).has_stop_string()

        start = collate(list(rows.values()))
        filling = Filling(
            self.network,
            self.model.path,
            self.sampler,
            [draft.rng for draft in drafts],
            shaping=self.shaping,
            guidance=self.options.guidance,
            ends=self.ends,
            on_step=on_step,
            banned=[self.model.tokenizer.eos if draft.canvas.has_gaps else None for draft in drafts],
            approximate_cache=self.options.approximate_cache,
            constraints=[self.matching.constraint(draft) for draft in drafts] if self.matching else None,
            particles=self.steering.particles_of(drafts, start, contests),
            has_stopped=has_stopped if self.stop and not self.layout.resizes else None,
        )
        yield from filling.steps(start)
        if not self.layout.resizes:
            self._check_drawn(start, filling.state.tokens)
        copy_back(filling.state)

    def _check_drawn(self, start: flow.Sequences, tokens: Tensor) -> None:
        drawn, sampler = tokens[start.free], f"sampler={self.sampler_name}"
        if left := int(((drawn < 0) | (drawn >= self.model.tokenizer.vocab_size)).sum()):
            raise UserError(f"{sampler} ended with {left} position(s) masked, or at an id that is no token.")
        if len(found := np.intersect1d(np.setdiff1d(drawn, self.ends), self.shaping.banned)):
            raise UserError(f"{sampler} wrote the banned token {found[0]}, without having drawn it.")
        given = ~start.free if start.present is None else ~start.free & start.present
        if not tokens[given].equal(start.tokens[given]):
            raise UserError(f"{sampler} changed a given token. It may write at chain.free only.")

    def _finished(self, contest: Contest, winner: tuple[Draft, float | None]) -> Sample:
        draft, reward = winner
        tokenizer, (row, finish_reason, stop_token) = self.model.tokenizer, draft.finish()
        tokens, is_drawn = row.tokens, row.free
        text, response = draft.written_out()
        if self.matching:
            self.matching.check(response)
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
            calls=sum(each.calls for each in contest.drafts),
            reward=reward,
            effective_size=contest.population.effective_size if len(contest.drafts) > 1 else None,
            finish_reason=finish_reason,
            stop_token=stop_token,
        )
