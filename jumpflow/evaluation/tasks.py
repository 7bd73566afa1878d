"""A task: responses to a data set's prompts, or samples without any, and what the metrics make of them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ..config.inference import SampleOptions
from ..errors import UserError
from ..parts.model import Model
from ..parts.scorers import Scorer, Verdict
from ..sampling.generate import Sampling
from ..sampling.prompts import Prompt, asked_for, evenly_spaced, has_prompts
from ..sampling.samples import Sample, for_scorers
from ..structures import Structure
from ..system.console import progress
from ..system.ranks import Ranks
from ..tokens.record_store import RecordStore
from ..tokens.store import Store
from .metrics import Metric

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
            record["finish_reason"] = sample.finish_reason
            if sample.label is not None:
                record["label"] = sample.label
            if sample.short_conditions:
                record["conditions"] = sample.short_conditions
            yield record | {name: own[number] for name, own in self.verdicts.items() if not isinstance(own, dict)}


def prompt_and_reference(store: Store, index: int, sampling: Sampling) -> tuple[str | None, str | None]:
    """What a scorer is told of the document that a sample was drawn for. Of a conversation, the user's last message.

    Both have been through the tokenizer, as a response has, so that an uncased one can match its reference.
    """
    if not has_prompts(store, sampling.options):
        return sampling.options.prompt, None
    if isinstance(store, RecordStore) and (structure := sampling.model.blueprint.structure):
        record, _, _, part = store.example(index)
        return None if part is None else structure.text(part), structure.text(structure.tidy(record))
    (given, text, _), tokenizer = store.document(index), sampling.model.tokenizer
    prompt, reference = store.pairs[index] if store.pairs else (None, None)

    def told(original: str | None, ids: np.ndarray) -> str:
        if original is None:
            return _text_of(ids, sampling)
        return tokenizer.decode(tokenizer.encode(original)) if tokenizer.loses(original) else original

    return told(Prompt.of(prompt, None).text, given), told(reference, text) if len(text) else None


def _text_of(ids: np.ndarray, sampling: Sampling) -> str:
    """The text of these tokens, without the tokens that end it."""
    tokens, ends = ids.tolist(), sampling.layout.stop_tokens
    while tokens and tokens[-1] in ends:
        tokens.pop()
    return sampling.model.tokenizer.decode(tokens)


def require_references(scorer: Scorer, store: Store, options: SampleOptions) -> None:
    """Reject data that lacks the references which a scorer compares the responses with."""
    if not has_prompts(store, options):
        scorer.reject_if_it_needs_references("Give data with a prompt_column, and no prompt of your own.")
    elif count := store.summary.get("unanswered"):
        scorer.reject_if_it_needs_references(f"{count:,} conversation(s) of the data end without a reply.")


class Task:
    """`options.num_samples` samples in all, under the conditions of evenly spaced documents. Making it checks them."""

    def __init__(
        self,
        metrics: Sequence[Metric],
        model: Model,
        options: SampleOptions,
        store: Store,
        trained_on: Sequence[Store],
        ranks: Ranks,
    ) -> None:
        self.trained_on = trained_on
        self.metrics, self.model, self.options, self.store, self.ranks = metrics, model, options, store, ranks
        chosen = evenly_spaced(store, options.num_samples)
        self.documents = chosen if has_prompts(store, options) else None
        for metric in metrics:
            metric.check_model(model)
            require_references(metric, store, options)
            if metric.part.declares("training_values") and model.blueprint.structure and not trained_on:
                raise UserError(f"{metric.part} compares with the run's training data, which is gone or has changed.")
        prompts = asked_for([(store, index) for index in chosen], model, options)
        self.sampling = Sampling(model, replace(options, num_samples=1), prompts, ranks)

    def warn_of_long_documents(self) -> None:
        layout = self.model.layout.widest
        sizes = self.store.lengths[self.documents or []] - len(layout.eos)
        if count := int((sizes > layout.width).sum()):
            log.warning(
                f"{count:,} of {len(sizes):,} prompts outgrow a sequence of {layout.width:,} tokens with their "
                "references. They may lose their start, or leave too few positions for the response."
            )

    def run(self, title: str | None = None) -> Outcome:
        samples = []
        with progress(title or "", len(self.sampling), "samples", shown=bool(title)) as bar:
            for sample in self.sampling:
                samples.append(sample)
                bar.advance()
        self.sampling.warn_if_cut_off()
        lists = self._lists(samples)
        verdicts = self.ranks.on_first(lambda: {metric.name: metric(lists) for metric in self.metrics})
        return Outcome(samples, self.documents, lists, verdicts)

    def _lists(self, samples: list[Sample]) -> dict[str, list[Any]]:
        """Samples that answer no prompt of the data have all its documents as their references."""
        structure = self.model.blueprint.structure
        lists = for_scorers(samples, structure)
        if self.documents is not None:
            pairs = [prompt_and_reference(self.store, index, self.sampling) for index in self.documents]
            lists["prompts"], lists["references"] = map(list, zip(*pairs, strict=True))
        if structure:
            return lists | self._real_records(structure)
        if self.documents is None and self._is_wanted("references"):
            everything = map(self.store.document, range(len(self.store.documents)))
            lists["references"] = [_text_of(text, self.sampling) for _, text, _ in everything]
        return lists

    def _real_records(self, structure: Structure) -> dict[str, list[Any]]:
        """The real records, which are read from their files again, since their tokens do not hold all of them."""
        lists = {}
        if self._is_wanted("references") or self._is_wanted("reference_values"):
            real = cast(RecordStore, self.store).records(structure)
            lists["reference_values"] = real if self.documents is None else [real[index] for index in self.documents]
            lists["references"] = list(map(structure.text, lists["reference_values"]))
        if self._is_wanted("training_values"):
            stores = cast(Sequence[RecordStore], self.trained_on)
            lists["training_values"] = [record for store in stores for record in store.records(structure)]
        return lists

    def _is_wanted(self, name: str) -> bool:
        return any(metric.part.declares(name) for metric in self.metrics)
