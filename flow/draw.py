"""From the head's outputs to the posterior, p(x | x_t) ∝ u(x)·p_t(z | x), and from that to tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from jumpflow.system.compiling import compiled, is_worth_compiling
from jumpflow.system.kernels import full_precision, to_device

from .chains import Ask, Draws
from .network import DRAW_BYTES, Chunk, Chunks, Network, head_outputs, linear_head
from .sequences import TokenSequence

if TYPE_CHECKING:
    from .paths.path import Path
    from .paths.process import Process

CERTAIN = 1e9  # a logit that leaves no probability to the others
GAP = 32  # of logits, beyond which float64 gives the best token the probability 1


@dataclass(frozen=True)
class LazyOutputs:
    """The head's outputs at n positions: holds the hidden states, and computes the outputs on demand.

    With guidance they are w·conditional + (1 − w)·unconditional.
    """

    network: Network
    process: "Process"
    hidden: Tensor
    """[n, D], or [n, 2, D] with the unconditional states second."""
    fields: Tensor | None = None
    guidance: float = 1.0
    named: Mapping[str, Tensor] = field(default_factory=dict)
    """The network's further outputs, [n, ...]. They are those of the conditional pass."""

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, positions: np.ndarray) -> "LazyOutputs":
        index = torch.from_numpy(positions)
        fields = None if self.fields is None else self.fields[index]
        index = to_device(index, self.hidden.device)
        named = {name: values[index] for name, values in self.named.items()}
        return replace(self, hidden=self.hidden[index], fields=fields, named=named)

    def in_chunks(self) -> Iterator[tuple[Chunk, Tensor]]:
        chunks = Chunks(self.process, len(self), self.fields, self.hidden.device, DRAW_BYTES)
        for chunk, hidden in chunks.of(self.hidden):
            yield chunk, self.computed(hidden, chunk.field.outputs)

    def computed(self, hidden: Tensor, outputs: slice | Tensor) -> Tensor:
        """The two weights of guidance sum to 1. So a linear head runs only once, on a mix of the hidden states.

        It runs in float32. In bfloat16, GPT-2's log-probabilities would move by a tenth of a nat, and often tie.
        """
        if linear_head(self.network, self.process):
            if self.guidance != 1:
                conditional, unconditional = full_precision(hidden).unbind(1)
                hidden = unconditional.lerp(conditional, self.guidance)
            with torch.autocast(hidden.device.type, enabled=False):
                return head_outputs(self.network, self.process, hidden, outputs)
        if self.guidance == 1:
            return head_outputs(self.network, self.process, hidden, outputs)
        both = [head_outputs(self.network, self.process, each, outputs) for each in hidden.unbind(1)[::-1]]
        mixed = both[0].lerp(both[1], self.guidance)
        return mixed.where(mixed.isfinite(), both[1])  # a user's network may rule a token out with −∞


@dataclass(frozen=True)
class Posteriors:
    """Lazy posteriors at n positions, which hold the tokens `z` at the times `kappa`. Both are [n], on the CPU."""

    outputs: LazyOutputs
    z: Tensor
    kappa: Tensor

    @classmethod
    def asked_for(cls, asks: Sequence[Ask], sequences: Sequence[TokenSequence], outputs: LazyOutputs) -> "Posteriors":
        z = np.concatenate([sequence.tokens[ask.at] for ask, sequence in zip(asks, sequences, strict=True)])
        kappa = np.array([ask.kappa for ask in asks], float).repeat([len(ask.at) for ask in asks])
        return cls(outputs, torch.from_numpy(z), torch.from_numpy(kappa))

    def __getitem__(self, positions: np.ndarray) -> "Posteriors":
        return Posteriors(self.outputs[positions], self.z[positions], self.kappa[positions])

    def in_chunks(self) -> Iterator[tuple[slice | Tensor, Tensor]]:
        """Which positions each chunk has, and their logits."""
        for (index, own_field), logits in self.outputs.in_chunks():
            path = cast("Path", own_field.process)
            z, kappa = path.own_ids(self.z[index], self.outputs.process), self.kappa[index]
            if not self.outputs.network.predicts_posterior:
                path.add_log_likelihood(logits, z, kappa, (1 - kappa).clamp_min(1e-30), +1)
            if len(revealed := _revealed(path, z)):  # the other logits stay finite, in case the token is banned
                logits[revealed, z[revealed]] += CERTAIN
            yield index, logits

    def logits(self, tokens: Tensor | None = None) -> Tensor:
        """The logits of all tokens, or of the given ones, on the CPU. A linear head then computes no others."""
        outputs = self.outputs
        path, device = cast("Path", outputs.process), outputs.hidden.device
        is_the_heads = (path.masks or outputs.network.predicts_posterior) and not len(_revealed(path, self.z))
        columns: Any = slice(None) if tokens is None else to_device(tokens, device)
        width = path.vocab_size if tokens is None else len(tokens)
        if is_the_heads and tokens is not None and linear_head(outputs.network, path):
            return outputs.computed(outputs.hidden, columns).cpu() if len(outputs) else torch.zeros(0, width)
        parts = [
            (logits if tokens is None else logits.index_select(1, columns)).cpu() for _, logits in self.in_chunks()
        ]
        return parts[0] if len(parts) == 1 else torch.cat([torch.zeros(0, width), *parts])


def _revealed(path: "Path", z: Tensor) -> np.ndarray:
    """The indices at which a token is surely clean, and so is its own posterior."""
    ids = z.numpy()
    return (~path.uncertain(ids) & (ids < path.vocab_size)).nonzero()[0]


@dataclass(frozen=True)
class Shaping:
    """Changes to the posterior before a draw, applied in this order. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    banned: tuple[int, ...] = ()
    """These tokens are taken out before all else, so a draw's probability and entropy are without them too."""

    def without_banned(self, logits: Tensor) -> Tensor:
        """Take the banned tokens out of logits [..., V], in place. `probabilities` takes what this gives."""
        if self.banned:
            logits.index_fill_(-1, to_device(torch.tensor(self.banned), logits.device), -torch.inf)
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """Probabilities [n, V] in float64. In float32 the tail would be lost, which acts as a lower temperature."""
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


def one_draw(weights: Tensor, rng: np.random.Generator) -> int:
    """Draw from one distribution, [V] or [1, V], which need not sum to one."""
    return int(inverted(weights.view(1, -1), torch.from_numpy(1 - rng.random(1))))


def most_probable(logits: Tensor) -> Tensor:
    """[n, 3] in float64: each position's best token, its probability, and no entropy. `logits` is overwritten."""
    best_and_odds = compiled(_by_the_formula) if is_worth_compiling(logits) else _in_two_passes
    tokens, odds = ((part.cpu() if part.is_mps else part).double() for part in best_and_odds(logits))
    return torch.cat([tokens, 1 / (1 + odds), torch.zeros_like(odds)], dim=1)


def _by_the_formula(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The best token, and the odds against it. Beside that token, a float32 sum would lose the others."""
    best, tokens = logits.max(-1, keepdim=True)
    is_other = torch.arange(logits.shape[1], device=logits.device) != tokens
    return tokens, ((logits - best).exp() * is_other).sum(-1, keepdim=True)


def _in_two_passes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each best token and its odds, with no compiler. The best logit is lowered, and its new probability gives them."""
    best, tokens = logits.max(-1, keepdim=True)
    lowered = best - GAP
    log_share = logits.scatter_(1, tokens, lowered).log_softmax(-1).gather(1, tokens)
    return tokens, (lowered - best).exp() * (-log_share).expm1()


def draw_next(logits: Tensor, rngs: Sequence[np.random.Generator], shaping: Shaping) -> Tensor:
    """A token from each of the distributions, with its own generator: [n], on the device."""
    uniform = torch.from_numpy(np.concatenate([1 - rng.random(1) for rng in rngs]))
    return inverted(shaping.probabilities(logits), uniform)[:, 0]


def draw_tokens(
    asks: Sequence[Ask],
    rngs: Sequence[np.random.Generator],
    chunks: Iterable[tuple[slice | Tensor, Tensor]],
    shaping: Shaping,
) -> list[Draws]:
    """Each ask's draws.

    `chunks` has the logits of all their positions. The host waits for the device once, at the end.
    """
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
    is_greedy = all(ask.greedy or (shaping.temperature == 0 and ask.temperature is None) for ask in asks)
    needs_only_the_best = is_greedy and named is None and not (wants_entropy or wants_top_two)

    indices: list[Any] = []
    results = []  # for each chunk, a column each for the tokens, the probabilities, the entropies and any top two
    for chunk, logits in chunks:
        indices.append(chunk)
        shaping.without_banned(logits)
        if banned is not None:
            ids = to_device(banned[chunk], logits.device)
            own = ids.clamp(0, logits.shape[1] - 1)
            logits.scatter_(1, own, logits.gather(1, own).masked_fill_(ids == own, -torch.inf))
        if needs_only_the_best:
            results.append(most_probable(logits))
            continue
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
        top_two = [_top_two(probs)] if wants_top_two else []
        results.append(torch.cat([tokens, probability, entropy, *top_two], dim=1))

    drawn = torch.cat(results).cpu().numpy().T if results else np.zeros((5, 0))
    if np.isnan(drawn).any():
        raise FloatingPointError("the denoiser's logits are not finite")
    if indices and isinstance(indices[0], Tensor):  # the chunks are by field
        drawn = drawn[:, np.concatenate(indices).argsort()]
    ids, (probabilities, entropies), top_twos = drawn[0].astype(np.int64), drawn[1:3], drawn[3:].T
    parts = (slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True))
    return [Draws(ids[part], probabilities[part], entropies[part], top_twos[part]) for part in parts]


def _top_two(probs: Tensor) -> Tensor:
    """A field may have only one token."""
    return probs.topk(2).values if probs.shape[1] > 1 else torch.cat([probs, torch.zeros_like(probs)], dim=1)


def _by_position(values: list[int | None], counts: list[int]) -> Tensor | None:
    """Each ask's value at all its positions, [n, 1], with −1 for None. It is None itself if they all are."""
    if all(value is None for value in values):
        return None
    return torch.from_numpy(np.repeat([-1 if value is None else value for value in values], counts))[:, None]
