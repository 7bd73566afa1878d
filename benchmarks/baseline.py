"""What Meta's text example does, as a baseline: logits at every position, AdamW, and the `flow-matching` package.

The network is ours, with its output layer run everywhere. So the baseline has every gain that is inside a block.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.parts.blueprint import Blueprint
from jumpflow.system.hardware import autocast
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
        from flow_matching.loss import MixturePathGeneralizedKL
        from flow_matching.path import MixtureDiscreteProbPath
        from flow_matching.path.scheduler import PolynomialConvexScheduler
        from flow_matching.solver import MixtureDiscreteEulerSolver

        self.config, self.device, self.dtype = blueprint.config, device, dtype
        self.vocab_size, self.masked = blueprint.tokenizer.vocab_size, self.config.flow.source_distribution == "mask"
        torch.manual_seed(self.config.training.seed)
        self.network = blueprint.network().to(device)
        self.model = torch.compile(Dense(self.network)) if self.config.model.compile else Dense(self.network)
        self.posterior = Posterior(self.model)
        self.path = MixtureDiscreteProbPath(PolynomialConvexScheduler(1.0))
        self.generalized_kl = MixturePathGeneralizedKL(self.path)
        self.solver = MixtureDiscreteEulerSolver(self.posterior, self.path, self.vocab_size + self.masked)
        optim = self.config.optim
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), betas=(optim.beta1, optim.beta2), weight_decay=optim.weight_decay, fused=True
        )

    def noise(self, shape: tuple[int, ...]) -> Tensor:
        if self.masked:
            return torch.full(shape, self.vocab_size, device=self.device)
        return torch.randint(self.vocab_size, shape, device=self.device)

    def step(self, step: int, x_1: Tensor) -> None:
        x_1, bound = x_1.to(self.device), self.config.flow.loss_function == "generalized_kl"
        t = torch.rand(len(x_1), device=self.device) * (1 - 1e-3 * bound)
        x_t = self.path.sample(self.noise(x_1.shape), x_1, t).x_t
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

    def sample(self, x: Tensor, times: Tensor) -> Tensor:
        """Euler steps from `x`, over the grid `times`."""
        with autocast(self.device, self.dtype):
            return self.solver.sample(x, None, time_grid=times, dtype_categorical=torch.float64)
