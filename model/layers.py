"""Small parts that both networks use."""

import torch
from torch import Tensor, nn

TIME_FEATURES = 256


def time_features(t: Tensor) -> Tensor:
    """[...] to [..., 256]: 128 cosines, then 128 sines, of t·10000^(−i/128)."""
    half = TIME_FEATURES // 2
    angles = t[..., None] * 10000 ** (-torch.arange(half, dtype=t.dtype, device=t.device) / half)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
