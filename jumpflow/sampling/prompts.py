"""What a sample is asked for, and the prompts that a data set's documents give."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..conditions.condition import Value, Values, is_a_track
from ..config.inference import SampleOptions
from ..data.conversations import Conversation
from ..parts.model import Model
from ..tokens.record_store import RecordStore
from ..tokens.store import Store


@dataclass(frozen=True)
class Prompt:
    text: str | None = None
    label: str | None = None
    ids: tuple[int, ...] | None = None
    """The prompt's tokens, if it is tokenized already. No gap is looked for, and nothing is added."""
    conversation: Conversation | None = None
    """What is to be replied to. The `text` is then the user's last message."""
    given: Any = None
    """A partial record."""
    where: str = ""
    """Its place in a file, for messages."""
    conditions: Values = field(default_factory=dict)

    @classmethod
    def of(cls, prompt: str | Conversation | None, label: str | None) -> "Prompt":
        if isinstance(prompt, Conversation):
            return cls(prompt.question, label, conversation=prompt)
        return cls(prompt, label)


def has_prompts(store: Store, options: SampleOptions) -> bool:
    """Whether the samples answer the data's own prompts."""
    return bool(store.summary["prompted"]) and options.prompt is None and not options.given


def prompts_like(store: Store, count: int, model: Model, options: SampleOptions) -> list[Prompt]:
    return asked_for([(store, index) for index in evenly_spaced(store, count)], model, options)


def evenly_spaced(store: Store, count: int) -> list[int]:
    return [number * len(store.documents) // count for number in range(count)]


def asked_for(chosen: Sequence[tuple[Store, int]], model: Model, options: SampleOptions) -> list[Prompt]:
    """Each document's prompt, label and conditions, or the user's own in their place.

    A prompt is tokenized as in `sample`, so that its ids say nothing of the response. One that leaves no position for
    that loses its start, as in training.
    """
    prompt_format, prompts = model.prompt_format(options), []
    for store, index in chosen:
        given, text, label = store.document(index)
        label, original = options.label or label, store.pairs[index][0] if store.pairs else None
        if options.prompt is not None:
            prompts.append(Prompt(options.prompt, label))
            continue
        if isinstance(store, RecordStore):
            prompts.append(
                Prompt(label=label, given=store.example(index).given if has_prompts(store, options) else None)
            )
            continue
        ids = given if original is None else np.array(prompt_format.prompt(original), int)
        ids = model.layout.of(store).widest.cropped_prompt(ids, max(1, len(text)))
        prompts.append(replace(Prompt.of(original, label), ids=tuple(ids.tolist())))
    return [_with_conditions(prompt, *each, model) for prompt, each in zip(prompts, chosen, strict=True)]


def _with_conditions(prompt: Prompt, store: Store, index: int, model: Model) -> Prompt:
    """A track is cropped to the positions that one sequence has for it."""
    values, layout = store.conditions(index), model.layout
    space = layout.width // layout.tokens_per_position - len(prompt.ids or ())
    for name in (each.name for each in layout.conditions if is_a_track(each, values)):
        vectors, cell = values[name]
        values[name] = Value(vectors[:space], cell[:space] if cell is vectors else cell)
    return replace(prompt, conditions=values)
