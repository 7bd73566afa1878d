"""What a model makes of given texts: their embeddings, and the log-odds of substitutions in one."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, blamed
from ..flow import Path, Sequences
from ..flow.adapters import as_network
from ..flow.posterior import lazy_posteriors
from ..flow.sequences import TokenSequence
from ..parts.model import Model
from ..system.console import progress

SUBSTITUTION = re.compile(r"(\D+?)(-?\d{1,9})(\D+)")
BETWEEN_SITES = re.compile(r"[:,;/+]\s*|\s+")


def _sequence(model: Model, text: str) -> tuple[TokenSequence, range]:
    """A clean text in its sequence, and its place there."""
    ids = model.tokenizer.encode(text)
    layout = model.layout.holding(len(ids))
    if not 0 < len(ids) <= layout.width:
        raise UserError(f"{text[:40]!r} has {len(ids):,} tokens, and this model takes 1 to {layout.width:,} at once.")
    ending = layout.eos if layout.rows == "document" and len(ids) < layout.width else []
    start = len(layout.head(None))
    return layout.sequence(ids + ending), range(start, start + len(ids))


@torch.no_grad()
def embeddings(model: Model, texts: Sequence[str], batch_size: int) -> Tensor:
    sequences = [_sequence(model, text) for text in texts]
    means = []
    with model.running():
        for first in range(0, len(sequences), batch_size):
            batch = sequences[first : first + batch_size]
            x_1 = Sequences.padded([sequence for sequence, _ in batch])
            states = as_network(model.network, model.path).clean_states(x_1, model.path)
            states = states.float().cpu().unflatten(0, x_1.tokens.shape)
            means += [own[place.start : place.stop].mean(0) for own, (_, place) in zip(states, batch, strict=True)]
    return torch.stack(means)


class Substitution(NamedTuple):
    site: int
    """In the sequence."""
    old: int
    new: int


@torch.no_grad()
def log_odds(model: Model, text: str, mutants: Sequence[str], offset: int, batch_size: int) -> list[float]:
    if not model.path.masks or model.path.block_size:
        raise UserError(
            "log_odds masks a site, and predicts it from both sides. That needs the mask source, and no blocks."
        )
    sequence, place = _sequence(model, text)
    parsed = [_parsed(mutant, model, sequence, place, offset) for mutant in mutants]
    by_sites: dict[tuple[int, ...], list[int]] = {}
    for number, own in enumerate(parsed):
        by_sites.setdefault(tuple(each.site for each in own), []).append(number)

    odds, site_sets = [0.0] * len(mutants), list(by_sites)
    with model.running(), progress("Masking", len(site_sets), "sets of sites") as bar:
        for first in range(0, len(site_sets), batch_size):
            batch = site_sets[first : first + batch_size]
            for sites, logits in zip(batch, _masked_logits(model, sequence, batch), strict=True):
                for number in by_sites[sites]:
                    pairs = zip(logits, parsed[number], strict=True)
                    odds[number] = float(sum(own[each.new] - own[each.old] for own, each in pairs))
            bar.advance(len(batch))
    return odds


def _masked_logits(model: Model, sequence: TokenSequence, site_sets: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """One pass, with a sequence for each set: the logits at its sites, [sites, V]."""
    x_t, path, at = Sequences.padded([sequence] * len(site_sets)), cast(Path, model.path), []
    for number, sites in enumerate(site_sets):
        x_t.tokens[number, list(sites)] = path.vocab_size
        at += [number * len(sequence) + site for site in sites]
    t = path.schedule.time(np.array([1 - len(sites) / (sequence.free.sum() + 1) for sites in site_sets]))
    noised = replace(path.noised_as_given(x_t, torch.from_numpy(t)), at=torch.tensor(at))
    logits = lazy_posteriors(as_network(model.network, path), path, noised).logits().double()
    return [part.numpy() for part in logits.split([len(sites) for sites in site_sets])]


def _parsed(mutant: str, model: Model, sequence: TokenSequence, place: range, offset: int) -> list[Substitution]:
    """A mutant's substitutions, in the order of their sites."""
    tokenizer, found = model.tokenizer, []
    for word in BETWEEN_SITES.split(mutant.strip()):
        if not (match := SUBSTITUTION.fullmatch(word)):
            raise UserError(f"{mutant[:40]!r} is no mutant. Write A24G, or A24G:L25P for several sites.")
        with blamed(f"In the mutant {mutant}"):
            old, new = tokenizer.encode(match[1]), tokenizer.encode(match[3])
        if len(old) != 1 or len(new) != 1:
            raise UserError(f"In the mutant {mutant}, {match[1]} and {match[3]} must be one token each.")
        number = int(match[2])
        if not 0 <= number - offset < len(place):
            span = f"{offset} to {offset + len(place) - 1}"
            raise UserError(f"{mutant} is outside the text, whose tokens are numbered {span} with offset={offset}.")
        site = place[number - offset]
        if sequence.tokens[site] != old[0]:
            raise UserError(
                f"{mutant} states {match[1]} at {number}, and with offset={offset} the text has "
                f"{tokenizer.decode([int(sequence.tokens[site])])} there. "
                "offset is the number of the text's first token."
            )
        found.append(Substitution(site, old[0], new[0]))
    if len({each.site for each in found}) < len(found):
        raise UserError(f"{mutant} names a site twice.")
    return sorted(found)
