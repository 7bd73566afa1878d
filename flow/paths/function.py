"""Any path, from one function that gives log p_t(· | x) (Shaul et al., arXiv 2412.03487). Its t is the schedule's κ."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jumpflow.system.kernels import to_device

from ..chains import Ask, Chain, Steps
from ..draw import inverted
from ..losses import Scored
from ..network import slices
from ..schedules import Polynomial, Schedule
from .kernel import Kernel
from .path import EDGE, Corruption, Path

TABLE_UP_TO = 512  # the V up to which the posterior takes a V × V table for each time
BOUND_UP_TO = 2048  # the V up to which there is a step bound, which costs V² per position
FLOOR = 60.0  # nats below the likeliest x. An impossible one is put there, so that the addition can be undone.
COPIES = 8  # a chunk of rows is in float64, and several are alive at once
CPU = torch.device("cpu")


def least_jump(now: Tensor, then: Tensor) -> tuple[Tensor, Tensor]:
    """The step between two distributions, given as logarithms, [n, Z]: the chance to stay at each z, and the
    distribution of a jump.

    A state stays with probability min(1, p_s/p_t), and jumps go to max(p_s − p_t, 0). An impossible one always jumps.
    """
    stays = (then - now).clamp_max(0).exp().masked_fill(now == -torch.inf, 0)
    gains = (then.exp() - now.exp()).clamp_min(0)
    total = gains.sum(1, keepdim=True)
    return stays, torch.where(total > 0, gains / total, then.exp())


def _exact_kappa(kappa: Tensor, rest: Tensor) -> Tensor:
    """κ, computed from whichever of κ and 1 − κ has kept more digits in float32."""
    return torch.where(kappa < 0.5, kappa, 1 - rest)


class FunctionPath(Path):
    """`function(x=, t=)` takes clean tokens [n] and times [n] in float64. It is checked here.

    It gives log p_t(· | x) as [n, V], or as [n, V + 1] with the mask last. `steps` are those of the step bound.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        vocab_size: int,
        steps: int,
        schedule: Schedule = Polynomial(),
        block_size: int | None = None,
        name: str = "The path",
    ) -> None:
        self.kernel = Kernel(function, vocab_size, name)
        self.vocab_size, self.schedule, self.block_size = vocab_size, schedule, block_size
        self.log_p0 = self.kernel.start.log()
        self.mends = self.kernel.wrong_share(0.99) > 1e-6
        self.why_no_bounds = f"The step bound costs V² per position, and takes V up to {BOUND_UP_TO:,}."
        self._set_steps(steps)

    def _set_steps(self, steps: int) -> None:
        if self.vocab_size <= BOUND_UP_TO:
            self.bound_steps, self.grid = steps, np.array(self.schedule.grid(steps))
            self.bounds = {"step_bound": self.step_bound}

    def with_bound_steps(self, steps: int) -> "FunctionPath":
        path = copy.copy(self)
        path._set_steps(steps)
        return path

    def _chunks(self, count: int) -> list[slice]:
        return slices(count, self.vocab_size * COPIES, CPU)

    def start(self, rng: Generator, count: int) -> np.ndarray:
        cumulative = self.kernel.start.cumsum(0).numpy()
        return np.searchsorted(cumulative, (1 - rng.random(count)) * cumulative[-1])

    def corrupt(
        self, x: np.ndarray, block: np.ndarray, level: np.ndarray, rng: Generator, for_bound: bool
    ) -> Corruption:
        """For the bound, a block stands at the start of one of the T steps, with the weight T."""
        if for_bound:
            steps = len(self.grid) - 1
            kappa, weight = self.grid[((1 - level) * steps).astype(int).clip(max=steps - 1)], np.full_like(level, steps)
        else:
            kappa, weight = self.schedule.kappa(1 - level), np.ones_like(level)
        clean, t, uniform = (torch.from_numpy(each) for each in (x, kappa[block], 1 - rng.random(len(x))))
        z = np.empty_like(x)
        for chunk in self._chunks(len(x)):
            z[chunk] = inverted(self.kernel.rows(clean[chunk], t[chunk]).exp(), uniform[chunk])[:, 0].numpy()
        return z, 1 - kappa, weight

    def add_log_likelihood(self, logits: Tensor, z: Tensor, kappa: Tensor, rest: Tensor, sign: int) -> None:
        """The function gives p_t(· | x) for one x, and the posterior needs p_t(z | ·) for all: that is a V × V table.

        For a large V, p_t(x | z) takes its place, at the cost V. The two are equal if the path is symmetric, and the
        network learns whatever differs: the posterior is what it is trained on, and all that sampling uses.
        """
        t = _exact_kappa(kappa, rest).clamp_max(1 - EDGE)
        t = t.masked_fill(t < 2 * EDGE, 0)  # `noise` moved it off zero
        added = torch.zeros(logits.shape, dtype=logits.dtype)
        for positions, log_likelihood in self._log_likelihoods(z, t):
            best = log_likelihood.amax(1, keepdim=True)
            added[positions] = (log_likelihood - best).nan_to_num(nan=0).clamp_min(-FLOOR).to(added.dtype)
        logits.add_(to_device(added, logits.device), alpha=sign)

    def _log_likelihoods(self, z: Tensor, t: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some positions, and [positions, V]. Those that say nothing of x, such as labels, are left out."""
        if self.vocab_size <= TABLE_UP_TO:
            for time in t.unique().tolist():
                positions = ((t == time) & (z < self.kernel.width)).nonzero()[:, 0]
                yield positions, self.kernel.table(time).T[z[positions]]
        elif self.kernel.goes_both_ways:
            tokens = (z < self.vocab_size).nonzero()[:, 0]
            for positions in (tokens[chunk] for chunk in self._chunks(len(tokens))):
                yield positions, self.kernel.rows(z[positions], t[positions])[:, : self.vocab_size]

    def flow_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        """Draw x from the posterior, and take the least-jump step from p_t(· | x) to p_s(· | x)."""
        free = chain.free
        draws = yield Ask(free, kappa_t, greedy=greedy)
        x, z = torch.from_numpy(draws.tokens), torch.from_numpy(chain.tokens[free])[:, None]
        for_staying, for_jumping = torch.from_numpy(1 - chain.rng.random((2, len(free))))
        for chunk in self._chunks(len(free)):
            stays, jumps = least_jump(self.kernel.rows(x[chunk], kappa_t), self.kernel.rows(x[chunk], kappa_s))
            has_stayed = for_staying[chunk, None] <= stays.gather(1, z[chunk])
            chain.tokens[free[chunk]] = z[chunk].where(has_stayed, inverted(jumps, for_jumping[chunk]))[:, 0].numpy()

    def step_bound(self, s: Scored) -> Tensor:
        """One step's KL(q(· | z, x) ‖ Σ_y p(y | x_t)·q(· | z, y)), where q is the least-jump step. It is [n]."""
        posterior, all_x, all_z = s.log_p.cpu().double().exp(), s.x.cpu(), s.z.cpu()
        kappa = _exact_kappa(s.kappa.cpu().double(), s.rest.cpu().double())
        steps = torch.bucketize(kappa, torch.from_numpy((self.grid[:-2] + self.grid[1:-1]) / 2))
        divergence = posterior.new_zeros(len(steps))
        for step in steps.unique().tolist():
            here = (steps == step).nonzero()[:, 0]
            x, z, p = all_x[here], all_z[here], posterior[here]
            stays, jumps = least_jump(self.kernel.table(self.grid[step]), self.kernel.table(self.grid[step + 1]))
            stays_if, stays_truly = stays.T[z], stays[x, z][:, None]  # [positions, V], and [positions, 1]
            modelled = ((p * (1 - stays_if)) @ jumps).scatter_add(1, z[:, None], (p * stays_if).sum(1, keepdim=True))
            true = ((1 - stays_truly) * jumps[x]).scatter_add(1, z[:, None], stays_truly)
            divergence[here] = (torch.xlogy(true, true) - true * modelled.clamp_min(1e-300).log()).sum(1)
        return divergence.to(s.kappa)
