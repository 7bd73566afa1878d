"""What the built-in networks share."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from jumpflow.flow.network import Network, optional_arguments
from jumpflow.flow.view import View

from .conditioning import Conditioned, Conditioning, ConditionShape


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    """V, the number of logits. The input also takes the id V, for a mask or a blank, and V + 1 + i for label i."""
    hidden_size: int
    n_blocks: int
    n_heads: int
    cond_dim: int = 128
    dropout: float = 0.0
    n_labels: int = 0
    time_conditioning: bool = False
    predicts_posterior: bool = False
    output_size: int | None = None
    """The head's width, if the process needs another than V."""
    causal: bool = False
    """With blocks, a clean token sees no later one."""
    conditions: tuple[ConditionShape, ...] = ()

    @property
    def input_size(self) -> int:
        return self.vocab_size + 1 + self.n_labels


class Backbone(Network, nn.Module):
    """A network whose parts training can find. Its layers, in `blocks`, are compiled and sharded one by one."""

    embedding: nn.Embedding
    blocks: nn.ModuleList
    head: nn.Linear

    def forward(self, x_t: Tensor, t: Tensor) -> Tensor:
        """Both halves, at every position: from ids [B, L] and times [B] to logits [B, L, V]."""
        everywhere = torch.arange(x_t.numel(), device=x_t.device)
        hidden = self.encode(x_t, t, everywhere, torch.ones_like(x_t, dtype=torch.bool), None)
        return rearrange(self.head(hidden), "(b l) v -> b l v", b=len(x_t))


class Extensible(Backbone):
    """A subclass adds inputs by overriding `with_inputs`, and outputs as the modules of an `nn.ModuleDict`, `heads`."""

    def with_inputs(self, h: Tensor) -> Tensor:
        """From the embeddings, [B, L, D], to the first layer's input. Further arguments, with the default None, are
        the network's named inputs.
        """
        return h

    @property
    def input_names(self) -> Collection[str]:
        return optional_arguments(type(self).with_inputs)

    def add_conditioning(self, shape: Shape) -> None:
        self.condition_names = [each.name for each in shape.conditions]
        sizes = shape.hidden_size, shape.n_heads, shape.n_blocks
        self.conditioning = Conditioning(shape.conditions, *sizes) if shape.conditions else None

    def with_declared_inputs(self, h: Tensor, view: View) -> Tensor:
        return self.with_inputs(h, **{name: own for name, own in view.inputs.items() if name in self.input_names})

    def conditioned(self, view: View, like: Tensor) -> Conditioned:
        """What adds the view's conditions to the states before each layer."""
        return self.conditioning(view, like) if self.conditioning else lambda h, layer: h
