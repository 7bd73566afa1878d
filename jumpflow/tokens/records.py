"""From files of records to a fitted structure and token stores, from the cache or by making them.

A stored record is its L tokens. A token that is given has V added to it.
"""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..data.corpora import Located
from ..data.labels import label_of
from ..errors import UserError, blamed
from ..structures.structure import GENERATE, CannotEncode, Example, Structure, check_length, checked, plain
from ..system.cache import VERSION, cache_root, cached, digest
from ..system.console import progress
from .prepare import Corpora, Prepared, distinct_names
from .pretrained import cached_tokenizer
from .record_store import RecordFiles, RecordStore
from .store import Store, StoreWriter
from .tokenizers import Identity, RecordIds, Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoder:
    """A kind of structure, with what identifies its code in the cache."""

    kind: type[Structure]
    code: Any
    cache_dir: str | None

    def structure(self, tokenizer: Tokenizer) -> Structure:
        return self.kind(**json.loads(tokenizer.spec["state"]))

    def fitted(self, corpora: Corpora, fit: Callable[[list[Any]], Any], options: Any) -> Tokenizer:
        """The fitted structure's ids. It is fitted to the validation records too, so that it can encode them."""

        def make() -> Tokenizer:
            everything = (RecordFiles(self.kind, corpus).examples for corpus in (*corpora.train, *corpora.valid))
            records = [example.record for example in chain.from_iterable(everything)]
            state = json.dumps(fit(records), default=plain)
            structure = self.kind(**json.loads(state))
            check_length(len(structure.fields) // structure.tokens_per_position, "A record")
            return RecordIds(state, max(structure.sizes))

        key = ("records", self.kind.__name__, self.code, options, corpora.fingerprints())
        return cached_tokenizer(self.cache_dir, key, make)

    def prepared(self, corpora: Corpora, tokenizer: Tokenizer) -> Prepared:
        """Records repeat by nature, so none is removed for being among the validation records."""
        train = [self.stores(corpus, tokenizer)[0] for corpus in corpora.train]
        valid = self.named_stores(corpora.valid or corpora.train, tokenizer)
        fingerprints = corpora.fingerprints() | {"tokens": [store.summary["sha256"] for store in train]}
        return Prepared(tokenizer, [*train], valid, fingerprints)

    def named_stores(self, corpora: Sequence[Located], tokenizer: Tokenizer) -> dict[str, Store]:
        return dict(zip(distinct_names(corpora), (self.stores(each, tokenizer)[-1] for each in corpora), strict=True))

    def stores(self, corpus: Located, tokenizer: Tokenizer) -> list[RecordStore]:
        """The corpus's store, followed by that of its held-out part, if it has one."""
        files, sides = RecordFiles(self.kind, corpus), ["all"] if corpus.holdout is None else ["train", "valid"]

        def fill(folder: Path) -> None:
            structure = self.structure(tokenizer)
            for side, numbers in zip(sides, _split(len(files.examples), corpus), strict=True):
                _write(folder / side, files, numbers, structure, tokenizer.vocab_size)

        key = digest(VERSION, corpus.fingerprint, tokenizer.spec, self.kind.__name__, self.code)
        folder = cached(cache_root(self.cache_dir) / "records" / key, fill)
        return [RecordStore(**vars(Store.open(folder / side)), files=files) for side in sides]


def _split(count: int, corpus: Located) -> list[np.ndarray]:
    """A share is held out at random, since a table is often sorted. A number of records is taken from the end."""
    if corpus.holdout is None:
        return [np.arange(count)]
    is_a_share = corpus.holdout < 1
    order = np.random.default_rng(0).permutation(count) if is_a_share else np.arange(count)
    held_out = max(1, round(corpus.holdout * count)) if is_a_share else int(corpus.holdout)
    if held_out >= count:
        raise UserError(f"{corpus.path} has {count:,} record(s), too few to hold out {held_out:,}. Set data.valid.")
    return [np.sort(order[:-held_out]), np.sort(order[-held_out:])]


def _write(folder: Path, files: RecordFiles, numbers: np.ndarray, structure: Structure, vocab_size: int) -> None:
    """The store's `counts` are those of each field's tokens, one field after the other."""
    left_out, has_given = {}, False
    counts, first_counts = np.zeros(sum(structure.sizes), np.int64), np.cumsum([0, *structure.sizes])
    with (
        closing(StoreWriter(folder, Identity(2 * vocab_size, None), None, None)) as writer,
        progress(f"Encoding {files.corpus.name}", len(numbers), "records") as bar,
    ):
        for number in numbers.tolist():
            example = files.examples[number]
            bar.advance()
            try:
                with blamed(example.where or f"{files.corpus.path}, record {number + 1}"):
                    ids = stored_ids(structure, example, vocab_size)
            except CannotEncode as error:
                left_out[number] = str(error)
                continue
            writer.add(ids, 0)
            writer.end_document(label_of(example.label), None, number)
            np.add.at(counts, first_counts[structure.fields_of(len(ids))] + ids % vocab_size, 1)
            has_given |= example.given is not None
        if left_out:
            said = f"{len(left_out):,} of {len(numbers):,} records cannot be encoded"
            if not writer.size:
                raise UserError(f"{said}. The first: {next(iter(left_out.values()))}")
            log.warning(f"{said}, and are left out. The first: {next(iter(left_out.values()))}")
        writer.summary |= {"prompted": has_given, "left_out": left_out}
        writer.finish()
    np.save(folder / "counts.npy", counts)


def stored_ids(structure: Structure, example: Example, vocab_size: int) -> np.ndarray:
    tokens = checked(structure.encode(example.record), structure, least=0)
    if example.given is None:
        return tokens
    partial = checked(structure.encode_partial(example.given), structure)[: len(tokens)]
    partial = np.pad(partial, (0, len(tokens) - len(partial)), constant_values=GENERATE)  # a clip has its own length
    if (partial != tokens)[partial >= 0].any():
        raise UserError("what is given differs from the record itself.")
    return tokens + vocab_size * (partial >= 0)
