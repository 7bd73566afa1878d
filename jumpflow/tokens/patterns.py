"""From a regular expression to an automaton over bytes."""

import json
import re
import subprocess
import sys
from functools import lru_cache

import numpy as np

from ..errors import UserError, brief
from ..flow.automata import ByteAutomaton
from . import compile_pattern

MOST_STATES = 10_000
MOST_SECONDS = 5
SMALLER = "A counted repeat multiplies them, and \\w and \\d take in all of Unicode: write [A-Za-z] or [0-9]."


@lru_cache(maxsize=4)
def byte_automaton(pattern: str) -> ByteAutomaton:
    try:
        pattern.encode()
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError, UnicodeError) as error:
        raise UserError(f"regex is no regular expression: {brief(error)}.") from None
    command = [sys.executable, "-P", compile_pattern.__file__]
    try:
        given = json.dumps([pattern, MOST_STATES])
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"regex has too many states to be built in {MOST_SECONDS} seconds. {SMALLER}") from None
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
    return ByteAutomaton(np.array(result["moves"]), np.array(result["accepts"]))
