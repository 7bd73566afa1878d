"""Finding the data that an evaluation is to use."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..checkpoints.format import Checkpoint
from ..config.data import DataConfig, Reading
from ..config.fields import listed, subset
from ..config.inference import Judging
from ..data.corpora import Located, locate, training_corpora, validation_corpora
from ..errors import UserError
from ..tokens.prepare import named_stores
from ..tokens.store import Store
from ..tokens.tokenizers import tolerant

# Keys that name a part of the run's own corpus, and so say nothing of another.
OWN: dict[str, Any] = dict.fromkeys(
    ("config", "revision", "split", "valid_split", "max_documents", "max_tokens", "min_length", "max_length")
)


@dataclass(frozen=True)
class DataSet:
    name: str
    store: Store
    description: dict[str, Any]


def find_data(config: Judging, checkpoint: Checkpoint) -> list[DataSet]:
    """`config.data`, read as the run's data was unless the config says otherwise; or else the run's validation data."""
    data = checkpoint.blueprint.config.data
    usable = data.cache_dir if data.cache_dir and os.access(data.cache_dir, os.W_OK) else None
    data = replace(data, cache_dir=config.cache_dir or usable)
    stated = subset(Reading, config)
    if config.data:
        data = replace(data, valid=None, **OWN)
        corpora = [locate(name, data, "valid", stated) for name in listed(config.data)]
    elif stated != Reading():
        raise UserError("Keys that say how data is read need data= as well.")
    else:
        corpora = _validation_data(data, checkpoint)
    stores = named_stores(corpora, tolerant(checkpoint.blueprint.tokenizer, config.allow_unknown), data)
    return [
        DataSet(name, store, _describe(corpus, store))
        for corpus, (name, store) in zip(corpora, stores.items(), strict=True)
    ]


def _validation_data(data: DataConfig, checkpoint: Checkpoint) -> list[Located]:
    advice = "Say what to evaluate on, with data=PATH."
    if checkpoint.blueprint.pretrained and not checkpoint.data:
        raise UserError(f"A pretrained model has no validation data of its own. {advice}")
    with suppress(UserError):
        corpora = validation_corpora(data) or training_corpora(data)
        role = "valid" if data.valid else "train"
        if not checkpoint.data or [corpus.fingerprint for corpus in corpora] == checkpoint.data[role]:
            return corpora
    where = ", ".join(listed(data.valid or data.train))
    raise UserError(f"The run's validation data, from {where}, is gone or has changed. {advice}")


def _describe(corpus: Located, store: Store) -> dict[str, Any]:
    return {
        "path": corpus.path,
        "split": f"held out ({corpus.holdout:g})" if corpus.holdout else corpus.reading.split or "all",
        "reading": {name: value for name, value in asdict(corpus.reading).items() if value is not None},
        "documents": len(store.documents),
        "bytes": store.summary["bytes"],
        "tokens_sha256": store.summary["sha256"],
    }
