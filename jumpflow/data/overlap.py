"""Keeping validation text out of training. Files are compared by their contents, so no spelling of a path hides one."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

from ..errors import UserError
from .corpora import DEFAULT_HOLDOUT, Located
from .listing import some_of

log = logging.getLogger(__name__)
EMPTY = hashlib.sha256().hexdigest()


def sources(corpus: Located) -> list[Any]:
    """What its text comes from: one entry for each file, or one for a split of a data set."""
    reading = corpus.reading
    if corpus.kind == "files":
        by_file = zip(corpus.formats, corpus.hashes, strict=True)
        return [(sha256, form == "text" or reading.text_column or "text") for form, sha256 in by_file]
    where = tuple(corpus.hashes) or (corpus.path, reading.config)
    return [(where, reading.split or "train", reading.text_column or "text")]


def _texts(corpus: Located) -> set[Any]:
    return {source for source in sources(corpus) if source[0] != EMPTY}


def kept_apart(train: list[Located], valid: list[Located]) -> tuple[list[Located], list[Located]]:
    """The training and validation corpora, changed so that no file or split is read whole by both."""
    if not valid:
        return _for_holding_out(train), valid
    train, valid = list(train), list(valid)
    for t in range(len(train)):
        for v, checked in enumerate(valid):
            trained = train[t]
            shared = _texts(trained) & _texts(checked)
            if not shared or _split_alike(trained, checked):
                continue
            if any(checked.fingerprint == other.fingerprint and other.holdout for other in train[:t]):
                raise _shared(checked, trained)
            if _texts(trained) == _texts(checked):
                train[t] = _without_copies(
                    replace(trained, holdout=trained.holdout or checked.holdout or DEFAULT_HOLDOUT)
                )
                valid[v] = replace(train[t], name=checked.name)
                log.warning(
                    f"data.valid={checked.path} is the training data. A part is held out of it, to validate on."
                )
            elif shared == _texts(trained):
                raise UserError(f"All of data.train={trained.path} is in data.valid={checked.path}. Keep them apart.")
            else:
                train[t] = _only(trained, [source not in shared for source in sources(trained)])
                left_out = sorted(set(trained.files) - set(train[t].files))
                log.warning(f"Leaving {some_of(left_out)} out of data.train, as that text is in data.valid.")
    return train, valid


def _split_alike(trained: Located, checked: Located) -> bool:
    """Whether validation reads only what training holds out, or a slice from the start never gets to."""
    if checked.holdout is None or sources(trained) != sources(checked):
        return False
    is_sliced = trained.reading.max_documents or trained.reading.max_tokens
    if trained.holdout is None:
        return bool(is_sliced) and checked.holdout >= 1 and trained.kind == "hub"
    return trained.holdout == checked.holdout and trained.reading == checked.reading


def _for_holding_out(train: list[Located]) -> list[Located]:
    """What one corpus holds out, another must not train on."""
    corpora = [_without_copies(corpus) for corpus in train]
    for number, later in enumerate(corpora):
        for earlier in corpora[:number]:
            if earlier.fingerprint != later.fingerprint and _texts(earlier) & _texts(later):
                raise _shared(earlier, later)
    return corpora


def _shared(one: Located, other: Located) -> UserError:
    return UserError(
        f"{one.path} and {other.path} in data.train share text, so one would train on what the other holds out. "
        "Name each file once, or set data.valid to other text."
    )


def _without_copies(corpus: Located) -> Located:
    if corpus.kind != "files":
        return corpus
    first = {source: number for number, source in reversed(list(enumerate(sources(corpus))))}
    kept = _only(corpus, [first[source] == number for number, source in enumerate(sources(corpus))])
    if copies := [file for file in sorted(set(corpus.files) - set(kept.files)) if file.stat().st_size]:
        log.warning(
            f"Leaving out {some_of(copies)}: a copy of another file might be held out while that is trained on."
        )
    return kept


def _only(corpus: Located, keeps: list[bool]) -> Located:
    return replace(corpus, files=tuple(file for file, keep in zip(corpus.files, keeps, strict=True) if keep))
