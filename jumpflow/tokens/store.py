"""A tokenized corpus on disk.

tokens.bin      the documents end to end, each as [prompt, EOS,] text, EOS
documents.bin   a `DOCUMENT` record for each
store.json      sizes, label names, and a hash of the tokens
counts.npy      how often each id occurs
"""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .tokenizers import Ids, Tokenizer

# Where a document ends, how many of its tokens are the prompt's, its label (or −1), and its text's size in UTF-8.
DOCUMENT = np.dtype([("end", "<i8"), ("given", "<i8"), ("label", "<i8"), ("bytes", "<i8")])


@dataclass(frozen=True)
class Store:
    tokens: np.ndarray
    documents: np.ndarray
    labels: list[str]
    counts: np.ndarray
    summary: dict[str, Any]
    """`bytes` of text (0 for data that came as ids), the `longest` document, how many were `filtered`, `sha256`,
    and whether the tokenizer was `lossy` on it. Chat data also counts its `conversations`, by their length."""

    @classmethod
    def open(cls, folder: Path) -> "Store":
        summary = json.loads((folder / "store.json").read_text())
        tokens = np.asarray(np.memmap(folder / "tokens.bin", summary.pop("dtype"), "r"))
        documents = np.asarray(np.memmap(folder / "documents.bin", DOCUMENT, "r"))
        return cls(tokens, documents, summary.pop("labels"), np.load(folder / "counts.npy"), summary)

    @classmethod
    def in_memory(
        cls,
        texts: Sequence[Ids],
        prompts: Sequence[Ids] | None = None,
        labels: Sequence[str | None] | None = None,
        sizes: Sequence[int] | None = None,
    ) -> "Store":
        """Documents that are tokenized already, with any EOS in place. `sizes` are the texts' sizes in bytes."""
        prompts, labels = prompts or [[]] * len(texts), labels or [None] * len(texts)
        names = sorted({label for label in labels if label is not None})
        whole = [np.array([*prompt, *text], np.int64) for prompt, text in zip(prompts, texts, strict=True)]
        documents = np.zeros(len(texts), DOCUMENT)
        documents["end"], documents["given"] = np.cumsum([*map(len, whole)]), [*map(len, prompts)]
        documents["label"] = [-1 if label is None else names.index(label) for label in labels]
        documents["bytes"] = sizes or 0
        summary = {"bytes": sum(sizes or ()), "longest": max(map(len, whole)), "prompted": any(map(len, prompts))}
        return cls(np.concatenate(whole), documents, names, np.empty(0), summary)

    def text_bytes(self, documents: np.ndarray | slice = slice(None)) -> np.ndarray:
        """What each document's bits are divided by. It is 0 where the tokens do not say all of the text."""
        sizes = self.documents["bytes"][documents]
        return np.zeros_like(sizes) if self.summary.get("lossy") else sizes

    def first(self, tokenizer: Tokenizer, documents: int | None, tokens: int | None) -> "Store":
        """Its start: at most so many documents, and so many tokens. The last text is cut there, but no prompt."""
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
        end, given, label, _ = self.documents[index].item()
        tokens = self.tokens[self.document_start(index) : end]
        return tokens[:given], tokens[given:], None if label < 0 else self.labels[label]


class StoreWriter:
    """Appends documents part by part, in constant memory, and takes back those that the length limits leave out."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, shortest: int | None, longest: int | None) -> None:
        folder.mkdir()
        self.folder, self.vocab_size = folder, tokenizer.vocab_size
        self.code = "H" if tokenizer.vocab_size <= 2**16 else "I"
        self.eos = b"" if tokenizer.eos is None else array(self.code, [tokenizer.eos]).tobytes()
        self.width = array(self.code).itemsize
        self.lengths = range(shortest or 0, (longest or 2**62) + 1)
        self.tokens, self.index = (folder / "tokens.bin").open("wb"), (folder / "documents.bin").open("wb")
        self.labels: dict[str, int] = {}
        self.size = self.start = self.given = self.text_bytes = 0
        self.summary: dict[str, Any] = {"bytes": 0, "longest": 0, "filtered": 0, "prompted": False, "lossy": False}

    def add(self, ids: Ids, text_bytes: int) -> None:
        self.tokens.write(ids.astype(self.code).data if isinstance(ids, np.ndarray) else array(self.code, ids))
        self.size += len(ids)
        self.text_bytes += text_bytes

    def end_prompt(self, separated: bool = True) -> None:
        """A chat template has its own way to say where the prompt ends."""
        if separated:
            self.size += self.tokens.write(self.eos) // self.width
        self.given, self.text_bytes = self.size - self.start, 0
        self.summary["prompted"] = True

    def end_document(self, label: str | None, has_ended: bool = True) -> None:
        """A text that was cut off gets no EOS."""
        if self.size - self.start in self.lengths:
            if has_ended:
                self.size += self.tokens.write(self.eos) // self.width
            number = -1 if label is None else self.labels.setdefault(label, len(self.labels))
            self.index.write(array("q", (self.size, self.given, number, self.text_bytes)))
            self.summary["bytes"] += self.text_bytes
            self.summary["longest"] = max(self.summary["longest"], self.size - self.start)
        else:
            self.size = self.tokens.seek(self.start * self.width) // self.width
            self.summary["filtered"] += 1
        self.start, self.given, self.text_bytes = self.size, 0, 0

    def close(self) -> None:
        self.tokens.close()
        self.index.close()

    def finish(self) -> None:
        self.tokens.truncate()
        self.close()
        counts, digest = np.zeros(self.vocab_size, np.int64), hashlib.sha256()
        with (self.folder / "tokens.bin").open("rb") as file:
            while block := file.read(1 << 21):
                digest.update(block)
                counts += np.bincount(np.frombuffer(block, self.code), minlength=self.vocab_size)
        np.save(self.folder / "counts.npy", counts)
        described = {"dtype": np.dtype(self.code).str, "labels": list(self.labels), "sha256": digest.hexdigest()}
        (self.folder / "store.json").write_text(json.dumps(self.summary | described))
