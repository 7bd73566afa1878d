"""A task: responses to a data set's prompts, or samples without any, and what the metrics make of them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..config.inference import SampleOptions
from ..errors import UserError
from ..flow.requirements import always_needs
from ..parts.model import Model
from ..sampling.generate import Sample, Sampling
from ..sampling.prompts import Prompt, evenly_spaced, prompt_of, with_stated
from ..system.console import progress
from ..system.ranks import Ranks
from ..tokens.store import Store
from .metrics import Metric, Verdict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    samples: list[Sample]
    documents: list[int] | None
    """Whose prompt each sample answers, if any's."""
    lists: dict[str, list[Any]]
    """What the metrics were offered."""
    verdicts: dict[str, Verdict]

    def summary(self) -> dict[str, dict[str, Any]]:
        return {name: own if isinstance(own, dict) else self._mean(own) for name, own in self.verdicts.items()}

    def _mean(self, scores: np.ndarray) -> dict[str, float | None]:
        """Responses to one prompt are not independent, so they count as one."""
        if self.documents is not None:
            _, groups = np.unique(self.documents, return_inverse=True)
            scores = np.bincount(groups, scores) / np.bincount(groups)
        stderr = float(scores.std(ddof=1) / len(scores) ** 0.5) if len(scores) > 1 else None
        return {"mean": float(scores.mean()), "stderr": stderr}

    def records(self) -> Iterator[dict[str, Any]]:
        for number, sample in enumerate(self.samples):
            record = {"prompt": self.lists["prompts"][number], "response": sample.response}
            if self.documents is not None:
                record = {"document": self.documents[number], **record, "reference": self.lists["references"][number]}
            if sample.label is not None:
                record["label"] = sample.label
            yield record | {name: own[number] for name, own in self.verdicts.items() if not isinstance(own, dict)}


def has_prompts(store: Store, options: SampleOptions) -> bool:
    """Whether the samples answer the data's own prompts."""
    return store.summary["prompted"] and options.prompt is None


class Task:
    """`options.num_samples` samples in all, under the conditions of evenly spaced documents. Making it checks them."""

    def __init__(
        self, metrics: Sequence[Metric], model: Model, options: SampleOptions, store: Store, ranks: Ranks
    ) -> None:
        self.metrics, self.model, self.options, self.store, self.ranks = metrics, model, options, store, ranks
        chosen = evenly_spaced(store, options.num_samples)
        self.documents = chosen if has_prompts(store, options) else None
        for metric in metrics:
            if self.documents is None and always_needs(metric.part.target, "prompts"):
                raise UserError(
                    f"{metric.part} compares a response with its prompt's reference. "
                    "Give data with a prompt_column, and no prompt of your own."
                )
        prompts = with_stated([self._prompt(index) for index in chosen], options)
        self.sampling = Sampling(model, replace(options, num_samples=1), prompts, ranks)

    def _prompt(self, index: int) -> Prompt:
        """A model that was not trained on such prompts gets their text, as it would in `sample`."""
        prompt, store = prompt_of(self.store, self.model.layout, index), self.store
        takes_ids = "conversations" in store.summary or (self.model.config.data.paired and not self.options.chat)
        return prompt if takes_ids or not prompt.ids else Prompt(self._text(store.document(index)[0]), prompt.label)

    def warn_of_long_documents(self) -> None:
        sizes = np.diff(self.store.documents["end"], prepend=0)[self.documents or []] - len(self.model.layout.eos)
        if count := int((sizes > self.model.layout.width).sum()):
            log.warning(
                f"{count:,} of {len(sizes):,} prompts outgrow a row of {self.model.layout.width:,} tokens with their "
                "references. They may lose their start, or leave too little room for the response."
            )

    def run(self, title: str | None = None) -> Outcome:
        samples = []
        with progress(title or "", len(self.sampling), "samples", shown=bool(title)) as bar:
            for sample in self.sampling:
                samples.append(sample)
                bar.advance()
        lists = self._lists(samples)
        verdicts = self.ranks.on_first(lambda: {metric.name: metric(lists) for metric in self.metrics})
        return Outcome(samples, self.documents, lists, verdicts)

    def _lists(self, samples: list[Sample]) -> dict[str, list[Any]]:
        """Samples that answer no prompt of the data have all its documents as their references."""
        lists: dict[str, list[Any]] = {
            "texts": [sample.text for sample in samples],
            "responses": [sample.response for sample in samples],
            "prompts": [self.options.prompt] * len(samples),
        }
        if self.documents is not None:
            lists["prompts"] = [self._text(self.store.document(index)[0]) for index in self.documents]
        if self.documents is not None or any(metric.part.declares("references") for metric in self.metrics):
            referred_to = self.documents or range(len(self.store.documents))
            lists["references"] = [self._text(self.store.document(index)[1]) for index in referred_to]
        return lists

    def _text(self, ids: np.ndarray) -> str:
        """Without what ends it."""
        tokens = ids.tolist()
        while tokens and tokens[-1] in (self.model.tokenizer.eos, *self.sampling.ends):
            tokens.pop()
        return self.model.tokenizer.decode(tokens)
