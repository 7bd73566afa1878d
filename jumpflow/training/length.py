"""The length of a pretrained decoder's rows, where the user has not set one."""

import logging
from collections.abc import Collection
from dataclasses import replace

from ..parts.blueprint import Blueprint
from ..sampling.canvas import REPLY_TOKENS
from ..tokens.prepare import Prepared

log = logging.getLogger(__name__)


def with_length_of_data(blueprint: Blueprint, data: Prepared, at_least: int, stated: Collection[str]) -> Blueprint:
    """Rows that hold every document whole, as far as the model's context allows. Running text keeps the default."""
    config, layout = blueprint.config, blueprint.layout
    stores, length = [*data.train, *data.valid.values()], config.model.length
    if layout.rows == "document" and config.data.crop != "random":
        needed = max(store.summary["longest"] for store in stores)
        if not blueprint.parts.needs_replies:  # the model's own replies may be longer than the data's
            room = config.training.sampling.get("max_new_tokens") or REPLY_TOKENS
            needed = max(needed, max(int(store.documents["given"].max()) for store in stores) + room)
            needed = max(needed, config.training.sampling.get("length") or 0)
        length = max(2, at_least, needed + layout.length - layout.width)
        length += -length % (config.flow.block_size or 1)
    length = min(length, blueprint.context)
    if length != config.model.length:
        log.info(f"model.length is {length:,}, for this data and a context of {blueprint.context:,}.")
    config.model.length = length
    resized = replace(blueprint)  # without the layout that it has cached
    if config.training.eval_tokens and "training.eval_tokens" not in stated:
        # Validation counts each row as a whole one, so one long document would leave it with very few.
        config.training.eval_tokens = config.training.eval_tokens * length // resized.layout.mean_length(stores)
    return resized
