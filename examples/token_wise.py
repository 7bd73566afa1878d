"""A path from one function: masks, but with a schedule for each token, so that frequent ones are revealed first.

python train.py flow.path=examples/token_wise.py:frequent_first flow.options.lead=1
"""

import torch
from torch import Tensor


def frequent_first(x: Tensor, t: Tensor, vocab_size: int, counts: Tensor, lead: float = 1.0) -> Tensor:
    """The token x shows with probability t^w(x), and else the mask. w is 1 for the commonest, and up to 1 + lead."""
    w = 1 + lead * (1 - counts.log1p() / counts.log1p().max())
    shows = t ** w[x]
    p = torch.zeros(len(x), vocab_size + 1, dtype=torch.float64)
    p[torch.arange(len(x)), x] = shows
    p[:, vocab_size] = 1 - shows
    return p.log()
