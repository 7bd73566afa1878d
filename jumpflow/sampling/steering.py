"""What steers a sampling, and what each way of steering needs of the other options."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from ..config.inference import SampleOptions
from ..config.parts import is_users
from ..errors import UserError
from ..flow import Path, Sequences
from ..flow.particles import Particles, Population
from ..parts.code import Code
from ..parts.scorers import Scorer
from ..rows.layout import Row
from .drafts import Draft

log = logging.getLogger(__name__)
PARTICLES = 8  # with a reward
RESAMPLINGS = 4
COLLAPSED = 1.5  # an effective size below this, or below a twentieth of the particles


@dataclass(frozen=True)
class Contest:
    """The particles of one sample. Without steering there is one."""

    drafts: list[Draft]
    population: Population


class Steering:
    def __init__(self, options: SampleOptions, path: Path) -> None:
        self.particles = options.particles or (PARTICLES if options.reward else 1)
        self.resamplings = RESAMPLINGS if options.resamplings is None else options.resamplings
        self.weight = 1.0 if options.reward_weight is None else options.reward_weight
        self._check_particles(options)
        if options.regex is not None:
            self._check_regex(options, path)
        self.reward = None
        if options.reward:
            if not is_users(options.reward):
                raise UserError(f"reward must be FILE.py:NAME or package.module:NAME, not {options.reward!r}.")
            self.reward = Scorer("reward", options.reward, Code.named("reward", options.reward))
            self.reward.refuse_if_it_needs_references("In sampling there are none.")

    def _check_particles(self, options: SampleOptions) -> None:
        if options.reward_weight is not None and not options.reward:
            raise UserError("reward_weight has no effect without reward=FILE.py:NAME.")
        if self.particles == 1:
            if options.reward or options.resamplings is not None:
                raise UserError("reward and resamplings act by choosing among particles. Set particles to 2 or more.")
        elif not options.reward and options.regex is None:
            raise UserError("particles are weighed by a reward or a regex. Give one of them.")
        elif options.approximate_cache and self.resamplings:
            raise UserError("A particle cannot be copied within an approximate_cache. Set resamplings=0.")

    def _check_regex(self, options: SampleOptions, path: Path) -> None:
        if path.resizes or path.output_size:
            raise UserError("regex needs positions that stay in place, and this model's edits move them.")
        if options.corrections:
            raise UserError("corrections changes one token at a time, which could undo a match of regex. Leave it out.")
        if self.particles == 1:
            return
        if not path.masks or options.eta:
            raise UserError(
                "With regex, a reward or particles needs tokens that stay once drawn: the mask source, without eta."
            )
        if options.top_k or options.top_p < 1 or not options.temperature or options.greedy_last:
            raise UserError(
                "With regex, particles needs draws that can reach every match. "
                "Leave out top_k, top_p and greedy_last, and keep temperature above 0."
            )

    def particles_of(self, drafts: Sequence[Draft], start: Sequences, contests: Sequence[Contest]) -> Particles | None:
        """For a batch, `start`, that has a row of each of these drafts."""
        if self.particles == 1:
            return None
        places = {draft: (own.population, number) for own in contests for number, draft in enumerate(own.drafts)}

        def estimate(rows: Sequence[int], completed: Sequences) -> np.ndarray:
            pairs = zip(rows, completed.unpadded(), strict=True)
            return self.weight * self._rewards([drafts[row].supposing(Row(*own)) for row, own in pairs])

        def on_fork(row: int, parent: int) -> None:
            drafts[row].become(drafts[parent])
            start.write(row, start[[parent]])  # a later window is given what its own particle drew

        return Particles(
            [places[draft] for draft in drafts], self.resamplings, estimate if self.reward else None, on_fork
        )

    def decide(self, contests: Sequence[Contest]) -> list[tuple[Draft, float | None]]:
        """One of each contest's finished drafts, drawn by its weight, and its reward."""
        if self.particles == 1 or not contests:
            return [(contest.drafts[0], None) for contest in contests]
        drafts = [draft for contest in contests for draft in contest.drafts]
        rewards = self._rewards(drafts) if self.reward else np.zeros(len(drafts))
        winners = []
        for contest, own in zip(contests, np.split(rewards, len(contests)), strict=True):
            contest.population.reweigh(list(range(self.particles)), self.weight * own)
            chosen = contest.population.choose()
            winners.append((contest.drafts[chosen], float(own[chosen]) if self.reward else None))
        return winners

    def _rewards(self, drafts: Sequence[Draft]) -> np.ndarray:
        assert self.reward is not None
        texts, responses = zip(*(draft.written_out() for draft in drafts), strict=True)
        prompts, references = [draft.prompt.text for draft in drafts], [None] * len(drafts)
        return self.reward.each({"texts": texts, "responses": responses, "prompts": prompts, "references": references})

    def report(self, effective_sizes: Sequence[float]) -> None:
        typical = median(effective_sizes)
        log.info(f"Of {self.particles:,} particles, the effective sample size fell to {typical:.1f} (the median).")
        if typical < max(COLLAPSED, self.particles / 20):
            advice = "lower reward_weight" if self.reward else "a pattern that suits the model better"
            log.warning(
                f"The particles collapsed to an effective sample size of {typical:.1f}, so the samples may be far from "
                f"the law that they aim at. Use more particles, or {advice}."
            )
