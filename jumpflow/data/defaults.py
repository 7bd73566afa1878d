"""The keys whose default follows from the kind of data."""

import re
from collections.abc import Mapping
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

FIRST_DOCUMENTS = 64  # they show whether a corpus holds examples
WORD = re.compile(r"[!-~]+")
OF_THE_TOKENIZER = ("tokenizer", "vocab_size", "eos_id")


def with_data_defaults(keys: dict[str, Any], origin: DataConfig | None = None) -> dict[str, Any]:
    """A new run's dotted keys. Unless they say otherwise, a document that is one example is never joined to another.

    `origin` is the data config of the model that the run starts from, whose tokenizer it keeps.
    """
    of_data = {name.removeprefix("data."): value for name, value in keys.items() if name.startswith("data.")}
    if of_data.get("structure", origin.structure if origin else "text") != "text":
        return keys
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


def conversation_keys(data: DataConfig, corpora: list[Located], stated: Mapping[str, Any]) -> dict[str, Any]:
    """A model that is trained on conversations alone replies in its chat template."""
    are_conversations = [not data.has_records and holds_conversations(corpus) for corpus in corpora]
    if not any(are_conversations):
        if data.prompt_format and not data.paired:
            raise UserError("data.prompt_format has no effect without data.prompt_column, or conversations.")
        return {}
    if stated.get("data.rows") not in (None, "document") or data.paired:
        raise UserError("Each reply of a conversation is a sequence. Leave out data.rows and data.prompt_column.")
    return {"data.rows": "document"} | ({"data.prompt_format": "chat"} if all(are_conversations) else {})


def _holds_examples(corpus: Located, data: DataConfig) -> bool:
    """Besides sequence files and conversations, that is a table of single words, such as molecules or proteins.

    So are lists of ids that have one length, or no EOS to keep them apart. A long array is running text.
    """
    if set(corpus.formats) & set(SEQUENCE_FORMATS.values()) or holds_conversations(corpus):
        return True
    if corpus.kind == "hub":
        return False
    starts = [list(islice(document.pieces, 2)) for document in islice(documents(corpus), FIRST_DOCUMENTS)]
    if len(starts) < 2 or any(len(pieces) != 1 for pieces in starts):
        return False
    contents = [piece for (piece,) in starts]
    if data.tokenizer != "ids" and isinstance(contents[0], str):
        return "text" not in corpus.formats and all(WORD.fullmatch(str(text).strip()) for text in contents)
    sizes = {len(ids.split() if isinstance(ids, str) else ids) for ids in contents}
    return len(sizes) == 1 or (data.tokenizer == "ids" and data.eos_id is None)
