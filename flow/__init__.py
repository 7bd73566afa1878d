"""The maths of discrete flows, for any network that follows `Denoiser`.

Time runs from noise (t = 0) to data (t = 1). `x_1` is clean, `x_t` is noisy, and V is the size of the vocabulary.
"""

from . import samplers
from .bounds import Bounds, estimate_bounds, mean_and_stderr
from .chains import Ask, Chain, Draws, Sampler
from .denoiser import BlockCache, BlockDenoiser, Denoiser, log_posterior
from .distillation import distillation_term
from .drawing import Shaping
from .losses import total_loss
from .path import MixturePath, stratified_levels
from .rows import Noised, Sequences
from .sampling import sample
from .schedules import Cosine, Polynomial, Schedule, SineSquared
from .sources import MaskSource, Source, TokenSource
from .terms import Scored

__all__ = [
    "Ask",
    "BlockCache",
    "BlockDenoiser",
    "Bounds",
    "Chain",
    "Cosine",
    "Denoiser",
    "Draws",
    "MaskSource",
    "MixturePath",
    "Noised",
    "Polynomial",
    "Sampler",
    "Schedule",
    "Scored",
    "Sequences",
    "Shaping",
    "SineSquared",
    "Source",
    "TokenSource",
    "distillation_term",
    "estimate_bounds",
    "log_posterior",
    "mean_and_stderr",
    "sample",
    "samplers",
    "stratified_levels",
    "total_loss",
]
