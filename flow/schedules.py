"""Schedules: κ(t), the chance that a position holds its clean token at time t."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

BISECTIONS = 40


class Schedule(ABC):
    """A function that rises from κ(0) = 0 to κ(1) = 1. It and its inverse act on each number of an array."""

    @abstractmethod
    def kappa(self, t: np.ndarray) -> np.ndarray:
        """κ(t)."""

    def time(self, kappa: np.ndarray) -> np.ndarray:
        """The inverse: the t at which κ(t) = `kappa`. This one bisects; a closed form is faster."""
        t = np.zeros_like(kappa, dtype=float)
        for width in 0.5 ** np.arange(1, BISECTIONS + 1):
            t += width * (self.kappa(t + width) <= kappa)
        return t

    def grid(self, steps: int) -> list[float]:
        """κ at the ends of `steps` even steps in t. The first is exactly 0 and the last exactly 1.

        A steep schedule can round neighbours together. Those count once, so that every step moves on.
        """
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}")
        return np.union1d([0.0, 1.0], self.kappa(np.arange(1, steps) / steps).clip(0, 1)).tolist()


@dataclass(frozen=True)
class Polynomial(Schedule):
    """κ = tⁿ. The default, n = 1, is the linear schedule."""

    exponent: float = 1.0

    def kappa(self, t: np.ndarray) -> np.ndarray:
        return t**self.exponent

    def time(self, kappa: np.ndarray) -> np.ndarray:
        return kappa ** (1 / self.exponent)


@dataclass(frozen=True)
class Cosine(Schedule):
    """κ = 1 − cos(πt/2)."""

    def kappa(self, t: np.ndarray) -> np.ndarray:
        return 1 - np.cos(np.pi * t / 2)

    def time(self, kappa: np.ndarray) -> np.ndarray:
        return np.arccos(1 - kappa) * 2 / np.pi


@dataclass(frozen=True)
class SineSquared(Schedule):
    """κ = sin²(πt/2), the kinetic-optimal schedule for the mask source."""

    def kappa(self, t: np.ndarray) -> np.ndarray:
        return np.sin(np.pi * t / 2) ** 2

    def time(self, kappa: np.ndarray) -> np.ndarray:
        return np.arcsin(np.sqrt(kappa)) * 2 / np.pi
