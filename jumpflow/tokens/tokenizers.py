"""Tokenizers. Each is described whole by `spec`, a dict of plain values that checkpoints carry."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, groupby, pairwise
from json import dumps, loads
from typing import Any

import numpy as np

from ..errors import UserError

EOS = "<|endoftext|>"
UNKNOWN = "<|not in the vocabulary|>"
ATOM = re.compile(r"\[[^\[\]\s]*\]|Br|Cl|%[0-9]{2}|.", re.DOTALL)  # or a bond, a branch or a ring, in SMILES
Ids = Sequence[int] | np.ndarray


class Unrepresentable(UserError):
    def __init__(self, character: str, advice: str) -> None:
        code = f" (U+{ord(character):04X})" if len(character) == 1 else ""
        super().__init__(f"the tokenizer cannot represent {character!r}{code}. {advice}")


class Tokenizer(ABC):
    spec: dict[str, Any]
    vocab_size: int
    eos: int | None
    bos: int | None

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        """Ids for each text, with no special token added, and none read out of the text."""

    def continue_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        """Ids for texts that follow other text. Some tokenizers put a space before every text, and these get none."""
        return self.encode_batch(texts)

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return list(map(int, self.encode_batch([text])[0]))

    def loses(self, text: str, ids: Ids | None = None) -> bool:
        """Whether a text's ids lack its case, spacing or unknown characters. Bits per byte would then be too low."""
        return False

    def decode(self, ids: Iterable[int]) -> str:
        """The end of a document is shown as a line break."""
        runs = groupby((i for i in ids if i != self.bos or i == self.eos), key=lambda i: i == self.eos)
        return "".join("\n" * len(list(run)) if is_eos else self._decode(list(run)) for is_eos, run in runs)


class Bytes(Tokenizer):
    def __init__(self) -> None:
        self.spec = {"kind": "bytes"}
        self.vocab_size, self.eos, self.bos = 257, 256, 256

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Characters(Tokenizer):
    def __init__(self, alphabet: str) -> None:
        self.spec = {"kind": "char", "alphabet": alphabet}
        self.alphabet = alphabet
        self.vocab_size = len(alphabet) + 1
        self.eos = self.bos = len(alphabet)
        self._ids = np.full(0x110000, -1, np.int32)
        self._ids[list(map(ord, alphabet))] = range(len(alphabet))

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        joined = "".join(texts)
        ids = self._ids[np.frombuffer(joined.encode("utf-32-le"), np.uint32)]
        if (ids < 0).any():
            advice = "It knows only its training data's characters; data.tokenizer=bytes and bpe take any text."
            raise Unrepresentable(joined[int(ids.argmin())], advice)
        ends = np.cumsum([0, *map(len, texts)]).tolist()
        return [ids[start:end] for start, end in pairwise(ends)]

    def _decode(self, ids: list[int]) -> str:
        return "".join(self.alphabet[i] for i in ids)


class Atoms(Tokenizer):
    """SMILES, in which an atom is one token, however it is spelt."""

    def __init__(self, atoms: list[str]) -> None:
        self.spec = {"kind": "smiles", "atoms": atoms}
        self.atoms, self.vocab_size = atoms, len(atoms) + 1
        self.eos = self.bos = len(atoms)
        self._ids = {atom: number for number, atom in enumerate(atoms)}

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        try:
            return [[self._ids[atom] for atom in ATOM.findall(text)] for text in texts]
        except KeyError as error:
            raise Unrepresentable(error.args[0][:40], "It knows only the atoms of its training data.") from None

    def _decode(self, ids: list[int]) -> str:
        return "".join(self.atoms[i] for i in ids)


class Subwords(Tokenizer):
    """Anything that the `tokenizers` library can run, from its JSON. `chat` has a template and its tokens' names."""

    def __init__(
        self, json: str, eos: int, bos: int, allow_unknown: bool = False, chat: dict[str, Any] | None = None
    ) -> None:
        import tokenizers

        self.spec = {"kind": "subwords", "json": json, "eos": eos, "bos": bos, "allow_unknown": allow_unknown}
        if chat:
            self.spec["chat"] = chat
        self.backend = backend = tokenizers.Tokenizer.from_str(json)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # "<|endoftext|>" in a user's text is text
        self.vocab_size, self.eos, self.bos = max(backend.get_vocab().values()) + 1, eos, bos
        described = loads(json)
        is_byte_level = (described["pre_tokenizer"] or {}).get("type") == "ByteLevel"
        has_all_bytes = set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) <= backend.get_vocab().keys()
        self._keeps_all = is_byte_level and has_all_bytes and not described["normalizer"]
        self._unknown = None
        if not allow_unknown:
            model = described["model"]
            self._unknown = backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
            if isinstance(backend.model, tokenizers.models.BPE) and self._unknown is None:
                backend.model.unk_token = UNKNOWN  # it then fails where it would drop a character

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        "".join(texts).encode()  # the library's own error for a lone surrogate does not say what is wrong
        ids = self._known(texts)
        if ids is None:
            characters = dict.fromkeys("".join(texts))
            words = (word for text in texts for word in text.split())
            culprit = next((part for part in chain(characters, words) if self._known([part]) is None), texts[0])
            raise Unrepresentable(culprit[:40], "Set data.allow_unknown=true to accept the loss.")
        return ids

    def continue_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        return self.continuing.encode_batch(texts)

    @cached_property
    def continuing(self) -> "Subwords":
        """This tokenizer, but without the space that Llama 2's, for one, puts before a text."""
        described = loads(self.spec["json"])
        normalizer, splitter = described["normalizer"] or {}, described["pre_tokenizer"] or {}
        steps = normalizer.get("normalizers", [normalizer])
        if any(step.get("type") == "Prepend" for step in steps):
            kept = [step for step in steps if step["type"] != "Prepend"]
            described["normalizer"] = {"type": "Sequence", "normalizers": kept}
        elif splitter.get("prepend_scheme") in ("first", "always"):
            splitter["prepend_scheme"] = "never"
        elif splitter.get("add_prefix_space"):
            splitter["add_prefix_space"] = False
        else:
            return self
        return Subwords(dumps(described), self.spec["eos"], self.spec["bos"], self.spec["allow_unknown"])

    @cached_property
    def as_transformers(self) -> Any:
        """A backend that reads a special token's name as that token, as transformers does."""
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self.spec["json"])
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def special_names(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    def loses(self, text: str, ids: Ids | None = None) -> bool:
        """Some tokenizers put a space before every text, and take one off in decoding."""
        if self._keeps_all:
            return False
        return self._decode(self.encode(text) if ids is None else list(ids)).lstrip(" ") != text.lstrip(" ")

    def _known(self, texts: Sequence[str]) -> list[list[int]] | None:
        try:
            ids = [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the library has no narrower type
            if UNKNOWN in str(error) or "Missing [UNK]" in str(error):
                return None
            raise
        return None if self._unknown is not None and any(self._unknown in sequence for sequence in ids) else ids

    def _decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))


class Identity(Tokenizer):
    """The tokenizer for data that is ids already. Its text is the ids, with spaces between.

    With no `eos` among its `size` ids, documents are joined with nothing between, unless `eos` is one more id.
    """

    def __init__(self, size: int, eos: int | None) -> None:
        self.spec = {"kind": "ids", "size": size, "eos": eos}
        self.size, self.vocab_size = size, size + (eos == size)
        self.eos = self.bos = eos

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        for word in (word for text in texts for word in text.split()):
            if not (word.isdecimal() and int(word) < self.size):
                raise UserError(f"{word[:40]!r} is no token id from 0 to {self.size - 1} (data.tokenizer is ids).")
        return [[int(word) for word in text.split()] for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return self._decode([i for i in ids if i < self.size])

    def _decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


class RecordIds(Identity):
    """What stands for the tokenizer in a model of records. It holds the fitted structure's arguments, as JSON."""

    def __init__(self, state: str, size: int) -> None:
        super().__init__(size, None)
        self.spec = {"kind": "records", "state": state, "size": size}


def shared_start(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the longest prefix that two texts, or two lists of ids, have in common."""
    if b[: len(a)] == a:
        return len(a)
    return next((place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))


def from_spec(spec: dict[str, Any]) -> Tokenizer:
    kinds: dict[str, type[Tokenizer]] = {
        "bytes": Bytes,
        "char": Characters,
        "smiles": Atoms,
        "subwords": Subwords,
        "ids": Identity,
        "records": RecordIds,
    }
    return kinds[spec["kind"]](**{name: value for name, value in spec.items() if name != "kind"})


def train_bpe(texts: Iterable[str], vocab_size: int) -> Subwords:
    """A byte-level BPE, which can represent any text. A small corpus may yield fewer than `vocab_size` tokens."""
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Subwords(backend.to_str(), eos=0, bos=0)


def tolerant(tokenizer: Tokenizer, allow_unknown: bool) -> Tokenizer:
    """A checkpoint's tokenizer, allowed its unknown token if that is asked for."""
    if allow_unknown and isinstance(tokenizer, Subwords):
        return from_spec(tokenizer.spec | {"allow_unknown": True})
    return tokenizer
