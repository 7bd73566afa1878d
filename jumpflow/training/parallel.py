"""Fitting a network to the job: compiled, checkpointed, and replicated or sharded over the ranks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ..config.parts import is_users
from ..config.train import TrainConfig
from ..errors import UserError
from ..flow import Batch, Loss, Objective
from ..parts.checks import layers_of
from ..parts.weights import State, tensors_of
from ..system.compiling import compile_each, compiling
from ..system.ranks import Ranks


class _Touch(torch.autograd.Function):
    """Passes the loss on, and counts as a use of every weight: DDP would wait for one that the loss leaves out."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, *weights: Tensor) -> Tensor:
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class _Watched(nn.Module):
    """DDP and FSDP watch a module's forward, and a loss uses the head's weight directly. So the loss runs in here."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.touched: list[Tensor] = []

    def forward(self, objective: Callable[[nn.Module], Loss]) -> tuple[Tensor, Loss]:
        loss = objective(self.network)
        if not isinstance(loss, Loss):
            raise UserError(f"flow.loss_function must give a jumpflow.flow.Loss, not a {type(loss).__name__}.")
        if not loss.total.requires_grad:
            raise UserError("flow.loss_function gives a loss that has no gradient, so it would train nothing.")
        total = _Touch.apply(loss.total, *self.touched) if self.touched else loss.total
        return total, loss


class Parallel:
    """A network and an objective on the job's ranks. Both are changed in place, and keep their tensors' names."""

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        config: TrainConfig,
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks,
    ) -> None:
        self.network, self.objective, self.ranks = network.train(), objective.to(device), ranks
        self.is_compiled = config.model.compiles_on(device.type) and compile_each(layers_of(network), device)
        if config.model.activation_checkpointing:
            for block in layers_of(network):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

        self.module: nn.Module = _Watched(network)
        self.by_hand = trainable(objective)  # whole on every rank, and unknown to DDP and FSDP
        if is_sharded(config, ranks):
            self._shard(device, torch.float32 if is_users(config.model.architecture) else dtype)
        elif ranks.size > 1 or ranks.is_group_of_one:
            self._replicate(device)
        else:
            network.to(device)
        self._take_first_ranks(self.by_hand.values())

    def _replicate(self, device: torch.device) -> None:
        watched = _Watched(self.network.to(device))
        watched.touched = list(trainable(self.network).values())
        self.module = DistributedDataParallel(watched, gradient_as_bucket_view=True)

    def _shard(self, device: torch.device, dtype: torch.dtype) -> None:
        """A block that shares a weight with the rest is sharded with the rest. FSDP cannot shard a scalar.

        A block's weights are gathered in `dtype`. Otherwise autocast's copies of them all would live until the backward
        pass. Its gradients are summed in float32. A user's block might not take weights of another type than its input.
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(device.type, (self.ranks.size,))
        scalars = {parameter for parameter in self.network.parameters() if parameter.ndim == 0}
        for scalar in scalars:
            scalar.data = scalar.data.to(device)
        uses = _uses(self.network)
        self_contained = [block for block in layers_of(self.network) if _uses(block).items() <= uses.items()]
        reduced = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for block in self_contained:
            needs_one_type = device.type == "cpu" and any(isinstance(each, nn.LayerNorm) for each in block.modules())
            policy = MixedPrecisionPolicy() if dtype == torch.float32 or needs_one_type else reduced
            fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=scalars)
        fully_shard(self.module, mesh=mesh, ignored_params=scalars)
        if count_unused := getattr(self.module, "set_reduce_scatter_unused_params", None):
            count_unused(True)  # a weight may be used on some ranks only
        self.by_hand |= {f"network.{name}": p for name, p in trainable(self.network).items() if p.ndim == 0}

    def loss(self, batch: Batch) -> tuple[Tensor, Loss]:
        """The total to differentiate, and all that the objective gave."""
        with compiling(self.is_compiled):
            return self.module(lambda network: self.objective(network, batch))

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients only after a step's last micro-batch. FSDP does after each, to keep them sharded."""
        if more_to_come and isinstance(self.module, DistributedDataParallel):
            return self.module.no_sync()
        return nullcontext()

    def agree(self) -> None:
        """After the last backward pass: average the remaining gradients, and take the first rank's buffers."""
        if self.ranks.size == 1:
            return
        for parameter in self.by_hand.values():
            dist.all_reduce(parameter.grad.div_(self.ranks.size))  # type: ignore[union-attr]
        self._take_first_ranks([*buffers_of(self.network).values(), *buffers_of(self.objective).values()])

    @torch.no_grad()
    def _take_first_ranks(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.ranks.size > 1 else ():
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, 0)
            tensor.copy_(shared)


def is_sharded(config: TrainConfig, ranks: Ranks) -> bool:
    return config.training.strategy == "fsdp" and (ranks.size > 1 or ranks.is_group_of_one)


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """The module's buffers that are saved."""
    if next(module.buffers(), None) is None:
        return {}
    return {
        name: tensor.detach() for name, tensor in tensors_of(module).items() if not isinstance(tensor, nn.Parameter)
    }


def _uses(module: nn.Module) -> Counter[int]:
    """In how many places the module has each of its parameters."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def by_layout(tensors: Iterable[Any]) -> list[list[Any]]:
    """The sharded tensors and the whole ones, apart: one call of a fused operator cannot take both."""
    groups: dict[bool, list[Any]] = {}
    for tensor in tensors:
        groups.setdefault(hasattr(tensor, "device_mesh"), []).append(tensor)
    return list(groups.values())


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. Every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def on_first_host(state: Mapping[str, Any], ranks: Ranks, copy: bool = True) -> State:
    """Whole tensors in the first rank's main memory. Every rank must ask, and the others get none."""
    gathered = ((name, _on_first_device(tensor.detach(), ranks)) for name, tensor in state.items())
    return {name: tensor.to("cpu", copy=copy) for name, tensor in gathered if tensor is not None}


def _on_first_device(tensor: Any, ranks: Ranks) -> Tensor | None:
    """The other ranks send their shards as they are, and so need no memory for it."""
    if not hasattr(tensor, "device_mesh"):
        return tensor if ranks.is_first else None
    shard = tensor.to_local().contiguous()
    if not ranks.is_first:
        if shard.numel():
            dist.send(shard, 0)
        return None
    gathered = shard.new_empty(tensor.shape)
    own, *others = gathered.chunk(ranks.size)  # as FSDP cuts it: the last ranks may have nothing
    own.copy_(shard)
    for rank, part in enumerate(others if gathered.numel() else (), 1):
        dist.recv(part, rank)
    return gathered


def like(parameter: Any, tensor: Tensor) -> Tensor:
    """A whole tensor that every rank has, sharded as `parameter` is."""
    if not hasattr(parameter, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), parameter.device_mesh, parameter.placements, src_data_rank=None)
