"""Task metrics: functions that score samples. The built-in one is written as a user's would be."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..config.inference import MEASURES
from ..config.parts import METRICS, bare_name
from ..errors import UserError, brief
from ..flow import needs
from ..parts.code import Code
from ..parts.resolver import Part, resolve

LISTS = ("texts", "responses", "prompts", "references")
# What a result or a line of metrics.jsonl holds already.
TAKEN = {
    *(*MEASURES, "flow_bound", "step_bound", "autoregressive", "cross_entropy", "edit_loss", "loss_by_noise"),
    *("nats_per_token", "bits_per_byte", "stderr", "model", "seed", "config", "environment", "datasets", "task"),
    *("path", "split", "reading", "documents", "bytes", "tokens", "data", "document", "text", "prompt", "label"),
    *("response", "reference", "calls"),
}
Verdict = np.ndarray | dict[str, float]  # a score for each sample, or figures of the whole set


@needs("prompts")
def exact_match(responses: list[str], references: list[str]) -> list[bool]:
    """Blanks at either end do not count."""
    return [ours.strip() == theirs.strip() for ours, theirs in zip(responses, references, strict=True)]


class Metric:
    def __init__(self, key: str, name: str, code: Code | None) -> None:
        self.name, self.part = bare_name(name), Part(key, name, resolve(key, name, METRICS, code), options_key="")
        if self.name in TAKEN:
            raise UserError(f"{self.part}: results have another figure called {self.name}. Rename the function.")
        self.part.bind(dict.fromkeys(LISTS), {})

    def __call__(self, lists: Mapping[str, Sequence[Any]]) -> Verdict:
        function = self.part.bind({name: list(values) for name, values in lists.items()}, {})
        try:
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
            raise UserError(
                f"{self.part} gave {found} for {len(names):,} samples. "
                "It must give a number for each sample, or a dict of numbers for the whole set."
            )
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for name, value in zip(names, values, strict=True):
            if not isinstance(value, int | float) or not np.isfinite(value):
                shown = "NaN" if value != value else repr(value)[:40]
                raise UserError(f"{self.part} gave {shown} for {name}, where it must give a finite number.")
        return np.array(values, float)


def distinct(metrics: list[Metric]) -> list[Metric]:
    names = [metric.name for metric in metrics]
    if twice := next((metric for metric in metrics if names.count(metric.name) > 1), None):
        raise UserError(f"{twice.part.key} has two functions called {twice.name}, and figures go by that. Rename one.")
    return metrics
