"""Teaching a frozen causal model to draft: after every token of its own replies, masks predict the next few."""

from typing import cast

import numpy as np
import torch

from jumpflow.errors import UserError

from ..causal import summed_loss
from ..denoiser import CausalDenoiser, Denoiser
from ..requirements import needs
from .objective import Batch, Loss, Objective


@needs("causal", "frozen_causal")
class Drafting(Objective):
    """The passes are those of `sampler=speculative`. The clean tokens' pass needs no gradient."""

    own_replies = 0
    """It trains on the frozen model's own replies to the data's prompts, of up to so many tokens."""

    def __init__(self, block_size: int, ar_weight: float, reply_length: int = 96) -> None:
        """It takes `ar_weight`, which makes the model causal, so that no autoregressive term is added."""
        super().__init__()
        if block_size < 2:
            raise UserError("A drafter writes flow.block_size − 1 tokens ahead, so that must be 2 or more.")
        if type(reply_length) is not int or reply_length < block_size:
            raise UserError(f"flow.options.reply_length must be a whole number of tokens, from {block_size} up.")
        self.block_size = block_size
        self.own_replies = reply_length

    def forward(self, network: Denoiser, batch: Batch) -> Loss:
        x_1 = batch.x_1
        tokens, free = zip(*x_1.unpadded(), strict=True)
        rows, none = range(len(x_1)), [np.zeros(0, np.int64)] * len(x_1)
        cache = cast(CausalDenoiser, network).causal_cache(self.block_size, *x_1.tokens.shape)
        with torch.no_grad():
            cache.encode(rows, [0] * len(rows), tokens, none, none)

        anchors = [np.flatnonzero(each[1:-1]) for each in free]  # the token after one is the causal side's
        _, hidden = cache.encode(rows, [*map(len, tokens)], none, none, anchors)
        drafted = [(each[:, None] + np.arange(2, self.block_size + 1)).ravel() for each in anchors]
        is_in_row = np.concatenate([each < len(own) for each, own in zip(drafted, tokens, strict=True)])
        at = np.concatenate([row * x_1.tokens.shape[1] + each for row, each in enumerate(drafted)])[is_in_row]
        hidden = hidden[torch.from_numpy(np.flatnonzero(is_in_row)).to(hidden.device)]
        return Loss(summed_loss(network, batch.path, x_1, torch.from_numpy(at), hidden, torch.ones(len(rows))), len(at))
