"""Validation documents that recur in the training data, though in another file."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ..data.corpora import Located
from ..data.documents import PIECE, Document, documents, holds_conversations, lines_of
from ..errors import UserError
from ..system.cache import VERSION, cached, digest
from .store import Store, write_without

log = logging.getLogger(__name__)
PASSAGE = 64  # tokens; a power of two
CHUNK = 1 << 18  # tokens or documents that are searched at once
COMMON = 4  # a line that a corpus has more often repeats by nature, as a speaker's name does
LONG_LINE = 120  # characters; such a line does not recur by chance
LEAKED_SHARE = 0.25  # of a document, in other lines that recur; less may do so by chance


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


def without_validation_data(store: Store, name: str, valid: Sequence[Store], is_packed: bool) -> Store:
    """A training store without the validation documents, one of which may lie within a longer document."""

    def fill(folder: Path) -> None:
        is_valid = recurring(store, valid)
        ends = store.documents["end"]
        spans = np.stack([ends - store.lengths, ends], axis=1)[is_valid]
        if is_valid.any():
            log.warning(_leaving(int(is_valid.sum()), len(is_valid), name))
        if is_packed or (store.summary["bytes"] and not store.summary["prompted"]):
            spans = _merged(np.concatenate([spans, _passages_to_cut(store, name, valid, is_valid, is_packed)]))
        if (spans[:, 1] - spans[:, 0]).sum() >= len(store.tokens) - (store.documents["hash"] == 0).sum():
            raise UserError(f"All of {name} is in data.valid too. Leave out data.valid, to have a part held out.")
        if len(spans):
            write_without(store, spans, folder / "all")

    assert store.folder is not None
    entry = store.folder.parent
    key = digest([[each.summary["sha256"], len(each.documents)] for each in valid], is_packed)
    folder = cached(entry.with_name(f"{entry.name}-{store.folder.name}-without-{key}"), fill) / "all"
    return Store.open(folder) if folder.exists() else store


def _passages_to_cut(
    store: Store, name: str, valid: Sequence[Store], is_left_out: np.ndarray, is_packed: bool
) -> np.ndarray:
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
    spans = (starts[:, None] + [-PASSAGE, 2 * PASSAGE]).clip(0, len(store.tokens) - 1)
    if not is_packed:  # a short document is an example, which goes whole, and no other is touched
        holders = store.documents["end"].searchsorted(starts, side="right")
        ends, lengths = store.documents["end"][holders, None], store.lengths[holders, None]
        spans = np.where(lengths > PIECE, spans.clip(ends - lengths, ends - 1), ends - lengths * [1, 0])
    spans = _merged(spans)
    if len(spans):
        log.warning(
            f"Leaving {(spans[:, 1] - spans[:, 0]).sum():,} tokens of {name} out of training, as they hold "
            f"{has_leaked.sum():,} document(s) of data.valid."
        )
    return spans


def _passages(stores: Sequence[Store]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of the stores' passages, end to end, and for each the number of the document that it starts in."""
    hashes, owners, earlier = [], [], 0
    for store in stores:
        hashes += [chunk[::PASSAGE] for _, chunk in _hashes(store.tokens)]
        starts = np.arange(0, len(store.tokens) - PASSAGE + 1, PASSAGE)
        owners.append(earlier + store.documents["end"].searchsorted(starts, side="right"))
        earlier += len(store.documents)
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


def without_validation_lines(corpus: Located, valid: Sequence[Located], cache: Path) -> Located:
    """A training corpus of text, without the lines of validation data that it holds.

    A list of names or paragraphs may be one document on one side, and be spread over many on the other.
    """
    has_only_text = not (corpus.reading.prompt_column or corpus.reading.keep_blank or holds_conversations(corpus))
    if not valid or corpus.kind == "hub" or not has_only_text:
        return corpus

    def fill(folder: Path) -> None:
        (folder / "lines.json").write_text(json.dumps(sorted(_leaked_lines(corpus, valid))))

    folder = cached(cache / "lines" / digest(VERSION, [each.fingerprint for each in (corpus, *valid)]), fill)
    return replace(corpus, lines_left_out=frozenset(json.loads((folder / "lines.json").read_text())))


def _leaked_lines(corpus: Located, valid: Sequence[Located]) -> set[str]:
    """Records of several lines, such as grids, may share short ones by chance. The entries of a list do not."""
    wanted: set[str] = set()
    lists = []  # the validation documents whose lines may each stand for a document
    for own in valid:
        for lines in (list(_stripped_lines(each)) for each in documents(own) if each.prompt is None):
            wanted.update(lines)
            if len(lines) == 1 or own.is_running_text or corpus.is_running_text:
                lists.append(lines)
    entries, total = set(chain.from_iterable(lists)), 0
    as_documents, within_documents = Counter[str](), Counter[str]()
    for document in documents(corpus) if wanted else ():
        own_lines, total = _stripped_lines(document), total + 1
        start = list(islice(own_lines, 2))
        is_an_entry = len(start) == 1 and start[0] in entries
        (as_documents if is_an_entry else within_documents).update(filter(wanted.__contains__, chain(start, own_lines)))

    rare = {line for line, count in within_documents.items() if count <= COMMON}
    leaked = [lines for lines in lists if _share(lines, rare) > LEAKED_SHARE]
    left_out = {line for line in rare if len(line) >= LONG_LINE} | rare.intersection(chain.from_iterable(leaked))
    left_out |= as_documents.keys()
    if as_documents:
        log.warning(_leaving(as_documents.total(), total, corpus.name))
    if count := sum(within_documents[line] for line in left_out):
        log.warning(f"Leaving {count:,} lines of {corpus.name} out of training, as they are in data.valid.")
    if (share := _share([*chain.from_iterable(lists)], within_documents.keys() - left_out - rare)) > 0.5:
        log.warning(
            f"{share:.0%} of data.valid is lines that {corpus.name} has more than {COMMON} times. They are taken "
            "to repeat by nature, and stay. If each line is a document, set data.split_by=line."
        )
    return left_out


def _leaving(count: int, total: int, name: str) -> str:
    return f"Leaving {count:,} of the {total:,} documents of {name} out of training, as they are in data.valid."


def _stripped_lines(document: Document) -> Iterator[str]:
    texts = (piece for piece in document.pieces if isinstance(piece, str))
    return filter(None, map(str.strip, lines_of(texts)))


def _share(lines: Sequence[str], among: Collection[str]) -> float:
    """The share of the lines' characters that are in those of `among`."""
    return sum(len(line) for line in lines if line in among) / max(1, sum(map(len, lines)))
