"""What `training.best` says: which logged metric picks the best checkpoint, and in which direction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .fields import listed
from .parts import bare_name

BOUND = "valid/nats_per_token"


@dataclass(frozen=True)
class Criterion:
    name: str = BOUND
    higher_is_better: bool = False

    @classmethod
    def of(cls, best: str, metrics: str | list[str] | None) -> "Criterion":
        """Unless it is told, a task metric and the samples' entropy are to rise, and any other metric is to fall."""
        direction, _, name = best.partition(":")
        if direction in ("max", "min"):
            return cls(name, direction == "max")
        return cls(best, is_of_a_metric(best, metrics) or best == "samples/entropy")

    def cost(self, line: Mapping[str, Any]) -> float | None:
        """Lower is better. It is None for a line that does not compete: training's metrics do so at validations."""
        if self.name not in line or (self.name.startswith("train/") and BOUND not in line):
            return None
        return -line[self.name] if self.higher_is_better else line[self.name]


def is_of_a_metric(logged: str, metrics: str | list[str] | None) -> bool:
    """Whether a logged name is valid/[SET/]METRIC[/FIGURE], for one of these metrics."""
    kind, *words = logged.split("/")
    return kind == "valid" and any(bare_name(name) in words[:2] for name in listed(metrics))
