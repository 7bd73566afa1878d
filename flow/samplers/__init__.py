"""Samplers. Each is a generator over one `Chain`; bind its options with `functools.partial` and pass it to `sample`.

`kappas` is a grid from `Schedule.grid`. In a step, κ_t is its start and κ_s its end.
"""

from .causal import autoregressive, speculative
from .markov import ancestral, flow
from .ordered import coarse_to_fine, confidence, entropy_bounded, margin, random_order, spread, threshold

__all__ = [
    "ancestral",
    "autoregressive",
    "coarse_to_fine",
    "confidence",
    "entropy_bounded",
    "flow",
    "margin",
    "random_order",
    "speculative",
    "spread",
    "threshold",
]
