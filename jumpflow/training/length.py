"""Fitting `model.length`, `data.crop` and the rates of given tokens to a new run's data, if they are left open."""

import logging
from collections.abc import Collection, Sequence

from ..errors import UserError
from ..parts.blueprint import Blueprint
from ..parts.selection import NETWORK
from ..sampling.canvas import REPLY_TOKENS
from ..tokens.leaks import recurring
from ..tokens.prepare import Prepared
from ..tokens.prompt_format import USUAL_CONTEXT
from ..tokens.store import Store

log = logging.getLogger(__name__)
# The shares of the training sequences in which a part is given.
RATES_FOR_TEXT = {"data.prefix_rate": 0.1, "data.span_rate": 0.1}
RATES_FOR_BLOCKS = {"data.prefix_rate": 0.1}  # no gap sees a later block
RATES_FOR_RECORDS = {"data.span_rate": 0.3}


def fitted_to_data(blueprint: Blueprint, data: Prepared, stated: Collection[str], is_trained: bool) -> Blueprint:
    """`is_trained` says that the weights have been trained at the present length."""
    blueprint = _with_given_tokens(blueprint, data, stated)
    config, stores = blueprint.config, [*data.train, *data.valid.values()]
    length = config.model.length
    if blueprint.structure:
        log.info(blueprint.structure.describe())
        for name, store in data.valid.items():
            if (found := recurring(store, data.train)).any():
                log.info(f"{found.mean():.1%} of the {len(found):,} validation records of {name} recur in training.")
        if "model.length" in stated and length != blueprint.layout.length:
            log.warning(f"model.length has no effect: a record takes {blueprint.layout.length:,} positions.")
        is_cropped = any(store.summary["longest"] > blueprint.layout.width for store in data.train)
        crop = {"data.crop": config.data.crop or "windows"} if is_cropped else {}
        return blueprint.with_keys({"model.length": max(2, blueprint.layout.length)} | crop)
    if "model.length" not in stated and not (is_trained and _goes_on_with_its_data(blueprint, stated)):
        length = _default_length(blueprint, stores, is_trained)
    elif _can_grow(blueprint, is_trained) and _only_a_label_is_in_the_way(blueprint, stores):
        length = with_label(length, config.flow.block_size)
    if length != config.model.length:
        log.info(f"model.length is {length:,}, to fit the data.")
        blueprint = blueprint.with_keys({"model.length": length})
    layout = blueprint.layout
    if blueprint.context and config.training.eval_tokens and not {"model.length", "training.eval_tokens"} & {*stated}:
        # Validation counts each sequence as a whole one, so one long document would leave it with very few.
        tokens = config.training.eval_tokens * length // layout.mean_length(stores)
        blueprint = blueprint.with_keys({"training.eval_tokens": tokens})
    if layout.rows == "document" and _longest(blueprint, data.train) > layout.width:
        blueprint = blueprint.with_keys({"data.crop": config.data.crop or "windows"})
    is_full = layout.rows == "document" and all(store.lengths.min() >= layout.width for store in stores)
    if layout.rows != "packed" and not layout.eos and not is_full:
        raise UserError(
            f"data.rows={layout.rows} needs an EOS id, and the model of init_from has none. Set data.rows=packed."
        )
    return blueprint


def _with_given_tokens(blueprint: Blueprint, data: Prepared, stated: Collection[str]) -> Blueprint:
    """Without masks a given token looks like a noisy one, so the network must meet given tokens in training.

    A network that is not told which tokens are given would learn to trust the noisy ones too much instead.
    """
    config = blueprint.config
    meets_some = config.data.prefix_rate or config.data.span_rate or any(s.summary["prompted"] for s in data.train)
    is_told = config.model.time_conditioning and getattr(blueprint.parts[NETWORK].target, "marks_given", False)
    if blueprint.path.masks or meets_some or RATES_FOR_TEXT.keys() & stated or not (is_told or blueprint.structure):
        return blueprint
    rates = RATES_FOR_RECORDS if blueprint.structure else RATES_FOR_BLOCKS if config.flow.block_size else RATES_FOR_TEXT
    keys = " and ".join(f"{name}={rate}" for name, rate in rates.items())
    log.info(f"This path has no masks, so the model learns to follow given tokens by {keys}.")
    return blueprint.with_keys(rates)


def _goes_on_with_its_data(blueprint: Blueprint, stated: Collection[str]) -> bool:
    """Its length was then chosen for this data. But a decoder that writes its own replies may need a longer one."""
    has_other_data = any(key == "data.train" or key.endswith("_column") for key in stated)
    return not has_other_data and (blueprint.parts.needs_replies or not blueprint.context)


def with_label(length: int, block_size: int | None) -> int:
    """The length that leaves the text all of `length`, after a label."""
    return length + (block_size or 1)


def _longest(blueprint: Blueprint, stores: Sequence[Store]) -> int:
    """A text that fills its sequence needs no EOS."""
    return int(max(store.summary["longest"] for store in stores)) - len(blueprint.layout.eos)


def _can_grow(blueprint: Blueprint, is_trained: bool) -> bool:
    """An encoder has a limit of its own, and a user's network may have a weight for each position."""
    is_fixed = blueprint.pretrained or (is_trained and blueprint.network_takes("length"))
    return blueprint.layout.rows == "document" and not is_fixed


def _only_a_label_is_in_the_way(blueprint: Blueprint, stores: Sequence[Store]) -> bool:
    return bool(blueprint.labels) and _longest(blueprint, stores) == blueprint.layout.length


def _default_length(blueprint: Blueprint, stores: Sequence[Store], is_trained: bool) -> int:
    """Whatever is of use only as a whole gets a sequence that holds it: a prompt with its response, or a matrix's row.

    A pretrained decoder holds every document whole, as far as its context allows. Running text keeps the default.
    """
    config, layout = blueprint.config, blueprint.layout
    frame, default = layout.length - layout.width, config.model.length
    if blueprint.context:
        is_whole = layout.rows == "document" and config.data.crop in (None, "start")
        length = frame + _longest_with_replies(blueprint, stores) if is_whole else default
        length = min(blueprint.context, max(length, default * is_trained))
    elif not _can_grow(blueprint, is_trained) or not layout.keeps_places or config.data.crop in ("start", "random"):
        return default
    elif all(store.lengths.min() == store.summary["longest"] == stores[0].summary["longest"] for store in stores):
        length, is_matrix = frame + _longest(blueprint, stores), not any(store.summary["bytes"] for store in stores)
        length = length if is_matrix else max(default, min(length, USUAL_CONTEXT))
    else:
        pairs = [frame + store.summary["longest"] for store in stores if store.summary["prompted"]]
        length = max(default, min(max(pairs, default=0), USUAL_CONTEXT))
    return int(max(2, length + -length % (config.flow.block_size or 1)))


def _longest_with_replies(blueprint: Blueprint, stores: Sequence[Store]) -> int:
    """Where the model writes the replies itself, they may be longer than the data's."""
    longest, sampling = int(max(store.summary["longest"] for store in stores)), blueprint.config.training.sampling
    if blueprint.parts.needs_replies:
        return longest
    prompt = max(int(store.documents["given"].max()) for store in stores)
    return int(max(longest, prompt + (sampling.get("max_new_tokens") or REPLY_TOKENS), sampling.get("length") or 0))
