"""The keys whose default follows from the kind of data."""

from contextlib import suppress
from itertools import islice
from typing import Any

from ..config.data import DataConfig
from ..config.fields import build
from ..errors import UserError
from ..system.logs import quiet
from .corpora import Located, training_corpora
from .documents import documents, holds_conversations
from .files import SEQUENCE_FORMATS

FIRST_DOCUMENTS = 64  # they show whether a corpus is a matrix


def with_data_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """A new run's dotted keys. Unless they say otherwise, a document that is one example is never joined to another."""
    if keys.get("data.rows"):
        return keys
    apart = keys | {"data.rows": "document"}
    if keys.get("data.tokenizer") == "smiles":
        return apart | {"data.split_by": keys.get("data.split_by") or "line"} if _is_plain_text(apart) else apart
    return apart if any(map(_holds_examples, _corpora(apart))) else keys


def _corpora(keys: dict[str, Any]) -> list[Located]:
    """What is wrong with the keys or the files is said later, when they are read."""
    of_data = {name.removeprefix("data."): value for name, value in keys.items() if name.startswith("data.")}
    with suppress(UserError, OSError), quiet():
        if keys.get("init_from"):  # its tokenizer is not among the keys
            of_data = {name: value for name, value in of_data.items() if name not in ("vocab_size", "eos_id")}
        return training_corpora(build(DataConfig, of_data))
    return []


def _is_plain_text(keys: dict[str, Any]) -> bool:
    with quiet():
        return any("text" in corpus.formats for corpus in _corpora(keys))


def _holds_examples(corpus: Located) -> bool:
    with suppress(UserError, OSError), quiet():
        has_sequences = bool(set(corpus.formats) & set(SEQUENCE_FORMATS.values()))
        return has_sequences or holds_conversations(corpus) or _is_matrix(corpus)
    return False


def _is_matrix(corpus: Located) -> bool:
    """Whether it is rows of ids of one length, in an array or in a table's column. A whole file is no row."""
    if corpus.kind == "hub" or {"text", "bin"} & set(corpus.formats):
        return False
    sizes, whole_files = [], set(map(str, corpus.files))
    for document in islice(documents(corpus), FIRST_DOCUMENTS):
        if document.where in whole_files or any(isinstance(piece, str) for piece in document.pieces):
            return False
        sizes.append(sum(map(len, document.pieces)))
    return len(sizes) > 1 and len(set(sizes)) == 1
