"""Tokenizing a stream of documents into stores, a batch at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..data.conversations import Conversation
from ..data.documents import Document, Piece
from ..errors import UserError, blamed
from .prompt_format import PromptFormat
from .store import StoreWriter
from .tokenizers import Identity, Ids

BATCH = 1 << 20  # characters that are tokenized at once, on all cores


class _Part(NamedTuple):
    side: int
    document: Document
    piece: Piece
    is_first: bool
    is_last: bool

    @property
    def prompt(self) -> Piece | None:
        """A document's prompt is tokenized with its first piece."""
        return self.document.prompt if self.is_first else None


class Pipeline:
    """Feeds each side's writer until it holds its cap of tokens, which is checked after every piece.

    Unless it `needs_replies`, a conversation that awaits a reply is a document too, with a prompt and no text.
    """

    def __init__(
        self,
        prompt_format: PromptFormat,
        writers: Sequence[StoreWriter],
        caps: Sequence[float],
        needs_replies: bool,
        on_tokens: Callable[[int], None],
    ) -> None:
        self.format, self.tokenizer, self.needs_replies = prompt_format, prompt_format.tokenizer, needs_replies
        self.writers, self.caps, self.on_tokens = writers, caps, on_tokens
        self.full = [False] * len(writers)
        self.parts: list[_Part] = []
        self.size = 0

    def run(self, stream: Iterable[tuple[int, Document]]) -> None:
        for side, document in stream:
            if all(self.full):
                break
            if self.full[side]:
                continue
            if conversation := self._as_conversation(document):
                self._flush()
                with blamed(document.where):
                    self._write_conversation(side, conversation, document)
            else:
                self._queue_document(side, document)
        self._flush()

    def _as_conversation(self, document: Document) -> Conversation | None:
        """A reply is never tokenized in pieces, as the template needs all of it."""
        if self.format.style != "chat" or document.prompt is None:
            return document.conversation
        pieces = [document.prompt, *document.pieces]
        if len(texts := [piece for piece in pieces if isinstance(piece, str)]) < len(pieces):
            raise UserError(f"{document.where}: a chat template takes text, and these are token ids.")
        return Conversation.of(texts[0], "".join(texts[1:]))

    def _write_conversation(self, side: int, original: Conversation, document: Document) -> None:
        """Each reply is a document, whose prompt is all that came before it. So it never sees a later turn."""
        writer, chat, before = self.writers[side], self.format.chat, self.writers[side].size
        for index, (history, given, reply) in zip(original.replies, self.format.exchanges(original), strict=True):
            turn = original.messages[index]
            writer.summary["shortened"] += len(history.messages) < index
            # A reply's size is that of all that is scored, which may include its reasoning and its tool calls.
            scored = turn["content"] if len(turn) == 2 else self.tokenizer.decode(reply)
            writer.add_prompt(given, history, turn["content"] or scored)
            writer.add(reply, len(scored.encode()))
            writer.end_document(document.label, chat.end_of_turn, document.record)
        replies = sum(turn["role"] == "assistant" for turn in original.messages)
        if original.awaits_reply and not self.needs_replies:
            writer.add_prompt(self.format.prompt(original), original, None)
            writer.end_document(document.label, None, document.record)
            writer.summary["unanswered"] += 1
        elif not replies:
            raise UserError("the conversation has no turn of the assistant, so there is nothing to learn or to score.")
        writer.summary["switched_off"] += replies - len(original.replies)
        writer.summary["chat"] = True
        self.on_tokens(writer.size - before)
        self.full[side] = writer.size >= self.caps[side]

    def _queue_document(self, side: int, document: Document) -> None:
        pieces, is_first = iter(document.pieces), True
        piece: Piece | None = next(pieces, "")
        while piece is not None and not self.full[side]:
            following = next(pieces, None)
            self._queue(_Part(side, document, piece, is_first, following is None))
            piece, is_first = following, False

    def _queue(self, part: _Part) -> None:
        self.parts.append(part)
        self.size += len(part.piece) + 16  # so that short documents fill a batch too
        self.size += 0 if part.prompt is None else len(part.prompt)
        if self.size >= BATCH:
            self._flush()

    def _flush(self) -> None:
        parts, self.parts, self.size = self.parts, [], 0
        try:
            encoded = self._encoded(parts)
        except (UserError, UnicodeError):
            for part in parts:  # to say where it is
                with blamed(part.document.where):
                    self._encoded([part])
            raise
        before = sum(writer.size for writer in self.writers)
        for part, (given, ids) in zip(parts, encoded, strict=True):
            if not self.full[part.side]:
                self._write(part, given, ids)
        self.on_tokens(sum(writer.size for writer in self.writers) - before)

    def _encoded(self, parts: Sequence[_Part]) -> list[tuple[Ids, Ids]]:
        """For each part, the ids of its prompt, if it has one, and its own."""
        pairs: dict[int, tuple[Piece, Piece]] = {}
        starts: dict[int, str] = {}
        continuations: dict[int, str] = {}
        encoded: dict[int, tuple[Ids, Ids]] = {}
        for number, part in enumerate(parts):
            self._check(part.piece)
            if part.prompt is not None:
                self._check(part.prompt)
                pairs[number] = part.prompt, part.piece
            elif isinstance(part.piece, str):
                self.format.check_text(part.piece)
                (starts if part.is_first else continuations)[number] = part.piece
            else:
                encoded[number] = (), part.piece
        encoded |= zip(pairs, self.format.pairs(list(pairs.values())), strict=True)
        for texts, encode in ((starts, self.tokenizer.encode_batch), (continuations, self.tokenizer.continue_batch)):
            if texts:
                encoded |= {number: ((), ids) for number, ids in zip(texts, encode(list(texts.values())), strict=True)}
        return [encoded[number] for number in range(len(parts))]

    def _check(self, piece: Piece) -> None:
        if isinstance(piece, str):
            return
        size = self.tokenizer.size if isinstance(self.tokenizer, Identity) else self.tokenizer.vocab_size
        if len(outside := piece[(piece < 0) | (piece >= size)]):
            raise UserError(f"the id {outside[0]} is outside the vocabulary, 0 to {size - 1}. Check data.vocab_size.")

    def _write(self, part: _Part, given: Ids, ids: Ids) -> None:
        writer, text = self.writers[part.side], part.piece if isinstance(part.piece, str) else None
        if part.prompt is not None:
            prompt = part.prompt if isinstance(part.prompt, str) else None
            writer.add_prompt(given, prompt, text if part.is_last else None)
        has_bytes = text is not None and not isinstance(self.tokenizer, Identity)
        writer.add(ids, len(text.encode()) if text and has_bytes else 0)
        if text is not None and not writer.summary["lossy"]:
            # A response's first token may hold the end of its prompt, so the text is judged by its own ids.
            writer.summary["lossy"] = self.tokenizer.loses(text, ids if part.prompt is None else None)
        if part.is_last or writer.size >= self.caps[part.side]:
            writer.end_document(part.document.label, self.tokenizer.eos, part.document.record)
            self.full[part.side] = writer.size >= self.caps[part.side]
