"""What steers a sampling, and what each way of steering needs of the other options."""

import logging
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.random import Generator

from ..config.inference import SampleOptions
from ..config.parts import is_users
from ..errors import UserError
from ..flow import Process
from ..flow.adapters import can_take
from ..flow.engine import Request
from ..flow.sequences import TokenSequence
from ..flow.steering.particles import ParticleGroup
from ..flow.steering.reweighting import LogFactors, PredictorGuidance
from ..parts.code import Code, Given
from ..parts.model import Model
from ..parts.resolver import resolve
from ..parts.scorers import Scorer
from .choice import samples_causally
from .partial import PartialSample
from .samples import for_scorers

log = logging.getLogger(__name__)
PARTICLES = 8  # with a reward
RESAMPLINGS = 4
COLLAPSED = 1.5  # an effective size below this, or below a twentieth of the particles


class Steering:
    def __init__(self, options: SampleOptions, model: Model) -> None:
        self.particles = options.particles or (PARTICLES if options.reward else 1)
        self.resamplings = RESAMPLINGS if options.resamplings is None else options.resamplings
        self.weight = 1.0 if options.reward_weight is None else options.reward_weight
        self._check_particles(options)
        if options.regex is not None:
            self._check_regex(options, model.path)
        self.log_factors = self._predictor(options, model)
        self.reward, self.structure = None, model.blueprint.structure
        if options.reward:
            if not is_users(options.reward):
                raise UserError(f"reward must be FILE.py:NAME or package.module:NAME, not {options.reward!r}.")
            self.reward = Scorer("reward", options.reward, Code.named("reward", options.reward))
            self.reward.reject_if_it_needs_references("In sampling there are none.")
            self.reward.check_model(model)

    def _predictor(self, options: SampleOptions, model: Model) -> list[LogFactors]:
        if not (name := options.predictor):
            if options.predictor_weight is not None:
                raise UserError("predictor_weight has no effect without predictor=FILE.py:NAME.")
            return []
        if not is_users(name):
            raise UserError(f"predictor must be FILE.py:NAME or package.module:NAME, not {name!r}.")
        if options.regex is not None or samples_causally(options, model):
            raise UserError("predictor reweighs a flow's own draws. Leave out regex, and use a sampler such as flow.")
        function = (
            name.target if isinstance(name, Given) else resolve("predictor", name, {}, Code.named("predictor", name))
        )
        if not can_take(function, 2):
            raise UserError(f"predictor={name} must take x_t and t.")
        weight = 1.0 if options.predictor_weight is None else options.predictor_weight
        return [PredictorGuidance(function, weight, model.path, model.device, skipped=bool(model.layout.labels))]

    def _check_particles(self, options: SampleOptions) -> None:
        if options.reward_weight is not None and not options.reward:
            raise UserError("reward_weight has no effect without reward=FILE.py:NAME.")
        if self.particles == 1:
            if options.reward or options.resamplings is not None:
                raise UserError("reward and resamplings act by choosing among particles. Set particles to 2 or more.")
        elif not options.reward and options.regex is None:
            raise UserError("particles are weighed by a reward or a regex. Give one of them.")

    def _check_regex(self, options: SampleOptions, path: Process) -> None:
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

    def group(self, requests: list[Request], rng: Generator) -> ParticleGroup:
        """The `context` of each request is its `PartialSample`."""

        def estimate(particles: Sequence[Request], completions: Sequence[TokenSequence]) -> np.ndarray:
            pairs = zip(particles, completions, strict=True)
            return self.weight * self._rewards([request.context.with_window(own) for request, own in pairs])

        return ParticleGroup(requests, rng, self.resamplings, estimate if self.reward else None)

    def decide(self, group: ParticleGroup, samples: Sequence[PartialSample]) -> tuple[PartialSample, float | None]:
        """One of a group's finished samples, which is drawn by its weight, and its reward."""
        if self.particles == 1:
            return samples[0], None
        rewards = self._rewards(samples) if self.reward else np.zeros(len(samples))
        group.reweigh(self.weight * rewards)
        chosen = group.choose()
        return samples[chosen], float(rewards[chosen]) if self.reward else None

    def _rewards(self, samples: Sequence[PartialSample]) -> np.ndarray:
        assert self.reward is not None
        return self.reward.each(for_scorers([sample.as_sample() for sample in samples], self.structure))

    def report(self, effective_sizes: Sequence[float]) -> None:
        typical = median(effective_sizes)
        log.info(f"Of {self.particles:,} particles, the effective sample size fell to {typical:.1f} (the median).")
        if typical < max(COLLAPSED, self.particles / 20):
            advice = "lower reward_weight" if self.reward else "a pattern that suits the model better"
            log.warning(
                f"The particles collapsed to an effective sample size of {typical:.1f}, so the samples may be far from "
                f"the distribution that they aim at. Use more particles, or {advice}."
            )
