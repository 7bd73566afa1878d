"""The optimizers and their learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..config.train import OptimConfig
from ..parts.checks import layers_of
from ..system.kernels import product
from ..system.ranks import Ranks
from .parallel import by_layout, like, trainable, whole

MUON_STACK = 16  # matrices of one shape that are orthogonalised at once
QUINTIC = (3.4445, -4.7750, 2.0315)  # the usual Newton–Schulz coefficients, as in torch.optim.Muon
NEWTON_SCHULZ_STEPS = 5
EXACT = ("none", "ieee")  # the settings under which torch rounds no float32 factor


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
    """Matrices [n, rows, columns], with every singular value brought near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    # Steps on the square x·xᵀ alone are cheaper if x is wide, but they need all of float32's digits.
    has_digits = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.matmul.fp32_precision in EXACT  # type: ignore[attr-defined]
    at_once = NEWTON_SCHULZ_STEPS if has_digits and x.shape[2] >= 2 * x.shape[1] else 1
    for _ in range(NEWTON_SCHULZ_STEPS // at_once):
        x = product(_newton_schulz_factor(product(x, x.mT), at_once), x)
    return x.mT if tall else x


def _newton_schulz_factor(gram: Tensor, steps: int) -> Tensor:
    """What so many steps multiply x by, given G = x·xᵀ. One is x ← P·x with P = a + b·G + c·G², and so G ← P·G·P."""
    a, b, c = QUINTIC
    polynomial = product(gram, gram).mul_(c).add_(gram, alpha=b)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    if steps == 1:
        return polynomial
    later_steps = _newton_schulz_factor(product(product(polynomial, gram), polynomial), steps - 1)
    return product(later_steps, polynomial)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. Unlike torch's, it batches the matrices, and shares them out to the ranks."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
        ranks: Ranks = Ranks(),
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.momentum, self.dtype, self.ranks = momentum, dtype, ranks

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            by_shape[parameter.shape].append(parameter)
        for (rows, columns), same in by_shape.items():
            for stack in (same[start : start + MUON_STACK] for start in range(0, len(same), MUON_STACK)):
                directions = torch.stack([whole(self._direction(parameter)) for parameter in stack])
                updates = self._orthogonalised_together(directions.to(self.dtype))
                for parameter, update in zip(stack, updates, strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(like(parameter, update), alpha=group["lr"] * math.sqrt(max(1, rows / columns)))

    def _orthogonalised_together(self, matrices: Tensor) -> Tensor:
        """Each rank takes its share. Those past the end work on zeros, since all must send as much."""
        if self.ranks.size == 1:
            return orthogonalised(matrices)
        share = math.ceil(len(matrices) / self.ranks.size)
        padded = F.pad(matrices, (0, 0, 0, 0, 0, share * self.ranks.size - len(matrices)))
        parts = list(padded.split(share))
        dist.all_gather(parts, orthogonalised(parts[self.ranks.rank]).contiguous())
        return padded[: len(matrices)]

    def _direction(self, parameter: Any) -> Tensor:
        if not (state := self.state[parameter]):
            state["momentum"] = torch.zeros_like(parameter)
        state["momentum"].lerp_(parameter.grad, 1 - self.momentum)
        return parameter.grad.lerp(state["momentum"], self.momentum)


def muon_matrices(network: nn.Module) -> list[Tensor]:
    """The matrices of the blocks' linear layers and of torch's own attention, unless they are frozen or tied."""
    matrices: list[Tensor] = []
    for layer in nn.ModuleList(layers_of(network)).modules():
        if isinstance(layer, nn.Linear):
            matrices.append(layer.weight)
        elif isinstance(layer, nn.MultiheadAttention):
            matrices.append(layer.in_proj_weight)
    eligible = set(trainable(network).values()) - set(_embeddings(network))
    return [matrix for matrix in dict.fromkeys(matrices) if matrix in eligible]


def _embeddings(network: nn.Module) -> list[Tensor]:
    """The table that the network calls its `embedding`, or else all of its tables."""
    named = getattr(network, "embedding", None)
    layers = [named] if isinstance(named, nn.Embedding) else network.modules()
    return [layer.weight for layer in layers if isinstance(layer, nn.Embedding)]


def _own_rate_factors(module: nn.Module) -> dict[Tensor, float]:
    """A layer may have `rate_factors`: multiples of optim.lr, by the names of its parameters."""
    return {
        getattr(layer, name): factor
        for layer in module.modules()
        for name, factor in getattr(layer, "rate_factors", {}).items()
    }


class Optimizers:
    """Muon and AdamW as one. Their state is kept by parameter name, whole, so it fits any layout of ranks."""

    def __init__(
        self,
        network: nn.Module,
        optim: OptimConfig,
        dtype: torch.dtype,
        objective: nn.Module | None = None,
        ranks: Ranks = Ranks(),
    ) -> None:
        self.optim, rates = optim, optim.rates()
        objective = objective or nn.Module()
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in trainable(network).items()}
        self.names |= {parameter: f"objective:{name}" for name, parameter in trainable(objective).items()}

        matrices = muon_matrices(network) if optim.optimizer == "muon" else []
        factors = _own_rate_factors(network) | _own_rate_factors(objective)
        peaks = {parameter: factors.get(parameter, 1) * rates["rest"] for parameter in self.names}
        peaks |= {table: rates["embedding"] for table in _embeddings(network) if table in peaks}
        for matrix in matrices:
            del peaks[matrix]
        by_peak = defaultdict(list)
        for parameter, peak in peaks.items():
            by_peak[peak].append(parameter)
        groups = [{"params": alike, "lr": peak} for peak, same in by_peak.items() for alike in by_layout(same)]

        self.parts: list[torch.optim.Optimizer] = []
        if groups:
            betas = (optim.beta1, optim.beta2)
            adamw = torch.optim.AdamW(groups, betas=betas, eps=optim.eps, weight_decay=optim.weight_decay, fused=True)
            self.parts.append(adamw)
        if matrices:
            self.parts.append(Muon(matrices, rates["matrices"], optim.muon_momentum, optim.weight_decay, dtype, ranks))
        self.peaks = [(group, group["lr"]) for part in self.parts for group in part.param_groups]

    def scale_gradient(self, factor: float) -> None:
        for parameter in self.names:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def fill_missing_gradients(self) -> None:
        """A weight that a step did not use has the gradient zero, as it has under DDP. So all layouts agree."""
        for parameter in self.names:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def clip_gradient(self) -> Tensor:
        """Returns its norm from before."""
        groups = by_layout(self.names)
        norms = [whole(nn.utils.get_total_norm([parameter.grad for parameter in group])) for group in groups]
        norm = torch.linalg.vector_norm(torch.stack(norms))
        if self.optim.grad_clip:
            for group in groups:
                nn.utils.clip_grads_with_norm_(group, self.optim.grad_clip, norm)
        return norm

    def step(self, step: int) -> None:
        for group, peak in self.peaks:
            group["lr"] = peak * rate_factor(self.optim, step)
        for part in self.parts:
            part.step()
            part.zero_grad()

    def state(self, gathered: Callable[[Any], dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        return {
            self.names[parameter]: gathered(state) for part in self.parts for parameter, state in part.state.items()
        }

    def restore(self, saved: dict[str, dict[str, Tensor]]) -> None:
        for part in self.parts:
            for parameter in (parameter for group in part.param_groups for parameter in group["params"]):
                for key, value in saved.get(self.names[parameter], {}).items():
                    value = value.to(parameter.device, copy=True)
                    part.state[parameter][key] = like(parameter, value) if value.ndim else value
