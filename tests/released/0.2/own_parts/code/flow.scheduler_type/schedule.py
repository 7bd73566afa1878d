"""A schedule of your own: one that reveals slowly at first, while there is little to go on.

python train.py flow.scheduler_type=examples/schedule.py:Exponential flow.options.rate=2
"""

import numpy as np

from jumpflow.flow import Schedule


class Exponential(Schedule):
    """κ = (e^(rate·t) − 1) / (e^rate − 1)."""

    def __init__(self, rate: float = 2.0) -> None:
        self.rate = rate

    def kappa(self, t: np.ndarray) -> np.ndarray:
        return np.expm1(self.rate * t) / np.expm1(self.rate)

    def time(self, kappa: np.ndarray) -> np.ndarray:
        """The inverse. Without this method it is found by bisection."""
        return np.log1p(kappa * np.expm1(self.rate)) / self.rate
