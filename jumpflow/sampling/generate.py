"""Drawing many samples: from options and prompts to the engine's requests, and from those back to text."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice, zip_longest
from typing import cast

import numpy as np
import torch

from ..batches.edits import EditLayout
from ..batches.layout import Layout
from ..batches.records import RecordLayout
from ..config.fields import listed
from ..config.inference import SampleOptions
from ..errors import UserError
from ..flow import Path, Shaping
from ..flow.adapters import as_network
from ..flow.cuda_graphs import Replayed
from ..flow.decoding import LeftToRight, decoding_for
from ..flow.engine import Engine, Filter, Request
from ..flow.sequences import TokenSequence
from ..flow.steering.particles import ParticleGroup
from ..flow.steering.regex import MatchesAnywhere, MatchesFromTheLeft
from ..flow.steering.reweighting import Reweighted
from ..parts.model import Model
from ..parts.needs import check_keys
from ..system.packing import fixed_weights
from ..system.ranks import Ranks
from ..tokens.bans import banned_ids
from ..tokens.tokenizers import Identity
from .choice import bind_sampler, sampler_name
from .conditions import check_conditions, warn_if_given_text_is_new, with_typed_values
from .edits import PartialEdit
from .matching import Gaps, Matching
from .partial import PartialSample
from .prompts import Prompt
from .records import PartialRecord
from .samples import Cost, Sample
from .steering import Steering

log = logging.getLogger(__name__)
KINDS: dict[type, type[PartialSample]] = {Layout: PartialSample, EditLayout: PartialEdit, RecordLayout: PartialRecord}
Watcher = Callable[[Sequence[int], Sequence[TokenSequence]], None]
"""Gets the numbers of the running samples, and their tokens and free positions as they stand, after every step."""


class Sampling:
    """Iterate over it for `num_samples` samples of each prompt, in order. Making it checks all options and prompts.

    A sample joins the engine as another one ends, so memory does not grow with their number. With `seeds`, a prompt's
    samples follow from its own one, wherever it stands.
    """

    def __init__(
        self,
        model: Model,
        options: SampleOptions,
        prompts: Sequence[Prompt],
        ranks: Ranks = Ranks(),
        seeds: Sequence[int] = (),
    ) -> None:
        prompts = with_typed_values(prompts, model, options)
        self.model, self.options, self.prompts, self.ranks, self.layout = model, options, prompts, ranks, model.layout
        self.seeds = seeds
        self.watchers: list[Watcher] = []
        self.abandoned: set[int] = set()
        """A watcher adds the numbers of samples that it has no more use for. They are dropped, and never yielded."""
        self.cost, self.cut_off = Cost(), 0
        self.idle_inputs: set[str] = set()
        self.format, self.stop = model.prompt_format(options), listed(options.stop)
        self.is_chat = self.format.style == "chat" or any(prompt.conversation for prompt in prompts)
        check_keys(vars(options), model.blueprint, model.network)
        self._check_options()
        self.steering = Steering(options, model)

        # A reply is a response, as is what follows a prompt of the data, or any prompt of a pretrained decoder.
        responds = any(prompt.ids or (prompt.text and model.blueprint.context) for prompt in prompts)
        kind = KINDS[type(self.layout)]
        self.ends = kind.stop_tokens(model, options, is_response=self.is_chat or responds)
        of_prompt = partial(kind.of, prompt_format=self.format, model=model, options=options, ends=self.ends)
        self.unstarted = lru_cache(maxsize=256)(lambda number: of_prompt(prompts[number]))
        """The sample of a prompt, by its number, before anything is drawn."""

        self.sampler_name = sampler_name(options, model)
        length = min(options.length or options.max_new_tokens or self.layout.width, self.layout.widest.width)
        self.sampler = bind_sampler(options, model, length, self.steering.particles)
        self.shaping = Shaping(
            options.temperature, options.top_k, options.top_p, banned_ids(options.ban, model.tokenizer)
        )
        self.network = as_network(model.network, model.path)
        self.decoding = decoding_for(model.path, self.sampler, options.approximate_cache)
        if self.network.frozen_causal and not isinstance(self.decoding, LeftToRight):
            log.warning("This model was trained to draft, and not to sample as a flow. Use sampler=speculative.")
        if options.cuda_graph:
            self.network = self._replayed()
        self._check_prompts()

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

    def _check_prompts(self) -> None:
        """Also find what the prompts have in common: the longest sequence, and the gaps that `regex` is to fill."""
        model, options, banned, all_gaps = self.model, self.options, self.shaping.banned, set()
        self.longest = self.most_drawn = 0
        for sample in map(self.unstarted, range(len(self.prompts))):
            check_conditions(model, options, sample.prompt, sample.canvas, self.is_chat)
            sample.check_order(is_causal=isinstance(self.decoding, LeftToRight))
            if len(banned) >= model.tokenizer.vocab_size - 1 and set(sample.never_drawn) - set(banned):
                raise UserError("ban leaves only the EOS, which is not drawn in a gap or by an edit flow.")
            self.longest = max(self.longest, sample.canvas.layout.length)
            self.most_drawn = max(self.most_drawn, int(sample.sequence.free.sum()))
            if options.regex is not None:
                all_gaps.add(Gaps.of(sample.canvas))
        warn_if_given_text_is_new(model, self.prompts, self.is_chat)
        self.matching = None
        if options.regex is not None:
            open_ended = self.layout.rows != "document"
            self.matching = Matching(options.regex, model.tokenizer, all_gaps, banned, self.ends, open_ended)

    def _replayed(self) -> Replayed:
        if self.options.approximate_cache:
            raise UserError("cuda_graph needs calls of one shape, and those with an approximate_cache keep changing.")
        if self.model.device.type != "cuda":
            raise UserError(f"cuda_graph needs a CUDA device, and this model is on the {self.model.device.type}.")
        return Replayed(self.network)

    def __len__(self) -> int:
        return len(self.prompts) * self.options.num_samples

    def __iter__(self) -> Iterator[Sample]:
        """The ranks take the samples in turn, and share them a batch at a time."""
        ranks, effective_sizes = self.ranks, []
        mine = (each for each in self.steps(range(ranks.rank, len(self), ranks.size)) if isinstance(each, Sample))
        per_rank = self.model.sequences_at_once(self.options.batch_size, 0) if ranks.size > 1 else 1
        for _ in range(0, len(self), per_rank * ranks.size):
            by_rank = ranks.gathered(list(islice(mine, per_rank)))
            for sample in filter(None, chain.from_iterable(zip_longest(*by_rank))):
                self.cut_off += sample.finish_reason == "length"
                effective_sizes += [sample.effective_size] if sample.effective_size else []
                yield sample
        if effective_sizes:
            self.steering.report(effective_sizes)
        for name in sorted(self.idle_inputs) if self.cost.calls else ():
            log.warning(f"The network takes {name}, which sampler={self.sampler_name} never gave it.")

    def steps(self, numbers: Iterable[int]) -> Iterator[Sample | dict[int, ParticleGroup]]:
        """Draw these samples.

        After each step it yields the running ones by number, and then any finished ones in order.
        """
        batch_size = self.model.sequences_at_once(self.options.batch_size, self.longest)
        engine, packed = Engine(self.network, self.model.path, batch_size), self.model.packed_weights()
        self.idle_inputs = engine.idle_inputs
        waiting, at_once = iter(numbers), max(1, batch_size // self.steering.particles)
        running: dict[int, ParticleGroup] = {}
        started: dict[int, Sample | None] = {}  # in order, until they are yielded
        while True:
            began, calls = time.perf_counter(), engine.calls
            # None of this may hold while the generator is suspended.
            with self.model.running(), torch.no_grad(), fixed_weights(packed):
                if joining := {
                    number: self._begin(number, engine) for number in islice(waiting, at_once - len(running))
                }:
                    running |= joining
                    started |= dict.fromkeys(joining)
                    self._show(running)
                if not running:
                    return
                engine.step()
                for group in running.values() if self.steering.particles > 1 else ():
                    group.after_step(engine)
                self._show(running)
                for number, group in list(running.items()):
                    if number in self.abandoned:
                        del running[number], started[number]
                        for request in group.requests:
                            engine.cancel(request)
                    elif not any(each.ask for each in group.requests) and not self._slide(group, engine):
                        started[number] = self._finish(number, running.pop(number))
            self.cost.calls += engine.calls - calls
            self.cost.seconds += time.perf_counter() - began
            yield running
            while started and (sample := started[first := next(iter(started))]):
                del started[first]
                yield sample

    def _begin(self, number: int, engine: Engine) -> ParticleGroup:
        prompt, repeat = divmod(number, self.options.num_samples)
        key = [self.seeds[prompt], repeat] if self.seeds else [self.options.seed, number]
        rng, window = np.random.default_rng(key), self.unstarted(prompt).seeded(key).next_window()
        assert window is not None
        rngs = [rng] if self.steering.particles == 1 else rng.spawn(self.steering.particles)
        return self.steering.group([self._add(*window, own, None, engine) for own in rngs], rng)

    def _add(
        self,
        sample: PartialSample,
        sequence: TokenSequence,
        rng: np.random.Generator,
        before: Request | None,
        engine: Engine,
    ) -> Request:
        """Start drawing one window of a sample."""
        is_a_particle, log_factors = self.steering.particles > 1, sample.log_factors() + self.steering.log_factors
        own_filter = Reweighted(log_factors) if log_factors else Filter()
        if self.matching and isinstance(self.decoding, LeftToRight):
            own_filter = MatchesFromTheLeft(self.matching.constraint(sample, before), is_a_particle)
        elif self.matching:
            own_filter = MatchesAnywhere(
                self.matching.constraint(sample, before), cast(Path, self.model.path), is_a_particle
            )
        request = Request(
            sequence,
            self.sampler,
            rng,
            self.decoding,
            shaping=replace(self.shaping, banned=(*self.shaping.banned, *sample.never_drawn)),
            guidance=self.options.guidance,
            filter=own_filter,
            has_ended=sample.ends_with if self.ends or self.stop else None,
            can_fork=is_a_particle and self.steering.resamplings > 0,
            context=sample,
        )
        engine.add(request)
        return request

    def _slide(self, group: ParticleGroup, engine: Engine) -> bool:
        """Move the particles on to their next window. Returns whether any has one."""
        has_more = False
        for number, request in enumerate(group.requests):
            request.context.check_drawn(request.given, request.sequence, self.shaping.banned, self.sampler_name)
            if window := as_it_stands(request).next_window():
                group.replace(number, self._add(*window, request.rng, request, engine))
                group.points_passed, has_more = 0, True
        return has_more

    def _show(self, running: dict[int, ParticleGroup]) -> None:
        """The watchers follow each sample's first particle."""
        for watch in self.watchers:
            watch(list(running), [as_it_stands(group.requests[0]).sequence for group in running.values()])

    def _finish(self, number: int, group: ParticleGroup) -> Sample:
        winner, reward = self.steering.decide(group, [as_it_stands(request) for request in group.requests])
        for watch in self.watchers if self.steering.particles > 1 else ():
            watch([number], [winner.sequence])
        tokenizer, (sequence, finish_reason, stop_token) = self.model.tokenizer, winner.finished()
        tokens, is_drawn, sample = sequence.tokens, sequence.free, winner.as_sample()
        if self.matching:
            self.matching.check(sample.response)
        if isinstance(tokenizer, Identity):  # an EOS of our own is not in the user's vocabulary
            is_theirs = tokens < tokenizer.size
            tokens, is_drawn = tokens[is_theirs], is_drawn[is_theirs]
        self.cost.passes += group.passes
        self.cost.tokens += int(is_drawn.sum())
        return replace(
            sample,
            tokens=tokens.tolist(),
            generated=tokens[is_drawn].tolist(),
            calls=group.passes,
            reward=reward,
            effective_size=group.effective_size if len(group.requests) > 1 else None,
            finish_reason=finish_reason,
            stop_token=stop_token,
        )

    def warn_if_cut_off(self) -> None:
        """Running text has no end to miss, and nor has a document that fills the sequence that it was trained in."""
        is_limited = self.options.length or self.options.max_new_tokens or self.model.blueprint.context
        if self.cut_off and (
            not self.layout.keeps_places or (self.ends and (is_limited or not self.layout.holds_whole_documents))
        ):
            log.warning(
                f"{self.cut_off:,} of {len(self):,} sample(s) were cut off before they ended. "
                "To let them go on, raise max_new_tokens or length."
            )

    def total_cost(self) -> Cost:
        """The cost of sampling, summed over all ranks. Every rank must ask."""
        costs = self.ranks.gathered(self.cost)
        calls, passes, tokens = np.sum([(cost.calls, cost.passes, cost.tokens) for cost in costs], axis=0).tolist()
        return Cost(calls, passes, tokens, self.cost.seconds)


def as_it_stands(request: Request) -> PartialSample:
    """The sample that a request draws a window of."""
    sample: PartialSample = request.context.with_window(request.sequence)
    return sample
