"""A sampling step as a CUDA graph: the network's hundreds of kernels are recorded once, and launched as one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jumpflow.errors import UserError

from .network import Network
from .view import View


class Replayed(Network):
    """A network whose calls on whole sequences are replayed. It is for sampling, with weights that stay as they are.

    A graph has fixed shapes. So the sequences are repeated up to the most there have been, and the outputs to a power
    of 2.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.head, self.predicts_posterior = network, network.head, network.predicts_posterior
        self.most_sequences = 0
        self.graphs: dict[tuple[Any, ...], _Graph] = {}
        # They share their memory, as only one runs at a time. For that they must be recorded on one stream.
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device_of_weights())

    def device_of_weights(self) -> torch.device:
        return self.network.device_of_weights()

    def run_with_outputs(self, view: View, wanted: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        raise UserError(f"cuda_graph records the logits alone, and the sampler wants {min(wanted)}.")

    def run(self, view: View) -> Tensor:
        if not len(view.at):
            return self.network.run(view)
        self.most_sequences = max(self.most_sequences, len(view.tokens))
        tensors: dict[str, Any] = {
            name: _filled_up(value, 2 ** (len(value) - 1).bit_length() if name == "at" else self.most_sequences)
            for name, value in vars(view).items()
            if isinstance(value, Tensor)
        }
        shapes = tuple((name, tensor.shape) for name, tensor in tensors.items())
        if shapes not in self.graphs:
            self.graphs[shapes] = _Graph(self.network, replace(view, **tensors), self.pool, self.stream)
        return self.graphs[shapes].replay(tensors)[: len(view.at)].clone()


def _filled_up(x: Tensor, count: int) -> Tensor:
    """A copy, with its last entry repeated."""
    return torch.cat([x, x[-1:].expand(count - len(x), *x.shape[1:])])


class _Graph:
    def __init__(self, network: Network, view: View, pool: Any, aside: Any) -> None:
        self.view, self.graph = view, torch.cuda.CUDAGraph()
        # What a first call sets up, such as tables and compiled code, must not be recorded.
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            network.run(view)
        torch.cuda.current_stream().wait_stream(aside)
        with torch.cuda.graph(self.graph, pool=pool, stream=aside):
            self.hidden = network.run(view)

    def replay(self, tensors: dict[str, Tensor]) -> Tensor:
        for name, tensor in tensors.items():
            getattr(self.view, name).copy_(tensor)
        self.graph.replay()
        return self.hidden
