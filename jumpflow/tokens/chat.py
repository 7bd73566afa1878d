"""Conversations as tokens, through a model's own template."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from ..data.conversations import Message
from ..errors import UserError, brief, extra
from .tokenizers import Subwords, Tokenizer

# While the template runs, this stands for a special token's name in a user's text. Unicode keeps both for such use.
ESCAPED = "\ufdd0{}\ufdd1"
ESCAPE = re.compile(ESCAPED.format(r"(\d+)"))


class Chat:
    """A special token in the template is that token. In a message it is text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, Subwords) or "chat" not in tokenizer.spec:
            raise UserError(
                "Conversations need a tokenizer with a chat template, as an instruct model's has, and this one has "
                "none. For plain prompts and responses, train with data.prompt_column."
            )
        import tokenizers

        self.tokenizer, self.backend = tokenizer, tokenizers.Tokenizer.from_str(tokenizer.spec["json"])
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special = {number: token.content for number, token in added.items() if token.special}
        self.variables = dict(tokenizer.spec["chat"]["tokens"])
        self.wrapper = extra("pretrained", "transformers").PreTrainedTokenizerFast(
            tokenizer_object=self.backend, chat_template=tokenizer.spec["chat"]["template"]
        )
        self.in_text = re.compile("|".join(map(re.escape, [*self.special.values(), "\ufdd0"])))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, and what opens the assistant's turn."""
        return self._tokens(messages, add_generation_prompt=True)

    def replies(self, messages: Sequence[Message]) -> Iterator[tuple[list[int], list[int], str]]:
        """For each turn of the assistant: its prompt, its tokens up to where an EOS would follow, and its text.

        A template may trim a reply, or put something before it. Where its tokens run into the prompt's, it is as given.
        """
        for number, (role, content) in enumerate(messages):
            if role == "assistant":
                prompt, whole = self.prompt(messages[:number]), self._tokens(messages[: number + 1])
                reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self.tokenizer.encode(content)
                yield prompt, [*takewhile(lambda token: token not in self.ends, reply), *self.ends[:-1]], content

    def _tokens(self, messages: Sequence[Message], **options: Any) -> list[int]:
        names: list[str] = []

        def escaped(match: re.Match[str]) -> str:
            names.append(match[0])
            return ESCAPED.format(len(names) - 1)

        safe = [Message(role, self.in_text.sub(escaped, content)) for role, content in messages]
        ids: list[int] = []
        for number, part in enumerate(ESCAPE.split(self._rendered(safe, **options))):
            ids += self.tokenizer.encode(names[int(part)]) if number % 2 else self._ids(part)
        return ids

    @cached_property
    def ends(self) -> list[int]:
        """The token that the template ends a reply with, if it has one of its own, and then the EOS."""
        assert self.tokenizer.eos is not None
        reply = ESCAPED.format(0)
        after = self._rendered([Message("user", "a"), Message("assistant", reply)]).rpartition(reply)[2]
        closing = [number for number in self._ids(after) if number in self.special][:1]
        return list(dict.fromkeys([*closing, self.tokenizer.eos]))

    def _ids(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def _rendered(self, messages: Sequence[Message], **options: Any) -> str:
        """Templates run in Jinja's sandbox."""
        turns = [message._asdict() for message in messages]
        try:
            return str(self.wrapper.apply_chat_template(turns, tokenize=False, **options, **self.variables))
        except Exception as error:  # a template may raise anything
            raise UserError(f"the model's chat template refuses this conversation: {brief(error)}") from None
