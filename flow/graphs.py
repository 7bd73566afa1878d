"""A sampling step as a CUDA graph: the network's hundreds of kernels are recorded once, and launched as one."""

from typing import Any

import torch
from torch import Tensor

from .denoiser import Inputs


class Replayed:
    """A denoiser whose `encode` is replayed. It is for sampling, with weights that stay as they are.

    A graph has fixed shapes. So the rows are filled up to the most there have been, and the positions to a power of 2.
    """

    def __init__(self, network: Any) -> None:
        self.network, self.head, self.predicts_posterior = network, network.head, network.predicts_posterior
        self.parameters = network.parameters
        self.most_rows = 0
        self.graphs: dict[tuple[torch.Size, int, bool], _Graph] = {}
        self.pool = torch.cuda.graph_pool_handle()  # they share their memory, as only one runs at a time

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        if not len(at):
            return self.network.encode(tokens, t, at, free, present)
        rows = self.most_rows = max(self.most_rows, len(tokens))
        count = 2 ** (len(at) - 1).bit_length()
        arguments = (
            _filled_up(tokens, rows),
            _filled_up(t, rows),
            _filled_up(at, count),
            _filled_up(free, rows),
            None if present is None else _filled_up(present, rows),
        )
        shapes = (arguments[0].shape, count, present is None)
        if shapes not in self.graphs:
            self.graphs[shapes] = _Graph(self.network, arguments, self.pool)
        return self.graphs[shapes].replay(arguments)[: len(at)].clone()


def _filled_up(x: Tensor, count: int) -> Tensor:
    """A copy, with its last entry repeated."""
    return torch.cat([x, x[-1:].expand(count - len(x), *x.shape[1:])])


class _Graph:
    def __init__(self, network: Any, arguments: Inputs, pool: Any) -> None:
        self.arguments, self.graph = arguments, torch.cuda.CUDAGraph()
        # What a first call sets up, such as tables and compiled code, must not be recorded.
        aside = torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            network.encode(*arguments)
        torch.cuda.current_stream().wait_stream(aside)
        with torch.cuda.graph(self.graph, pool=pool):
            self.hidden: Tensor = network.encode(*arguments)

    def replay(self, arguments: Inputs) -> Tensor:
        for recorded, given in zip(self.arguments, arguments, strict=True):
            if recorded is not None and given is not None:
                recorded.copy_(given)
        self.graph.replay()
        return self.hidden
