"""The default network for records: the Transformer, with a structure's positions and relations in place of a line's.

A layer starts with h += Σ_a w_a ⊙ (R_a·h), where R_a marks the positions that are related in way a, and w_a has one
weight per channel. Attention has no rotary positions.

With codebooks, the K tokens of a frame share a position: their embeddings are summed, and one state predicts them all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.flow.view import View
from jumpflow.system.kernels import attention, full_precision, norm

from .backbone import Extensible, Shape
from .layers import normal, zeroed
from .mixing import picked
from .transformer import Layer, Timing


class RelationMixer:
    """Every position sees its whole record. `relations` is [A·L, L]: the matrices, one below the other."""

    def __init__(self, relations: Tensor, heads: int) -> None:
        self.relations, self.heads = relations, heads

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        """From [B, T, D] to the same. `weights` is [D, A]. A label stands before the record, and has no relations."""
        length = self.relations.shape[1]
        by_position = norm(h[:, -length:]).transpose(0, 1)
        pooled = (self.relations @ by_position.flatten(1)).view(-1, *by_position.shape)
        mixed = (pooled * weights.T[:, None, None].to(pooled.dtype)).sum(0).transpose(0, 1)
        return mixed if length == h.shape[1] else F.pad(mixed, (0, 0, 1, 0))

    def self_attention(
        self, qkv: nn.Linear, x: Tensor, at: Tensor | None, normalise: Callable[[Tensor], Tensor]
    ) -> Tensor:
        q, k, v = qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        queries, keys = (normalise(part).to(v.dtype).transpose(1, 2) for part in (q, k))
        mixed = attention(queries, keys, v.transpose(1, 2), None).transpose(1, 2).flatten(2)
        return mixed if at is None else picked(mixed, at)


class RelationalTransformer(Timing, Extensible):
    """Its embedding has the widest field's tokens, then the mask, then the other fields' tokens, and any labels."""

    fits_a_graph = True
    first_rows: Tensor
    coordinates: Tensor
    relations: Tensor

    def __init__(self, shape: Shape, structure: Any) -> None:
        super().__init__()
        size, self.vocab_size, self.n_heads = shape.hidden_size, shape.vocab_size, shape.n_heads
        self.predicts_posterior = shape.predicts_posterior
        is_widest = np.arange(len(structure.sizes)) == np.argmax(structure.sizes)
        others = np.where(is_widest, 0, structure.sizes)
        first_rows = np.where(is_widest, 0, self.vocab_size + 1 + others.cumsum() - others)
        self.label_shift = int(others.sum())
        self.embedding = nn.Embedding.from_pretrained(normal(shape.input_size + self.label_shift, size), freeze=False)
        self.register_buffer("first_rows", torch.tensor(first_rows[structure.fields]), persistent=False)

        self.codebooks = structure.tokens_per_position
        fields = structure.fields[:: self.codebooks]
        if self.codebooks > 1:  # so that the sum says which of them are masked
            self.masks = nn.Parameter(normal(self.codebooks, size))
        axes = np.stack([fields, *structure.positions])
        extents = axes.max(1) + 1
        self.places = nn.Parameter(normal(int(extents.sum()), size, std=len(axes) ** -0.5))
        self.register_buffer(
            "coordinates", torch.tensor(axes + (extents.cumsum() - extents)[:, None]), persistent=False
        )

        relations = structure.relations
        self.register_buffer("relations", _normalised(relations, len(fields)), persistent=False)
        self.add_timing(shape)
        self.blocks = nn.ModuleList(Layer(shape, neighbours=len(relations)) for _ in range(shape.n_blocks))
        self.head = zeroed(nn.Linear(size, shape.output_size or shape.vocab_size, bias=False))
        self.add_conditioning(shape)

    def run(self, view: View) -> Tensor:
        tokens, labels = view.tokens, view.tokens.shape[1] - len(self.first_rows)
        rows = torch.where(tokens < self.vocab_size, tokens + F.pad(self.first_rows, (labels, 0)), tokens)
        h = full_precision(self.embedding(rows + (tokens > self.vocab_size) * self.label_shift))
        places = F.pad(self.places[self.coordinates].sum(0), (0, 0, labels, 0))
        if self.codebooks == 1:
            h = self.with_declared_inputs(self.timed(h + places, view, lambda time: time), view)
            return self._through_layers(h, view, view.at)
        h = self.with_declared_inputs(self.timed(h, view, lambda time: time), view)
        is_masked = (tokens[:, labels:] == self.vocab_size).unflatten(1, (-1, self.codebooks))
        frames = h[:, labels:].unflatten(1, (-1, self.codebooks)).sum(2) + is_masked.to(h.dtype) @ self.masks
        h = torch.cat([h[:, :labels], frames / self.codebooks**0.5], dim=1) + places
        sequence, place = view.at // tokens.shape[1], view.at % tokens.shape[1]
        at = sequence * h.shape[1] + (place - labels) // self.codebooks + labels
        if len(at) > h.shape[0] * h.shape[1]:  # the last layer would run several times for a frame
            return picked(self._through_layers(h, view, None), at)
        return self._through_layers(h, view, at)

    def _through_layers(self, h: Tensor, view: View, at: Tensor | None) -> Tensor:
        mixer, conditioned = RelationMixer(self.relations.to(h.dtype), self.n_heads), self.conditioned(view, h)
        for number, layer in enumerate(self.blocks):
            h = layer(conditioned(h, number), mixer, at if layer is self.blocks[-1] else None)
        return norm(h)


def _normalised(relations: Sequence[np.ndarray], length: int) -> Tensor:
    """Each row is divided by the root of its count, so that a sum over many positions is as large as one of them."""
    stacked = torch.from_numpy(np.array(relations, np.float32).reshape(-1, length))
    return stacked / stacked.sum(1, keepdim=True).clamp_min(1).sqrt()
