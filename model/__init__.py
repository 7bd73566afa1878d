"""Denoising networks. Each has `run`, from a view to hidden states, and a linear `head` to logits."""

from .backbone import Shape
from .dit import DiT
from .relational import RelationalTransformer
from .transformer import Transformer

__all__ = ["DiT", "RelationalTransformer", "Shape", "Transformer"]
