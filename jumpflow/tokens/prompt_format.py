"""The one way from a prompt and its response to tokens. Training, evaluation, scoring and sampling all take it.

    plain       the two are tokenized as one text, as transformers would
    separator   each is tokenized alone, and an EOS stands between them
    chat        they are a user's turn and its reply, in the model's chat template

A conversation always goes through the chat template.
"""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.conversations import Conversation
from ..data.documents import Piece
from ..errors import UserError
from .chat import Chat, chat_of, has_template
from .tokenizers import Ids, Subwords, Tokenizer, shared_start

log = logging.getLogger(__name__)
USUAL_CONTEXT = 1024  # of a network that has no limit of its own, unless model.length is more


@dataclass(frozen=True)
class PromptFormat:
    tokenizer: Tokenizer
    style: str = "plain"
    system: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    context: int = USUAL_CONTEXT
    """The most tokens that the model could ever see. A conversation of the data keeps no more of its history."""
    warned_of: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.style == "chat" and (unknown := self.template_options.keys() - self.chat.variables):
            raise UserError(f"template_options.{min(unknown)} would have no effect: the chat template never reads it.")

    @property
    def chat(self) -> Chat:
        return chat_of(self.tokenizer)

    @property
    def settings(self) -> list[Any]:
        """All that the ids depend on, beside the tokenizer."""
        return [self.style, self.system, dict(self.template_options), self.context]

    @property
    def separator(self) -> list[int]:
        return [self.tokenizer.eos] if self.style == "separator" and self.tokenizer.eos is not None else []

    @property
    def end(self) -> int | None:
        """The token that ends a response."""
        return self.chat.end_of_turn if self.style == "chat" else self.tokenizer.eos

    def prompt(self, prompt: str | Conversation) -> list[int]:
        """The ids that a model is given when it is to write the response."""
        if isinstance(prompt, str) and self.style != "chat":
            self.check_text(prompt)
            return self.tokenizer.encode(prompt) + self.separator
        return self.chat.prompt(self.completed(Conversation.of(prompt) if isinstance(prompt, str) else prompt))

    def pairs(self, pairs: Sequence[tuple[Piece, Piece]]) -> list[tuple[Ids, Ids]]:
        """The ids of each prompt, and those of its response, without the `end`. Either may be ids already.

        A token that holds both the end of a prompt and the start of its response belongs to the response.
        """
        if self.style == "chat":
            return [self.exchange(Conversation.of(str(prompt)), str(response)) for prompt, response in pairs]
        prompts, is_joined, texts = [prompt for prompt, _ in pairs], [], []
        for prompt, response in pairs:
            is_joined.append(self.style == "plain" and isinstance(prompt, str) and isinstance(response, str))
            texts.append(f"{prompt}{response}" if is_joined[-1] else response)
        encoded: list[tuple[Ids, Ids]] = []
        for given, ids, joined in zip(self._encoded(prompts), self._encoded(texts), is_joined, strict=True):
            count = shared_start(given, ids) if joined else 0
            encoded.append((ids[:count], ids[count:]) if joined else (given + self.separator, ids))
        return encoded

    def exchange(self, conversation: Conversation, reply: str) -> tuple[Ids, Ids]:
        """The ids of a conversation, and those of this reply to it, without the `end`."""
        whole = self.completed(
            replace(conversation, messages=[*conversation.messages, {"role": "assistant", "content": reply}])
        )
        return self.chat.exchange(whole, len(whole.messages) - 1)

    def exchanges(self, conversation: Conversation) -> Iterator[tuple[Conversation, Ids, Ids]]:
        """For each reply: the turns that it is given, their ids, and its own ids, without the `end`.

        The oldest exchanges are left out once the context is full, so the cost is linear in the conversation's length.
        """
        whole, start = self.completed(conversation), 0
        added = len(whole.messages) - len(conversation.messages)  # a system message
        for index in conversation.replies:
            questions = [i for i in range(start + 1, index) if conversation.messages[i]["role"] == "user"]
            while True:
                visible = whole.window(start + added, index + added + 1)
                given, reply = self.chat.exchange(visible, len(visible.messages) - 1)
                if len(given) + len(reply) < self.context or not questions:
                    break
                start = questions.pop(0)
            yield conversation.window(start, index), given, reply

    def _encoded(self, pieces: Sequence[Piece]) -> list[list[int]]:
        texts = [piece for piece in pieces if isinstance(piece, str)]
        for text in texts:
            self.check_text(text)
        encoded = iter(self.tokenizer.encode_batch(texts))
        return [np.asarray(next(encoded) if isinstance(piece, str) else piece).tolist() for piece in pieces]

    def completed(self, conversation: Conversation) -> Conversation:
        """The conversation with the system message and the template's options, checked against the template."""
        if twice := self.template_options.keys() & conversation.variables.keys():
            raise UserError(f"the conversation sets {min(twice)} itself. Leave out template_options.{min(twice)}.")
        conversation = replace(conversation, variables={**conversation.variables, **self.template_options})
        if self.system is not None:
            if conversation.messages[0]["role"] == "system":
                raise UserError("the conversation has a system message of its own. Leave out system.")
            messages = [{"role": "system", "content": self.system}, *conversation.messages]
            conversation = Conversation(messages, conversation.variables, tuple(i + 1 for i in conversation.replies))
        self.chat.check(conversation)
        for name in sorted(self.chat.unread(conversation)):
            self._warn_once(name, f"The field {name} has no effect, as the model's chat template never reads it.")
        self.check_text(conversation.question)
        return conversation

    def check_text(self, text: str) -> None:
        """Warn of a text that is in the chat template already, whose special tokens would be spelt out."""
        if self._markup and (match := self._markup.search(text)):
            self._warn_once(
                "",
                f"A text has {match[0]}, which is read as plain text and not as the chat template's token. Give the "
                "text without the template: a prompt with chat=true, and data as a column of messages.",
            )

    @cached_property
    def _markup(self) -> re.Pattern[str] | None:
        """A pattern that finds the special tokens that the chat template writes."""
        if not isinstance(self.tokenizer, Subwords) or not has_template(self.tokenizer):
            return None
        template, named = self.tokenizer.spec["chat"]["template"], self.tokenizer.spec["chat"]["tokens"]
        names = [name for name in self.tokenizer.special_names.values() if name in template]
        names += [name for variable, name in named.items() if variable in template]
        return re.compile("|".join(map(re.escape, names))) if names else None

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            log.warning(message)
