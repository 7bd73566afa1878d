"""A user's function for log p_t(· | x): calling it, and checking that it is a path."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from jumpflow.errors import UserError

from ..network import check_shape
from .path import EDGE

TIMES = (0.0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1.0)  # at which it is checked
MOST_CHECKED = 300_000  # numbers at each of those times: all tokens, or evenly spaced ones
TOLERANCE = 1e-4


class Kernel:
    """`function(x=, t=)` gives [n, V], or [n, V + 1] with the mask last. It runs on the CPU."""

    def __init__(self, function: Callable[..., Tensor], vocab_size: int, name: str) -> None:
        self.function, self.vocab_size, self.name = function, vocab_size, name
        count = min(vocab_size, max(8, MOST_CHECKED // vocab_size))
        self.checked_tokens = torch.linspace(0, vocab_size - 1, count, dtype=torch.float64).round().long()
        self.width = self._width()
        self.start = self._checked_rows(0.0)[0].exp()
        self._check_ends()
        for t in TIMES[1:-1]:
            self._checked_rows(t)

    def rows(self, x: Tensor, t: Tensor | float) -> Tensor:
        """log p_t(· | x), [n, width], in float64. At t = 1 it is known, and most formulas divide by zero there."""
        times = torch.as_tensor(t, dtype=torch.float64).expand(len(x))
        if (times == 1).all():
            return torch.full((len(x), self.width), -torch.inf, dtype=torch.float64).scatter_(1, x[:, None], 0)
        rows = self._call(x, times.clamp_max(1 - EDGE)).log_softmax(1)  # it sums to one but for its own rounding
        if (is_broken := rows[:, 0].isnan()).any():
            raise UserError(f"{self.name} gives NaN or no mass at x={x[is_broken][0]}, t={times[is_broken][0]:.12g}.")
        return rows

    def table(self, t: float) -> Tensor:
        """The rows of all tokens, as [x, z]."""
        return self.rows(torch.arange(self.vocab_size), t)

    @torch.no_grad()
    def _call(self, x: Tensor, t: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            rows = self.function(x=x.clone(), t=t.clone())
        return check_shape(rows, f"{self.name} must give log p_t(· | x)", {"n": len(x), "V": self.width}).double()

    def _width(self) -> int:
        size = self.vocab_size
        rows = self.function(x=torch.zeros(3, dtype=torch.long), t=torch.full((3,), 0.5, dtype=torch.float64))
        if isinstance(rows, Tensor) and rows.shape in ((3, size), (3, size + 1)):
            return rows.shape[1]
        found = f"shape {list(rows.shape)}" if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
        raise UserError(
            f"{self.name} must give a tensor of shape [n, V], or [n, V + 1] with the mask last. "
            f"With n=3 and V={size} it gives {found}."
        )

    def _raw_rows(self, t: float) -> Tensor:
        return self._call(self.checked_tokens, torch.full((len(self.checked_tokens),), t, dtype=torch.float64))

    def _checked_rows(self, t: float) -> Tensor:
        rows = self._raw_rows(t)
        sums = rows.exp().sum(1)
        if (is_off := ~((sums - 1).abs() < TOLERANCE)).any():
            x, total = self.checked_tokens[is_off][0], sums[is_off][0]
            raise UserError(
                f"{self.name}: p_t(· | x) must sum to one, and at x={x}, t={t:.12g} it sums to {total:.6g}. "
                "Give logarithms of probabilities, as log_softmax does."
            )
        return rows

    def _check_ends(self) -> None:
        tokens = self.checked_tokens
        distances = (self._checked_rows(0.0).exp() - self.start).abs().sum(1)
        if distances.max() > TOLERANCE:
            raise UserError(f"{self.name}: p_0 must ignore x, and differs for x=0 and x={tokens[distances.argmax()]}.")
        last = 1 - EDGE if self._raw_rows(1.0).isnan().any() else 1.0
        kept = self._checked_rows(last).gather(1, tokens[:, None])[:, 0].exp()
        if kept.min() < 1 - TOLERANCE:
            x = tokens[kept.argmin()]
            raise UserError(f"{self.name}: p_1 must be clean, and gives x={x} the probability {kept.min():.6g}, not 1.")

    def wrong_share(self, t: float) -> float:
        """The chance of a token other than x, over the checked tokens."""
        rows = self.rows(self.checked_tokens, t).exp().scatter_(1, self.checked_tokens[:, None], 0)
        return rows[:, : self.vocab_size].sum(1).mean().item()

    @cached_property
    def goes_both_ways(self) -> bool:
        """Whether z can turn into x wherever x is likely to turn into z, as far as the checked tokens show."""
        x = self.checked_tokens
        for t in TIMES[1:-1]:
            others = self.rows(x, t)[:, : self.vocab_size].scatter(1, x[:, None], -torch.inf)
            there, z = others.max(1)
            back = self.rows(z, t).gather(1, x[:, None])[:, 0]
            if ((there > -20) & (back < there - 20)).any():
                return False
        return True
