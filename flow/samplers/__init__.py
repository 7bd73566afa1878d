"""Samplers. Each is a generator over one `Chain`; bind its options with `functools.partial` and pass it to `sample`.

`kappas` is a grid from `Schedule.grid`. In a step, κ_t is its start and κ_s its end.
"""

from .markov import ancestral, flow
from .ordered import confidence, entropy_bounded, random_order, spread

__all__ = ["ancestral", "confidence", "entropy_bounded", "flow", "random_order", "spread"]
