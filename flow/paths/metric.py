"""The metric path, for tokens that have neighbours: levels of a signal, pixels, or the entries of a codebook."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jumpflow.errors import UserError

LEAST_DISTANCE = 1e-6  # between two tokens, so that the path ends at x even if another has the same embedding


def metric_path(
    x: Tensor, t: Tensor, vocab_size: int, metric: Tensor | str, scale: float = 3.0, power: float | None = None
) -> Tensor:
    """p_t(z | x) = softmax(−β·d(z, x)), with β = scale·(t/(1 − t))^power.

    By `index`, d = |z − x| and the power is 1. Between embeddings, [V, D], d = (2 − 2·cos)² and the power is 0.9, as in
    FUDOKI (arXiv 2505.20147).
    """
    if not all(isinstance(value, int | float) and value > 0 for value in (scale, 1 if power is None else power)):
        raise UserError("The metric path takes positive numbers as flow.options.scale and flow.options.power.")
    if isinstance(metric, Tensor):
        cosines = F.normalize(metric[x], dim=1) @ metric.T / metric.norm(dim=1).clamp_min(1e-12)
        distances = (2 - 2 * cosines.double()).square_().clamp_min_(LEAST_DISTANCE).scatter_(1, x[:, None], 0)
    else:
        distances = (torch.arange(vocab_size, dtype=torch.float64) - x[:, None]).abs_()
    beta = scale * (t / (1 - t)) ** (power or (0.9 if isinstance(metric, Tensor) else 1.0))
    return distances.mul_(-beta.clamp_max(1e300)[:, None]).log_softmax(1)
