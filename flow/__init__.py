"""The maths of discrete flows, for any network that follows `Denoiser`.

Time runs from noise (t = 0) to data (t = 1). `x_1` is clean, `x_t` is noisy, and V is the size of the vocabulary.
"""

from . import samplers
from .bounds import estimate_bounds, mean_and_stderr
from .denoiser import Denoiser, Guided, Sequences, log_posterior
from .losses import total_loss
from .path import MixturePath, Noised, stratified_levels
from .sampling import Ask, Chain, Draws, Shaping, sample
from .schedules import Cosine, Polynomial, Schedule, SineSquared
from .sources import MaskSource, Source, TokenSource

__all__ = [
    "Ask",
    "Chain",
    "Cosine",
    "Denoiser",
    "Draws",
    "Guided",
    "MaskSource",
    "MixturePath",
    "Noised",
    "Polynomial",
    "Schedule",
    "Sequences",
    "Shaping",
    "SineSquared",
    "Source",
    "TokenSource",
    "estimate_bounds",
    "log_posterior",
    "mean_and_stderr",
    "sample",
    "samplers",
    "stratified_levels",
    "total_loss",
]
