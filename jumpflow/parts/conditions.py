"""From the conditions that a config names to their encoders, and to stores that have their values."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np
import torch

from ..batches.layout import Layout
from ..conditions.cache import Column
from ..conditions.condition import Condition
from ..conditions.encoders import Encoder, Function, TextEncoder
from ..config.data import CONDITION_KINDS
from ..config.parts import is_users
from ..data.columns import Rows, rows_of_text
from ..data.corpora import Located
from ..data.tables import MissingColumn, cell_of
from ..errors import UserError
from ..system.cache import VERSION, cache_root, digest
from ..tokens.store import Store
from .code import installed_hash
from .resolver import resolve
from .selection import CONDITIONS, Selection

S = TypeVar("S", bound=Store)


def encoders_of(selection: Selection, known: Sequence[Condition], device: torch.device) -> dict[str, Encoder]:
    """A text encoder stays at the revision that a `known` condition was trained with."""
    encoders: dict[str, Encoder] = {}
    for name, source in selection.config.data.conditions.items():
        key, stored = f"{CONDITIONS}.{name}", next((each for each in known if each.name == name), None)
        if source in CONDITION_KINDS:
            encoders[name] = Encoder(source)
        elif is_users(source):
            function = resolve(key, source, {}, code := selection.code.get(key))
            files = dict(code.files) if code and code.files else installed_hash(function)
            encoders[name] = Function(key, function, [source.rpartition("/")[2], files])
        else:
            encoders[name] = TextEncoder(source, stored.revision if stored else None, device)
        if stored and stored.kind != encoders[name].kind:
            raise UserError(f"{key} was trained as {stored.kind}, and its function is now {encoders[name].kind}.")
    return encoders


def with_columns(
    store: S, corpus: Located, selection: Selection, encoders: Mapping[str, Encoder], cache_dir: str | None
) -> S:
    """The store of a corpus, with these conditions. They are encoded now, unless the cache has them."""

    def cells(name: str) -> Iterator[tuple[str, Any]]:
        """Only the first row shows that the column is missing. In a later one, it is that record's cell that is."""
        for number, (where, row) in enumerate(_rows(corpus, selection, name)):
            try:
                yield where, cell_of(row, name, f"{CONDITIONS}.{name}", where)
            except MissingColumn:
                if not number:
                    raise
                yield where, None
        corpus.check_unchanged()

    if encoders and store.documents["record"].min() < 0:
        raise MissingColumn(f"{corpus.path} has no columns for conditions. Use JSON Lines, CSV or Parquet.")
    columns = {}
    for name, encoder in encoders.items():
        key = digest(
            VERSION, corpus.contents, name, encoder.identity, isinstance(encoder, Function) and _stamps(cells(name))
        )
        folder = cache_root(cache_dir) / "conditions" / key
        columns[name] = Column(name, folder, partial(cells, name), encoder, store.documents["record"])
    return replace(store, columns=columns, path=corpus.path) if columns else store


def _rows(corpus: Located, selection: Selection, name: str) -> Rows:
    """A user's structure may read a file as other records than its rows, and the two would then be out of step."""
    if not corpus.of_records:
        yield from rows_of_text(corpus, name)
        return
    kind, reading = selection.structure, corpus.reading
    for file in corpus.files:
        if is_users(selection.config.data.structure):
            rows, records = (sum(1 for _ in read(file, reading)) for read in (kind.condition_rows, kind.read))
            if rows != records:
                raise UserError(f"{file} has {records:,} records in {rows:,} rows. Give the structure condition_rows.")
        yield from kind.condition_rows(file, reading)


def _stamps(cells: Iterator[tuple[str, Any]]) -> str:
    """A function's cells may name files, such as recordings. Its outputs must not outlive a change to those."""
    hashed = hashlib.sha256()
    for _, cell in takewhile(lambda row: isinstance(row[1], str) and os.path.isfile(row[1]), cells):
        status = os.stat(cell)
        hashed.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return hashed.hexdigest()


def fitted(name: str, encoder: Encoder, stores: Sequence[Store]) -> Condition:
    """A new condition, with the statistics of the training data. Its width is the most common one."""
    widths = [store.columns[name].shapes(store.documents["record"], store.path)[:, 1] for store in stores]
    width = int(np.bincount(np.concatenate(widths)).argmax())
    for store, own in zip(stores, widths, strict=True):
        for index in np.flatnonzero(own != width)[:1]:
            raise UserError(f"{_where(store, index)}: {name} has a width of {own[index]:,}, and most have {width:,}.")
    parts = (part for store in stores for part in store.columns[name].parts(store.documents["record"].tolist()))
    return Condition.fitted(name, encoder.kind, parts, encoder.revision)


def check_values(store: Store, layout: Layout, is_new: bool) -> None:
    """Reject a store with a value that does not fit the model or its document. One that `is_new` may get a warning."""
    records = store.documents["record"]
    for condition in (each for each in layout.conditions if each.name in store.columns):
        lengths, widths = store.columns[condition.name].shapes(records, store.path).T
        for index in np.flatnonzero(widths != condition.width)[:1]:
            condition.check_width(widths[index], _where(store, index))
        needed = layout.track_lengths(store) if condition.kind == "aligned" else lengths
        for index in np.flatnonzero(lengths != needed)[:1]:
            raise UserError(
                f"{_where(store, index)}: {condition.name} has {lengths[index]:,} vectors. It is aligned, so it needs "
                f"{needed[index]:,}, one for each {layout.unit}. In an array, pad a shorter track with NaN."
            )
        if is_new:
            values = (store.columns[condition.name][record].vectors for record in records.tolist())
            condition.warn_if_far((_where(store, index), own) for index, own in enumerate(values))


def _where(store: Store, index: int) -> str:
    return f"{store.path}, record {store.documents['record'][index] + 1}"
