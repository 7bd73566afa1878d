"""From a regular expression to an automaton over bytes."""

import json
import re
import subprocess
import sys
import warnings
from functools import lru_cache

import numpy as np

from ..errors import UserError, brief
from ..flow.steering.automata import ByteAutomaton
from . import compile_pattern

MOST_STATES = 10_000
MOST_SECONDS = 5
ESCAPE_OR_CLASS = re.compile(r"\\.|\[(\^?\]?(?:\\.|[^\]\\])*)\]", re.DOTALL)
READ_OTHERWISE = re.compile(r"[*+?]\+|\{[\d,]+\}\+|\{[\d,]* [\d, ]*\}")
SMALLER = "A counted repeat multiplies them, and \\w and \\d take in all of Unicode: write [A-Za-z] or [0-9]."


def _as_python_reads_it(match: re.Match[str]) -> str:
    r"""The library reads \< and \> as a word's ends. In a class it has operators, and (?x) drops spaces there too."""
    if match[1] is None:
        return _as_text(match[0])
    return "[" + re.sub(r"\\.|[\[&~ ]", lambda each: _as_text(each[0]), match[1]) + "]"


def _as_text(sign: str) -> str:
    if sign == r"\A":
        return "^"
    if sign in (r"\<", r"\>"):
        return sign[1]
    return sign if len(sign) > 1 else f"\\x{ord(sign):02x}"


def _reject_what_is_read_otherwise(pattern: str) -> None:
    classes = [re.sub(r"\\.", "x", match[1] or "") for match in ESCAPE_OR_CLASS.finditer(pattern)]
    if any("--" in each for each in classes) or READ_OTHERWISE.search(ESCAPE_OR_CLASS.sub("x", pattern)):
        raise UserError(
            "regex takes no possessive repeat such as a++, no space within a repeat such as {1, 2}, "
            "and no -- in a class. A brace or a hyphen as text is \\{ or \\-."
        )


@lru_cache(maxsize=4)
def byte_automaton(pattern: str) -> ByteAutomaton:
    try:
        pattern.encode()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of those operators
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError, UnicodeError) as error:
        raise UserError(f"regex is no regular expression: {brief(error)}.") from None
    _reject_what_is_read_otherwise(pattern)
    command = [sys.executable, "-P", compile_pattern.__file__]
    try:
        given = json.dumps([ESCAPE_OR_CLASS.sub(_as_python_reads_it, pattern), MOST_STATES])
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"regex has too many states to be built in {MOST_SECONDS} seconds. {SMALLER}") from None
    if "memory allocation" in done.stderr or "MemoryError" in done.stderr:
        raise UserError(f"regex has too many states to fit in memory. {SMALLER}")
    if done.returncode:
        raise UserError(f"regex could not be compiled: {done.stderr.strip().rpartition(chr(10))[2] or 'it was killed'}")
    result = json.loads(done.stdout)
    if "states" in result:
        raise UserError(f"regex has {result['states']:,} states, and the limit is {MOST_STATES:,}. {SMALLER}")
    if "no transitions" in result.get("error", ""):
        raise UserError("regex has a part that no text matches, such as a $ before its end.")
    if "error" in result:
        raise UserError(
            "regex cannot be expressed as an automaton. That takes no look-ahead, look-behind, back-reference, "
            "\\b, \\Z or (?a), and a repeat needs its lower bound, as in {0,3}. A brace as text is \\{."
        )
    moves = np.array(result["moves"])
    signs = ESCAPE_OR_CLASS.sub(lambda match: "^" if match[0] == r"\A" else "x", pattern)
    if moves[:, ord("\n")].any() and ("^" in signs[1:] or "$" in signs[:-1]):  # the library would take each line's ends
        raise UserError(
            "A regex that can match a line break takes ^ and $ only at its ends. It is matched whole anyway."
        )
    return ByteAutomaton(moves, np.array(result["accepts"]))
