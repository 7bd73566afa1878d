"""Whether a model was trained for the prompts, labels and guidance that it is given."""

from collections.abc import Sequence

from ..config.inference import SampleOptions
from ..errors import UserError
from ..parts.model import Model
from .canvas import Canvas
from .prompts import Prompt


def check_conditions(
    model: Model, options: SampleOptions, prompts: Sequence[Prompt], canvases: Sequence[Canvas], is_chat: bool
) -> None:
    """A blank means nothing to a model that never saw one there, as a dropped condition or as a mask."""
    data, guided = model.config.data, options.guidance != 1
    unlabelled = any(prompt.label is None for prompt in prompts)
    if model.layout.labels and not data.condition_dropout and (guided or unlabelled):
        raise UserError(
            "This model was trained with data.condition_dropout=0, so it needs label= and takes no guidance."
        )
    pairs = zip(prompts, canvases, strict=True)
    has_no_condition = any(
        prompt.label is None and own.row.free[len(own.layout.opening) * (not prompt.text) :].all()
        for prompt, own in pairs
    )
    if guided and has_no_condition:
        raise UserError("Guidance steers towards a prompt or a label. Give one of them.")
    had_prompts = data.paired or (is_chat and model.layout.rows == "document")
    had_conditions = had_prompts or model.layout.labels or data.prefix_rate or data.span_rate
    saw_blanks = had_conditions and data.condition_dropout
    knows_masks = model.path.masks and not model.path.block_size
    if guided and not saw_blanks and not knows_masks:
        raise UserError(
            "With blocks or this source, guidance needs a model that was trained with conditions that drop out: "
            "prompts, labels, data.prefix_rate or data.span_rate, and data.condition_dropout."
        )


def check_resizing(model: Model, options: SampleOptions, canvases: Sequence[Canvas]) -> None:
    """With masks, any revealed token stands for given text. Here the network must have seen some."""
    data = model.config.data
    if options.stop_at_eos is False:
        raise UserError("This model chooses where a text ends, so stop_at_eos cannot be turned off.")
    for own in canvases:
        first, *others = (given for given, _ in own.sizes)
        if any(others) and not data.span_rate:
            raise UserError("This model was trained with data.span_rate=0, so it takes no text after a gap.")
        if first and not (data.prefix_rate or data.span_rate or data.paired):
            raise UserError("This model was trained with data.prefix_rate=0, so it takes no prompt.")
