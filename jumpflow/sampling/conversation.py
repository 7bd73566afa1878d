"""A conversation in the terminal: a line in, a reply out."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..checkpoints.loading import load_checkpoint
from ..config.fields import subset
from ..config.inference import ChatConfig, SampleOptions
from ..data.conversations import Message
from ..errors import UserError
from ..parts.model import Model
from ..rows.layout import Row
from ..system.console import stderr
from ..system.hardware import keep_freed_memory
from ..system.logs import printable
from .generate import Sampling
from .prompts import Prompt
from .watching import LiveView

log = logging.getLogger(__name__)


def converse(config: ChatConfig) -> None:
    keep_freed_memory()
    checkpoint = load_checkpoint(config.path(), config.cache_dir, config.block_size, config.row_length)
    model = checkpoint.ready(config.weights, config.device, config.dtype, config.compile, config.trust_code)
    conversation = Conversation(model, config)
    for line in _lines():
        try:
            print(printable(conversation.reply(line)), flush=True)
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


class Conversation:
    def __init__(self, model: Model, config: ChatConfig) -> None:
        self.model, self.chat = model, model.chat
        self.system = [Message("system", config.system)] if config.system else []
        self.turns: list[Message] = []
        self.reply_length, self.replies = config.length or min(256, model.layout.width // 2), 0
        sampler = config.sampler or ("speculative" if getattr(model.network, "causal", False) else "flow")
        self.options = replace(subset(SampleOptions, config), sampler=sampler, num_samples=1, chat=True)
        self._sampling([Message("user", "?")])  # what cannot work is refused before anything is typed

    def reply(self, text: str) -> str:
        sampling, view = self._sampling([*self.turns, Message("user", text)]), LiveView(self.model.layout, titled=False)

        def show_reply(numbers: Sequence[int], rows: Sequence[Row]) -> None:
            view(numbers, [Row(row.tokens[row.free], row.free[row.free]) for row in rows])

        if stderr.is_terminal:
            sampling.watchers.append(show_reply)
        try:
            (sample,) = sampling
        finally:
            view.display.stop()
        if len(sample.tokens) == sampling.length:
            log.warning(f"The reply was cut off at {len(sample.generated):,} tokens. See the key length.")
        self.turns += [Message("user", text), Message("assistant", sample.response)]
        self.replies += 1
        return sample.response

    def _sampling(self, turns: list[Message]) -> Sampling:
        """The oldest exchanges are left out where the row has no room for them and a whole reply."""
        width = self.model.layout.width
        for forgotten in range(0, len(turns), 2):
            ids = self.chat.prompt([*self.system, *turns[forgotten:]])
            if len(ids) + self.reply_length <= width:
                break
        if forgotten:
            log.warning(f"The row is full, so the model no longer sees the first {forgotten // 2} exchange(s).")
        options = replace(self.options, length=min(width, len(ids) + self.reply_length))
        options.seed += self.replies
        return Sampling(self.model, options, [Prompt(turns[-1].content, ids=tuple(ids))])
