"""A metric for GSM8K (Cobbe et al. 2021), whose answers end with a number: see docs/pretrained.md."""

import re
from decimal import Decimal

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def correct(responses: list[str], references: list[str]) -> list[bool]:
    """Whether the last number of each response is that of its reference."""
    return [last_number(ours) == last_number(theirs) for ours, theirs in zip(responses, references, strict=True)]
