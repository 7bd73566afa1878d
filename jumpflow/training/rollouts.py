"""Samples for an objective that learns from its own: drawn under the data's conditions, and scored by `rl.reward`."""

from dataclasses import replace

import torch
from torch import nn

from ..errors import StepRefused, UserError
from ..evaluation.tasks import has_prompts, prompt_and_reference
from ..flow import Batch
from ..flow.objectives.reinforcement import Rollouts
from ..parts.blueprint import Blueprint
from ..parts.model import Model
from ..parts.scorers import Scorer
from ..parts.selection import REWARD
from ..parts.weights import tensors_of
from ..rows.examples import Examples
from ..rows.layout import Row, collate
from ..rows.order import keyed_hash
from ..sampling.generate import Sample, Sampling
from ..sampling.prompts import asked_for
from ..system.ranks import Ranks
from .validation import sample_options


class Explorer:
    """Call it with a frozen network, a batch, and the number of samples for each row."""

    def __init__(
        self, blueprint: Blueprint, examples: Examples, device: torch.device, dtype: torch.dtype, ranks: Ranks
    ) -> None:
        self.blueprint, self.examples, self.device, self.dtype, self.ranks = blueprint, examples, device, dtype, ranks
        config = blueprint.config
        if not config.rl.reward:
            raise UserError(f"flow.loss_function={config.flow.loss_function} needs {REWARD}=FILE.py:NAME.")
        (self.reward,) = Scorer.all_of(REWARD, blueprint.parts)
        self.options = sample_options(config.training.sampling, 2**22)  # a micro-batch's samples are drawn at once
        if not all(has_prompts(store, self.options) for store in examples.stores):
            self.reward.refuse_if_it_needs_references("Give data with a prompt_column, and no prompt of your own.")

    def __call__(self, network: nn.Module, batch: Batch, count: int) -> Rollouts:
        """What goes wrong on one rank is raised on all."""
        rollouts, failure = None, None
        try:
            rollouts = self._rollouts(network, batch, count)
        except UserError as error:
            failure = str(error)
        if message := next(filter(None, self.ranks.gathered(failure)), None):
            raise StepRefused(message)
        assert rollouts is not None
        return rollouts

    def _rollouts(self, network: nn.Module, batch: Batch, count: int) -> Rollouts:
        model, options = Model(self.blueprint, tensors_of(network), self.device, self.dtype), self.options
        documents = [self.examples.document(example) for example in batch.examples]
        prompts = [asked_for(store, index, model, options) for store, index in documents]
        seeds = [keyed_hash(self.blueprint.config.training.seed, options.seed, example) for example in batch.examples]
        sampling = Sampling(model, replace(options, num_samples=count), prompts, seeds=seeds)
        samples = list(sampling)
        given, references = zip(*(prompt_and_reference(*each, sampling) for each in documents), strict=True)
        responses = [sample.response for sample in samples]
        lists = {
            "texts": [sample.text for sample in samples],
            "responses": responses,
            "prompts": [each for each in given for _ in range(count)],
            "references": [each for each in references for _ in range(count)],
        }
        rows = [self._row(sample, sampling, number // count) for number, sample in enumerate(samples)]
        return Rollouts(collate(rows), responses, self.reward.each(lists))

    def _row(self, sample: Sample, sampling: Sampling, prompt: int) -> Row:
        """As training would have it, with its end."""
        layout, canvas = self.blueprint.layout, sampling.canvases[prompt]
        if len(canvas.row.tokens) > layout.width or canvas.has_gaps:
            raise UserError(f"To be learned from, a sample has no gaps, and a length of at most {layout.width:,}.")
        given = canvas.row.tokens[~canvas.row.free]
        text = [*sample.generated, *sampling.ends][: int(canvas.row.free.sum())]
        return layout.row(text, given, sample.label)
