"""Conversations as tokens, through a model's own chat template."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from ..data.conversations import Conversation
from ..errors import UserError, brief, extra
from .tokenizers import Subwords, Tokenizer, shared_start

# While the template runs, this stands for a special token's name in a user's text. Unicode keeps both for such use.
ESCAPED = "\ufdd0{}\ufdd1"
ESCAPE = re.compile(ESCAPED.format(r"(\d+)"))
PLACEHOLDER = "\ufdd2"  # a reply's content, to see what the template puts around one
# Fields that hold a part of the conversation itself. It is an error if the template leaves one out.
SUBSTANCE = (
    *("content", "reasoning_content", "reasoning", "thinking", "thought", "refusal"),
    *("tool_calls", "function_call", "tools", "functions", "documents"),
)
IDENTIFIER = re.compile(r"(.*_)?(id|idx|uuid|index)|")  # the name of a field that only says which record it is


@lru_cache(maxsize=4)
def chat_of(tokenizer: Tokenizer) -> "Chat":
    """A tokenizer's chat template. It is cached, since making it parses the whole tokenizer."""
    return Chat(tokenizer)


def has_template(tokenizer: Tokenizer) -> bool:
    return "chat" in tokenizer.spec


class Chat:
    """A special token's name in the template is that token. In a message it is text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, Subwords) or not has_template(tokenizer):
            raise UserError(
                "Conversations need a tokenizer with a chat template, as an instruct model's has, and this one has "
                "none. For plain prompts and responses, train with data.prompt_column."
            )
        self.tokenizer, template = tokenizer, tokenizer.spec["chat"]["template"]
        self.wrapper = extra("pretrained", "transformers").PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.as_transformers, chat_template=template
        )
        self.in_text = re.compile("|".join(map(re.escape, [*tokenizer.special_names.values(), "\ufdd0", PLACEHOLDER])))
        self.words = set(re.findall(r"\w+", " ".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))))
        reserved = {*inspect.signature(self.wrapper.apply_chat_template).parameters, "messages"}
        self.variables = self.words - (reserved - {"tools", "documents"})
        """The names under which the template can be given a value."""
        self.shown: set[tuple[str, str]] = set()  # the roles and fields that the template has been seen to use

    def prompt(self, conversation: Conversation) -> list[int]:
        """The conversation so far, and what opens the assistant's turn."""
        safe, names = self._escaped(conversation)
        return self._ids(self.text(safe, add_generation_prompt=True), names)

    def exchange(self, conversation: Conversation, index: int) -> tuple[list[int], list[int]]:
        """The ids before the reply at `index`, and then the reply's own, without the token that ends it."""
        safe, names = self._escaped(conversation.before(index + 1))
        prompt, reply = self._prompt_and_reply(safe)
        whole = self._ids(prompt + reply, names)
        given = shared_start(self._ids(prompt, names), whole)
        ends = (self.end_of_turn, self.tokenizer.eos)
        return whole[:given], list(takewhile(lambda token: token not in ends, whole[given:]))

    def _prompt_and_reply(self, conversation: Conversation) -> tuple[str, str]:
        """The text of all but the last turn, and then the text of that turn.

        Most templates write the finished turn after the prompt that asks for it. A reasoning model's may instead open
        the prompt's turn with <think>, and cut the reasoning out of a finished turn.
        """
        before, content = conversation.before(-1), conversation.messages[-1]["content"]
        prompt, whole = self.text(before, add_generation_prompt=True), self.text(conversation)
        is_cut = "".join(content.split()) not in "".join(whole.split())
        if whole.startswith(prompt) and not is_cut:
            return prompt, whole[len(prompt) :]
        head, tail = self._around_a_reply(before)
        reply = content + tail if is_cut else whole[shared_start(head, whole) :]
        opening = prompt[len(head) :].strip() if prompt.startswith(head) else ""
        if opening and reply.lstrip().startswith(opening):
            return prompt, reply.lstrip().removeprefix(opening).lstrip()
        return head if opening and not is_cut else prompt, reply  # a reply without reasoning must not open any

    def _around_a_reply(self, conversation: Conversation) -> tuple[str, str]:
        messages = [*conversation.messages, {"role": "assistant", "content": PLACEHOLDER}]
        head, _, tail = self.text(replace(conversation, messages=messages)).rpartition(PLACEHOLDER)
        return head, tail

    @cached_property
    def end_of_turn(self) -> int:
        """The special token that the template ends a reply with, or else the EOS."""
        closing = []
        with suppress(UserError):  # the template takes no such plain conversation
            tail = self._ids(self._around_a_reply(Conversation.of("a"))[1], [])
            closing = [token for token in tail if token in self.tokenizer.special_names]
        return int([*closing, self.tokenizer.eos or 0][0])

    def check(self, conversation: Conversation) -> None:
        """Reject a conversation of which the template would leave out a part, such as its tools or its reasoning."""
        for role, name, whole, without in self._omissions(conversation):
            if self.text(whole) == self.text(without):
                what = f"{role} turns" if name == "content" else name
                raise UserError(
                    f"it has {what}, which the model's chat template leaves out. Write that into the text of a "
                    "turn, remove it, or use a model whose template takes it."
                )
            self.shown.add((role, name))

    def _omissions(self, conversation: Conversation) -> Iterator[tuple[str, str, Conversation, Conversation]]:
        """For each kind of part that is new: its role and name, and a conversation with it and without it."""
        for name in SUBSTANCE:
            if name in conversation.variables and ("", name) not in self.shown:
                yield "", name, conversation, replace(conversation, variables=conversation.variables | {name: None})
        turns = conversation.messages
        for index, turn in enumerate(turns):
            role = turn["role"]
            for name in SUBSTANCE:
                if turn.get(name) and (role, name) not in self.shown:
                    # A template may show a reply's reasoning only while it is the last turn, and a system message
                    # only with the user's turn that is the last.
                    end = index
                    if role in ("system", "developer"):
                        end = next((i for i in range(index, len(turns)) if turns[i]["role"] == "user"), index)
                    changed = {key: value for key, value in turn.items() if key != name}
                    changed.setdefault("content", PLACEHOLDER)
                    without = [*turns[:index], changed, *turns[index + 1 : end + 1]]
                    yield role, name, conversation.before(end + 1), replace(conversation, messages=without)

    def unread(self, conversation: Conversation) -> set[str]:
        """The names of the fields, other than ids, that the template never mentions."""
        of_turns = {name for turn in conversation.messages for name in turn} - {"role", "content"}
        names = (of_turns - self.words) | (conversation.variables.keys() - self.variables)
        return {name for name in names if not IDENTIFIER.fullmatch(name)}

    def text(self, conversation: Conversation, **options: bool) -> str:
        """Templates run in Jinja's sandbox."""
        variables = {name: value for name, value in conversation.variables.items() if name in self.variables}
        variables |= self.tokenizer.spec["chat"]["tokens"] | options
        try:
            return str(self.wrapper.apply_chat_template(conversation.messages, tokenize=False, **variables))
        except Exception as error:  # a template may raise anything
            raise UserError(f"the model's chat template rejects this conversation: {brief(error)}") from None

    def _escaped(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """The conversation with no special token's name left in it, and the names that were taken out."""
        names: list[str] = []

        def number(match: re.Match[str]) -> str:
            names.append(match[0])
            return ESCAPED.format(len(names) - 1)

        def escaped(value: Any) -> Any:
            if isinstance(value, dict):
                return {escaped(name): escaped(item) for name, item in value.items()}
            if isinstance(value, list):
                return [escaped(item) for item in value]
            return self.in_text.sub(number, value) if isinstance(value, str) else value

        return Conversation(escaped(conversation.messages), escaped(conversation.variables)), names

    def _ids(self, text: str, names: list[str]) -> list[int]:
        text.encode()  # the library's own error for a lone surrogate does not say what is wrong
        ids: list[int] = []
        for number, part in enumerate(ESCAPE.split(text)):
            tokenizer = self.tokenizer.continuing if number else self.tokenizer
            if number % 2:
                ids += tokenizer.encode(names[int(part)])
            else:
                ids += tokenizer.as_transformers.encode(part, add_special_tokens=False).ids
        return ids
