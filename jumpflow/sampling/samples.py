"""What sampling gives: the samples, and what they cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..structures.structure import Structure


@dataclass(frozen=True)
class Sample:
    text: str
    """The prompt's text included."""
    tokens: list[int]
    prompt: str | None = None
    label: str | None = None
    generated: list[int] = field(default_factory=list, repr=False)
    """The tokens that were drawn, not given."""
    response: str = ""
    """Their text. That of several gaps is joined."""
    calls: int = 0
    """The network passes that it took. With guidance, each call takes two. Those of all its particles count."""
    reward: float | None = None
    effective_size: float | None = None
    """Of its particles, at its least."""
    finish_reason: str = "stop"
    """`stop` if it ended by itself, at a stop string or with its last gap, and `length` if it reached its maximum
    length.
    """
    stop_token: int | None = field(default=None, repr=False)
    """The one that it ended at, which is not among its `tokens`."""
    value: Any = field(default=None, repr=False, compare=False)
    """The decoded record: a dict, an array, a networkx graph or a SMILES string. For text, it is the `text`."""
    conditions: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Those that it was drawn under: numbers, arrays, or what an encoder was given."""
    given: Any = field(default=None, repr=False, compare=False)
    """The partial record that it completes."""

    def record(self) -> dict[str, Any]:
        names = ("text", "tokens", "prompt", "label", "response", "finish_reason", "calls", "reward", "effective_size")
        record = {name: value for name in names if (value := getattr(self, name)) is not None}
        return record | ({"conditions": self.short_conditions} if self.short_conditions else {})

    @property
    def short_conditions(self) -> dict[str, Any]:
        """The conditions that a line of JSON shows, which are the numbers and the texts."""
        return {name: cell for name, cell in self.conditions.items() if isinstance(cell, str | int | float)}


def for_scorers(samples: Sequence[Sample], structure: Structure | None) -> dict[str, Any]:
    """What every metric and reward is offered. A caller that has the samples' documents adds their references."""
    attributes = {"texts": "text", "responses": "response", "prompts": "prompt", "values": "value"}
    attributes |= {"conditions": "conditions"} | ({"given": "given"} if structure else {})
    lists = {name: [getattr(sample, attribute) for sample in samples] for name, attribute in attributes.items()}
    return lists | {"references": [None] * len(samples)} | ({"structure": structure} if structure else {})


@dataclass
class Cost:
    """`calls` counts calls of the network, each on a batch, and `tokens` those that were drawn.

    `passes` counts the sequences in the calls. It is the sum of every `Sample.calls`.
    """

    calls: int = 0
    passes: int = 0
    tokens: int = 0
    seconds: float = 0.0
