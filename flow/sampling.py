"""Jump first: run samplers so that the network works only where, and when, a token moves.

A sampler is a generator over one row, a `Chain`. It decides without the network which positions need the posterior,
yields an `Ask` for those, and gets `Draws` back. `sample` answers the pending asks of all rows with one network call.
A step in which a row asks for nothing costs nothing, so every row runs on its own clock.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .denoiser import Denoiser, Sequences, posterior_logits
from .path import MixturePath
from .sources import MaskSource, Source


@dataclass(frozen=True)
class Chain:
    """One row on its way from noise to data. A sampler writes to `tokens`, at the `free` indices only."""

    tokens: np.ndarray
    free: np.ndarray
    source: Source
    rng: np.random.Generator

    def masked(self) -> np.ndarray:
        """The indices that are still to be revealed."""
        if not isinstance(self.source, MaskSource):
            raise ValueError("this sampler reveals masked tokens, so it needs the mask source")
        return self.free[self.tokens[self.free] == self.source.mask_id]


@dataclass(frozen=True)
class Ask:
    """A request for one draw from p(x | x_t) at each of the rising indices `at`, with the row standing at `kappa`."""

    at: np.ndarray
    kappa: float
    greedy: bool = False
    """Take the most probable tokens instead of drawing."""
    entropy: bool = False
    """Also give each posterior's entropy."""


@dataclass(frozen=True)
class Draws:
    """The answer to an `Ask`: a token for each index, its probability, and the entropy if it was asked for.

    The last two are those of the posterior before any `Shaping`, so they still rank positions at temperature 0.
    """

    tokens: np.ndarray
    probability: np.ndarray
    entropy: np.ndarray


Steps = Generator[Ask, Draws, None]
Sampler = Callable[[Chain], Steps]


@dataclass(frozen=True)
class Shaping:
    """Changes to the posterior before a draw, applied in this order. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def probabilities(self, logits: Tensor) -> Tensor:
        """[n, V] in float64: in float32 a sum or a Gumbel draw loses the tail, which acts as a lower temperature."""
        logits = logits.cpu().double() if logits.is_mps else logits.double()
        keep = 1 if self.temperature == 0 else self.top_k
        if self.temperature not in (0, 1):
            logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature  # no temperature overflows this
        if keep is not None and keep < logits.shape[1]:
            best = logits.topk(keep)
            logits = torch.full_like(logits, -torch.inf).scatter_(1, best.indices, best.values)
        probs = logits.softmax(-1)
        if self.top_p < 1:
            ranked, order = probs.sort(descending=True, stable=True)
            probs.scatter_(1, order, ranked * (ranked.cumsum(-1) - ranked < self.top_p))
            probs /= probs.sum(-1, keepdim=True)
        return probs


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    path: MixturePath,
    sampler: Sampler,
    start: Sequences,
    rngs: Sequence[np.random.Generator],
    shaping: Shaping = Shaping(),
    on_step: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Fill the free positions of `start`, and return the tokens, [B, L]. Both are on the CPU.

    A row's result depends on its own generator alone. `on_step` gets the tokens at the start and after every network
    call, and must copy them to keep them.
    """
    state = replace(start, tokens=start.tokens.clone())
    chains = [
        Chain(tokens, np.flatnonzero(free), path.source, rng)
        for tokens, free, rng in zip(state.tokens.numpy(), state.free.numpy(), rngs, strict=True)
    ]
    for chain in chains:
        chain.tokens[chain.free] = path.source.sample(chain.rng, len(chain.free))
    running = [sampler(chain) for chain in chains]
    asks = {row: ask for row, steps in enumerate(running) if (ask := next(steps, None))}
    while True:
        if on_step:
            on_step(state.tokens)
        if not asks:
            return state.tokens
        rows = list(asks)
        answers = _answer(denoiser, path, shaping, state[rows], list(asks.values()), [rngs[row] for row in rows])
        for row, draws in zip(rows, answers, strict=True):
            try:
                asks[row] = running[row].send(draws)
            except StopIteration:
                del asks[row]


def _answer(
    denoiser: Denoiser,
    path: MixturePath,
    shaping: Shaping,
    x_t: Sequences,
    asks: Sequence[Ask],
    rngs: Sequence[np.random.Generator],
) -> list[Draws]:
    """One network call for all asks. A token is drawn by inverting the cumulative sum at one uniform number."""
    counts = [len(ask.at) for ask in asks]
    at = torch.from_numpy(np.concatenate([ask.at + row * x_t.tokens.shape[1] for row, ask in enumerate(asks)]))
    t, kappa = torch.tensor([(path.schedule.time(ask.kappa), ask.kappa) for ask in asks], dtype=torch.float64).T
    uniform = torch.from_numpy(np.concatenate([1 - rng.random(n) for rng, n in zip(rngs, counts, strict=True)]))
    greedy = torch.from_numpy(np.repeat([ask.greedy for ask in asks], counts))
    drawn = torch.zeros(3, len(at), dtype=torch.float64)
    for chunk, logits in posterior_logits(denoiser, path.source, x_t, t, kappa, at):
        probs = shaping.probabilities(logits)
        cumulative = probs.cumsum(-1)
        tokens = torch.searchsorted(cumulative, uniform[chunk, None].to(probs.device) * cumulative[:, -1:])
        if greedy[chunk].any():
            tokens = torch.where(greedy[chunk, None].to(probs.device), probs.argmax(-1, keepdim=True), tokens)
        tokens.clamp_(max=probs.shape[1] - 1)  # only NaNs reach past the end, and they are reported below
        if shaping != Shaping():
            probs = Shaping().probabilities(logits)
        drawn[:2, chunk] = torch.cat([tokens, probs.gather(1, tokens)], dim=1).T
        if any(ask.entropy for ask in asks):
            drawn[2, chunk] = torch.special.entr(probs).sum(-1)
    if drawn.isnan().any():
        raise FloatingPointError("the denoiser's logits are not finite")
    parts = np.split(drawn.numpy(), np.cumsum(counts)[:-1], axis=1)
    return [Draws(tokens.astype(np.int64), probability, entropy) for tokens, probability, entropy in parts]
