"""The cleaning of `data.reading_rules=1`. A run that was trained with it goes on with it, so it must never change."""

import re

_CLOSE_PUNCTUATION = (r" ([.,:;!?])(?= |$)", r"\1")
_TIGHTEN_BRACKETS = (r"([(\[{]) *(.*?) *([)\]}])", r"\1\2\3")
_TIGHTEN_QUOTES = (r'" *([^"]*?) *"', r'"\1"')
_JOIN_CLITICS = (r" (n't|'s|'re|'ve|'ll|'d|'m)\b", r"\1")
_JOIN_DOLLARS = (r"\$ (?=\w)", "$")

RULES = {
    "wikitext": [
        (r" @([-,.])@ ", r"\1"),
        (r"s '(?= )", "s'"),
        (r" 's\b", "'s"),
        _CLOSE_PUNCTUATION,
        _TIGHTEN_BRACKETS,
        _TIGHTEN_QUOTES,
        (r"(?<==) (?==)", ""),
        (" ° ", "°"),
        (r" ?\n ?", "\n"),
    ],
    "ptb": [("<unk>", ""), _JOIN_CLITICS, (r"(?<!\S)N(?!\S)", "1"), _JOIN_DOLLARS],
    "lm1b": [
        (r"(https?) : / / ", r"\1://"),
        (r" '(?=\w)", "'"),
        _CLOSE_PUNCTUATION,
        (r" / ", "/"),
        _TIGHTEN_BRACKETS,
        _TIGHTEN_QUOTES,
        (r"([$£]) ", r"\1"),
    ],
    "lambada": [("[“”]", '"'), (r"\A\s*", "\n"), (r"\s+\Z", "")],
}


def clean_as_at_first(text: str, benchmark: str) -> str:
    for pattern, replacement in RULES[benchmark]:
        text = re.sub(pattern, replacement, text)
    return text
