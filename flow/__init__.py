"""The maths of discrete flows, in four parts: a `Process` such as a `Path`, an `Objective`, a network and a `Sampler`.

Time runs from noise (t = 0) to data (t = 1). `x_1` is clean, `x_t` is noisy, and V is the size of the vocabulary.
At one position they are x and z.
"""

from . import samplers
from .bounds import Bounds, estimate_bounds, mean_and_stderr
from .chains import Ask, AskNext, Chain, Draws, Sampler
from .draw import Shaping
from .engine import sample
from .losses import Scored, row_losses, total_loss
from .network import BlockDenoiser, Denoiser
from .objectives.objective import Batch, Loss, Objective
from .paths.function import FunctionPath
from .paths.hybrid import HybridSource
from .paths.mixture import MaskSource, MixturePath, Source
from .paths.path import Path, stratified_levels
from .paths.process import Process
from .paths.tokens import TokenSource
from .posterior import log_posterior, named_outputs, position_logits
from .requirements import needs
from .schedules import Cosine, Polynomial, Schedule, SineSquared
from .sequences import Noised, Sequences

__all__ = [
    "Ask",
    "AskNext",
    "Batch",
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
    "Process",
    "Sampler",
    "Schedule",
    "Scored",
    "Sequences",
    "Shaping",
    "SineSquared",
    "Source",
    "TokenSource",
    "estimate_bounds",
    "log_posterior",
    "mean_and_stderr",
    "named_outputs",
    "needs",
    "position_logits",
    "row_losses",
    "sample",
    "samplers",
    "stratified_levels",
    "total_loss",
]
