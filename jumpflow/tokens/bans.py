"""From the entries of `ban` to ids."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ..errors import UserError
from .tokenizers import Subwords, Tokenizer

# How BERT, Gemma, Llama, LLaDA, RoBERTa and ESM name the tokens that they keep in reserve.
RESERVED = re.compile(r"\[unused\d+\]|<unused\d+>|<\|reserved_\w+\|>|madeupword\d{4}|<null_\d+>")


def banned_ids(entries: Sequence[int | str] | None, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ids that may not be drawn. They include the reserved tokens, unless the list is empty."""
    if entries is not None and not entries:
        return ()
    ids = {*_reserved(tokenizer), *(_id_of(entry, tokenizer) for entry in entries or ())}
    if len(ids) == tokenizer.vocab_size:
        raise UserError("ban leaves no token to draw.")
    return tuple(sorted(ids))


@lru_cache(maxsize=4)
def _reserved(tokenizer: Tokenizer) -> list[int]:
    vocabulary = tokenizer.backend.get_vocab() if isinstance(tokenizer, Subwords) else {}
    return [token for name, token in vocabulary.items() if RESERVED.fullmatch(name) and token != tokenizer.eos]


def _id_of(entry: int | str, tokenizer: Tokenizer) -> int:
    """A text is tokenized. If that gives several tokens, it may still be one's name, such as [UNK] or ##ing."""
    if isinstance(entry, int):
        if not 0 <= entry < tokenizer.vocab_size:
            raise UserError(f"ban has the id {entry}, and this model's are from 0 to {tokenizer.vocab_size - 1}.")
        return entry
    try:
        entry.encode()
        named = tokenizer.backend.token_to_id(entry) if isinstance(tokenizer, Subwords) else None
    except UnicodeError:
        raise UserError(f"ban has {entry!r}, which is no Unicode text.") from None
    try:
        ids = tokenizer.encode(entry)
    except UserError as error:
        if named is None:
            raise UserError(f"In ban: {error}") from None
        return named
    if len(ids) == 1:
        return ids[0]
    if named is None:
        pieces = ", ".join(f"{tokenizer.decode([token])!r} ({token})" for token in ids[:20])
        raise UserError(f"ban takes single tokens, and {entry[:80]!r} is {len(ids)}: {pieces or 'it is empty'}.")
    return named
