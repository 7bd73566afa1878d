"""Fitting a network to the job: compiled, checkpointed, and replicated or sharded over the ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ..config.train import TrainConfig
from ..model.network import Network
from ..system.hardware import compile_each
from ..system.ranks import Ranks


class Objective(nn.Module):
    """DDP and FSDP watch a module's forward, and the loss uses the head's weight directly. So the loss runs in here."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, loss: Callable[[Network], Tensor]) -> Tensor:
        return loss(self.network)


def parallelise(network: Network, config: TrainConfig, device: torch.device, ranks: Ranks) -> nn.Module:
    """The module to call with a loss function. `network` is changed in place, and keeps its parameters' names."""
    if device.type == "cuda" if config.model.compile is None else config.model.compile:
        compile_each(network.blocks, device)
    if config.model.activation_checkpointing:
        for block in network.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    objective = Objective(network).train()
    if ranks.size == 1:
        return objective.to(device)
    if config.training.strategy == "ddp":
        return DistributedDataParallel(objective.to(device), gradient_as_bucket_view=True)

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    for module in (*network.blocks, objective):
        fully_shard(module, mesh=mesh)
    return objective


def accumulating(objective: nn.Module, more_to_come: bool) -> AbstractContextManager[Any]:
    """DDP exchanges gradients only after a step's last micro-batch. FSDP does after each, to keep them sharded."""
    return objective.no_sync() if more_to_come and isinstance(objective, DistributedDataParallel) else nullcontext()


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. Every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def like(parameter: Any, tensor: Tensor) -> Tensor:
    """A whole tensor that every rank has, sharded as `parameter` is."""
    if not hasattr(parameter, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), parameter.device_mesh, parameter.placements, src_data_rank=None)
