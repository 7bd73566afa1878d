"""What Meta's text example does, as a baseline: logits at every position, AdamW, and the `flow-matching` package.

The network is ours, with its output layer run everywhere and torch's own products. It has our blocks' other gains.
"""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.parts.blueprint import Blueprint
from jumpflow.system.compiling import compile_each
from jumpflow.system.kernels import Linear, autocast
from jumpflow.training.optim import rate_factor

# The example's recipe, but for its dropout, which only costs time and likelihood in runs this short.
KEYS = {
    "model.architecture": "dit",
    "model.time_conditioning": True,
    "model.predicts_posterior": True,
    "optim.optimizer": "adamw",
    "optim.beta1": 0.9,
    "optim.beta2": 0.95,
    "optim.weight_decay": 0.03,
    "optim.decay": "cosine",
    "optim.decay_share": 1.0,
    "optim.eta_min_ratio": 0.1,
}


class Dense(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        everywhere = torch.arange(x.numel(), device=x.device)
        hidden = self.network.encode(x, t, everywhere, torch.ones_like(x, dtype=torch.bool), None)
        return self.network.head(hidden).unflatten(0, x.shape)


class Posterior(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.model(x, t).float().softmax(-1)


class Baseline:
    def __init__(self, blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = blueprint.config, device, dtype
        self.vocab_size, self.masked = blueprint.tokenizer.vocab_size, self.config.flow.source_distribution == "mask"
        torch.manual_seed(self.config.training.seed)
        self.network = blueprint.network().to(device)
        for layer in self.network.modules():
            if isinstance(layer, Linear):
                layer.__class__ = nn.Linear
        if self.config.model.compile:
            compile_each(self.network.blocks, device)
        self.model = Dense(self.network)
        self.posterior = Posterior(self.model)
        optim = self.config.optim
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), betas=(optim.beta1, optim.beta2), weight_decay=optim.weight_decay, fused=True
        )

    @cached_property
    def path(self) -> Any:
        from flow_matching.path import MixtureDiscreteProbPath
        from flow_matching.path.scheduler import PolynomialConvexScheduler

        return MixtureDiscreteProbPath(PolynomialConvexScheduler(1.0))

    def generalized_kl(self, logits: Tensor, x_1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        from flow_matching.loss import MixturePathGeneralizedKL

        return MixturePathGeneralizedKL(self.path)(logits, x_1, x_t, t)

    def noise(self, shape: tuple[int, ...]) -> Tensor:
        if self.masked:
            return torch.full(shape, self.vocab_size, device=self.device)
        return torch.randint(self.vocab_size, shape, device=self.device)

    def step(self, step: int, x_1: Tensor) -> None:
        x_1, bound = x_1.to(self.device), self.config.flow.loss_function == "generalized_kl"
        t = torch.rand(len(x_1), device=self.device) * (1 - 1e-3 * bound)
        x_t = x_1.where(torch.rand(x_1.shape, device=self.device) < t[:, None], self.noise(x_1.shape))
        with autocast(self.device, self.dtype):
            logits = self.model(x_t, t)
            if bound:  # the example has a logit for the mask too; reading the last token's instead costs the same
                loss = self.generalized_kl(logits, x_1, x_t.clamp_max(self.vocab_size - 1), t)
            else:
                loss = F.cross_entropy(logits.flatten(0, 1), x_1.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.config.optim.grad_clip)
        self.optimizer.param_groups[0]["lr"] = self.config.optim.lr * rate_factor(self.config.optim, step)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        with autocast(self.device, self.dtype):
            return self.model(x, torch.zeros(len(x), device=self.device))

    def sample(self, x: Tensor, times: Tensor) -> Tensor:
        """Euler steps from `x`, over the grid `times`."""
        from flow_matching.solver import MixtureDiscreteEulerSolver

        solver = MixtureDiscreteEulerSolver(self.posterior, self.path, self.vocab_size + self.masked)
        with autocast(self.device, self.dtype):
            return solver.sample(x, None, time_grid=times, dtype_categorical=torch.float64)
