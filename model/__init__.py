"""Denoising networks. Each has `encode`, from tokens and time to hidden states, and a linear `head` to logits."""

from .dit import DiT
from .network import Shape
from .transformer import Transformer

__all__ = ["DiT", "Shape", "Transformer"]
