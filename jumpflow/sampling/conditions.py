"""Whether a model was trained for the prompts, labels and guidance that it is given."""

from ..config.inference import SampleOptions
from ..errors import UserError
from ..parts.model import Model
from .canvas import Canvas
from .prompts import Prompt


def check_conditions(model: Model, options: SampleOptions, prompt: Prompt, canvas: Canvas, is_chat: bool) -> None:
    """A blank means nothing to a model that never saw one there, as a dropped condition or as a mask."""
    data, guided, unlabelled = model.config.data, options.guidance != 1, prompt.label is None
    if model.layout.labels and not data.condition_dropout and (guided or unlabelled):
        raise UserError(
            "This model was trained with data.condition_dropout=0, so it needs label= and takes no guidance."
        )
    if guided and unlabelled and canvas.sequence.free[len(canvas.layout.opening) * (not prompt.text) :].all():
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
