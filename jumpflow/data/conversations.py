"""Chat data in its three usual forms: `messages`, ShareGPT's `conversations`, and Alpaca's instructions."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import UserError
from .tables import OPTIONAL, Columns

ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
TURNS = ("messages", "conversations")
ALPACA = ("instruction", "output", "input", "system")


class Message(NamedTuple):
    role: str
    content: str


def chat_columns(header: Sequence[str]) -> Columns | None:
    """What to read of a table with this header, if it holds conversations."""
    names = {name.strip().casefold() for name in header}
    turns = next((name for name in TURNS if name in names), None)
    if turns:
        return {"data.text_column": turns, f"{OPTIONAL}system": "system"}
    if names >= set(ALPACA[:2]):
        return {(OPTIONAL + name if name in ALPACA[2:] else f"the {name}"): name for name in ALPACA}
    return None


def conversation(cells: Sequence[Any], where: str) -> list[Message]:
    """From the cells of `chat_columns`."""
    if len(cells) == len(ALPACA):
        instruction, output, more, system = cells
        question = "\n\n".join(_text(part, where) for part in (instruction, more or "") if part != "")
        messages = [Message("user", question), Message("assistant", _text(output, where))]
    else:
        turns, system = cells
        messages = [_message(turn, where) for turn in _turns(turns, where)]
    if system:
        messages.insert(0, Message("system", _text(system, where)))
    if messages[0].role == "assistant":
        raise UserError(f"{where}: the conversation starts with the assistant, which then has nothing to answer.")
    return messages


def _turns(cell: Any, where: str) -> list[Any]:
    """A CSV file has them as JSON."""
    try:
        turns = json.loads(cell) if isinstance(cell, str) else cell
    except ValueError:
        turns = None
    if not isinstance(turns, list) or not turns:
        raise UserError(f'{where}: expected a list of turns, such as [{{"role": "user", "content": "..."}}].')
    return turns


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"{where}: a turn has role and content, or from and value. This one is {str(turn)[:40]}.")
    role = turn.get("role") or turn.get("from")
    name = str(role).strip().casefold()
    if name not in ROLES or turn.get("tool_calls"):
        what = "tool calls" if turn.get("tool_calls") else f"the role {role!r}"
        raise UserError(f"{where}: a turn has {what}. Only plain turns of {', '.join(ROLES)} can be read.")
    return Message(ROLES[name], _text(turn.get("content", turn.get("value")), where))


def _text(content: Any, where: str) -> str:
    """It may come in parts, as OpenAI's does."""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(_text(part.get("text"), where) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{where}: expected text, not {'null' if content is None else str(content)[:40]}.")
    return content
