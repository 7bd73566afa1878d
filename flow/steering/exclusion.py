"""A filter that keeps one token out of some positions, as "missing" is kept out of a cell that is to be filled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jumpflow.system.kernels import to_device

from ..decoding import Query
from ..draw import LazyOutputs, Posteriors, draw_tokens
from ..engine import Filter


class ExcludesZero(Filter):
    """The token 0 is never drawn at the positions that `where`, [L], marks."""

    def __init__(self, where: np.ndarray) -> None:
        self.where = where

    @staticmethod
    def answers(
        requests: Sequence[Any], asks: Sequence[Any], queries: Sequence[Query], outputs: LazyOutputs
    ) -> list[Any]:
        marked = np.concatenate([request.filter.where[ask.at] for request, ask in zip(requests, asks, strict=True)])
        posteriors = Posteriors.asked_for(asks, [query.sequence for query in queries], outputs)

        def chunks() -> Iterator[tuple[slice | Tensor, Tensor]]:
            for index, logits in posteriors.in_chunks():
                logits[:, 0].masked_fill_(to_device(torch.from_numpy(marked)[index], logits.device), -torch.inf)
                yield index, logits

        return draw_tokens(asks, [request.rng for request in requests], chunks(), requests[0].shaping)
