"""Task metrics: functions that score samples. The built-in one is written as a user's would be."""

from ..config.inference import MEASURES
from ..errors import UserError
from ..flow import needs
from ..parts.code import Code
from ..parts.scorers import Scorer

# What a result or a line of metrics.jsonl holds already.
TAKEN = {
    *(*MEASURES, "flow_bound", "step_bound", "autoregressive", "cross_entropy", "edit_loss", "loss_by_noise"),
    *("nats_per_token", "bits_per_byte", "stderr", "model", "seed", "config", "environment", "datasets", "task"),
    *("path", "split", "reading", "documents", "bytes", "tokens", "data", "document", "text", "prompt", "label"),
    *("response", "reference", "calls", "finish_reason", "impossible"),
}


@needs("prompts")
def exact_match(responses: list[str], references: list[str]) -> list[bool]:
    """Blanks at either end do not count."""
    return [ours.strip() == theirs.strip() for ours, theirs in zip(responses, references, strict=True)]


class Metric(Scorer):
    EXPECTED = "a number for each sample, or a dict of numbers for the whole set"
    OFFERED = (*Scorer.OFFERED, "reference_values", "training_values")

    def __init__(self, key: str, name: str, code: Code | None) -> None:
        super().__init__(key, name, code)
        if self.name in TAKEN:
            raise UserError(f"{self.part}: the results already have an entry called {self.name}. Rename the function.")


def distinct(metrics: list[Metric]) -> list[Metric]:
    names = [metric.name for metric in metrics]
    if twice := next((metric for metric in metrics if names.count(metric.name) > 1), None):
        raise UserError(f"{twice.part.key} has two functions called {twice.name}, and results go by that. Rename one.")
    return metrics
