"""What a model makes of given texts: their embeddings, and the log-odds of substitutions in one."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ..errors import UserError
from ..flow import Ask, Sequences
from ..flow.calls import Calls
from ..flow.denoiser import hidden_states
from ..flow.plain import as_denoiser, has_two_halves
from ..flow.rows import Noised
from ..parts.model import Model
from ..rows.layout import Row, collate
from ..system.console import progress

SUBSTITUTION = re.compile(r"(\D+?)(-?\d{1,9})(\D+)")
BETWEEN_SITES = re.compile(r"[:,;/+]\s*|\s+")


def _row(model: Model, text: str) -> tuple[Row, range]:
    """A clean text in its row, and its place there."""
    ids = model.tokenizer.encode(text)
    layout = model.layout.holding(len(ids))
    if not 0 < len(ids) <= layout.width:
        raise UserError(f"{text[:40]!r} has {len(ids):,} tokens, and this model takes 1 to {layout.width:,} at once.")
    ending = layout.eos if layout.rows == "document" and len(ids) < layout.width else []
    start = len(layout.head(None))
    return layout.row(ids + ending), range(start, start + len(ids))


@torch.no_grad()
def embeddings(model: Model, texts: Sequence[str], batch_size: int) -> Tensor:
    if not has_two_halves(model.network):
        raise UserError("This network gives logits alone. For embeddings it needs `encode` and `head`.")
    rows = [_row(model, text) for text in texts]
    means = []
    with model.running():
        for first in range(0, len(rows), batch_size):
            batch = rows[first : first + batch_size]
            states = _clean_states(model, collate([row for row, _ in batch])).float().cpu()
            means += [own[place.start : place.stop].mean(0) for own, (_, place) in zip(states, batch, strict=True)]
    return torch.stack(means)


def _clean_states(model: Model, x_1: Sequences) -> Tensor:
    """[B, L, D], at t = 1."""
    rows, length = x_1.tokens.shape
    block_size = model.path.block_size
    if hasattr(model.network, "own_states"):
        present = torch.ones_like(x_1.free) if x_1.present is None else x_1.present
        return model.network.own_states(block_size, x_1.tokens.to(model.device), present.to(model.device))
    ones = torch.ones(rows * math.ceil(length / (block_size or length)), dtype=torch.float64)
    clean = Noised(x_1.tokens, x_1, ones, ones, 1 - ones, ones, torch.arange(rows * length), rows * length, block_size)
    return rearrange(hidden_states(model.network, clean), "(b l) d -> b l d", b=rows)


class Substitution(NamedTuple):
    site: int
    """In the row."""
    old: int
    new: int


@torch.no_grad()
def log_odds(model: Model, text: str, mutants: Sequence[str], offset: int, batch_size: int) -> list[float]:
    if not model.path.masks or model.path.block_size:
        raise UserError(
            "log_odds masks a site, and predicts it from both sides. That needs the mask source, and no blocks."
        )
    row, place = _row(model, text)
    parsed = [_parsed(mutant, model, row, place, offset) for mutant in mutants]
    by_sites: dict[tuple[int, ...], list[int]] = {}
    for number, own in enumerate(parsed):
        by_sites.setdefault(tuple(each.site for each in own), []).append(number)

    odds, site_sets = [0.0] * len(mutants), list(by_sites)
    with model.running(), progress("Masking", len(site_sets), "sets of sites") as bar:
        for first in range(0, len(site_sets), batch_size):
            batch = site_sets[first : first + batch_size]
            for sites, logits in zip(batch, _masked_logits(model, row, batch), strict=True):
                for number in by_sites[sites]:
                    pairs = zip(logits, parsed[number], strict=True)
                    odds[number] = float(sum(own[each.new] - own[each.old] for own, each in pairs))
            bar.advance(len(batch))
    return odds


def _masked_logits(model: Model, row: Row, site_sets: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """One pass, with a row for each set: the logits at its sites, [sites, V]."""
    x_t, asks = collate([row] * len(site_sets)), {}
    for number, sites in enumerate(site_sets):
        x_t.tokens[number, list(sites)] = model.path.vocab_size
        asks[number] = Ask(np.array(sites), kappa=1 - len(sites) / (row.free.sum() + 1))
    chunks = Calls(as_denoiser(model.network, model.path), model.path, 1, x_t).logits(asks)
    logits = torch.cat([each for _, each in chunks]).cpu().double()
    return [part.numpy() for part in logits.split([len(sites) for sites in site_sets])]


def _parsed(mutant: str, model: Model, row: Row, place: range, offset: int) -> list[Substitution]:
    """In the order of their sites."""
    tokenizer, found = model.tokenizer, []
    for word in BETWEEN_SITES.split(mutant.strip()):
        if not (match := SUBSTITUTION.fullmatch(word)):
            raise UserError(f"{mutant[:40]!r} is no mutant. Write A24G, or A24G:L25P for several sites.")
        try:
            old, new = tokenizer.encode(match[1]), tokenizer.encode(match[3])
        except UserError as error:
            raise UserError(f"In the mutant {mutant}: {error}") from None
        if len(old) != 1 or len(new) != 1:
            raise UserError(f"In the mutant {mutant}, {match[1]} and {match[3]} must be one token each.")
        number = int(match[2])
        if not 0 <= number - offset < len(place):
            span = f"{offset} to {offset + len(place) - 1}"
            raise UserError(f"{mutant} is outside the text, whose tokens are numbered {span} with offset={offset}.")
        site = place[number - offset]
        if row.tokens[site] != old[0]:
            raise UserError(
                f"{mutant} states {match[1]} at {number}, and with offset={offset} the text has "
                f"{tokenizer.decode([int(row.tokens[site])])} there. offset is the number of the text's first token."
            )
        found.append(Substitution(site, old[0], new[0]))
    if len({each.site for each in found}) < len(found):
        raise UserError(f"{mutant} names a site twice.")
    return sorted(found)
