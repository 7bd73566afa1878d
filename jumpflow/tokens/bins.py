"""`data.label_bins`: from numeric labels to classes. A store keeps the numbers, so other bins need no new one."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..config.data import DataConfig
from ..errors import UserError
from .prepare import Prepared
from .store import Store

log = logging.getLogger(__name__)


def label_edges(prepared: Prepared, data: DataConfig, stated: Mapping[str, Any]) -> list[float] | None:
    """The edges of a new run's label bins. It keeps them in its config, so that any later data is binned alike."""
    edges = _quantiles(prepared.train, data.label_bins) if isinstance(data.label_bins, int) else data.label_bins
    if stated.get("data.label_edges") not in (None, edges):
        raise UserError("data.label_edges is filled in by the run. Give edges of your own as data.label_bins.")
    if edges:
        log.info(
            f"The labels are 0 to {len(edges)}. From 1 on, they start at {', '.join(f'{edge:g}' for edge in edges)}."
        )
    return edges


def relabelled(prepared: Prepared, edges: Sequence[float] | None) -> Prepared:
    valid = {name: binned(store, edges) for name, store in prepared.valid.items()}
    return replace(prepared, train=[binned(store, edges) for store in prepared.train], valid=valid)


def binned(store: Store, edges: Sequence[float] | None) -> Store:
    """A number's class is the count of edges that it reaches."""
    if not edges:
        return store
    return replace(store, labels=list(map(str, np.searchsorted(edges, _numbers(store), side="right"))))


def _quantiles(stores: Sequence[Store], count: int) -> list[float]:
    values = np.sort(np.concatenate([_numbers(store)[store.documents["label"]] for store in stores if store.labels]))
    edges = np.unique(values[np.arange(1, count) * len(values) // count])
    edges = edges[edges > values[0]]
    if not len(edges):
        raise UserError(f"data.label_bins={count} gives one class, as most labels are {values[0]:g}. Give the edges.")
    if len(edges) < count - 1:
        log.warning(f"So many labels are equal that data.label_bins={count} gives only {len(edges) + 1} classes.")
    return edges.tolist()


def _numbers(store: Store) -> np.ndarray:
    return np.array([_number(label) for label in store.labels])


def _number(label: str) -> float:
    try:
        number = float(label)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"data.label_bins needs numbers such as 0.5, and the column of labels has {label[:40]!r}.")
    return number
