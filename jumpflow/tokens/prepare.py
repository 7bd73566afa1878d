"""Getting a run's tokenizer and token stores, from the cache or by making them."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..config.data import DataConfig
from ..data.corpora import Located, are_as_stored, training_corpora, validation_corpora
from ..data.documents import PIECE, holds_conversations
from ..data.holdout import TRAIN, VALID, split_documents
from ..data.overlap import kept_apart
from ..data.tables import READERS
from ..errors import UserError
from ..system.cache import VERSION, cache_root, cached, digest
from ..system.console import progress
from .leaks import say_what_recurs, without_validation_data, without_validation_lines
from .pretrained import cached_tokenizer, hub_tokenizer, load_tokenizer
from .prompt_format import USUAL_CONTEXT, PromptFormat
from .store import Store, StoreWriter
from .tokenizers import ATOM, Atoms, Bytes, Characters, Identity, Tokenizer, train_bpe
from .writing import BATCH, Pipeline

log = logging.getLogger(__name__)
BPE_SIZE = 1024
BPE_SAMPLE = 32_000_000  # characters of training text that a BPE is fitted to
BPE_WORD = 256  # its trainer slows down badly on longer runs without a space, so they are cut


@dataclass(frozen=True)
class Corpora:
    """A run's data, found but not yet read."""

    train: list[Located]
    valid: list[Located]

    @classmethod
    def find(cls, data: DataConfig) -> "Corpora":
        train, valid = training_corpora(data), validation_corpora(data)
        has_columns = any(corpus.kind != "files" or set(corpus.formats) & set(READERS) for corpus in (*train, *valid))
        if data.text_column and not has_columns and not data.has_records:
            log.warning("data.text_column has no effect, as no file has columns. A table is known by its suffix.")
        return cls(*kept_apart(train, valid))

    def fingerprints(self) -> dict[str, list[str]]:
        return {"train": [c.fingerprint for c in self.train], "valid": [c.fingerprint for c in self.valid]}

    def changed_since(self, fingerprints: dict[str, list[str]]) -> list[str]:
        """Which of `train` and `valid` are not the data that a checkpoint has these fingerprints of."""
        roles = {"train": self.train, "valid": self.valid}
        return [role for role, corpora in roles.items() if not are_as_stored(corpora, fingerprints[role])]


@dataclass(frozen=True)
class Prepared:
    tokenizer: Tokenizer
    train: list[Store]
    valid: dict[str, Store]
    fingerprints: dict[str, list[str]]


def prepare(
    data: DataConfig,
    corpora: Corpora,
    tokenizer: Tokenizer | None = None,
    needs_replies: bool = True,
    context: int = USUAL_CONTEXT,
) -> Prepared:
    """`tokenizer` is that of a checkpoint, if the run starts from one. An objective may write the replies itself."""
    if data.num_workers:
        os.environ["RAYON_NUM_THREADS"] = str(data.num_workers)
    explicit, cache = [corpus for corpus in corpora.valid if corpus.holdout is None], cache_root(data.cache_dir)
    corpora = replace(corpora, train=[without_validation_lines(corpus, explicit, cache) for corpus in corpora.train])
    prompt_format = PromptFormat(tokenizer or _tokenizer(data, corpora), data.prompt_format or "plain", context=context)
    train = [stores(corpus, prompt_format, data, needs_replies)[TRAIN] for corpus in corpora.train]
    valid = named_stores(corpora.valid or corpora.train, prompt_format, data, needs_replies)
    train = _kept_apart(train, valid, corpora, data)
    fingerprints = corpora.fingerprints() | {"tokens": [store.summary["sha256"] for store in train]}
    return Prepared(prompt_format.tokenizer, train, valid, fingerprints)


def _kept_apart(train: list[Store], valid: dict[str, Store], corpora: Corpora, data: DataConfig) -> list[Store]:
    """The training stores, without the documents of `data.valid`. A part that is held out removes nothing."""
    explicit = {name: corpus for name, corpus in zip(valid, corpora.valid, strict=False) if corpus.holdout is None}
    if to_avoid := [valid[name] for name in explicit]:
        train = [
            without_validation_data(store, corpus.name, to_avoid, is_packed=data.rows != "document")
            for store, corpus in zip(train, corpora.train, strict=True)
        ]
    say_what_recurs(train, {name: store for name, store in valid.items() if name not in explicit})
    return train


def named_stores(
    corpora: Sequence[Located], prompt_format: PromptFormat, data: DataConfig, needs_replies: bool
) -> dict[str, Store]:
    """Validation sets by name: each corpus, or the part that is held out of it."""
    found = (stores(corpus, prompt_format, data, needs_replies, to_train=False)[-1] for corpus in corpora)
    return dict(zip(distinct_names(corpora), found, strict=True))


def distinct_names(corpora: Sequence[Located]) -> list[str]:
    names = [corpus.name for corpus in corpora]
    return [name if names.count(name) == 1 else f"{name}-{i + 1}" for i, name in enumerate(names)]


def stores(
    corpus: Located, prompt_format: PromptFormat, data: DataConfig, needs_replies: bool, to_train: bool = True
) -> list[Store]:
    """The corpus's store, followed by that of its held-out part, if it has one.

    Unless it is `to_train`, or both are cached already, only the held-out part is tokenized and returned.
    """
    tokenizer = prompt_format.tokenizer
    if corpus.kind == "files" and "bin" in corpus.formats and tokenizer.vocab_size > 2**16 + 1:
        raise UserError(
            f"A .bin file is uint16, which cannot hold {tokenizer.vocab_size:,} ids. Save {corpus.path} as .npy."
        )
    options: list[Any] = [data.min_length, data.max_length, corpus.holdout and _divisible(data)]
    options += sorted(corpus.lines_left_out)
    if corpus.reading.prompt_column or holds_conversations(corpus):
        options += [*prompt_format.settings, needs_replies]
    folder = cache_root(data.cache_dir) / "tokens" / digest(VERSION, corpus.fingerprint, tokenizer.spec, options)
    sides, caps = ["all"] if corpus.holdout is None else ["train", "valid"], _caps(corpus)
    held_out_only = corpus.holdout is not None and not to_train and not folder.exists()
    if held_out_only:
        folder, sides, caps = Path(f"{folder}-held-out"), ["valid"], [caps[VALID]]

    def fill(folder: Path) -> None:
        with ExitStack() as stack, progress(f"Tokenizing {corpus.name}", None, "tokens") as bar:
            writers = [
                stack.enter_context(closing(StoreWriter(folder / side, tokenizer, data.min_length, data.max_length)))
                for side in sides
            ]
            stream = split_documents(corpus, _divisible(data))
            if held_out_only:
                stream = ((0, document) for side, document in stream if side == VALID)
            Pipeline(prompt_format, writers, caps, needs_replies, bar.advance).run(stream)
            corpus.check_unchanged()
            for writer in writers:
                if writer.summary["longest"] <= (tokenizer.eos is not None):
                    raise UserError(_why_empty(corpus, writers))
                writer.finish()

    cached(folder, fill)
    opened = [Store.open(folder / side) for side in sides]
    if to_train or len(opened) == 1:  # the other side has been spoken of already
        _say_what_is_left_out(corpus, opened)
    if opened[-1].summary["lossy"]:
        log.warning(f"The tokenizer loses some of the text of {corpus.name}, so there are no bits per byte for it.")
    return opened


def _say_what_is_left_out(corpus: Located, opened: Sequence[Store]) -> None:
    count = sum(len(store.documents) + store.summary["filtered"] for store in opened)
    if count == corpus.reading.max_documents or len(opened[0].tokens) >= (corpus.reading.max_tokens or math.inf):
        log.info(f"{corpus.name}: data.max_documents or data.max_tokens ends the reading, after {count:,} documents.")
    if filtered := sum(store.summary["filtered"] for store in opened):
        tokens = sum(store.summary["filtered_tokens"] for store in opened)
        share = tokens / (tokens + sum(len(store.tokens) for store in opened))
        log.info(
            f"{corpus.name}: data.min_length and data.max_length leave out {filtered:,} documents, "
            f"with {share:.1%} of the tokens."
        )
    if count := sum(store.summary["shortened"] for store in opened):
        log.info(f"{corpus.name}: the context is full before {count:,} replies, which lose their oldest exchanges.")
    if count := sum(store.summary["switched_off"] for store in opened):
        log.info(f"{corpus.name}: {count:,} turn(s) of the assistant are history, switched off or marked as wrong.")


def _divisible(data: DataConfig) -> float:
    """From how many characters or ids on the end of a document may be held out. A short example stays whole."""
    if data.rows != "document" or (data.crop == "random" and not data.conditions):
        return 0
    return math.inf if data.crop == "start" or data.paired or data.conditions else PIECE


def _caps(corpus: Located) -> list[float]:
    """How many tokens to store on each side. A held-out share keeps its proportion to the slice."""
    cap, holdout = corpus.reading.max_tokens or math.inf, corpus.holdout
    return [cap] if holdout is None else [cap, cap * holdout / (1 - holdout) if holdout < 1 else math.inf]


def _why_empty(corpus: Located, writers: Sequence[StoreWriter]) -> str:
    if corpus.lines_left_out:
        return f"All of {corpus.name} is in data.valid too. Leave out data.valid, to have a part held out."
    if any(writer.summary["filtered"] for writer in writers):
        return f"data.min_length and data.max_length leave too few documents of {corpus.path}."
    if any(writer.summary["switched_off"] and not writer.size for writer in writers):
        return f"Too few replies of {corpus.path} are left: the others are history, switched off or marked as wrong."
    if any(writer.summary["longest"] > 1 for writer in writers):
        return f"{corpus.path} is too small to hold validation data out of. Set data.valid."
    return f"{corpus.path} is empty: it holds no text."


def _tokenizer(data: DataConfig, corpora: Corpora) -> Tokenizer:
    name = data.tokenizer
    if name == "bytes":
        return Bytes()
    if name == "ids":
        size = data.vocab_size or 0
        return Identity(size, size if data.eos_id is None and data.rows != "packed" else data.eos_id)
    if fit := {"char": _fit_characters, "smiles": _fit_atoms, "bpe": _fit_bpe}.get(name):
        if any(map(holds_conversations, corpora.train)):
            raise UserError("Conversations need a chat template. Set init_from or data.tokenizer to a model with one.")
        key = (name, corpora.fingerprints(), data.vocab_size, _divisible(data))
        return cached_tokenizer(data.cache_dir, key, lambda: fit(data, corpora))
    if Path(name).expanduser().exists():
        return load_tokenizer(name, data.allow_unknown)
    return hub_tokenizer(name, data.allow_unknown, data.cache_dir)


def _fit_characters(data: DataConfig, corpora: Corpora) -> Tokenizer:
    alphabet: set[str] = set()
    for text in _texts([*corpora.train, *corpora.valid], data, math.inf, held_out=True):
        alphabet.update(text)
    return Characters("".join(sorted(alphabet)))


def _fit_atoms(data: DataConfig, corpora: Corpora) -> Tokenizer:
    texts = _texts([*corpora.train, *corpora.valid], data, math.inf, held_out=True)
    return Atoms(sorted({atom for text in texts for atom in ATOM.findall(text)}))


def _fit_bpe(data: DataConfig, corpora: Corpora) -> Tokenizer:
    log.info("Fitting a BPE to the training data.")
    texts = list(_texts(corpora.train, data, BPE_SAMPLE / len(corpora.train), held_out=False))
    return train_bpe((run for text in texts for run in _runs(text)), data.vocab_size or BPE_SIZE)


def _runs(text: str) -> list[str]:
    return [text] if " " in text else [text[start : start + BPE_WORD] for start in range(0, len(text), BPE_WORD)]


def _texts(corpora: Sequence[Located], data: DataConfig, limit: float, held_out: bool) -> Iterator[str]:
    """Text to fit a tokenizer to: up to `limit` characters of each corpus, and little more than its cap will keep."""
    for corpus in corpora:
        wanted = [min(limit, cap + 2 * BATCH) for cap in _caps(corpus)][: 2 if held_out else 1]
        for side, document in split_documents(corpus, _divisible(data)):
            if max(wanted) <= 0:
                break
            for piece in chain([] if document.prompt is None else [document.prompt], document.pieces):
                if not isinstance(piece, str):
                    raise UserError(
                        f"{document.where} holds token ids, not text. Set data.tokenizer=ids and data.vocab_size, "
                        "or name the tokenizer that made them."
                    )
                if side >= len(wanted) or wanted[side] <= 0:
                    break
                wanted[side] -= len(piece)
                yield piece.encode(errors="ignore").decode()  # a lone surrogate is reported when it is tokenized
        corpus.check_unchanged()
