"""The optimizers and their learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..config.train import OptimConfig
from ..model.network import Network
from .parallel import like, whole

MUON_STACK = 16  # matrices of one shape that are orthogonalised at once
MIX_RATE = 4  # times optim.lr, for the mix of neighbours, whose weights are far larger than a matrix's
QUINTIC = (3.4445, -4.7750, 2.0315)  # the usual Newton–Schulz coefficients, as in torch.optim.Muon


def rate_factor(optim: OptimConfig, step: int) -> float:
    """The share of the peak rate at a step, counted from 1: a linear warm-up, a plateau, and the decay."""
    warmup = optim.warmup or 0
    if step <= warmup:
        return step / warmup
    start = max(warmup, optim.n_iters * (1 - optim.decay_share))
    done = max(0.0, step - 1 - start) / max(1.0, optim.n_iters - start)
    left = 1 - done if optim.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return optim.eta_min_ratio + (1 - optim.eta_min_ratio) * left


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with every singular value brought near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    a, b, c = QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. Unlike torch's, it batches matrices, and does so in the given precision."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.momentum, self.dtype = momentum, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            by_shape[parameter.shape].append(parameter)
        for (rows, columns), same in by_shape.items():
            for stack in (same[start : start + MUON_STACK] for start in range(0, len(same), MUON_STACK)):
                updates = orthogonalised(torch.stack([whole(self._direction(p)) for p in stack]).to(self.dtype))
                for parameter, update in zip(stack, updates, strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(like(parameter, update), alpha=group["lr"] * math.sqrt(max(1, rows / columns)))

    def _direction(self, parameter: Any) -> Tensor:
        if not (state := self.state[parameter]):
            state["momentum"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - self.momentum), self.momentum)


class Optimizers:
    """Muon and AdamW as one. Their state is kept by parameter name, whole, so it fits any layout of ranks."""

    def __init__(self, network: Network, optim: OptimConfig, dtype: torch.dtype) -> None:
        self.optim = optim
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in network.named_parameters()}
        layers = network.blocks.modules() if optim.optimizer == "muon" else ()
        matrices = {layer.weight: None for layer in layers if isinstance(layer, nn.Linear)}
        mixes = {parameter: None for parameter, name in self.names.items() if name.endswith(".mix")}
        rest = [p for p in self.names if p not in matrices and p not in mixes and p is not network.embedding.weight]
        rates = optim.rates()
        groups: list[dict[str, Any]] = [
            {"params": [network.embedding.weight], "lr": rates["embedding"]},
            {"params": list(mixes), "lr": MIX_RATE * rates["rest"]},
            {"params": rest, "lr": rates["rest"]},
        ]
        betas = (optim.beta1, optim.beta2)
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=betas, eps=optim.eps, weight_decay=optim.weight_decay, fused=True)
        ]
        if matrices:
            self.parts.append(Muon(list(matrices), rates["matrices"], optim.muon_momentum, optim.weight_decay, dtype))
        self.peaks = [(group, group["lr"]) for part in self.parts for group in part.param_groups]

    def step(self, step: int) -> None:
        for group, peak in self.peaks:
            group["lr"] = peak * rate_factor(self.optim, step)
        for part in self.parts:
            part.step()
            part.zero_grad()

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {
            self.names[parameter]: {key: whole(value).cpu() for key, value in state.items()}
            for part in self.parts
            for parameter, state in part.state.items()
        }

    def restore(self, saved: dict[str, dict[str, Tensor]]) -> None:
        for part in self.parts:
            for parameter in (parameter for group in part.param_groups for parameter in group["params"]):
                for key, value in saved.get(self.names[parameter], {}).items():
                    value = value.to(parameter.device, copy=True)
                    part.state[parameter][key] = like(parameter, value) if value.ndim else value
