"""The keys that say what to read, and how it becomes sequences of tokens."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import UserError
from .fields import UNLIMITED, Binds, key, listed, settle
from .parts import STRUCTURES, is_users

MOST_BINS = 1000
CONDITION_KINDS = ("vector", "aligned", "sequence")
CONDITION_NAME = re.compile(r"\w[\w -]*")  # it becomes the name of a key, of a module and of a folder
ONLY_FOR_TEXT = (
    *("prompt_column", "split_by", "clean", "keep_blank", "max_tokens", "conversations", "tokenizer", "vocab_size"),
    *("eos_id", "allow_unknown", "score_frame", "crop", "min_length", "max_length", "source_column", "prompt_format"),
)


@dataclass(frozen=True)
class Reading:
    """How a corpus is read. None leaves a choice to the level below: a named corpus, then `data`, then the default."""

    text_column: str | None = key(None, "The column of text, responses or token ids (default: text).")
    prompt_column: str | None = key(None, "A column of prompts. They are given: only the text is noised and scored.")
    label_column: str | None = key(None, "A column of class labels.")
    split_by: Literal["file", "line"] | None = key(None, "What a document is in a text file (default: file).")
    encoding: str | None = key(None, "The encoding of files (default: UTF-8).")
    unquoted: bool | None = key(None, "Quotes in a CSV or TSV file are plain text, and enclose no cells.")
    clean: Literal["wikitext", "ptb", "lm1b", "lambada", "papers"] | None = key(
        None, "Undo a benchmark's own tokenization."
    )
    keep_blank: bool | None = key(None, "Keep blank documents, as the WikiText papers do (default: skip them).")
    config: str | None = key(None, "The configuration of a hub data set.")
    revision: str | None = key(None, "The revision of a hub data set.")
    split: str | None = key(None, "The split to read, of a hub data set or saved folder (default: train).")
    valid_split: str | None = key(None, "The split to read for validation (default: validation).")
    max_documents: int | None = key(None, "Read no more documents than this.", at_least=1, at_most=UNLIMITED)
    max_tokens: int | None = key(None, "Stop reading once this many tokens are stored.", at_least=1, at_most=UNLIMITED)
    conversations: bool | None = key(
        None, "Read a table as chat data (default: if it is that, and has no text column)."
    )

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"encoding={self.encoding} is no known encoding. Try utf-16 or cp1252.") from None


@dataclass(frozen=True)
class RecordReading(Reading):
    """What a structure reads its files with, if the model has conditions."""

    condition_columns: tuple[str, ...] = ()
    """They are no part of a record."""


@dataclass(frozen=True)
class Corpus(Reading):
    path: str | None = key(None, "A file, folder, glob or hub id.", binds=Binds.RESULT)
    holdout: float | None = key(None, "As data.holdout.", above=0, at_most=UNLIMITED)


@dataclass(frozen=True)
class DataConfig(Reading):
    """A resume can change the paths to data, as it compares the files' contents instead."""

    train: str | list[str] = key(
        "stdlib", "A preset, file, folder, glob or hub id; or a [list] of them to mix.", binds=Binds.RESULT
    )
    weights: list[float] | None = key(
        None, "Each training corpus's share of the sequences (default: by size).", above=0, at_most=UNLIMITED
    )
    valid: str | list[str] | None = key(
        None, "Validation data, or a [list] (default: hold out part of data.train).", binds=Binds.RESULT
    )
    holdout: float | None = key(
        None, "The share to hold out (default: 0.1), or N for the last N documents.", above=0, at_most=UNLIMITED
    )
    corpora: dict[str, Corpus] = key({}, "Named corpora: data.corpora.NAME.path=..., with reading keys of their own.")
    tokenizer: str = key(
        "bpe",
        "bytes, char, smiles, bpe (trained on the corpus), ids (already tokens), a hub name or a path.",
        binds=Binds.WEIGHTS,
    )
    vocab_size: int | None = key(
        None,
        "The size of the vocabulary, for bpe (default: 1024) and ids.",
        at_least=2,
        at_most=2**24,
        binds=Binds.WEIGHTS,
    )
    eos_id: int | None = key(
        None, "The id that ends a document, for data.tokenizer=ids.", at_least=0, at_most=2**24, binds=Binds.WEIGHTS
    )
    allow_unknown: bool = key(False, "Let a tokenizer replace what it cannot represent by its unknown token.")
    rows: Literal["packed", "wrapped", "document"] | None = key(
        None,
        "Documents joined by EOS; that between BOS and EOS; or one per sequence (the default with conditions, "
        "conversations, proteins, molecules and the rows of a matrix).",
    )
    score_frame: bool = key(False, "Noise and score the BOS and EOS of wrapped sequences too, as MDLM does.")
    crop: Literal["windows", "start", "random"] | None = key(
        None,
        "What is trained on of a document that outgrows model.length: all of it, in windows (the default); or one "
        "window per epoch, at its start or at random.",
    )
    min_length: int | None = key(None, "Leave out documents of fewer tokens.", at_least=1, at_most=UNLIMITED)
    max_length: int | None = key(None, "Leave out documents of more tokens.", at_least=1, at_most=UNLIMITED)
    prefix_rate: float = key(
        0.0, "The share of sequences in which a prefix is given (0.1 for text, without masks).", at_least=0, at_most=1
    )
    span_rate: float = key(
        0.0, "The share with only a few spans not given (without masks 0.1, or 0.3 for records).", at_least=0, at_most=1
    )
    condition_dropout: float = key(0.1, "How often what is given is blanked, for guidance.", at_least=0, below=1)
    cache_dir: str | None = key(
        None, "Where tokens are cached (default: $JUMPFLOW_CACHE or ~/.cache/jumpflow).", binds=Binds.NOTHING
    )
    num_workers: int | None = key(
        None, "Threads that tokenize (default: all cores).", at_least=1, at_most=1024, binds=Binds.NOTHING
    )
    source_column: str | None = key(
        None, "With flow.path=edit, a column of texts that the flow starts from.", binds=Binds.MODEL
    )
    label_bins: int | list[float] | None = key(
        None, "Turn numeric labels into the classes 0, 1, ...: N of equal size, or by a [list] of edges."
    )
    label_edges: list[float] | None = key(None, "The edges that label_bins came to. The run fills them in.")
    prompt_format: Literal["plain", "separator", "chat"] | None = key(
        None,
        "How a prompt and its response are joined: as one text, by an EOS, or in the chat template "
        "(default: chat for conversations, as init_from was trained, plain for a pretrained decoder, and else "
        "separator).",
    )
    structure: str = key(
        "text", "What a record is. Any but text brings defaults of its own.", parts=STRUCTURES, binds=Binds.WEIGHTS
    )
    options: dict[str, Any] = key(
        {}, "How a structure is fitted, as in data.options.categories=[zip].", binds=Binds.WEIGHTS
    )
    conditions: dict[str, str] = key(
        {},
        "Columns to condition on: data.conditions.COLUMN=vector, aligned, sequence, a text encoder as "
        "hf://owner/name or a folder, or FILE.py:NAME.",
        binds=Binds.WEIGHTS,
    )
    codebooks: bool = key(
        False, "The last axis of an array holds codebooks, whose tokens share a position.", binds=Binds.WEIGHTS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_records:
            self._check_records()
        elif self.options:
            raise UserError("data.options has no effect without data.structure.")
        self._check_conditions()
        if self.label_bins is not None:
            self._check_bins(self.label_bins)
        if self.source_column:
            self._check_source()
        if self.prompt_format not in (None, "chat") and not self.paired:  # conversations have no prompt column
            raise UserError("data.prompt_format has no effect without data.prompt_column.")
        if self.paired:
            settle(self, "prompt_format", "separator")
        has_labels = any(part.label_column for part in (self, *self.corpora.values()))
        conditional = self.paired or has_labels or self.conditions
        settle(self, "rows", "document" if conditional else "packed")
        if conditional and self.rows != "document":
            raise UserError("A prompt, a label or a condition belongs to one document. Set data.rows=document.")
        if self.score_frame and self.rows != "wrapped":
            raise UserError("score_frame has no effect unless data.rows=wrapped.")
        if self.crop in ("windows", "random") and self.rows != "document":
            raise UserError("data.crop has no effect unless data.rows=document.")
        if self.weights and len(self.weights) != len(listed(self.train)):
            raise UserError(f"data.weights needs one number for each of the {len(listed(self.train))} in data.train.")
        for holdout in (self.holdout, *(corpus.holdout for corpus in self.corpora.values())):
            if holdout is not None and (holdout <= 0 or (holdout >= 1 and holdout % 1)):
                raise UserError(f"data.holdout is a share below 1 or a whole number of documents, not {holdout}.")
        if self.prefix_rate + self.span_rate > 1:
            raise UserError("data.prefix_rate and data.span_rate are shares of the sequences: their sum is at most 1.")
        self._check_vocabulary()

    @property
    def paired(self) -> bool:
        """Whether documents are prompts with responses. A source is read and stored as a prompt is."""
        return bool(self.source_column) or any(part.prompt_column for part in (self, *self.corpora.values()))

    @property
    def has_records(self) -> bool:
        return self.structure != "text"

    def _check_records(self) -> None:
        settle(self, "rows", "document")
        idle = [name for name in ONLY_FOR_TEXT if getattr(self, name) != getattr(DataConfig, name)]
        idle = [name for name in idle if not (name == "crop" and self.codebooks)]  # only clips differ in length
        if idle or self.rows != "document":
            raise UserError(
                f"data.{(*idle, 'rows')[0]} is for text, and has no effect with data.structure={self.structure}."
            )

    def _check_conditions(self) -> None:
        if self.codebooks and self.structure != "array":
            raise UserError(f"data.codebooks is for arrays, and has no effect with data.structure={self.structure}.")
        for name, source in self.conditions.items():
            if not CONDITION_NAME.fullmatch(name) or name == "state":
                raise UserError(
                    f"data.conditions.{name} needs another name: letters, digits, _, - and spaces, but not state."
                )
            if source not in CONDITION_KINDS and not is_users(source) and "/" not in source:
                raise UserError(
                    f"data.conditions.{name} must be {', '.join(CONDITION_KINDS)}, hf://owner/name, ./FOLDER or "
                    f"FILE.py:NAME, not {source!r}."
                )

    def _check_bins(self, bins: int | list[float]) -> None:
        if not (2 <= bins <= MOST_BINS if isinstance(bins, int) else bins == sorted(set(bins))):
            raise UserError(f"data.label_bins must be from 2 to {MOST_BINS:,} classes, or a [list] of rising edges.")
        if not any(part.label_column for part in (self, *self.corpora.values())):
            raise UserError("data.label_bins needs a column of numbers. Set data.label_column.")

    def _check_source(self) -> None:
        if self.prompt_column:
            raise UserError("Give data.source_column or data.prompt_column, not both: the source is the prompt.")
        if self.prompt_format not in (None, "separator"):
            raise UserError("A source is always followed by the separator. Leave out data.prompt_format.")
        if self.prefix_rate or self.span_rate:
            raise UserError("With data.source_column the whole text is edited: leave out prefix_rate and span_rate.")

    def _check_vocabulary(self) -> None:
        if self.tokenizer == "ids" and self.vocab_size is None:
            raise UserError("data.tokenizer=ids needs the size of the vocabulary. Set data.vocab_size.")
        if self.vocab_size is not None and self.tokenizer not in ("bpe", "ids"):
            raise UserError(f"data.vocab_size is for bpe and ids; data.tokenizer={self.tokenizer} has its own size.")
        if self.tokenizer == "bpe" and self.vocab_size is not None and self.vocab_size < 257:
            raise UserError("A BPE needs data.vocab_size of at least 257. For token ids, set data.tokenizer=ids.")
        if self.eos_id is not None and (self.tokenizer != "ids" or self.eos_id >= (self.vocab_size or 0)):
            raise UserError("data.eos_id is for data.tokenizer=ids, and must be below data.vocab_size.")
