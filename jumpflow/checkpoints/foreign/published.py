"""What a reader of published models is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Published:
    """A folder or a repository with a config.json that is not ours."""

    name: str
    config: dict[str, Any]
    need: Callable[[str], Path]
    """The local copy of one of its files."""
    fetch: Callable[[str], Path | None]
    """The same, for a file that it need not have."""
    hub_options: dict[str, Any]
    """For `from_pretrained`."""
    cache_dir: str | None

    @property
    def has_adapter(self) -> bool:
        """Whether a peft adapter lies beside the weights."""
        return self.fetch("adapter_config.json") is not None
