"""The bytes that each token adds to a text. One may hold only a part of a character."""

import re
from functools import lru_cache

from ..flow.steering.automata import WHOLE
from .tokenizers import Bytes, Subwords, Tokenizer

ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a visible byte as its own character, and the n-th other one as that of 256 + n.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(VISIBLE)))
}


@lru_cache(maxsize=4)
def spelling(tokenizer: Tokenizer, at_start: bool) -> list[bytes | None]:
    """Each token's bytes, at the start of a text or after another token. A special token has None."""
    ids = range(tokenizer.vocab_size)
    special = {tokenizer.eos, tokenizer.bos}
    if isinstance(tokenizer, Subwords):
        special |= set(tokenizer.special_names)
        special |= set(ids) - set(tokenizer.backend.get_vocab().values())
    ordinary = [token for token in ids if token not in special]
    before = [] if at_start else [next((each for each in ordinary if _is_plain(tokenizer.decode([each]))), ordinary[0])]
    skipped = len(tokenizer.decode(before))

    def spelt(token: int) -> bytes:
        text = tokenizer.decode([*before, token])[skipped:]
        return _raw(tokenizer, token, text) if "\ufffd" in text else text.encode()

    found = [None if token in special else spelt(token) for token in ids]
    return [None if own is None or WHOLE in own else own for own in found]


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isalnum()


def _raw(tokenizer: Tokenizer, token: int, text: str) -> bytes:
    """The bytes of a token whose `text` has the replacement character."""
    if isinstance(tokenizer, Bytes):
        return bytes([token])
    if isinstance(tokenizer, Subwords):
        name = str(tokenizer.backend.id_to_token(token))
        if match := ONE_BYTE.fullmatch(name):
            return bytes.fromhex(match[1])
        if set(name) <= BYTE_OF.keys():
            return bytes(map(BYTE_OF.__getitem__, name))
    return text.encode()
