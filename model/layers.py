"""Small parts that both networks use."""

import torch
from torch import Tensor, nn

TIME_FEATURES = 256


def time_features(t: Tensor) -> Tensor:
    """Features [..., 256] of times [...]: 128 cosines, then 128 sines, of t·10000^(−i/128)."""
    half = TIME_FEATURES // 2
    angles = t[..., None] * 10000 ** (-torch.arange(half, dtype=t.dtype, device=t.device) / half)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def normal(*shape: int, std: float | Tensor = 1.0) -> Tensor:
    """On the meta device nothing is drawn: that would import torch's compiler, and add two seconds to every start."""
    weights = torch.empty(shape)
    return weights if weights.is_meta else weights.normal_().mul_(torch.as_tensor(std).to(weights))


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
