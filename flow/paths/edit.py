"""Edit flows (arXiv 2506.09018): a text changes its length, by insertions, deletions and substitutions.

A source and a target are aligned into columns. Each shows the target's entry with probability κ, and else the source's.
Without the blanks, that is x_t. Each run of free tokens is a gap, and ends with the id V, which marks it as open. A
token is inserted before a position, and so the mark is where a gap's last token comes in.

The network gives n̂(e), the number of columns that it expects the edit e to correct. For each position and kind of
edit, that is a total, (1 − κ)·exp(output), times a softmax over tokens. The rate of e is n̂(e)·κ'/(1 − κ).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from einops import rearrange
from numpy.random import Generator
from torch import Tensor

from jumpflow.errors import UserError
from jumpflow.system.kernels import to_device

from ..chains import Ask, Chain, Draws, Steps
from ..draw import LazyOutputs, Shaping, draw_tokens
from ..losses import Scored, Targets, cross_entropy
from ..requirements import needs
from ..schedules import Polynomial, Schedule
from ..sequences import Noised, Sequences, TokenSequence
from .path import EDGE
from .process import Process

INSERT, SUBSTITUTE, DELETE = range(3)
BLANK = -1  # in a column where one of the two has no token


class Columns(NamedTuple):
    source: np.ndarray
    target: np.ndarray


def aligned(source: np.ndarray, target: np.ndarray) -> Columns:
    """An alignment of two sequences with the fewest columns that differ. Their number is the edit distance."""
    if not len(source):
        return Columns(np.full(len(target), BLANK), target)
    from rapidfuzz.distance import Levenshtein

    above, below = [], []
    for run in Levenshtein.opcodes(source.tolist(), target.tolist()):
        taken, given = source[run.src_start : run.src_end], target[run.dest_start : run.dest_end]
        above.append(taken if len(taken) else np.full(len(given), BLANK))
        below.append(given if len(given) else np.full(len(taken), BLANK))
    return Columns(np.concatenate(above), np.concatenate(below))


@dataclass(frozen=True, kw_only=True)
class NoisedEdits(Noised):
    """`at` has every free position of `x_t`. `x_1` repeats `x_t`, as the clean sequences have other lengths."""

    to_come: Tensor
    """[columns, 3], for each column that still differs: its place in `at`, rising; its kind of edit; and its token."""


@dataclass(frozen=True)
class ScoredEdits:
    """What a loss is given, in the place of `Scored`."""

    chunk: slice
    x: Tensor
    kappa: Tensor
    rest: Tensor
    log_p_x: Tensor
    """n − Σ_e n̂(e) + Σ log n̂(that edit), over the n edits that are to come at the position."""
    path: Process

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UserError(f"flow.loss_function reads {name}. With edits a loss has only log_p_x, kappa and rest.")


@dataclass(frozen=True)
class EditDraws(Draws):
    """`tokens` has those to insert, and then those to substitute, for each position."""

    rates: np.ndarray
    """[n, kinds]: exp(output), the rate of each kind of edit for a unit of κ."""


@dataclass
class EditedSequence(TokenSequence):
    """A sequence while it is sampled. Each step replaces its arrays."""

    max_length: int = 0
    has_been_full: bool = False
    """If it has, some insertions may have been left out."""


@needs("own head", "time", "any length", "whole documents")
class EditPath(Process):
    """The free tokens of a clean sequence are a text and its EOS.

    If it `has_source`, the source and an EOS come first.
    """

    loss_name = "edit_loss"
    why_no_bounds = "A flow from a source text has none."

    def __init__(
        self, vocab_size: int, end_token: int | None, has_source: bool = False, schedule: Schedule = Polynomial()
    ) -> None:
        self.vocab_size, self.eos, self.has_source, self.schedule = vocab_size, end_token, has_source, schedule
        self.mark = vocab_size
        self.kinds, self.kinds_with_a_token = (3, 2) if has_source else (1, 1)
        self.bounds = {} if has_source else {"elbo": cross_entropy}

    @staticmethod
    def default_keys(stated: Mapping[str, Any]) -> dict[str, Any]:
        """An edit flow learns to continue and to fill gaps, unless the data has conditions of its own."""
        has_conditions = any(
            own and key.endswith(("prompt_column", "source_column", "block_size")) for key, own in stated.items()
        )
        return {"data.rows": "document"} | ({} if has_conditions else {"data.prefix_rate": 0.1, "data.span_rate": 0.1})

    @property
    def output_size(self) -> int:
        return self.kinds_with_a_token * self.vocab_size + self.kinds

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The head's outputs, as logits of tokens, [n, kinds with a token, V], and totals, [n, kinds]."""
        logits = rearrange(outputs[:, : -self.kinds], "n (kind v) -> n kind v", v=self.vocab_size)
        return logits, outputs[:, -self.kinds :]

    def noise(self, x_1: Sequences, levels: Sequence[float], rngs: Sequence[Generator], *, for_bound: bool) -> Noised:
        """The loss is always the integral over dκ/(1 − κ). With 1 − κ = v², the weight is 2/v."""
        v = np.clip(levels, 1e-6, 1 - EDGE)
        noisy, to_come, scored, count = [], [], 0, 0
        for sequence, one_minus_kappa, rng in zip(x_1.unpadded(), v**2, rngs, strict=True):
            parts = []
            for run, is_free in _runs(sequence):
                if is_free:
                    columns = self._columns(run)
                    run, edits = self._noisy_gap(columns, one_minus_kappa, rng)
                    edits[:, 0] += scored
                    to_come.append(edits)
                    scored, count = scored + len(run), count + int((columns.target != BLANK).sum()) + 1
                parts.append((run, is_free))
            noisy.append(replace(TokenSequence.join(*parts), inputs=sequence.inputs))
        x_t, rest = Sequences.padded(noisy), torch.from_numpy(v**2)
        return NoisedEdits(
            x_1=x_t.tokens,
            x_t=x_t,
            t=torch.from_numpy(self.schedule.time(1 - v**2)),
            kappa=1 - rest,
            rest=rest,
            weight=torch.from_numpy(2 / v),
            at=x_t.free.flatten().nonzero()[:, 0],
            count=count,
            to_come=torch.from_numpy(np.concatenate(to_come)),
        )

    def _columns(self, clean: np.ndarray) -> Columns:
        start = int(np.argmax(clean == self.eos)) if self.has_source else 0
        source, target = clean[:start], clean[start:]
        return aligned(source, target[target != self.eos])

    def _noisy_gap(self, columns: Columns, rest: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """The gap's tokens with its mark, and its part of `NoisedEdits.to_come`."""
        shown = np.where(rng.random(len(columns.source)) < rest, columns.source, columns.target)
        is_token, differs = shown != BLANK, shown != columns.target
        place = is_token.cumsum() - is_token  # a blank's is that of the next token
        kind = np.select([~is_token, columns.target == BLANK], [INSERT, DELETE], SUBSTITUTE)
        return np.append(shown[is_token], self.mark), np.stack([place, kind, columns.target], axis=1)[differs]

    def scored(self, outputs: Tensor, targets: Targets, index: slice | Tensor) -> Scored:
        chunk, device, to_come = cast(slice, index), outputs.device, cast(NoisedEdits, targets.noised).to_come
        own = to_come[(to_come[:, 0] >= chunk.start) & (to_come[:, 0] < chunk.stop)]
        place, kind, token = to_device(own, device).unbind(1)
        place = place - chunk.start
        z, kappa, rest = targets.z[chunk], targets.kappa[chunk], targets.rest[chunk]

        logits, log_rates = self._split(outputs)
        log_totals = log_rates + rest.log()[:, None]
        is_possible = (z != self.mark)[:, None] | (torch.arange(self.kinds, device=device) == INSERT)
        expected = log_totals.masked_fill(~is_possible, -torch.inf).exp().sum(1)
        log_p_token = logits.log_softmax(-1)[place, kind.clamp_max(SUBSTITUTE), token.clamp_min(0)]
        log_n = log_totals[place, kind] + log_p_token * (kind != DELETE)
        return cast(Scored, ScoredEdits(chunk, z, kappa, rest, (-expected).index_add(0, place, 1 + log_n), self))

    def begin(self, start: TokenSequence, rng: Generator) -> EditedSequence:
        """In a gap of `start`, the tokens are the source, and each V is space to grow.

        One of those becomes the mark.
        """
        parts = [
            (np.append(run[run != self.mark], self.mark) if is_free else run, is_free) for run, is_free in _runs(start)
        ]
        joined = TokenSequence.join(*parts)
        if len(joined) > len(start):
            raise ValueError("a gap must have the id V at least once, for its mark")
        return EditedSequence(joined.tokens, joined.free, inputs=start.inputs, max_length=len(start))

    def draw(
        self,
        asks: Sequence[Ask],
        sequences: Sequence[TokenSequence],
        rngs: Sequence[Generator],
        outputs: LazyOutputs,
        shaping: Shaping,
    ) -> list[Draws]:
        """A token for each kind of edit at each position. Temperature acts on those, and not on the rates."""
        each, all_rates = self.kinds_with_a_token, []

        def of_tokens() -> Iterator[tuple[slice, Tensor]]:
            for chunk, own in outputs.in_chunks():
                (logits, log_rates), index = self._split(own), cast(slice, chunk.positions)
                all_rates.append(log_rates.exp())
                yield slice(index.start * each, index.stop * each), rearrange(logits, "n kind v -> (n kind) v")

        draws = draw_tokens([replace(ask, at=ask.at.repeat(each)) for ask in asks], rngs, of_tokens(), shaping)
        rates = torch.cat(all_rates).cpu().double().numpy()
        if np.isnan(rates).any():
            raise FloatingPointError("the denoiser's logits are not finite")
        by_ask = np.split(rates, np.cumsum([len(ask.at) for ask in asks])[:-1])
        return [
            EditDraws(d.tokens, d.probability, d.entropy, d.top_two, own) for d, own in zip(draws, by_ask, strict=True)
        ]

    def flow_step(self, chain: Chain, kappa_t: float, kappa_s: float, greedy: bool) -> Steps:
        """Before each position comes one insertion, with probability min(1, Δκ·rate). A token goes or changes likewise.

        Insertions that would make the sequence too long are left out, at random.
        """
        sequence, rng = cast(EditedSequence, chain.sequence), chain.rng
        tokens, free = sequence.tokens.copy(), sequence.free
        positions = np.flatnonzero(free)
        draws = cast(EditDraws, (yield Ask(positions, kappa_t, greedy=greedy, banned=self.eos)))
        drawn, chances = draws.tokens.reshape(len(positions), -1), (kappa_s - kappa_t) * draws.rates.clip(max=1e30)
        inserts = np.flatnonzero(rng.random(len(positions)) < chances[:, INSERT])
        is_kept = np.ones(len(tokens), bool)
        if self.has_source:
            to_change = (chances[:, SUBSTITUTE] + chances[:, DELETE]) * (tokens[positions] != self.mark)
            uniform = rng.random(len(positions)) * np.maximum(1, to_change)
            is_changed, is_deleted = uniform < to_change, uniform < np.minimum(to_change, chances[:, DELETE])
            tokens[positions[is_changed]] = drawn[is_changed, SUBSTITUTE]
            is_kept[positions[is_deleted]] = False
        if len(inserts) > (space := sequence.max_length - np.count_nonzero(is_kept)):
            inserts = np.sort(rng.choice(inserts, space, replace=False))
        places = positions[inserts]
        is_kept = np.insert(is_kept, places, True)
        sequence.tokens = np.insert(tokens, places, drawn[inserts, INSERT])[is_kept]
        sequence.free = np.insert(free, places, True)[is_kept]
        sequence.has_been_full |= len(sequence) == sequence.max_length


def _runs(sequence: TokenSequence) -> Iterator[tuple[np.ndarray, bool]]:
    """A sequence's runs of given and of free tokens."""
    edges = [0, *(np.flatnonzero(np.diff(sequence.free)) + 1), len(sequence)]
    return ((sequence.tokens[start:end], bool(sequence.free[start])) for start, end in pairwise(edges))
