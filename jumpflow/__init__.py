"""Discrete flow matching on text, tables, graphs and arrays.

Public: `train`, `load`, what they return, `UserError`, and what the manual shows of `flow`, `model` and `structures`.
"""

import os
from typing import TYPE_CHECKING, Any

from .errors import UserError

if TYPE_CHECKING:
    from .run import Run, Sample, Score, load
    from .training.api import train

__all__ = ["Run", "Sample", "Score", "UserError", "load", "train"]
__version__ = "0.3.0"

# By default an idle OpenMP thread spins for long, and so takes the core that the other threads wait for when a second
# program runs. The setting is read when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")


def __getattr__(name: str) -> Any:
    """torch is imported on first use, so that `--help` and config errors do not wait for it."""
    if name == "train":
        from .training.api import train

        return train
    if name in __all__:
        from . import run

        return getattr(run, name)
    raise AttributeError(f"module 'jumpflow' has no attribute {name!r}")
