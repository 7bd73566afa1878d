"""A conversation in the terminal: a line in, a reply out."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..checkpoints.loading import load_checkpoint
from ..config.fields import subset
from ..config.inference import ChatConfig, SampleOptions
from ..data.conversations import Conversation, Message
from ..errors import UserError
from ..flow.sequences import TokenSequence
from ..parts.model import Model
from ..parts.needs import require
from ..system.console import stderr
from ..system.hardware import keep_freed_memory
from ..system.logs import printable
from .canvas import REPLY_TOKENS
from .generate import Sampling
from .prompts import Prompt
from .watching import LiveView

log = logging.getLogger(__name__)


def converse(config: ChatConfig) -> None:
    keep_freed_memory()
    checkpoint = load_checkpoint(config.path(), config.cache_dir, config.block_size, config.row_length)
    model = checkpoint.ready(config.weights, config.device, config.dtype, config.compile, config.trust_code)
    require("A conversation", ["text"], model.blueprint, model.network)
    session = Session(model, config)
    for line in _lines():
        try:
            print(printable(session.reply(line)), flush=True)
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            log.warning(str(error))


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        import readline  # noqa: F401  # it lets `input` edit a line

        log.info("Ctrl-D ends the conversation.")
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return
        if line.strip():
            yield line


class Session:
    """The turns so far, as far as the model can still see them."""

    def __init__(self, model: Model, config: ChatConfig) -> None:
        if config.length and config.max_new_tokens:
            raise UserError("In a conversation, length is max_new_tokens. Give one of them.")
        self.model, self.width = model, model.layout.in_chat.widest.width
        self.reply_length = config.max_new_tokens or config.length or min(REPLY_TOKENS, self.width // 2)
        self.options = replace(subset(SampleOptions, config), num_samples=1, length=None, chat=config.chat is not False)
        self.format = model.prompt_format(self.options)
        self.turns: list[Message] = []
        self.forgotten = 0
        self._sampling(Conversation.of("?").messages)  # what cannot work is rejected before anything is typed

    def reply(self, text: str) -> str:
        turns = self._visible([*self.turns, *Conversation.of(text).messages])
        sampling, view = self._sampling(turns), LiveView(self.model.layout, titled=False)

        def show_reply(numbers: Sequence[int], sequences: Sequence[TokenSequence]) -> None:
            view(
                numbers,
                [TokenSequence(sequence.tokens[sequence.free], sequence.free[sequence.free]) for sequence in sequences],
            )

        if stderr.is_terminal:
            sampling.watchers.append(show_reply)
        try:
            (sample,) = sampling
        finally:
            view.display.stop()
        if sample.finish_reason == "length":
            log.warning(f"The reply was cut off at {len(sample.generated):,} tokens. See the key max_new_tokens.")
        if forgotten := (len(self.turns) + 1 - len(turns)) // 2:
            self.forgotten += forgotten
            log.warning(f"The context is full, so the model no longer sees the first {self.forgotten} exchange(s).")
        self.turns = [*turns, {"role": "assistant", "content": sample.response}]
        self.options = replace(self.options, seed=self.options.seed + 1)
        return sample.response

    def _visible(self, turns: list[Message]) -> list[Message]:
        """The oldest exchanges are left out where the context cannot hold both them and a whole reply."""
        while len(turns) > 1 and len(self.format.prompt(Conversation(turns))) + self.reply_length > self.width:
            turns = turns[2:]
        return turns

    def _sampling(self, turns: list[Message]) -> Sampling:
        space = max(1, self.width - len(self.format.prompt(Conversation(turns))))
        options = replace(self.options, max_new_tokens=min(self.reply_length, space))
        return Sampling(self.model, options, [Prompt.of(Conversation(turns), None)])
