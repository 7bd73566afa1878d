"""Chat data in its usual forms: OpenAI's `messages`, ShareGPT, Alpaca, and TRL's `prompt` and `completion`.

This file reads the fields that say what the conversation is, and which replies are to be learned. All other fields are
kept for the chat template, and `tokens/chat.py` checks that it uses them.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from ..errors import UserError

Message = dict[str, Any]  # as transformers has it: a role, its content, and any further fields
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"},
}
TURNS = ("messages", "conversations", "conversation")
REPLIES = ("output", "completion", "chosen")
REJECTED_REPLIES = ("rejected", "rejected_response", "rejected_messages")
VERDICTS = ("label", "kto_tag")  # KTO's: whether a record's reply is a good one
# The spellings of the switch that says whether a turn is learned, each with the value that says yes.
SWITCHES = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "learn", "label"), True),
    **dict.fromkeys(("loss", "loss_weight", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
AS_JSON = ("tools", "functions", "documents", "chat_template_kwargs", "tool_calls")  # a table may have them as text


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """The record's other fields, such as `tools`, for the chat template."""
    replies: tuple[int, ...] = ()
    """The indices of the assistant's turns that are to be learned."""

    @classmethod
    def of(cls, prompt: str, response: str | None = None) -> "Conversation":
        """A user's turn, and perhaps the reply to it."""
        if response is None:
            return cls([_turn("user", prompt)])
        return cls([_turn("user", prompt), _turn("assistant", response)], replies=(1,))

    def before(self, index: int) -> "Conversation":
        return Conversation(self.messages[:index], self.variables)

    def window(self, start: int, end: int) -> "Conversation":
        """The turns from `start` to before `end`, after the system messages that the conversation opens with."""
        opening = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), self.messages))
        return Conversation([*opening, *self.messages[max(start, len(opening)) : end]], self.variables)

    @property
    def awaits_reply(self) -> bool:
        return self.messages[-1]["role"] in ("user", "tool")

    @property
    def question(self) -> str:
        """The user's last message."""
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), "")


def is_chat_record(record: Mapping[str, Any]) -> bool:
    """Whether a table's row is in one of the forms. A `prompt` of plain text does not show that."""
    fields = {str(name).strip().casefold(): value for name, value in record.items()}
    has_turns = any(_as_turns(fields.get(name)) for name in ("prompt", "completion", "chosen"))
    return has_turns or any(name in fields for name in (*TURNS, "instruction"))


def read_conversation(record: Mapping[str, Any]) -> Conversation:
    fields = _fields(record)
    context = _history(fields.pop("history", []))
    if system := fields.pop("system", fields.pop("system_prompt", None)):
        context.insert(0, _turn("system", _text(system)))
    more_context, turns = _context_and_turns(fields)
    context += more_context

    is_wanted = all([_truth(name, fields.pop(name)) for name in (*VERDICTS, "weight") if name in fields])  # noqa: C419
    for name in REJECTED_REPLIES:  # they are not to be learned
        fields.pop(name, None)
    messages, switches = zip(*map(_message, context + turns), strict=True)
    if messages[0]["role"] == "assistant":
        raise UserError("the conversation starts with the assistant, which then has nothing to answer.")
    replies = tuple(index for index in range(len(context), len(messages)) if switches[index] and is_wanted)
    if not isinstance(options := fields.pop("chat_template_kwargs", {}), dict):
        raise UserError(f"chat_template_kwargs must be an object, not {str(options)[:40]}.")
    return Conversation(list(messages), fields | _fields(options), replies)


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that have a value, by their names in lower case. A table gives every row the fields of all rows."""
    fields = {}
    for spelt, value in record.items():
        name = str(spelt).strip().casefold()
        if name in AS_JSON and isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        is_missing = value is None or value != value or value in ([], {})
        if is_missing or (value == "" and name not in ("instruction", "content", "value", *REPLIES)):
            continue
        if name in MEDIA:
            raise UserError(f"it has {name}, and jumpflow reads only text.")
        if name in fields:
            raise UserError(f"it has two fields named {name}. Rename one.")
        fields[name] = value
    return fields


def _context_and_turns(fields: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Take out of `fields` the turns that are only context, and then those whose replies may be learned."""
    reply = _one_of(REPLIES, fields)
    if name := _one_of(TURNS, fields):
        context = _turns(fields.pop(name), name)
    elif "instruction" in fields:
        parts = (_text(fields.pop(name, "")) for name in ("instruction", "input"))
        context = [_turn("user", "\n\n".join(filter(None, parts)))]
    elif "prompt" in fields:
        prompt = fields.pop("prompt")
        context = _as_turns(prompt) or [_turn("user", prompt)]
    elif reply:
        context = []
    else:
        raise UserError(f"the record has no conversation: none of {', '.join(TURNS)}, instruction or prompt.")
    if reply is None:  # the assistant's turns in a `prompt` are context, and those in `messages` are replies
        return ([], context) if name else (context, [])

    cell = fields.pop(reply)
    turns = _as_turns(cell) or [cell if isinstance(cell, dict) else _turn("assistant", cell)]
    roles = [_message(turn)[0]["role"] for turn in (*context[-1:], turns[0])]
    if roles[-1] not in ("assistant", "tool"):  # the chosen side of a preference often repeats its prompt
        return [], turns
    if roles == ["assistant", "assistant"]:
        raise UserError(f"it has a reply in {reply}, and another that ends its turns. Remove one.")
    return context, turns


def _one_of(names: Collection[str], fields: Mapping[str, Any]) -> str | None:
    found = [name for name in names if name in fields]
    if len(found) > 1:
        raise UserError(f"it has both {' and '.join(found)}. Remove one.")
    return found[0] if found else None


def _parsed(cell: Any) -> Any:
    """A CSV file has a list as JSON."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return None


def _as_turns(cell: Any) -> list[Any]:
    """The cell's turns, or none if it holds something else."""
    turns = _parsed(cell)
    is_list_of_dicts = isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
    return turns if is_list_of_dicts and all("role" in turn or "from" in turn for turn in turns) else []


def _turns(cell: Any, name: str) -> list[Any]:
    if not isinstance(turns := _parsed(cell), list) or not turns:
        raise UserError(f'expected a list of turns in {name}, such as [{{"role": "user", "content": "..."}}].')
    return turns


def _history(cell: Any) -> list[Any]:
    """Earlier exchanges: pairs of a question and its reply, as Alpaca has them, or turns."""
    if turns := _as_turns(cell):
        return list(turns)
    pairs = _parsed(cell)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f'expected history as [["question", "reply"], ...], not {str(cell)[:40]}.')
    return [_turn(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _message(turn: Any) -> tuple[Message, bool]:
    """A turn in transformers' form, and whether it is a reply that is switched on."""
    if not isinstance(turn, dict):
        raise UserError(f"a turn has role and content, or from and value. This one is {str(turn)[:40]}.")
    fields = _fields(turn)
    stated = fields.pop(_one_of(("role", "from"), fields) or "", None)
    if not (role := ROLES.get(str(stated).strip().casefold())):
        raise UserError(f"a turn has the role {stated!r}. These can be read: {', '.join(ROLES)}.")
    calls_a_tool = "tool_calls" in fields or "function_call" in fields
    content = _text(fields.pop(_one_of(("content", "value"), fields) or "", "" if calls_a_tool else None))
    switches = {name: _truth(name, fields.pop(name)) == yes for name, yes in SWITCHES.items() if name in fields}
    if role != "assistant" and (name := next(filter(switches.get, switches), None)):
        raise UserError(f"{name} switches a turn of the {role} on, and only the assistant's turns can be learned.")
    return _turn(role, content) | fields, role == "assistant" and all(switches.values())


def _truth(name: str, value: Any) -> bool:
    if (truth := TRUTH.get(str(value).strip().casefold())) is None:
        raise UserError(f"{name} is {str(value)[:40]}. It switches a reply on or off, so it is true, false, 1 or 0.")
    return truth


def _text(content: Any) -> str:
    """A message's text. It may come in parts, as in OpenAI's format."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if other := [part.get("type") for part in content if part.get("type") != "text"]:
            raise UserError(f"a turn has a part of the type {other[0]}, and jumpflow reads only text.")
        return "".join(_text(part.get("text")) for part in content)
    if not isinstance(content, str):
        raise UserError(f"expected text, not {'null' if content is None else str(content)[:40]}.")
    return content
