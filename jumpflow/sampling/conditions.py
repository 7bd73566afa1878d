"""The conditions that a user gives, and whether a model was trained for those, its prompts, its labels and guidance."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..conditions.condition import Condition, Value, Values
from ..conditions.encoders import Encoder, is_missing
from ..config.inference import SampleOptions
from ..errors import UserError, brief
from ..parts.model import Model
from ..structures.from_python import as_list, is_frame
from .canvas import Canvas
from .prompts import Prompt

log = logging.getLogger(__name__)
Cells = Mapping[str, Any]
"""One sample's conditions as the user has them, by name. None or a blank stands for none."""


def encoded(model: Model, cells: Sequence[Cells], places: Sequence[str]) -> list[Values]:
    """The checked values of each sample's cells. `places` says where each is, for messages."""
    conditions = {each.name: each for each in model.layout.conditions}
    if unknown := {str(name) for own in cells for name in own} - set(conditions):
        known = f"It has {', '.join(conditions)}." if conditions else "It was trained without data.conditions."
        raise UserError(f"The model has no condition {min(unknown)[:60]!r}. {known}")
    values: list[dict[str, Value]] = [{} for _ in cells]
    for name, condition in conditions.items():
        numbers = [number for number, own in enumerate(cells) if not is_missing(own.get(name))]
        encoder, given = model.encoders[name], [cells[number][name] for number in numbers]
        for number, cell, vectors in zip(numbers, given, encoder.encoded(given) if given else (), strict=True):
            if isinstance(vectors, str):
                raise UserError(f"{places[number]}: {name} {vectors}")
            condition.check_width(vectors.shape[1], places[number])
            values[number][name] = Value(vectors, encoder.shown(cell, vectors))
        condition.warn_if_far((places[number], values[number][name].vectors) for number in numbers)
    return list(values)


def typed_values(model: Model, options: SampleOptions) -> Values:
    """The values of `conditions.NAME=VALUE`. An array may be given as the path of a .npy file."""
    cells: dict[str, Any] = dict(options.conditions)
    for name, cell in cells.items():
        if is_missing(cell):
            raise UserError(f"conditions.{name} is empty. To sample without it, leave it out.")
        takes_numbers = name in model.encoders and model.encoders[name].takes_numbers
        if takes_numbers and isinstance(cell, str) and cell.endswith(".npy"):
            try:
                cells[name] = np.load(Path(cell).expanduser())
            except (OSError, ValueError, EOFError) as error:
                raise UserError(f"Cannot read conditions.{name}={cell} as an array: {brief(error)}") from None
    return encoded(model, [cells], ["In conditions"])[0]


def from_python(model: Model, conditions: Any, count: int | None = None) -> list[Values]:
    """Read a dict of values or of their lists, a list of dicts, or a DataFrame. With `count`, each value is a list."""
    if is_frame(conditions) or isinstance(conditions, list | tuple):
        cells = as_list(conditions)
    elif isinstance(conditions, Mapping):
        columns = dict(_as_lists(model, conditions, are_lists=count is not None))
        cells = [dict(zip(columns, own, strict=True)) for own in in_step(columns)] if columns else [{}] * (count or 1)
    else:
        cells = [conditions]
    if not all(isinstance(own, Mapping) for own in cells):
        raise UserError('conditions is a dict, such as {"qed": 0.6}, or a list of dicts.')
    if count not in (None, len(cells)):
        raise UserError(f"conditions has {len(cells):,} value(s), and needs one for each of the {count:,} to score.")
    places = [f"In conditions, record {number + 1}" for number in range(len(cells))]
    return encoded(model, cells, places if len(cells) > 1 else ["In conditions"])


def _as_lists(model: Model, conditions: Mapping[str, Any], are_lists: bool) -> Iterator[tuple[str, list[Any]]]:
    known = {each.name: each for each in model.layout.conditions}
    for name, value in conditions.items():
        is_a_list = bool(_axes(value)) and name in known
        is_several = is_a_list and (are_lists or _is_several(value, known[name], model.encoders[name]))
        yield name, list(value) if is_several else [value]


def _axes(value: Any) -> list[int]:
    """An array's shape, or that of nested lists as their first items have it."""
    if hasattr(value, "shape") and not hasattr(value, "iloc"):
        return list(value.shape)
    if isinstance(value, list | tuple) or hasattr(value, "iloc"):
        return [len(value), *_axes(next(iter(value), None))]
    return []


def _is_several(value: Any, condition: Condition, encoder: Encoder) -> bool:
    """Several values have an axis more than one has. A width of 1 needs no axis, and a function may take an array."""
    if not encoder.takes_numbers:
        return isinstance(value, list | tuple) or isinstance(next(iter(value), None), str)
    axes = _axes(value)
    return len(axes) > (condition.kind != "vector") + (condition.width > 1 or axes[-1] == 1)


def in_step(lists: Mapping[str, Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """The lists' items side by side. A list of one item stands for as many as the others have."""
    sizes = {name: len(own) for name, own in lists.items() if len(own) != 1}
    if len(set(sizes.values())) > 1:
        counts = " and ".join(f"{name} has {size:,}" for name, size in sizes.items())
        raise UserError(f"Give one value, or one for each sample: {counts}.")
    count = next(iter(sizes.values()), 1)
    return zip(*([*own] * (count if len(own) == 1 else 1) for own in lists.values()), strict=True)


def with_typed_values(prompts: Sequence[Prompt], model: Model, options: SampleOptions) -> Sequence[Prompt]:
    """The options' conditions hold for every prompt, in place of its own."""
    if not options.conditions:
        return prompts
    typed = typed_values(model, options)
    return [replace(prompt, conditions={**prompt.conditions, **typed}) for prompt in prompts]


def check_conditions(model: Model, options: SampleOptions, prompt: Prompt, canvas: Canvas, is_chat: bool) -> None:
    """A blank means nothing to a model that never saw one there, as a dropped condition or as a mask."""
    data, guided, unlabelled = model.config.data, options.guidance != 1, prompt.label is None
    needed = ["label="] * bool(model.layout.labels) + [f"conditions.{name}=" for name in data.conditions]
    is_complete = len(prompt.conditions) + (not unlabelled) >= len(needed)
    if needed and not data.condition_dropout and (guided or not is_complete):
        raise UserError(
            f"This model was trained with data.condition_dropout=0, so it needs {' and '.join(needed)} and takes no "
            "guidance."
        )
    is_all_free = canvas.sequence.free[len(canvas.layout.opening) * (not prompt.text) :].all()
    if guided and unlabelled and not prompt.conditions and is_all_free:
        raise UserError("Guidance steers towards a condition, a prompt or a label. Give one of them.")
    had_prompts = data.paired or (is_chat and model.layout.rows == "document")
    had_conditions = had_prompts or needed or data.prefix_rate or data.span_rate
    saw_blanks = had_conditions and data.condition_dropout
    knows_masks = model.path.masks and not model.path.block_size
    if guided and not saw_blanks and not knows_masks:
        raise UserError(
            "With blocks or this source, guidance needs a model that was trained with conditions that drop out: "
            "prompts, labels, data.prefix_rate or data.span_rate, and data.condition_dropout."
        )


def warn_if_given_text_is_new(model: Model, prompts: Sequence[Prompt], is_chat: bool) -> None:
    data = model.config.data
    has_met_some = model.path.masks or data.has_records or data.paired or is_chat or data.prefix_rate or data.span_rate
    if not has_met_some and any(prompt.text for prompt in prompts):
        log.warning(
            "This model was trained without given text, so it takes a prompt for noise at first, and follows it only "
            "loosely. Train it with data.prefix_rate or data.span_rate."
        )
