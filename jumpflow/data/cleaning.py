"""Undoing the tokenization that old benchmarks were published with, as the diffusion papers do first.

A perplexity compares with theirs only on the very same text, so the oddities are meant. Every rule takes linear time.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

Rule = Callable[[str], str]


def _swap(old: str, new: str) -> Rule:
    return lambda text: text.replace(old, new)


def _pattern(pattern: str, replacement: str) -> Rule:
    return partial(re.compile(pattern).sub, replacement)


def _close_up(marks: str) -> list[Rule]:
    """ "a , b" becomes "a, b"."""
    return [_swap(f" {mark} ", f"{mark} ") for mark in marks]


def _strip_within(opening: str, closing: str) -> Rule:
    """Drop the blanks just inside each `opening` and the first `closing` after it."""

    def rule(text: str) -> str:
        parts, done = [], 0
        while (start := text.find(opening, done)) >= 0 and (end := text.find(closing, start + 1)) >= 0:
            parts += [text[done : start + 1], text[start + 1 : end].strip(), closing]
            done = end + 1
        return "".join([*parts, text[done:]])

    return rule


def _unpad(opening: str, closing: str) -> Rule:
    """Drop one space on each side, within a pair that has both and that holds no other of its kind."""
    marks = re.escape(opening + closing)
    return _pattern(rf"({re.escape(opening)}) ([^{marks}]+) ({re.escape(closing)})", r"\1\2\3")


_WIKITEXT = [
    _swap("s '", "s'"),
    _pattern(r"/' \d/", "/'[0-9]/"),
    *(_swap(f" @{mark}@ ", mark) for mark in "-,."),
    *_close_up(":;.!?,"),
    *(_strip_within(*pair) for pair in ("()", "[]", "{}", '""', "''")),
    *(_swap(" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    _swap(" ° ", "°"),
    _swap(" \n", "\n"),
    _swap("\n ", "\n"),
    _swap(" N ", " 1 "),
    _swap(" 's", "'s"),
]
_PTB = [
    *(_swap(f" {clitic}", clitic) for clitic in ("'s", "n't")),
    _swap("s ' ", "s' "),
    _swap(" \n ", "\n"),
    _swap("\\/", "/"),
    _pattern("(?<= )N(?= )", "1"),
    *(_swap(f"{sign} 1", f"{sign}1") for sign in "$#"),
    _swap("<unk>", "?"),
]
_LM1B = [
    _pattern("(https?) : / / ", r"\1://"),
    _pattern(r" '(?=\w)", "'"),
    _pattern(r" (\w+) \. ", r" \1. "),
    _pattern(r" (\w+) \.$", r" \1."),
    *_close_up("?!"),
    _pattern(" ([?!])$", r"\1"),
    *_close_up(",:;"),
    _swap(" / ", "/"),
    *(_unpad(*pair) for pair in ('""', "''", "()", "[]")),
    *(_swap(f"{sign} ", sign) for sign in "$£"),
]
RULES: dict[str, Sequence[Rule]] = {
    "wikitext": _WIKITEXT,
    "ptb": _PTB,
    "lm1b": _LM1B,
    "lambada": [_pattern("[“”]", '"'), lambda text: "\n" + text.strip()],
    "papers": [*_WIKITEXT, *_LM1B],
}


def clean(text: str, benchmark: str) -> str:
    for rule in RULES[benchmark]:
        text = rule(text)
    return text


def clean_line(line: str, benchmark: str) -> str:
    """A line of a benchmark's own file, without its end. It is first made what the hub's copy has in that row."""
    if benchmark == "wikitext":
        return clean(f"{line}\n", benchmark) if line.strip() else ""
    return clean(line.strip() if benchmark == "ptb" else line, benchmark)
