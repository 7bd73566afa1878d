"""A network of your own, with only a `forward`: dilated convolutions in place of attention.

python train.py model.architecture=examples/network.py:Dilated model.n_blocks=4 model.options.kernel=5
"""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, size: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.neighbours = nn.Conv1d(size, size, kernel, dilation=dilation, padding="same", groups=size)
        self.norm = nn.LayerNorm(size)
        self.up = nn.Linear(size, 4 * size)
        self.down = nn.Linear(4 * size, size)

    def forward(self, h: Tensor) -> Tensor:
        h = h + rearrange(self.neighbours(rearrange(h, "b l d -> b d l")), "b d l -> b l d")
        return h + self.down(F.gelu(self.up(self.norm(h))))


class Dilated(nn.Module):
    """`kernel` comes from model.options, and the other arguments from the run."""

    def __init__(self, vocab_size: int, input_size: int, hidden_size: int, n_blocks: int, kernel: int = 5) -> None:
        super().__init__()
        self.embedding = nn.Embedding(input_size, hidden_size)  # the tokens, the mask and any labels
        self.time = nn.Linear(1, hidden_size)
        self.blocks = nn.Sequential(*(Block(hidden_size, kernel, 2**depth) for depth in range(n_blocks)))
        self.norm = nn.LayerNorm(hidden_size)
        self.output = nn.Linear(hidden_size, vocab_size)

    def forward(self, x_t: Tensor, t: Tensor) -> Tensor:
        """Ids [B, L] and times [B], to logits [B, L, V]."""
        h = self.embedding(x_t) + self.time(t[:, None, None])
        return self.output(self.norm(self.blocks(h)))
