"""The maths of discrete flows, in four parts: a `Path`, an `Objective`, a network (`Denoiser`) and a `Sampler`.

Time runs from noise (t = 0) to data (t = 1). `x_1` is clean, `x_t` is noisy, and V is the size of the vocabulary.
At one position they are x and z.
"""

from . import samplers
from .bounds import Bounds, estimate_bounds, mean_and_stderr
from .causal import AskNext
from .chains import Ask, Chain, Draws, Sampler
from .denoiser import BlockCache, BlockDenoiser, Denoiser
from .drawing import Shaping
from .losses import row_losses, total_loss
from .objectives.distillation import distillation_term
from .objectives.objective import Batch, Loss, Objective
from .paths.function import FunctionPath
from .paths.hybrid import HybridSource
from .paths.mask import MaskSource
from .paths.mixture import MixturePath, Source
from .paths.path import Path, stratified_levels
from .paths.tokens import TokenSource
from .posterior import log_posterior, position_logits
from .requirements import needs
from .rows import Noised, Sequences
from .sampling import sample
from .schedules import Cosine, Polynomial, Schedule, SineSquared
from .terms import Scored

__all__ = [
    "Ask",
    "AskNext",
    "Batch",
    "BlockCache",
    "BlockDenoiser",
    "Bounds",
    "Chain",
    "Cosine",
    "Denoiser",
    "Draws",
    "FunctionPath",
    "HybridSource",
    "Loss",
    "MaskSource",
    "MixturePath",
    "Noised",
    "Objective",
    "Path",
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
    "needs",
    "position_logits",
    "row_losses",
    "sample",
    "samplers",
    "stratified_levels",
    "total_loss",
]
