"""Tokenizing a stream of documents into stores, a batch at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ..data.documents import Document, Piece
from ..errors import UserError
from .chat import Chat
from .store import StoreWriter
from .tokenizers import Identity, Ids, Tokenizer

BATCH = 1 << 20  # characters that are tokenized at once, on all cores


class _Part(NamedTuple):
    side: int
    document: Document
    piece: Piece
    ends: str  # "prompt", "document" or ""


class Pipeline:
    """Feeds each side's writer until it holds its cap of tokens, which is checked after every piece."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        writers: Sequence[StoreWriter],
        caps: Sequence[float],
        on_tokens: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.tokenizer, self.writers, self.caps, self.on_tokens = tokenizer, writers, caps, on_tokens
        self.full = [False] * len(writers)
        self.parts: list[_Part] = []
        self.size = 0

    def run(self, stream: Iterable[tuple[int, Document]]) -> None:
        for side, document in stream:
            if all(self.full):
                break
            if self.full[side]:
                continue
            if document.messages:
                self._write_conversation(side, document)
            else:
                self._queue_document(side, document)
        self._flush()

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.tokenizer)

    def _write_conversation(self, side: int, document: Document) -> None:
        """Each reply is a document, whose prompt is all that came before it. So it never sees a later turn."""
        if self.parts:
            self._flush()
        writer, chat, longest = self.writers[side], self._chat, 0
        try:
            "".join(content for _, content in document.messages).encode()
            replies = list(chat.replies(document.messages))
        except (UserError, UnicodeError) as error:
            raise UserError(f"{document.where}: {error}") from None
        if not replies:
            raise UserError(f"{document.where}: the conversation has no turn of the assistant, so nothing to learn.")
        for prompt, reply, text in replies:
            before = writer.size
            writer.add(prompt, 0)
            writer.end_prompt(separated=False)
            writer.add(reply, len(text.encode()))
            writer.end_document(None)
            longest = max(longest, writer.size - before)
            self.on_tokens(writer.size - before)
        by_length = writer.summary.setdefault("conversations", {})
        by_length[longest] = by_length.get(longest, 0) + 1
        self.full[side] = writer.size >= self.caps[side]

    def _queue_document(self, side: int, document: Document) -> None:
        if document.prompt is not None:
            self._queue(_Part(side, document, document.prompt, "prompt"))
        pieces = iter(document.pieces)
        piece: Piece | None = next(pieces, "")
        while piece is not None and not self.full[side]:
            following = next(pieces, None)
            self._queue(_Part(side, document, piece, "document" if following is None else ""))
            piece = following

    def _queue(self, part: _Part) -> None:
        self.parts.append(part)
        self.size += len(part.piece) + 16  # so that short documents fill a batch too
        if self.size >= BATCH:
            self._flush()

    def _flush(self) -> None:
        parts, self.parts, self.size = self.parts, [], 0
        try:
            encoded = iter(self.tokenizer.encode_batch([part.piece for part in parts if isinstance(part.piece, str)]))
        except (UserError, UnicodeError, TypeError):
            for part in parts:
                self._encode_alone(part)
            raise
        has_text, before = not isinstance(self.tokenizer, Identity), sum(writer.size for writer in self.writers)
        for part in parts:
            side, document, piece, ends = part
            ids = next(encoded) if isinstance(piece, str) else self._encode_alone(part)
            if self.full[side]:
                continue
            writer = self.writers[side]
            writer.add(ids, len(piece.encode()) if has_text and isinstance(piece, str) else 0)
            if isinstance(piece, str) and ends != "prompt" and not writer.summary["lossy"]:
                writer.summary["lossy"] = self.tokenizer.loses(piece, ids)
            if ends == "prompt":
                writer.end_prompt()
            elif ends or writer.size >= self.caps[side]:
                writer.end_document(document.label)
                self.full[side] = writer.size >= self.caps[side]
        self.on_tokens(sum(writer.size for writer in self.writers) - before)

    def _encode_alone(self, part: _Part) -> Ids:
        """The ids of one part, or an error that says where it is."""
        piece, where = part.piece, part.document.where
        if isinstance(piece, str):
            try:
                piece.encode()
                return self.tokenizer.encode(piece)
            except (UserError, UnicodeError) as error:
                raise UserError(f"{where}: {error}") from None
        size = self.tokenizer.size if isinstance(self.tokenizer, Identity) else self.tokenizer.vocab_size
        if len(outside := piece[(piece < 0) | (piece >= size)]):
            raise UserError(
                f"{where}: the id {outside[0]} is outside the vocabulary, 0 to {size - 1}. Check data.vocab_size."
            )
        return piece
