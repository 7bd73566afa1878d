"""Prompts: those of a file, and those of a data set's documents."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..config.data import Reading
from ..config.inference import SampleConfig, SampleOptions
from ..data.conversations import Conversation
from ..data.files import format_of, open_text
from ..data.labels import label_of
from ..data.tables import READERS
from ..errors import UserError
from ..parts.model import Model
from ..tokens.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    text: str | None = None
    label: str | None = None
    ids: tuple[int, ...] | None = None
    """The prompt's tokens, if it is tokenized already. No gap is looked for, and nothing is added."""
    conversation: Conversation | None = None
    """What is to be replied to. The `text` is then the user's last message."""

    @classmethod
    def of(cls, prompt: str | Conversation | None, label: str | None) -> "Prompt":
        if isinstance(prompt, Conversation):
            return cls(prompt.question, label, conversation=prompt)
        return cls(prompt, label)


def read_prompts(path: Path, config: SampleConfig, has_labels: bool) -> list[Prompt]:
    """A text file's lines, or a table's prompt column, with its label column if the model needs one."""
    if not path.is_file():
        raise UserError(f"There is no prompt_file at {path}: it must be a plain file.")
    reading = Reading(prompt_column=config.prompt_column, encoding=config.encoding, unquoted=config.unquoted)
    if config.label_column and (config.label is not None or not has_labels):
        raise UserError("label_column has no effect beside label=, or for a model that has no labels.")
    try:
        if (form := format_of(path, reading)) in READERS:
            prompts = _from_table(path, form, reading, config, has_labels and config.label is None)
        elif config.prompt_column or config.label_column:
            raise UserError(f"{path} has no columns. Use JSON Lines, CSV or Parquet.")
        else:
            with open_text(path, config.encoding) as file:
                prompts = [Prompt(line.removesuffix("\n"), config.label) for line in file if not line.isspace()]
    except UserError as error:  # here the keys have no prefix
        raise UserError(re.sub(r"\bdata\.(?=encoding|unquoted)", "", str(error))) from None
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts


def _from_table(path: Path, form: str, reading: Reading, config: SampleConfig, with_labels: bool) -> list[Prompt]:
    columns = {"prompt_column": config.prompt_column or "prompt"}
    if with_labels:
        columns["label_column, or label="] = config.label_column or "label"
    prompts, unlabelled = [], []
    for where, cells in READERS[form](path, columns, reading):
        if not isinstance(cells[0], str):
            raise UserError(f"{where}: the prompt is not text.")
        prompts.append(Prompt(cells[0], label_of(cells[1]) if with_labels else config.label))
        if with_labels and prompts[-1].label is None:
            unlabelled.append(where)
    if unlabelled:
        log.warning(f"{unlabelled[0]}: the label is missing. {len(unlabelled):,} prompt(s) are sampled with none.")
    return prompts


def prompts_like(store: Store, count: int, model: Model, options: SampleOptions) -> list[Prompt]:
    return asked_for([(store, index) for index in evenly_spaced(store, count)], model, options)


def evenly_spaced(store: Store, count: int) -> list[int]:
    return [number * len(store.documents) // count for number in range(count)]


def asked_for(documents: Sequence[tuple[Store, int]], model: Model, options: SampleOptions) -> list[Prompt]:
    """Each document's prompt and label, or the user's own in their place.

    A prompt is tokenized as in `sample`, so that its ids say nothing of the response. One that leaves that no room
    loses its start, as in training.
    """
    prompt_format, prompts = model.prompt_format(options), []
    for store, index in documents:
        given, text, label = store.document(index)
        label, original = options.label or label, store.pairs[index][0] if store.pairs else None
        if options.prompt is not None:
            prompts.append(Prompt(options.prompt, label))
            continue
        ids = given if original is None else np.array(prompt_format.prompt(original), int)
        ids = model.layout.of(store).widest.cropped_prompt(ids, max(1, len(text)))
        prompts.append(replace(Prompt.of(original, label), ids=tuple(ids.tolist())))
    return prompts
