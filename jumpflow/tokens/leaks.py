"""Validation documents that recur in the training data, though in another file."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..data.corpora import Located
from ..data.files import open_text
from ..errors import UserError
from ..system.cache import cached, digest
from .store import Store, write_without

log = logging.getLogger(__name__)
PASSAGE = 64  # tokens; a power of two
CHUNK = 1 << 18  # tokens or documents that are searched at once
FIRST_CHARACTERS = 1 << 24  # of a corpus, whose lines are compared


def recurring(store: Store, others: Sequence[Store]) -> np.ndarray:
    """For each document of the store, whether one of the others has it too. Blank ones do not count."""
    hashes, which = np.unique(store.documents["hash"], return_inverse=True)
    is_found = np.zeros(len(hashes), bool)
    for other in others:
        for start in range(0, len(other.documents), CHUNK):
            theirs = np.sort(other.documents["hash"][start : start + CHUNK])
            places = hashes.searchsorted(theirs).clip(max=len(hashes) - 1)
            is_found[places[hashes[places] == theirs]] = True
    return (is_found & (hashes != 0))[which]


def say_what_recurs(train: Sequence[Store], held_out: Mapping[str, Store]) -> None:
    """Data may repeat by nature, so a holdout removes nothing."""
    for name, store in held_out.items():
        if (found := recurring(store, train)).any():
            log.log(
                logging.WARNING if found.mean() >= 0.01 else logging.INFO,
                f"{found.sum():,} of the {len(found):,} held-out documents of {name} ({found.mean():.1%}) recur in the "
                "training data. If that is not in the data's nature, remove the duplicates, or set data.valid.",
            )


def without_validation_data(store: Store, name: str, valid: Sequence[Store], is_running_text: bool) -> Store:
    """A training store without the validation documents. In running text, one may lie within a longer document."""

    def fill(folder: Path) -> None:
        is_valid = recurring(store, valid)
        ends = store.documents["end"]
        spans = np.stack([ends - store.lengths, ends], axis=1)[is_valid]
        if is_valid.any():
            log.warning(
                f"Leaving {is_valid.sum():,} of the {len(is_valid):,} documents of {name} out of training, "
                "as they are in data.valid."
            )
        if is_running_text:
            spans = _merged(np.concatenate([spans, _passages_to_cut(store, name, valid, is_valid)]))
        if (spans[:, 1] - spans[:, 0]).sum() >= len(store.tokens) - (store.documents["hash"] == 0).sum():
            raise UserError(f"All of {name} is in data.valid too. Leave out data.valid, to have a part held out.")
        if len(spans):
            write_without(store, spans, folder / "all")

    assert store.folder is not None
    entry = store.folder.parent
    key = digest([[each.summary["sha256"], len(each.documents)] for each in valid], is_running_text)
    folder = cached(entry.with_name(f"{entry.name}-{store.folder.name}-without-{key}"), fill) / "all"
    return Store.open(folder) if folder.exists() else store


def _passages_to_cut(store: Store, name: str, valid: Sequence[Store], is_left_out: np.ndarray) -> np.ndarray:
    """The spans that hold a validation document, if at least half of its passages are found.

    Fewer may recur by chance, as licences do. Text that is found many times over repeats by nature, and stays.
    """
    passages, owners = _passages(valid)
    starts, hashes = map(np.concatenate, zip(*_found(store.tokens, np.unique(passages)), strict=True))
    is_kept = ~is_left_out[store.documents["end"].searchsorted(starts, side="right")]
    starts, hashes = starts[is_kept], hashes[is_kept]
    is_found = np.isin(passages, hashes)
    has_leaked = 2 * np.bincount(owners, is_found) >= np.bincount(owners).clip(3)
    leaked = np.unique(passages[is_found & has_leaked[owners]])
    starts = starts[np.isin(hashes, leaked)]
    if len(starts) > 3 * len(leaked):
        log.warning(f"Passages of data.valid recur many times in {name}, so validation measures memory too.")
        starts = starts[:0]
    # The passages are laid end to end, so up to one more lies on either side of those that were found.
    spans = _merged((starts[:, None] + [-PASSAGE, 2 * PASSAGE]).clip(0, len(store.tokens) - 1))
    if len(spans):
        log.warning(
            f"Leaving {(spans[:, 1] - spans[:, 0]).sum():,} tokens of {name} out of training, as they hold "
            f"{has_leaked.sum():,} document(s) of data.valid."
        )
    return spans


def _passages(stores: Sequence[Store]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of the stores' passages, end to end, and for each the number of the document that it starts in."""
    hashes, owners, documents = [], [], 0
    for store in stores:
        hashes += [chunk[::PASSAGE] for _, chunk in _hashes(store.tokens)]
        starts = np.arange(0, len(store.tokens) - PASSAGE + 1, PASSAGE)
        owners.append(documents + store.documents["end"].searchsorted(starts, side="right"))
        documents += len(store.documents)
    return np.concatenate(hashes), np.concatenate(owners)


def _hashes(tokens: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """A chunk at a time, with its start: a hash of the passage that begins at each token."""
    for start in range(0, len(tokens), CHUNK):
        hashes = tokens[start : start + CHUNK + PASSAGE - 1].astype(np.uint64)
        for level in range(PASSAGE.bit_length() - 1):  # each pass joins the hashes of two halves
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes = hashes[: -(1 << level)] + (hashes ^ hashes >> np.uint64(29))[1 << level :]
        yield start, hashes


def _found(tokens: np.ndarray, passages: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Where the tokens have one of these sorted passages, and which."""
    shift, may_be_one = np.uint64(40), np.zeros(1 << 24, bool)
    may_be_one[passages >> shift] = True
    for start, hashes in _hashes(tokens):
        places = np.flatnonzero(may_be_one[hashes >> shift])
        places = places[passages.take(passages.searchsorted(hashes[places]), mode="clip") == hashes[places]]
        yield start + places, hashes[places]


def _merged(spans: np.ndarray) -> np.ndarray:
    """The same tokens, as spans that are in order and do not overlap."""
    starts, ends = np.sort(spans, axis=0).T
    has_gap = np.flatnonzero(starts[1:] > ends[:-1])
    return np.stack([starts[[0, *has_gap + 1]], ends[[*has_gap, -1]]], axis=1) if len(spans) else spans


def warn_of_shared_lines(train: Sequence[Located], valid: Sequence[Located]) -> None:
    """A list that is read as running text is one document, however many of its lines the training data has."""
    for corpus in valid:
        if lines := _first_lines([corpus]):
            known = {line for line, count in Counter(_first_lines(train)).items() if count <= 2}  # others are common
            if (share := sum(len(line) for line in lines if line in known) / sum(map(len, lines))) > 0.5:
                log.warning(
                    f"{share:.0%} of {corpus.name} is lines that the training files have too. If each line is a "
                    "document, set data.split_by=line, which leaves them out of training."
                )


def _first_lines(corpora: Sequence[Located]) -> list[str]:
    lines: list[str] = []
    left = FIRST_CHARACTERS
    for corpus in (each for each in corpora if each.kind == "files" and each.reading.split_by != "line"):
        for path in (path for path, form in zip(corpus.files, corpus.formats, strict=True) if form == "text"):
            with open_text(path, corpus.reading.encoding) as file:
                text = file.read(left)
            lines += filter(None, map(str.strip, text.split("\n")))
            left -= len(text)
    return lines
