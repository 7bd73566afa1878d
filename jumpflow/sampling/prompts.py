"""Prompts: those of a file, and those of a data set's documents."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..conditions.condition import Value, Values, is_a_track
from ..config.data import Reading
from ..config.inference import SampleConfig, SampleOptions
from ..data.conversations import Conversation
from ..data.corpora import Located
from ..data.documents import Piece, content_of, documents, holds_conversations
from ..data.files import SEQUENCE_FORMATS, open_text
from ..data.labels import label_of
from ..data.tables import READERS, MissingColumn
from ..errors import UserError
from ..parts.model import Model
from ..tokens.record_store import RecordStore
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


def read_prompts(path: Path, config: SampleConfig, has_labels: bool) -> list[Prompt]:
    """A table's prompts or conversations, with their labels if the model needs them; or another file's documents.

    The file is read as training data would be, but that each line of plain text is a prompt.
    """
    if config.label_column and (config.label is not None or not has_labels):
        raise UserError("label_column has no effect beside label=, or for a model that has no labels.")
    reading = Reading(text_column=config.prompt_column, encoding=config.encoding, unquoted=config.unquoted)
    corpus = Located(path.name, "files", str(path), (path,), replace(reading, split_by="line"))
    try:
        if corpus.formats[0] in READERS:
            prompts = _from_table(corpus, config, has_labels and config.label is None)
        elif config.prompt_column or config.label_column:
            raise UserError(f"{path} has no columns. Use JSON Lines, CSV or Parquet.")
        else:
            _check_no_gap_among_sequences(corpus)
            prompts = [_prompt(document.pieces, config.label) for document in documents(corpus)]
    except UserError as error:  # here the keys have no prefix
        raise UserError(re.sub(r"\bdata\.(?=encoding|unquoted)", "", str(error))) from None
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts


def _check_no_gap_among_sequences(corpus: Located) -> None:
    if corpus.formats[0] in SEQUENCE_FORMATS.values():
        with open_text(corpus.files[0], corpus.reading.encoding) as file:
            if any("<mask:" in line for line in file):
                raise UserError(
                    f"{corpus.path} has gaps, which its format cannot hold. Use a .txt file, a prompt per line."
                )


def _prompt(pieces: Iterable[Piece], label: str | None) -> Prompt:
    whole = list(pieces)
    if all(isinstance(piece, str) for piece in whole):
        return Prompt("".join(map(str, whole)), label)
    return Prompt(label=label, ids=tuple(np.concatenate(whole).tolist()))


def _from_table(corpus: Located, config: SampleConfig, with_labels: bool) -> list[Prompt]:
    """A column of prompts comes before one of conversations, and a conversation's last reply is left out."""
    columns = {"prompt_column": config.prompt_column or "prompt"}
    if with_labels:
        columns["label_column, or label="] = config.label_column or "label"
    prompts, unlabelled = [], []
    try:
        for where, cells in READERS[corpus.formats[0]](corpus.files[0], columns, corpus.reading):
            prompts.append(_prompt([content_of(cells[0], where)], label_of(cells[1]) if with_labels else config.label))
            if with_labels and prompts[-1].label is None:
                unlabelled.append(where)
    except UserError as error:
        if prompts or with_labels or not _holds_conversations(corpus):
            raise error from None
        conversations = filter(None, (document.conversation for document in documents(corpus)))
        return [Prompt.of(each if each.awaits_reply else each.before(-1), config.label) for each in conversations]
    if unlabelled:
        log.warning(f"{unlabelled[0]}: the label is missing. {len(unlabelled):,} prompt(s) are sampled with none.")
    return prompts


def _holds_conversations(corpus: Located) -> bool:
    with suppress(MissingColumn):
        return holds_conversations(corpus)
    return False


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
