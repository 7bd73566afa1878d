"""Denoising networks. Each has `encode`, from tokens and time to hidden states, and a linear `head` to logits."""

from .dit import DiT
from .layers import Network, Shape
from .transformer import Transformer

__all__ = ["DiT", "Network", "Shape", "Transformer"]
