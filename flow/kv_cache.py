"""The KV cache: what every layer has computed for each sequence's earlier tokens."""

import heapq
from collections import defaultdict
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

NO_TOKENS = np.zeros(0, np.int64)


class KVCache:
    """Each sequence has a slot, which remembers the tokens that its entries were computed from.

    A call writes its inputs' entries in place, from the first column that is not valid any more. So a sequence is cut
    back, as after rejected drafts, simply by writing over its end. The tensors grow as they are needed.
    """

    def __init__(self) -> None:
        self.layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
        """Each layer's entries by name, such as its keys: [slots, heads, columns, size]."""
        self.slots = self.columns = 0
        self.tokens: list[np.ndarray] = []
        self.free_slots: list[int] = []
        self.last_call: Any = None
        """What the network has worked out from the last view's spans, since the next view often has the same."""

    def take_slot(self) -> int:
        """The lowest free slot, so that those in use stay together."""
        if not self.free_slots:
            self.tokens.append(NO_TOKENS)
            return len(self.tokens) - 1
        return heapq.heappop(self.free_slots)

    def release(self, slot: int) -> None:
        self.tokens[slot] = NO_TOKENS
        heapq.heappush(self.free_slots, slot)

    def shared_length(self, slot: int, tokens: np.ndarray) -> int:
        """How many of the first `tokens` are those that the slot has."""
        cached = self.tokens[slot]
        length = min(len(cached), len(tokens))
        differences = (cached[:length] != tokens[:length]).nonzero()[0]
        return int(differences[0]) if len(differences) else length

    def copy(self, source: int, target: int) -> None:
        self.reserve(self.columns - 1)
        self.tokens[target] = self.tokens[source]
        for entries in self.layers.values():
            for tensor in entries.values():
                tensor[target] = tensor[source]

    def reserve(self, columns: int) -> None:
        """Make space for so many columns in every slot. One more is never written, and stands for what is hidden."""
        more_slots = len(self.tokens) - self.slots
        more_columns = 0 if columns < self.columns else max(columns + 1 - self.columns, self.columns // 2)
        if more_slots or more_columns:
            self.slots, self.columns, self.last_call = self.slots + more_slots, self.columns + more_columns, None
            for entries in self.layers.values():
                for name, tensor in entries.items():
                    entries[name] = F.pad(tensor, (0, 0, 0, more_columns, 0, 0, 0, more_slots))
