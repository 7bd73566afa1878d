"""Samples for an objective that learns from its own: drawn under the data's conditions, and scored by `rl.reward`."""

import logging
import weakref
from dataclasses import replace

import numpy as np
from torch import nn

from ..batches.examples import keyed_hash
from ..config.fields import listed
from ..errors import StepRejected, UserError
from ..evaluation.tasks import prompt_and_reference, require_references
from ..flow import Batch
from ..flow.objectives.reinforcement import Rollouts
from ..flow.sequences import Sequences
from ..parts.model import Model
from ..parts.scorers import Scorer
from ..parts.selection import REWARD
from ..parts.weights import tensors_of
from ..sampling.generate import Sampling
from ..sampling.prompts import asked_for
from ..sampling.samples import for_scorers
from .learner import Learner
from .validation import sample_options

log = logging.getLogger(__name__)
PATIENCE = 32  # groups without an advantage, before that is said


class RolloutSampler:
    """Call it with a frozen network, a batch, and the number of samples for each sequence."""

    def __init__(self, learner: Learner) -> None:
        blueprint, examples, self.learner = learner.blueprint, learner.examples, weakref.proxy(learner)
        self.blueprint, self.examples, self.ranks = blueprint, examples, learner.ranks
        self.tied_groups: int | None = 0  # None, once a group's rewards have differed or the warning has been given
        config = blueprint.config
        if not config.rl.reward:
            raise UserError(f"flow.loss_function={config.flow.loss_function} needs {REWARD}=FILE.py:NAME.")
        (self.reward,) = Scorer.all_of(REWARD, blueprint.parts)
        self.options = sample_options(blueprint.parts, 2**22)  # a micro-batch's samples are drawn at once
        for store in examples.stores:
            require_references(self.reward, store, self.options)

    def __call__(self, network: nn.Module, batch: Batch, count: int) -> Rollouts:
        """Draw and reward a step's samples. What goes wrong on one rank is raised on all."""
        rollouts, failure = None, None
        try:
            rollouts = self._rollouts(network, batch, count)
        except UserError as error:
            failure = str(error)
        if message := next(filter(None, self.ranks.gathered(failure)), None):
            raise StepRejected(message)
        assert rollouts is not None
        self._warn_if_all_tie(rollouts.rewards.reshape(-1, count), batch.step)
        return rollouts

    def _warn_if_all_tie(self, rewards: np.ndarray, step: int) -> None:
        """A sample has an advantage only if its reward differs from the others in its group."""
        if self.tied_groups is None or rewards.shape[1] == 1:
            return
        spreads = np.concatenate(self.ranks.gathered(np.ptp(rewards, axis=1)))
        config = self.blueprint.config
        self.tied_groups = None if spreads.any() else self.tied_groups + len(spreads)
        is_last_round = step + self.learner.objective.steps_a_batch > config.optim.n_iters
        if self.tied_groups and self.tied_groups >= (config.training.batch_size if is_last_round else PATIENCE):
            log.warning(
                f"In each of {self.tied_groups:,} groups so far, all samples got the same reward. No sample has had an "
                "advantage, so nothing is learned. Check the reward, the prompts and training.sampling."
            )
            self.tied_groups = None

    def _rollouts(self, network: nn.Module, batch: Batch, count: int) -> Rollouts:
        learner, options = self.learner, self.options
        model = Model(self.blueprint, tensors_of(network), learner.device, learner.dtype, packs=False)
        model.layout = self.blueprint.layout  # a sample that is to be learned from does not outgrow model.length
        self.reward.check_model(model)
        documents = [self.examples.document(example) for example in batch.examples]
        prompts = asked_for(documents, model, options)
        seeds = [keyed_hash(self.blueprint.config.training.seed, options.seed, example) for example in batch.examples]
        sampling = Sampling(model, replace(options, num_samples=count), prompts, seeds=seeds)
        samples = list(sampling)
        pairs = [prompt_and_reference(*each, sampling) for each in documents]
        lists = for_scorers(samples, self.blueprint.structure)
        lists["prompts"], lists["references"] = zip(*(pair for pair in pairs for _ in range(count)), strict=True)
        sequences = [
            sampling.unstarted(number // count).for_training(
                sample.tokens, [*sample.generated, *listed(sample.stop_token)]
            )
            for number, sample in enumerate(samples)
        ]
        return Rollouts(Sequences.padded(sequences), lists["responses"], self.reward.each(lists))
