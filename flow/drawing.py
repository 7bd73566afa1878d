"""From logits to tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from .chains import Ask, Draws
from .denoiser import to_device


@dataclass(frozen=True)
class Shaping:
    """Changes to the posterior before a draw, applied in this order. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    banned: tuple[int, ...] = field(default=(), repr=False)
    """These tokens are taken out before all else, so a draw's figures are without them too."""

    def without_banned(self, logits: Tensor) -> Tensor:
        """[..., V], in place. `probabilities` takes what this gives."""
        if self.banned:
            logits.index_fill_(-1, to_device(torch.tensor(self.banned), logits.device), -torch.inf)
        return logits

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
    tokens = torch.searchsorted(cumulative, to_device(uniform[:, None], probs.device) * cumulative[:, -1:])
    return tokens.clamp_(max=probs.shape[1] - 1)  # only NaNs reach past the end


def one_draw(law: Tensor, rng: np.random.Generator) -> int:
    """From one law, [V] or [1, V], which need not sum to one."""
    return int(inverted(law.view(1, -1), torch.from_numpy(1 - rng.random(1))))


def answer(
    asks: Sequence[Ask], rngs: Sequence[np.random.Generator], chunks: Iterable[tuple[slice, Tensor]], shaping: Shaping
) -> list[Draws]:
    """Each ask's draws. `chunks` has the logits of all their positions, in order. The host waits once, at the end."""
    counts = [len(ask.at) for ask in asks]
    uniform = torch.from_numpy(np.concatenate([1 - rng.random(n) for rng, n in zip(rngs, counts, strict=True)]))
    greedy = _by_position([0 if ask.greedy else None for ask in asks], counts)
    banned = _by_position([ask.banned for ask in asks], counts)
    named = _by_position([ask.probability_of for ask in asks], counts)
    own_temperatures = {
        temperature: torch.from_numpy(np.repeat([ask.temperature == temperature for ask in asks], counts))[:, None]
        for temperature in {ask.temperature for ask in asks}
        if temperature is not None
    }
    wants_entropy, wants_top_two = any(ask.entropy for ask in asks), any(ask.top_two for ask in asks)

    results = []  # for each chunk, a column each for the tokens, the probabilities, the entropies and any top two
    for chunk, logits in chunks:
        shaping.without_banned(logits)
        if banned is not None:
            ids = torch.arange(logits.shape[1], device=logits.device)
            logits.masked_fill_(ids == to_device(banned[chunk], logits.device), -torch.inf)
        probs = shaping.probabilities(logits)
        for temperature, is_at_it in own_temperatures.items():
            own_probs = replace(shaping, temperature=temperature).probabilities(logits)
            probs = torch.where(to_device(is_at_it[chunk], probs.device), own_probs, probs)
        tokens = inverted(probs, uniform[chunk])
        if greedy is not None:
            tokens = torch.where(to_device(greedy[chunk], probs.device) == 0, probs.argmax(-1, keepdim=True), tokens)
        if shaping != Shaping(banned=shaping.banned) or own_temperatures:
            probs = Shaping().probabilities(logits)
        reported = tokens
        if named is not None:
            own = to_device(named[chunk], probs.device)
            reported = torch.where(own >= 0, own, tokens)
        probability = probs.gather(1, reported)
        entropy = torch.special.entr(probs).sum(-1, keepdim=True) if wants_entropy else torch.zeros_like(probability)
        top_two = [probs.topk(2).values] if wants_top_two else []
        results.append(torch.cat([tokens, probability, entropy, *top_two], dim=1))

    drawn = torch.cat(results).cpu().numpy().T if results else np.zeros((5, 0))
    if np.isnan(drawn).any():
        raise FloatingPointError("the denoiser's logits are not finite")
    parts = np.split(drawn, np.cumsum(counts)[:-1], axis=1)
    return [Draws(part[0].astype(np.int64), part[1], part[2], top_two=part[3:].T) for part in parts]


def _by_position(values: list[int | None], counts: list[int]) -> Tensor | None:
    """Each ask's value at all its positions, [n, 1], with −1 for None. It is None itself if they all are."""
    if all(value is None for value in values):
        return None
    return torch.from_numpy(np.repeat([-1 if value is None else value for value in values], counts))[:, None]
