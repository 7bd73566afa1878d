"""Functions that score samples: metrics and rewards. Calling one checks what it gives."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from ..config.fields import listed
from ..config.parts import METRICS, bare_name
from ..errors import UserError, brief
from ..flow.requirements import needs_of
from .code import Code
from .model import Model
from .needs import require
from .resolver import Part, resolve
from .selection import Selection

OF_RECORDS = ("given", "reference_values", "training_values", "structure")  # only a model of records offers these
Verdict = np.ndarray | dict[str, float]  # a score for each sample, or results of the whole set


class Scorer:
    """A function that scores samples, as a reward does. A `Metric` also gets the real records and the whole set."""

    EXPECTED = "a number for each sample"
    OFFERED: tuple[str, ...] = (
        "texts",
        "responses",
        "prompts",
        "references",
        "values",
        "conditions",
        "given",
        "structure",
    )

    def __init__(self, key: str, name: str, code: Code | None) -> None:
        self.name, self.part = bare_name(name), Part(key, name, resolve(key, name, METRICS, code), options_key="")
        self.files = dict(code.files) if code else {}
        self.part.bind(dict.fromkeys(self.OFFERED), {})

    @classmethod
    def all_of(cls, key: str, selection: Selection) -> list[Self]:
        """The scorers that a training config names under `key`."""
        names = listed(selection.values[key])
        return [cls(key, name, selection.code.get(f"{key}.{bare_name(name)}")) for name in names]

    def reject_if_it_needs_references(self, advice: str) -> None:
        if "prompts" in needs_of(self.part.target):
            raise UserError(f"{self.part} compares a response with its prompt's reference. {advice}")

    def check_model(self, model: Model) -> None:
        needs = [name for name in needs_of(self.part.target) if name != "prompts"]
        needs += ["records" for name in OF_RECORDS if self.part.declares(name) and not self.part.has_default(name)]
        require(str(self.part), needs, model.blueprint, model.network)

    def each(self, lists: Mapping[str, Any]) -> np.ndarray:
        if isinstance(verdict := self(lists), dict):
            raise UserError(f"{self.part} gave a dict. It must give {self.EXPECTED}.")
        return verdict

    def __call__(self, lists: Mapping[str, Any]) -> Verdict:
        function = self.part.bind(
            {name: list(own) if isinstance(own, list | tuple) else own for name, own in lists.items()}, {}
        )
        try:
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):  # it may run a model
                given = function()
                given = list(given) if isinstance(given, Iterator) else given
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
            raise UserError(f"{self.part} raised {type(error).__name__}: {brief(error)}\n{frames}") from error
        if not isinstance(given, Mapping):
            return self._numbers(given, [f"sample {number + 1}" for number in range(len(lists["texts"]))])
        if not given:
            raise UserError(f"{self.part} gave an empty dict.")
        names = list(map(str, given))
        return dict(zip(names, self._numbers(list(given.values()), names).tolist(), strict=True))

    def _numbers(self, given: Any, names: Sequence[str]) -> np.ndarray:
        values = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(values, list | tuple) or len(values) != len(names):
            found = f"{len(values):,} numbers" if isinstance(values, list | tuple) else f"one {type(values).__name__}"
            raise UserError(f"{self.part} gave {found} for {len(names):,} samples. It must give {self.EXPECTED}.")
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for name, value in zip(names, values, strict=True):
            if isinstance(value, int) and value.bit_length() > 63:
                raise UserError(f"{self.part} gave a whole number of over 63 bits for {name}. Give a smaller scale.")
            if not isinstance(value, int | float) or not np.isfinite(value):
                shown = "NaN" if value != value else repr(value)[:40]
                raise UserError(f"{self.part} gave {shown} for {name}, where it must give a finite number.")
        return np.array(values, float)
