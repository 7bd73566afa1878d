"""Finding the data that an evaluation is to use."""

import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.format import Checkpoint
from ..config.data import ONLY_FOR_TEXT, DataConfig, Reading
from ..config.fields import listed, subset
from ..config.inference import Judging
from ..data.corpora import Located, are_as_stored, data_files, locate, validation_corpora
from ..data.overlap import sources
from ..data.tables import READERS, MissingColumn
from ..errors import UserError
from ..parts.conditions import check_values, with_columns
from ..parts.encoding import encoder_of
from ..parts.model import Model
from ..system.cache import digest
from ..system.logs import quiet
from ..tokens.bins import binned
from ..tokens.leaks import recurring
from ..tokens.prepare import Corpora, named_stores, prepare
from ..tokens.store import Store
from ..tokens.tokenizers import tolerant

log = logging.getLogger(__name__)
SMALL_CORPUS = 64_000_000  # bytes
# Keys that name a part of the run's own corpus, and so say nothing of another.
OWN: dict[str, Any] = dict.fromkeys(
    ("config", "revision", "split", "valid_split", "max_documents", "max_tokens", "min_length", "max_length")
)


@dataclass(frozen=True)
class DataSet:
    name: str
    store: Store
    description: dict[str, Any]
    files: tuple[Path, ...]
    trained_on: list[Store]
    """The model's training data, if that was looked for and found."""


def find_data(config: Judging, checkpoint: Checkpoint, model: Model, needs_replies: bool = True) -> list[DataSet]:
    """`config.data`, read as the run's data was unless the config says otherwise; or else the run's validation data."""
    data = checkpoint.blueprint.config.data
    usable = data.cache_dir if data.cache_dir and os.access(data.cache_dir, os.W_OK) else None
    data = replace(data, cache_dir=config.cache_dir or usable)
    stated = subset(Reading, config)
    caps = Reading(max_documents=stated.max_documents, max_tokens=stated.max_tokens)
    if config.data:
        as_new = replace(data, valid=None, **OWN)
        corpora = [_with_its_columns(locate(name, as_new, "valid", stated), stated) for name in listed(config.data)]
        _warn_of_what_is_inherited(corpora, stated, data)
        trained_on = _files_trained_on(corpora, data, checkpoint)
        data, caps = as_new, Reading()
    elif stated != caps:
        raise UserError("Keys that say how data is read need data= as well.")
    else:
        corpora, trained_on = _validation_data(data, checkpoint), []

    tokenizer, sets = tolerant(checkpoint.blueprint.tokenizer, config.allow_unknown), []
    prompt_format = replace(model.prompt_format(config), tokenizer=tokenizer)
    if data.has_records:
        if idle := [name for name in ONLY_FOR_TEXT if getattr(config, name, None)]:
            raise UserError(f"{idle[0]} is for text, and this is a model of records.")
        stores = encoder_of(model.blueprint.parts, data.cache_dir).named_stores(corpora, tokenizer)
    else:
        stores = named_stores(corpora, prompt_format, data, needs_replies)
    training = _training_stores(checkpoint, model, data.cache_dir) if config.data or data.has_records else []
    for corpus, (name, store) in zip(corpora, stores.items(), strict=True):
        if corpus in trained_on:
            log.warning(f"The model was trained on text of {corpus.path}, so its results there flatter it.")
        elif config.data and training and (seen := recurring(store, training)).any():
            log.warning(
                f"The model was trained on {seen.sum():,} of the {len(seen):,} documents of {corpus.path} "
                f"({seen.mean():.1%}), so its results there flatter it."
            )
        store = _with_conditions(store, corpus, model, data.cache_dir)
        if caps != Reading():
            store = store.first(tokenizer, caps.max_documents, caps.max_tokens)
        sets.append(DataSet(name, binned(store, data.label_edges), _describe(corpus, store), corpus.files, training))
    return sets


def _with_conditions(store: Store, corpus: Located, model: Model, cache_dir: str | None) -> Store:
    """Other data than the run's may lack a condition, and is then measured without it."""
    columns: dict[str, Any] = {}
    for name, encoder in model.encoders.items():
        try:
            columns |= with_columns(store, corpus, model.blueprint.parts, {name: encoder}, cache_dir).columns
        except MissingColumn:
            if not model.config.data.condition_dropout:
                raise
            log.warning(f"{corpus.path} has no column {name}, so the model is measured without that condition.")
    store = replace(store, columns=columns, path=corpus.path)
    check_values(store, model.layout, is_new=True)
    return store


def _with_its_columns(corpus: Located, stated: Reading) -> Located:
    """Plain files and conversations do not have the columns of the run's own table."""
    is_plain = corpus.kind == "files" and not set(corpus.formats) & set(READERS)
    if corpus.prompt_key == "source" or corpus.of_records or not (is_plain or stated.conversations):
        return corpus
    columns = {name: getattr(stated, name) for name in ("text_column", "prompt_column", "label_column")}
    return replace(corpus, reading=replace(corpus.reading, **columns))


def _warn_of_what_is_inherited(corpora: list[Located], stated: Reading, data: DataConfig) -> None:
    """These keys change a file's text without any error, and another file need not be like the run's."""
    for key in ("encoding", "clean"):
        value = getattr(data, key)
        if value and not getattr(stated, key) and any(getattr(corpus.reading, key) == value for corpus in corpora):
            log.warning(f"data is read with {key}={value}, as the run's was. If it is another kind of file, set {key}.")


def _files_trained_on(corpora: list[Located], data: DataConfig, checkpoint: Checkpoint) -> list[Located]:
    trained_on = set()
    with suppress(UserError, OSError), quiet():
        sizes = {file.stat().st_size for corpus in corpora for file in corpus.files}
        may_overlap = any(file.stat().st_size in sizes for file in data_files(data))  # else hashing is not worth it
        if checkpoint.data and may_overlap:
            trained_on = {source for corpus in Corpora.find(data).train for source in sources(corpus)}
    return [corpus for corpus in corpora if corpus.holdout is None and trained_on.intersection(sources(corpus))]


def _training_stores(checkpoint: Checkpoint, model: Model, cache_dir: str | None) -> list[Store]:
    """What the run was trained on, if its files are still there, and text is small enough to be read in a moment."""
    blueprint, data = checkpoint.blueprint, replace(checkpoint.blueprint.config.data, cache_dir=cache_dir)
    with suppress(UserError, OSError), quiet():
        size = sum(file.stat().st_size for file in data_files(data))
        if checkpoint.data and size and (size <= SMALL_CORPUS or data.has_records):
            corpora = Corpora.find(data)
            is_local = all(corpus.kind != "hub" for corpus in (*corpora.train, *corpora.valid))
            if is_local and are_as_stored(corpora.train, checkpoint.data["train"]):
                if data.has_records:
                    encoder = encoder_of(model.blueprint.parts, cache_dir)
                    return [encoder.stores(corpus, blueprint.tokenizer)[0] for corpus in corpora.train]
                context = blueprint.longest_history(blueprint.config.model.length)
                return prepare(data, corpora, blueprint.tokenizer, context=context).train
    return []


def _validation_data(data: DataConfig, checkpoint: Checkpoint) -> list[Located]:
    advice = "Say what to evaluate on, with data=PATH."
    if checkpoint.blueprint.pretrained and not checkpoint.data:
        raise UserError(f"A pretrained model has no validation data of its own. {advice}")
    role = "valid" if data.valid else "train"

    def with_the_training_data() -> list[Located]:
        """It decides what is held out. It is hashed only if need be, and may be gone."""
        found = Corpora.find(data)
        return found.valid or found.train

    for find in (partial(validation_corpora, data), with_the_training_data):
        with suppress(UserError):
            corpora = find()
            if corpora and (not checkpoint.data or are_as_stored(corpora, checkpoint.data[role])):
                return corpora
    where = ", ".join(listed(data.valid or data.train))
    raise UserError(f"The run's validation data, from {where}, is gone or has changed. {advice}")


def _describe(corpus: Located, store: Store) -> dict[str, Any]:
    return {
        "path": corpus.path,
        "split": f"held out ({corpus.holdout:g})" if corpus.holdout else corpus.reading.split or "all",
        "reading": {name: value for name, value in asdict(corpus.reading).items() if value is not None},
        "contents": digest(corpus.fingerprint, len(store.documents), store.summary["bytes"]),
        "lossy_tokenizer": store.summary["lossy"],
        "documents": len(store.documents),
        "bytes": store.summary["bytes"],
        "tokens_sha256": store.summary["sha256"],
    }
