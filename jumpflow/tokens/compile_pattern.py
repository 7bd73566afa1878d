"""A program: a regular expression on standard input, and its automaton over bytes, or an error, as JSON on the output.

An automaton can be exponentially larger than its pattern, and the library has no limit of its own. So it runs in a
process that can be stopped.
"""

import json
import resource
import sys
from contextlib import suppress
from typing import Any

MOST_BYTES = 1 << 29


def automaton(pattern: str, most_states: int) -> dict[str, Any]:
    """State 0 matches nothing, and 1 is the start.

    The library takes no pattern that starts with ^, or that matches the empty text. So a line break goes first, after
    which ^ holds. With \\z, it does not stop at the first alternative that matches.
    """
    from outlines_core import Index, Vocabulary

    try:
        index = Index(f"\\n(?m:{pattern})\\z", Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
    except ValueError as error:
        return {"error": str(error)}
    transitions, finals = index.get_transitions(), index.get_final_states()
    if len(transitions) > most_states + 1:
        return {"states": len(transitions) - 1}
    start = transitions.pop(index.get_initial_state())[ord("\n")]
    states = [start, *sorted(transitions.keys() - {start})]
    numbers = {state: number for number, state in enumerate(states, 1)}
    moves = [[numbers.get(transitions[state].get(byte), 0) for byte in range(256)] for state in states]
    return {"moves": [[0] * 256, *moves], "accepts": [False, *(state in finals for state in states)]}


if __name__ == "__main__":
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    print(json.dumps(automaton(*json.load(sys.stdin))))
