"""What a model knows of one of its conditions, and the input that it makes of a value."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..model.conditioning import ConditionShape

log = logging.getLogger(__name__)
FAR = 0.25  # of the training range's width, beyond one of its ends


class Value(NamedTuple):
    """One example's value of a condition."""

    vectors: np.ndarray
    """[n, W] in float32, before they are standardised. A `vector` has n = 1."""
    cell: Any
    """What a sample, a metric and a reward show of it: a number, an array, or what the encoder was given."""


Values = Mapping[str, Value]


@dataclass(frozen=True)
class Condition:
    """A condition's description, which is stored with the model. Its lists have a number for each channel."""

    name: str
    kind: str
    mean: list[float]
    std: list[float]
    low: list[float]
    high: list[float]
    revision: str | None = None
    """That of its text encoder."""

    @classmethod
    def fitted(cls, name: str, kind: str, parts: Iterable[np.ndarray], revision: str | None) -> "Condition":
        """`parts` has the training data's vectors, some [n, W] at a time. A constant channel is not scaled."""
        summaries = [(len(part), part.mean(0, float), part.var(0, float), part.min(0), part.max(0)) for part in parts]
        counts, means, variances, lows, highs = map(np.array, zip(*summaries, strict=True))
        mean, low, high = np.average(means, 0, counts), lows.min(0), highs.max(0)
        std = np.where(low < high, np.average(variances + (means - mean) ** 2, 0, counts) ** 0.5, 1)
        return cls(name, kind, mean.tolist(), std.tolist(), low.tolist(), high.tolist(), revision)

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> ConditionShape:
        return ConditionShape(self.name, self.kind, self.width)

    @cached_property
    def _statistics(self) -> np.ndarray:
        return np.array([self.mean, self.std, self.low, self.high])

    def input(self, value: Value | None, indices: np.ndarray) -> Tensor:
        """What the network gets: standardised, and NaN where there is no value.

        A track has a row for each position of the sequence. `indices` are the track's own for those.
        """
        mean, std, _, _ = self._statistics
        vectors = np.full((1, self.width), np.nan) if value is None else value.vectors
        if self.kind == "aligned":
            is_on_track = (indices >= 0) & (indices < len(vectors))
            vectors = np.where(is_on_track[:, None], vectors.take(indices, axis=0, mode="clip"), np.nan)
        standardised = torch.from_numpy((vectors - mean) / std).float()
        return standardised[0] if self.kind == "vector" else standardised

    def check_width(self, width: int, where: str) -> None:
        if width != self.width:
            raise UserError(f"{where}: {self.name} has a width of {width:,}, and the model takes {self.width:,}.")

    def warn_if_far(self, parts: Iterable[tuple[str, np.ndarray]]) -> None:
        """Warn of the first vector that is far from the training data. An encoder's own outputs never are."""
        _, _, low, high = self._statistics
        margin = FAR * (high - low) + 1e-6 * np.abs(high)
        for where, vectors in () if self.revision else parts:
            if len(far := np.argwhere((vectors < low - margin) | (vectors > high + margin))):
                row, channel = far[0]
                name = self.name if self.width == 1 else f"channel {channel} of {self.name}"
                log.warning(
                    f"{where}: {name} is {vectors[row, channel]:g}, far outside the training range of "
                    f"{low[channel]:g} to {high[channel]:g}. The model has not learned what that means."
                )
                return


def shown(values: Values) -> dict[str, Any]:
    return {name: value.cell for name, value in values.items()}


def track_length(conditions: Sequence[Condition], values: Values) -> int | None:
    """The length of the aligned conditions among the values, if there are any."""
    lengths = {each.name: len(values[each.name].vectors) for each in conditions if is_a_track(each, values)}
    if len(set(lengths.values())) > 1:
        raise UserError(f"aligned conditions must have one length, and these have {lengths}.")
    return next(iter(lengths.values()), None)


def is_a_track(condition: Condition, values: Values) -> bool:
    return condition.kind == "aligned" and condition.name in values
