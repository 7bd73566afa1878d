"""From logits to tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .chains import Ask, Draws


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
            mass_before = ranked.cumsum(-1) - ranked
            probs.scatter_(1, order, ranked * (mass_before < self.top_p))
            probs /= probs.sum(-1, keepdim=True)
        return probs


def inverted(probs: Tensor, uniform: Tensor) -> Tensor:
    """Tokens [n, 1], by inverting each cumulative sum at one number in (0, 1]."""
    cumulative = probs.cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniform[:, None].to(probs.device) * cumulative[:, -1:])
    return tokens.clamp_(max=probs.shape[1] - 1)  # only NaNs reach past the end


def answer(
    asks: Sequence[Ask], rngs: Sequence[np.random.Generator], chunks: Iterable[tuple[slice, Tensor]], shaping: Shaping
) -> list[Draws]:
    """Each ask's draws. `chunks` has the logits of all their positions, in order."""
    counts = [len(ask.at) for ask in asks]
    uniform = torch.from_numpy(np.concatenate([1 - rng.random(n) for rng, n in zip(rngs, counts, strict=True)]))
    greedy = np.repeat([ask.greedy for ask in asks], counts)
    wants_entropy = any(ask.entropy for ask in asks)
    drawn = np.zeros((3, sum(counts)))  # tokens, their probabilities, and entropies
    for chunk, logits in chunks:
        probs = shaping.probabilities(logits)
        tokens = inverted(probs, uniform[chunk])
        if greedy[chunk].any():
            is_greedy = torch.from_numpy(greedy[chunk, None]).to(probs.device)
            tokens = torch.where(is_greedy, probs.argmax(-1, keepdim=True), tokens)
        if shaping != Shaping():
            probs = Shaping().probabilities(logits)
        drawn[:2, chunk] = torch.cat([tokens, probs.gather(1, tokens)], dim=1).numpy(force=True).T
        if wants_entropy:
            drawn[2, chunk] = torch.special.entr(probs).sum(-1).numpy(force=True)
    if np.isnan(drawn).any():
        raise FloatingPointError("the denoiser's logits are not finite")
    parts = np.split(drawn, np.cumsum(counts)[:-1], axis=1)
    return [Draws(tokens.astype(np.int64), probability, entropy) for tokens, probability, entropy in parts]
