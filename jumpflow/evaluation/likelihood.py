"""Likelihood bounds of a data set, and of single documents, with their Monte Carlo errors."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..batches.records import RecordLayout
from ..batches.scoring import ScoredSequences
from ..conditions.condition import Values, track_length
from ..data.labels import stated_label
from ..errors import UserError, blamed
from ..flow import Process, estimate_bounds, mean_and_stderr
from ..flow.adapters import as_network
from ..flow.bounds import NOISE_BINS, REPLICATES
from ..flow.causal import autoregressive_sums
from ..flow.network import STATE
from ..parts.model import Model
from ..structures import CannotEncode, Example
from ..system.console import progress
from ..system.ranks import Ranks
from ..tokens.records import stored_ids
from ..tokens.store import Store

AUTOREGRESSIVE = "autoregressive"  # no bound, but the exact likelihood of a model's causal side
DEFAULT_DRAWS = 16
MOST_DRAWS = 4096  # where the pursuit of a target error ends


@dataclass(frozen=True)
class Score:
    """An upper bound on the negative log-likelihood of one text."""

    nats: float
    stderr: float
    """The Monte Carlo error of `nats`."""
    tokens: int
    nats_per_token: float
    bits_per_byte: float | None
    bound: str = "elbo"
    """Which one it is: `elbo`, unless the path has only another."""
    network: str = ""
    """For a network with named inputs, how it was run: `in two passes`, or `without` some."""


@dataclass(frozen=True)
class Likelihood:
    sequences: ScoredSequences
    bounds: dict[str, Tensor]
    """By name, [replicates, sequences] in nats. The first is the one that is reported."""
    by_noise: Tensor
    draws: int
    path: Process
    network: str = ""
    """How a network with named inputs was run, which says what model the bounds are for."""

    @property
    def first(self) -> str:
        return next(iter(self.bounds))

    @property
    def stderr(self) -> float:
        return self.summary()[self.first]["stderr"]

    def summary(self) -> dict[str, dict[str, Any]]:
        text_tokens = int(self.sequences.counts.sum())
        tokens, text_bytes = text_tokens + self.sequences.frame_tokens, text_tokens * self.sequences.bytes_per_token
        to_bits = tokens / text_bytes / math.log(2) if text_bytes and self.path.bounds else None
        result: dict[str, dict[str, Any]] = {}
        for name, nats in self.bounds.items():
            mean, stderr = mean_and_stderr(nats.sum(1) / tokens)
            if name == AUTOREGRESSIVE:
                stderr = 0.0
            result[name] = {
                "nats_per_token": mean,
                "stderr": stderr,
                "perplexity_bound": math.exp(min(mean, 700)) if self.path.bounds else None,
                "bits_per_byte": to_bits and mean * to_bits,
                "bits_per_byte_stderr": to_bits and stderr * to_bits,
                "tokens": tokens,
                "draws": 1 if name == AUTOREGRESSIVE else self.draws,
            }
            if self.path.bound_steps:
                result[name]["steps"] = self.path.bound_steps
            if self.network:
                result[name]["network"] = self.network
        return result

    def loss_by_noise(self) -> dict[float, float]:
        """The mean cross-entropy, by the share of tokens that are noise."""
        return {
            (i + 0.5) / NOISE_BINS: loss / weight for i, (loss, weight) in enumerate(self.by_noise.T.tolist()) if weight
        }

    def scores(self) -> list[Score]:
        """The score of each document, if the sequences are by document."""
        documents, owner = self.sequences.store.documents, self.sequences.spans["document"]
        nats = self.bounds[self.first]
        totals = nats.new_zeros(len(nats), len(documents)).index_add_(1, torch.tensor(owner), nats)
        counts = np.bincount(owner, self.sequences.counts, len(documents)).astype(int).tolist()
        scores, store = [], self.sequences.store
        for number, (replicates, tokens, size) in enumerate(zip(totals.T, counts, store.text_bytes(), strict=True)):
            mean, stderr = mean_and_stderr(replicates)
            bits_per_byte = mean / int(size) / math.log(2) if size else None
            lacking = [f"without {name}" for name in store.columns if name not in store.conditions(number)]
            network = " and ".join(filter(None, [self.network, *lacking]))
            scores.append(Score(mean, stderr, tokens, mean / max(1, tokens), bits_per_byte, self.first, network))
        return scores


def require_bounds(model: Model) -> None:
    if not model.path.bounds:
        reason = model.path.why_no_bounds
        raise UserError(f"flow.path={model.config.flow.path} has no bounds on the likelihood. {reason}".strip())


def distinct_bounds(path: Process) -> list[str]:
    """One bound may stand under two names, and is reported under the first."""
    return list({integrand: name for name, integrand in reversed(list(path.bounds.items()))}.values())


def measure(
    model: Model,
    sequences: ScoredSequences,
    draws: int,
    seed: int,
    batch_size: int | None,
    ranks: Ranks,
    *,
    title: str | None = None,
    turn: int = 0,
    each_alone: bool = False,
    steps: int | None = None,
    causal: bool = False,
) -> Likelihood:
    """`draws` network passes over each sequence. Each `turn` of one seed is independent of the others.

    With `each_alone`, a sequence's noise follows from its own tokens and the seed, and not from its place among the
    others. `steps` is for a bound that depends on them. A path without bounds gives its loss. With `causal`, a model
    that is autoregressive too also gives its exact likelihood.
    """
    path: Any = model.path
    if steps and path.bound_steps:
        path = path.with_bound_steps(steps)
    exact, batch_size = model.blueprint.is_exact, model.sequences_at_once(batch_size, sequences.longest)
    draws = 1 if exact else draws
    with (
        progress(title or "", math.ceil(len(sequences) * draws / ranks.size), "passes", shown=bool(title)) as bar,
        model.running(),
    ):
        mine = estimate_bounds(
            model.network,
            path,
            sequences,
            draws=draws,
            seed=(seed, 2, turn),
            batch_size=batch_size,
            share=(ranks.rank, ranks.size),
            on_batch=bar.advance,
            own_seeds=sequences.seeds() if each_alone else None,
        )
    second_names = set(path.bounds) - set(distinct_bounds(path))
    bounds = {name: ranks.summed(nats) for name, nats in mine.by_name.items() if name not in second_names}
    if causal and model.config.flow.ar_weight:
        bounds[AUTOREGRESSIVE] = _autoregressive(model, sequences, batch_size, ranks).expand(len(mine.elbo), -1)
    if not next(iter(bounds.values())).isfinite().all():
        raise FloatingPointError("the denoiser's logits are not finite")
    how = _how_it_is_run(model, sequences.store)
    if exact:  # every replicate would be the same, and there are no levels of noise
        twice = {name: nats.expand(2, -1) for name, nats in bounds.items()}
        return Likelihood(sequences, twice, torch.zeros_like(mine.by_noise), draws, path, how)
    return Likelihood(sequences, bounds, ranks.summed(mine.by_noise), draws, path, how)


def _how_it_is_run(model: Model, store: Store) -> str:
    network = as_network(model.network, model.path)
    left_out = sorted({*network.input_names, *network.condition_names} - {STATE, *store.columns})
    return " and ".join(["in two passes"] * network.carries_state + [f"without {name}" for name in left_out])


def with_values(store: Store, values: Sequence[Values], model: Model, numbers: Sequence[int]) -> Store:
    """A store in memory, with the conditions of the records of these `numbers`."""
    names = [name for name in model.config.data.conditions if any(name in own for own in values)]
    for number, needed in zip(numbers, model.layout.track_lengths(store).tolist(), strict=True):
        if not model.config.data.condition_dropout and len(values[number]) < len(model.config.data.conditions):
            raise UserError("This model was trained with data.condition_dropout=0, so score needs all its conditions.")
        with blamed(f"In conditions, record {number + 1}"):
            if (length := track_length(model.layout.conditions, values[number])) not in (None, needed):
                raise UserError(
                    f"the track has {length:,} vectors, and needs {needed:,}: one for each {model.layout.unit}."
                )
    return replace(store, columns={name: [values[number].get(name) for number in numbers] for name in names})


def record_scores(
    model: Model, records: Sequence[Any], labels: Sequence[Any] | None, values: Sequence[Values], **keys: Any
) -> list[Score]:
    """The bound of each record's tokens. The model never gives one that has none, so that has infinitely many nats."""
    if labels is not None and (isinstance(labels, str) or len(labels) != len(records)):
        raise UserError("score takes a list of as many labels as there are records.")
    structure, encoded = cast(RecordLayout, model.layout).structure, {}
    for number, record in enumerate(records):
        with suppress(CannotEncode), blamed(f"In records[{number}]"):
            encoded[number] = stored_ids(structure, Example(record), model.tokenizer.vocab_size)
    scores = {}
    if encoded:
        names = None if labels is None else [stated_label(label) for label in np.array(labels, object)[list(encoded)]]
        store = with_values(Store.in_memory(list(encoded.values()), labels=names), values, model, list(encoded))
        sequences = ScoredSequences.by_document(store, model.layout)
        scores = dict(
            zip(encoded, measure(model, sequences, **keys, ranks=Ranks(), each_alone=True).scores(), strict=True)
        )
    impossible = Score(math.inf, 0.0, len(structure.fields), math.inf, None, next(iter(model.path.bounds)))
    return [scores.get(number, impossible) for number in range(len(records))]


def _autoregressive(model: Model, sequences: ScoredSequences, batch_size: int, ranks: Ranks) -> Tensor:
    """Each sequence's nats. A text ends with its first EOS, so no EOS padding is scored."""
    nats, unpadded = torch.zeros(len(sequences), dtype=torch.float64), replace(sequences, pad_with_eos=False)
    mine = range(ranks.rank, len(sequences), ranks.size)
    with model.running():
        for first in range(0, len(mine), batch_size):
            batch = list(mine[first : first + batch_size])
            nats[batch] = autoregressive_sums(model.network, model.path, unpadded[batch])[0]
    return ranks.summed(nats)


def measure_until(target: float, measure_turn: Callable[[int, int], Likelihood]) -> Likelihood:
    """Add replicates until the error is at most `target` nats per token. `measure_turn` takes draws and a turn."""
    result = measure_turn(REPLICATES, 0)
    # The error is itself an estimate. Stopping at its first dip would understate it, so it must pass with a margin.
    while result.draws < MOST_DRAWS:
        margin = 1 + 1.6 / math.sqrt(2 * len(result.bounds[result.first]) - 2)
        if result.stderr * margin <= target:
            break
        more = measure_turn(REPLICATES, result.draws // REPLICATES)
        bounds = result.bounds | {name: torch.cat([result.bounds[name], nats]) for name, nats in more.bounds.items()}
        result = replace(
            result, bounds=bounds, by_noise=result.by_noise + more.by_noise, draws=result.draws + more.draws
        )
    return result


def summary_line(bound: dict[str, Any]) -> str:
    line = f"{bound['nats_per_token']:.3f} ± {bound['stderr']:.3f} nats per token"
    if bound["bits_per_byte"] is not None:
        line += f", {bound['bits_per_byte']:.3f} ± {bound['bits_per_byte_stderr']:.3f} bits per byte"
    return line
