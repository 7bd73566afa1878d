"""A tokenized corpus on disk.

tokens.bin      the documents end to end, each as its prompt, its text, and the token that ends it
documents.bin   a `DOCUMENT` record for each
pairs.jsonl     a line for each: its prompt and its response before they were tokenized, if it has a prompt
store.json      sizes, label names, and a hash of the tokens
counts.npy      how often each id occurs
"""

import hashlib
import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..data.conversations import Conversation
from .tokenizers import Ids, Tokenizer

# Where a document ends, how many of its tokens are the prompt's, its label (or −1), its text's size in UTF-8, a
# hash of its prompt and text, which is 0 if it has neither, and the number of its row or record in the corpus (or −1).
DOCUMENT = np.dtype([(name, "<i8") for name in ("end", "given", "label", "bytes", "hash", "record")])


class Pairs:
    """Each document's prompt and response as the data has them, or None for one that is missing or came as ids."""

    def __init__(self, path: Path) -> None:
        self.lines = np.memmap(path, np.uint8, "r")

    @cached_property
    def _starts(self) -> np.ndarray:
        chunks = range(0, len(self.lines), 1 << 24)
        ends = [start + np.flatnonzero(self.lines[start : start + chunks.step] == ord("\n")) for start in chunks]
        return np.concatenate([[-1], *ends]) + 1

    def line(self, index: int) -> bytes:
        return self.lines[self._starts[index] : self._starts[index + 1]].tobytes()

    def __getitem__(self, index: int) -> tuple[str | Conversation | None, str | None]:
        line = self.line(index).strip()
        prompt, response = json.loads(line) if line else (None, None)
        return Conversation(*prompt) if isinstance(prompt, list) else prompt, response


@dataclass(frozen=True)
class Store:
    tokens: np.ndarray
    documents: np.ndarray
    labels: list[str]
    counts: np.ndarray
    summary: dict[str, Any]
    """`bytes` of text (0 for data that came as ids), the `longest` document, how many were `filtered`, `sha256`,
    and whether the tokenizer was `lossy` on it. It says whether any document is `prompted` or in the `chat` template,
    and counts the prompts that are `unanswered` and the replies that were `switched_off`."""
    pairs: Pairs | None = None
    folder: Path | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Each condition's values, by the number of the record."""
    path: str = ""
    """That of the corpus, for messages about its conditions."""

    @classmethod
    def open(cls, folder: Path) -> "Store":
        summary = json.loads((folder / "store.json").read_text())
        tokens = np.asarray(np.memmap(folder / "tokens.bin", summary.pop("dtype"), "r"))
        documents = np.asarray(np.memmap(folder / "documents.bin", DOCUMENT, "r"))
        counts, pairs = np.load(folder / "counts.npy"), Pairs(folder / "pairs.jsonl")
        return cls(tokens, documents, summary.pop("labels"), counts, summary, pairs, folder)

    @classmethod
    def in_memory(
        cls,
        texts: Sequence[Ids],
        prompts: Sequence[Ids] | None = None,
        labels: Sequence[str | None] | None = None,
        sizes: Sequence[int] | None = None,
        chat: bool = False,
    ) -> "Store":
        """Documents that are tokenized already, with any EOS in place. `sizes` are the texts' sizes in bytes."""
        prompts, labels = prompts or [[]] * len(texts), labels or [None] * len(texts)
        names = sorted({label for label in labels if label is not None})
        whole = [np.array([*prompt, *text], np.int64) for prompt, text in zip(prompts, texts, strict=True)]
        documents = np.zeros(len(texts), DOCUMENT)
        documents["end"], documents["given"] = np.cumsum([*map(len, whole)]), [*map(len, prompts)]
        documents["label"] = [-1 if label is None else names.index(label) for label in labels]
        documents["bytes"], documents["record"] = sizes or 0, range(len(texts))
        summary = {"bytes": sum(sizes or ()), "longest": max(map(len, whole)), "prompted": any(map(len, prompts))}
        return cls(np.concatenate(whole), documents, names, np.empty(0), summary | {"chat": chat})

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each document, with its prompt and its end."""
        return np.diff(self.documents["end"], prepend=0)

    def text_bytes(self, documents: np.ndarray | slice = slice(None)) -> np.ndarray:
        """What each document's bits are divided by. It is 0 where the tokens do not say all of the text."""
        sizes = self.documents["bytes"][documents]
        return np.zeros_like(sizes) if self.summary.get("lossy") else sizes

    def first(self, tokenizer: Tokenizer, documents: int | None, tokens: int | None) -> "Store":
        """The store's start, of at most so many documents and tokens. The last text is cut there, but no prompt."""
        records = self.documents[:documents]
        records = records[: np.searchsorted(records["end"], tokens or np.inf) + 1].copy()
        text_start = self.document_start(len(records) - 1) + int(records["given"][-1])
        end = min(int(records["end"][-1]), max(tokens or len(self.tokens), text_start + 1))
        ids = self.tokens[:end]
        if end < records["end"][-1]:
            if records["bytes"][-1]:
                records["bytes"][-1] = len(tokenizer.decode(ids[text_start:].tolist()).encode())
            ids = ids if tokenizer.eos is None else np.append(ids, ids.dtype.type(tokenizer.eos))
            records["end"][-1] = len(ids)
        changed = {"bytes": int(records["bytes"].sum()), "sha256": hashlib.sha256(ids.tobytes()).hexdigest()}
        return replace(self, tokens=ids, documents=records, summary=self.summary | changed)

    def document_start(self, index: int) -> int:
        return int(self.documents[index - 1]["end"]) if index else 0

    def document(self, index: int) -> tuple[np.ndarray, np.ndarray, str | None]:
        """The prompt, the text and the label of one document."""
        end, given, label, *_ = self.documents[index].item()
        tokens = self.tokens[self.document_start(index) : end]
        return tokens[:given], tokens[given:], None if label < 0 else self.labels[label]

    def conditions(self, index: int) -> dict[str, Any]:
        """The values of one document's conditions."""
        values = {name: column[int(self.documents[index]["record"])] for name, column in self.columns.items()}
        return {name: value for name, value in values.items() if value is not None}


class StoreWriter:
    """Appends documents part by part, in constant memory, and takes back those that the length limits leave out."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, shortest: int | None, longest: int | None) -> None:
        folder.mkdir()
        self.folder, self.vocab_size = folder, tokenizer.vocab_size
        self.code = "H" if tokenizer.vocab_size <= 2**16 else "I"
        self.width = array(self.code).itemsize
        self.lengths = range(shortest or 0, (longest or 2**62) + 1)
        self.tokens, self.index = (folder / "tokens.bin").open("wb"), (folder / "documents.bin").open("wb")
        self.pairs, self.pair = (folder / "pairs.jsonl").open("w", encoding="ascii"), ""
        self.labels: dict[str, int] = {}
        self.hash = hashlib.blake2b(digest_size=8)
        self.size = self.start = self.given = self.text_bytes = 0
        self.summary: dict[str, Any] = dict.fromkeys(("bytes", "longest", "unanswered", "switched_off"), 0)
        self.summary |= dict.fromkeys(("filtered", "filtered_tokens", "shortened"), 0)
        self.summary |= dict.fromkeys(("prompted", "chat", "lossy"), False)

    def add_prompt(self, ids: Ids, prompt: str | Conversation | None, response: str | None) -> None:
        """Start a document with its prompt's ids, and keep the pair's text."""
        self.add(ids, 0)
        self.given, self.summary["prompted"] = len(ids), True
        plain = [prompt.messages, prompt.variables] if isinstance(prompt, Conversation) else prompt
        self.pair = json.dumps([plain, response], default=str)

    def add(self, ids: Ids, text_bytes: int) -> None:
        data = ids.astype(self.code).data if isinstance(ids, np.ndarray) else array(self.code, ids)
        self.tokens.write(data)
        self.hash.update(data)
        self.size += len(ids)
        self.text_bytes += text_bytes

    def end_document(self, label: str | None, end: int | None, record: int = -1) -> None:
        """`end` is the token that follows the text. A text that was cut off has none."""
        if self.size - self.start in self.lengths:
            hashed = int.from_bytes(self.hash.digest(), signed=True) if self.size > self.start else 0
            self.add([] if end is None else [end], 0)
            number = -1 if label is None else self.labels.setdefault(label, len(self.labels))
            self.index.write(array("q", (self.size, self.given, number, self.text_bytes, hashed, record)))
            self.pairs.write(f"{self.pair}\n")
            self.summary["bytes"] += self.text_bytes
            self.summary["longest"] = max(self.summary["longest"], self.size - self.start)
        else:
            self.summary["filtered_tokens"] += self.size - self.start
            self.size = self.tokens.seek(self.start * self.width) // self.width
            self.summary["filtered"] += 1
        self.start, self.given, self.text_bytes, self.pair = self.size, 0, 0, ""
        self.hash = hashlib.blake2b(digest_size=8)

    def close(self) -> None:
        for file in (self.tokens, self.index, self.pairs):
            file.close()

    def finish(self) -> None:
        self.tokens.truncate()
        self.close()
        _describe(self.folder, np.dtype(self.code), self.vocab_size, list(self.labels), self.summary)


def write_without(store: Store, spans: np.ndarray, folder: Path) -> None:
    """Copy a store without some spans of its tokens, [n, 2], which are in order and do not overlap.

    A span takes a whole document, or a part of a text without a prompt. Such a text keeps its bytes per token.
    """
    assert store.pairs is not None
    folder.mkdir()
    with (folder / "tokens.bin").open("wb") as file:
        for start, end in np.concatenate([[0], spans.ravel(), [len(store.tokens)]]).reshape(-1, 2).tolist():
            file.write(store.tokens[start:end].data)
    documents, sizes = store.documents.copy(), spans[:, 1] - spans[:, 0]
    begun = spans[:, 0].searchsorted(documents["end"])  # the spans that start before each document ends
    beyond_its_end = (np.append(0, spans[:, 1])[begun] - documents["end"]).clip(0)
    documents["end"] -= np.append(0, sizes.cumsum())[begun] - beyond_its_end
    lengths = np.diff(documents["end"], prepend=0)
    documents["bytes"] = documents["bytes"] * (lengths / store.lengths.clip(1))
    documents[lengths > 0].tofile(folder / "documents.bin")
    with (folder / "pairs.jsonl").open("wb") as file:
        file.writelines(map(store.pairs.line, np.flatnonzero(lengths).tolist()))
    changed = {"bytes": int(documents["bytes"].sum()), "longest": int(lengths.max())}
    _describe(folder, store.tokens.dtype, len(store.counts), store.labels, store.summary | changed)


def _describe(folder: Path, dtype: np.dtype, vocab_size: int, labels: list[str], summary: dict[str, Any]) -> None:
    counts, digest = np.zeros(vocab_size, np.int64), hashlib.sha256()
    with (folder / "tokens.bin").open("rb") as file:
        while block := file.read(1 << 21):
            digest.update(block)
            counts += np.bincount(np.frombuffer(block, dtype), minlength=vocab_size)
    np.save(folder / "counts.npy", counts)
    described = {"dtype": dtype.str, "labels": labels, "sha256": digest.hexdigest()}
    (folder / "store.json").write_text(json.dumps(summary | described))
