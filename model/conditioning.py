"""Where conditions enter a built-in network.

A `vector` is added to every position's embedding, and an `aligned` track to its own. Before each layer, every position
attends to a `sequence`. NaN marks what is dropped or padding, and a learned null stands in for it. All their outputs
start at zero, so a trained network computes what it did when a condition is added to it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.flow.view import View, Visibility
from jumpflow.system.kernels import attention, norm, rotated, to_device

from .layers import normal, zeroed
from .mixing import rotary_table

GAIN = 0.2  # as with the time, an unscaled output would soon drown the tokens' embeddings
Conditioned = Callable[[Tensor, int], Tensor]
"""From the states [B, T, D] and the number of the layer that is next, to that layer's input."""


class ConditionShape(NamedTuple):
    name: str
    kind: str
    """A `vector` comes as [B, W], an `aligned` one as [B, L, W], and a `sequence` as [B, N, W]."""
    width: int


class Places(NamedTuple):
    """Which position of which sequence each of a view's T inputs stands for."""

    positions: Tensor
    owners: Tensor | None
    """None unless the sequences are laid end to end, as they are beside a KV cache."""
    length: int
    """All positions are below this."""

    @classmethod
    def of(cls, view: View, h: Tensor) -> "Places":
        if not view.spans:
            return cls(torch.arange(h.shape[1], device=h.device), None, h.shape[1])
        positions = Visibility(view.spans, view.clean_block).positions
        owners = np.arange(len(view.spans)).repeat([span.width for span in view.spans])
        placed = [to_device(torch.from_numpy(each), h.device) for each in (positions, owners)]
        return cls(placed[0], None if view.cache is None else placed[1], int(positions.max()) + 1)


class Projection(nn.Module):
    """A map from a condition's vectors, [..., W], to the network's width. One number needs a hidden layer."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * size), zeroed(nn.Linear(2 * size, size))
        self.null = nn.Parameter(torch.zeros(size))

    def forward(self, values: Tensor) -> Tensor:
        projected = GAIN * self.down(F.silu(self.up(values.nan_to_num())))
        return torch.where(values[..., :1].isnan(), self.null, projected)


class CrossAttention(nn.Module):
    """Rotary positions tell the order of a sequence's vectors. The null comes before them, and is always seen."""

    def __init__(self, width: int, size: int, heads: int, layers: int) -> None:
        super().__init__()
        self.heads = heads
        self.projection, self.null = nn.Linear(width, size), nn.Parameter(normal(size))
        self.queries = nn.ModuleList(nn.Linear(size, size, bias=False) for _ in range(layers))
        self.keys_and_values = nn.ModuleList(nn.Linear(size, 2 * size, bias=False) for _ in range(layers))
        self.outputs = nn.ModuleList(zeroed(nn.Linear(size, size, bias=False)) for _ in range(layers))

    def forward(self, vectors: Tensor, places: Places) -> Conditioned:
        count, length = len(vectors), 1 + vectors.shape[1]
        projected = self.projection(vectors.nan_to_num())
        memory = norm(torch.cat([self.null.expand(count, 1, -1), projected.to(self.null.dtype)], dim=1))
        is_seen = F.pad(~vectors[..., 0].isnan(), (1, 0), value=True)[:, None]  # [B, 1, N]
        rotary = rotary_table(max(length, places.length), len(self.null) // self.heads, vectors.dtype, vectors.device)
        if places.owners is not None:  # all sequences' vectors lie end to end too, and an input sees its own
            is_own = places.owners[:, None] == torch.arange(count, device=vectors.device)
            is_seen = (is_own[..., None] & is_seen[:, 0]).flatten(1)[None]

        def attended(h: Tensor, layer: int) -> Tensor:
            q = self.queries[layer](norm(h)).unflatten(2, (self.heads, -1))
            k, v = self.keys_and_values[layer](memory).unflatten(2, (2, self.heads, -1)).unbind(2)
            q, k = norm(rotated(q, rotary[:, places.positions])), norm(rotated(k, rotary[:, :length]))
            q, k, v = (each.to(v.dtype).reshape(len(h), -1, *v.shape[2:]).transpose(1, 2) for each in (q, k, v))
            return GAIN * self.outputs[layer](attention(q, k, v, is_seen[:, None]).transpose(1, 2).flatten(2))

        return attended


class Conditioning(nn.Module):
    def __init__(self, conditions: tuple[ConditionShape, ...], size: int, heads: int, layers: int) -> None:
        super().__init__()
        self.conditions = conditions
        for name, kind, width in conditions:
            module = CrossAttention(width, size, heads, layers) if kind == "sequence" else Projection(width, size)
            self.add_module(f"on_{name}", module)

    def forward(self, view: View, like: Tensor) -> Conditioned:
        """`like` is the embeddings. A condition that the view lacks counts as dropped."""
        places, count = Places.of(view, like), len(like) if view.cache is None else len(view.spans)
        added, attentions = [], []
        for (name, kind, width), module in zip(self.conditions, self.children(), strict=True):
            given = view.inputs.get(name)
            values = like.new_full((count, 1, width), math.nan) if given is None else given.to(like.dtype)
            if kind == "sequence":
                attentions.append(module(values, places))
            elif kind == "vector":
                projected = module(values.view(count, 1, width))
                added.append(projected if places.owners is None else projected[places.owners, 0])
            else:
                track = F.pad(values, (0, 0, 0, max(0, places.length - values.shape[1])), value=math.nan)
                added.append(module(track[slice(None) if places.owners is None else places.owners, places.positions]))

        def conditioned(h: Tensor, layer: int) -> Tensor:
            h = h if layer else sum(added, h)
            for attended in attentions:
                h = h + attended(h, layer)
            return h

        return conditioned
