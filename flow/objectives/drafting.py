"""Teaching a frozen causal model to draft: after every token of its own replies, masks predict the next few."""

from typing import Any

import numpy as np
import torch

from jumpflow.errors import UserError

from ..causal import scored_as_masks
from ..decoding import LeftToRight, cached_view
from ..kv_cache import KVCache
from ..losses import cross_entropy
from ..network import hidden_states
from ..requirements import needs
from .objective import Batch, Loss, Objective


@needs("causal", "frozen_causal")
class Drafting(Objective):
    """The passes are those of `sampler=speculative`. The clean tokens' pass needs no gradient."""

    needs_replies = False

    def __init__(self, block_size: int, ar_weight: float, reply_length: int = 96) -> None:
        """It takes `ar_weight`, which makes the model causal, so that no autoregressive term is added."""
        super().__init__()
        if block_size < 2:
            raise UserError("A drafter writes flow.block_size − 1 tokens ahead, so that must be 2 or more.")
        if type(reply_length) is not int or reply_length < block_size:
            raise UserError(f"flow.options.reply_length must be a whole number of tokens, from {block_size} up.")
        self.block_size = block_size
        self.reply_length = reply_length

    def prepared_data(self, data: Any) -> Any:
        """The frozen model's own replies to the data's prompts, which the drafter is trained on."""
        return data.with_own_replies(self.reply_length)

    def forward(self, network: Any, batch: Batch) -> Loss:
        x_1, path, cache, decoding = batch.x_1, batch.path, KVCache(), LeftToRight(self.block_size)
        clean, drafts, drafted, is_within = [], [], [], []
        for number, sequence in enumerate(x_1.unpadded()):
            slot = cache.take_slot()
            anchors = np.flatnonzero(sequence.free[1:-1])  # the next token is the causal side's
            clean.append(decoding.drafts_after(sequence.tokens, 0, [], network, path, slot))
            drafts.append(decoding.drafts_after(sequence.tokens, len(sequence), anchors.tolist(), network, path, slot))
            positions = (anchors[:, None] + np.arange(2, self.block_size + 1)).ravel()
            drafted.append(number * x_1.tokens.shape[1] + positions)
            is_within.append(positions < len(sequence))
        with torch.no_grad():
            hidden_states(network, cached_view(clean, path, cache, clean_block=1))

        wanted = [part._replace(at=part.at[keep]) for part, keep in zip(drafts, is_within, strict=True) if len(keep)]
        # A batch whose replies are too short to draft in must still have a gradient.
        nothing = [
            decoding.drafts_after(sequence.tokens, len(sequence), [0], network, path, slot)._replace(at=anchors[:0])
        ]
        hidden = hidden_states(network, cached_view(wanted or nothing, path, cache, clean_block=1))
        at = torch.from_numpy(np.concatenate(drafted)[np.concatenate(is_within)])
        return Loss(scored_as_masks(network, path, x_1, at, hidden, torch.ones(len(x_1))).total(cross_entropy), len(at))
