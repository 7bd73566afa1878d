"""The keys whose default follows from the kind of data."""

from contextlib import suppress
from itertools import islice
from typing import Any

from ..config.data import DataConfig
from ..config.fields import build
from ..errors import UserError
from ..system.logs import quiet
from .corpora import Located, training_corpora, validation_corpora
from .documents import documents, holds_conversations
from .files import SEQUENCE_FORMATS

FIRST_DOCUMENTS = 64  # they show whether a corpus is a matrix
OF_THE_TOKENIZER = ("tokenizer", "vocab_size", "eos_id")


def with_data_defaults(keys: dict[str, Any], origin: DataConfig | None = None) -> dict[str, Any]:
    """A new run's dotted keys. Unless they say otherwise, a document that is one example is never joined to another.

    `origin` is the data config of the model that the run starts from, whose tokenizer it keeps.
    """
    of_data = {name.removeprefix("data."): value for name, value in keys.items() if name.startswith("data.")}
    if origin:
        if "train" not in of_data:  # the run goes on with the data that the model had, as it was read
            return keys
        of_data |= {name: getattr(origin, name) for name in OF_THE_TOKENIZER}
    defaults = {}
    with suppress(UserError, OSError), quiet():  # what is wrong with the keys or the files is said when they are read
        data = build(DataConfig, of_data | {"rows": "document"})
        corpora = training_corpora(data)
        if data.tokenizer == "smiles":
            defaults["data.rows"] = "document"
            if any("text" in corpus.formats for corpus in corpora + validation_corpora(data)):
                defaults["data.split_by"] = "line"
        elif any(_holds_examples(corpus, data) for corpus in corpora):
            defaults["data.rows"] = "document"
    return keys | {name: value for name, value in defaults.items() if not keys.get(name)}


def _holds_examples(corpus: Located, data: DataConfig) -> bool:
    has_sequences = bool(set(corpus.formats) & set(SEQUENCE_FORMATS.values()))
    return has_sequences or holds_conversations(corpus) or _holds_rows_of_ids(corpus, data)


def _holds_rows_of_ids(corpus: Located, data: DataConfig) -> bool:
    """Whether it is lists of ids that have one length, or no EOS to keep them apart. A whole file is no such list."""
    if corpus.kind == "hub":
        return False
    sizes, whole_files = [], set(map(str, corpus.files))
    for document in islice(documents(corpus), FIRST_DOCUMENTS):
        if document.where in whole_files:
            return False
        pieces = list(document.pieces)
        if data.tokenizer != "ids" and any(isinstance(piece, str) for piece in pieces):
            return False
        sizes.append(sum(len(piece.split() if isinstance(piece, str) else piece) for piece in pieces))
    has_no_eos = data.tokenizer == "ids" and data.eos_id is None
    return len(sizes) > 1 and (len(set(sizes)) == 1 or has_no_eos)
