"""The metric path, for tokens that have neighbours: levels of a signal, pixels, or the entries of a codebook."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from jumpflow.errors import UserError

LEAST_DISTANCE = 1e-6  # between two tokens, so that the path ends at x even if another has the same embedding
HALF_WAY_SHARE = 0.2  # of the log V nats of a clean token that a noisy one gives at t = 1/2, under the default scale
SOME_TOKENS = 64  # evenly spaced ones, whose distances stand for all


def metric_path(
    x: Tensor, t: Tensor, vocab_size: int, metric: Tensor | str, scale: float | None = None, power: float | None = None
) -> Tensor:
    """p_t(z | x) = softmax(−β·d(z, x)), with β = scale·(t/(1 − t))^power.

    By `index`, d = |z − x| and the power is 1. Between embeddings, [V, D], d = (2 − 2·cos)² and the power is 0.9, as in
    FUDOKI (arXiv 2505.20147).
    """
    if not all(value is None or (isinstance(value, int | float) and value > 0) for value in (scale, power)):
        raise UserError("The metric path takes positive numbers as flow.options.scale and flow.options.power.")
    power = power or (0.9 if isinstance(metric, Tensor) else 1.0)
    beta = (scale or default_scale(vocab_size, metric)) * (t / (1 - t)) ** power
    return _distances(x, vocab_size, metric).mul_(-beta.clamp_max(1e300)[:, None]).log_softmax(1)


def _distances(x: Tensor, vocab_size: int, metric: Tensor | str) -> Tensor:
    """The distances from each of the tokens x to all tokens, [n, V]."""
    if not isinstance(metric, Tensor):
        return (torch.arange(vocab_size, dtype=torch.float64) - x[:, None]).abs_()
    cosines = F.normalize(metric[x], dim=1) @ metric.T / metric.norm(dim=1).clamp_min(1e-12)
    return (2 - 2 * cosines.double()).square_().clamp_min_(LEAST_DISTANCE).scatter_(1, x[:, None], 0)


@lru_cache(maxsize=4)
def default_scale(vocab_size: int, metric: Tensor | str) -> float:
    """The scale at which p_t(· | x) has lost `HALF_WAY_SHARE` of its entropy at t = 1/2. It is found by bisection.

    So tokens are still uncertain half-way, whatever the unit of the distances and the number of levels.
    """
    tokens = torch.linspace(0, vocab_size - 1, min(vocab_size, SOME_TOKENS), dtype=torch.float64).round().long()
    distances = _distances(tokens, vocab_size, metric)
    low, high = 1e-8, 1e8
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        entropy = torch.special.entr((-middle * distances).softmax(1)).sum(1).mean().item()
        low, high = (middle, high) if entropy > (1 - HALF_WAY_SHARE) * math.log(vocab_size) else (low, middle)
    return low
