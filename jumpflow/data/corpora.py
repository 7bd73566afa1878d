"""What a name in `data.train` or `data.valid` stands for, and a fingerprint of its contents."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ..config.data import Corpus, DataConfig, Reading, RecordReading
from ..config.fields import listed
from ..config.locations import find_preset, preset_names
from ..errors import UserError
from ..system.cache import digest, file_hash
from ..system.logs import quiet
from .files import FORMATS, format_of, suffix_of
from .listing import list_files

DEFAULT_HOLDOUT = 0.1
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Located:
    """A corpus that was found, with every reading key settled."""

    name: str
    kind: Literal["files", "saved", "hub"]
    path: str
    files: tuple[Path, ...]
    reading: Reading
    holdout: float | None = None
    """Set if validation data is to be held out of it."""
    molecules: bool = False
    """Its documents are SMILES, as the tokenizer says."""
    seen: dict[Path, tuple[Any, str]] = field(default_factory=dict, compare=False, repr=False)
    """Each file's stamp and hash, from when it was first read. A copy of the corpus shares them."""
    prompt_key: str = "prompt"
    """What the user calls the column of prompts, as in data.source_column."""
    of_records: bool = False
    """A structure reads its files, each by its suffix."""
    lines_left_out: frozenset[str] = frozenset()
    """Lines of validation data, without their outer blanks, which this training text is read without."""

    @property
    def is_running_text(self) -> bool:
        """Whether it is plain text files, each of which is one document."""
        return self.kind == "files" and set(self.formats) == {"text"} and self.reading.split_by != "line"

    @cached_property
    def formats(self) -> list[str]:
        return [suffix_of(file) if self.of_records else format_of(file, self.reading) for file in self.files]

    @property
    def hashes(self) -> list[str]:
        for file in self.files:
            if file not in self.seen:
                self.seen[file] = (_stamp(file), file_hash(file))
        return [self.seen[file][1] for file in self.files]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' contents and of how they are read, but not of their place. It needs no network."""
        return self._fingerprint(rules=2)

    @property
    def contents(self) -> str:
        """A hash of the corpus's rows alone, whichever columns are read, and however the rows are split."""
        keys = {name: getattr(self.reading, name) for name in ("encoding", "unquoted", "config", "revision", "split")}
        return digest(list(zip(self.formats, self.hashes, strict=True)) or self.path, keys, self.of_records)

    def has_fingerprint(self, stored: str) -> bool:
        """Whether a checkpoint of any format took its fingerprint from the same files, read with the same keys."""
        return stored in (self.fingerprint, self._fingerprint())

    def _fingerprint(self, **since_format_2: int) -> str:
        contents = list(zip(self.formats, self.hashes, strict=True))
        stated = {name: value for name, value in asdict(self.reading).items() if value is not None}
        return digest(contents or self.path, stated | since_format_2, self.holdout)

    def check_unchanged(self) -> None:
        """What was read must not be cached under the hash of something else."""
        for file, (stamp, _) in self.seen.items():
            if _stamp(file) != stamp:
                raise UserError(f"{file} changed while it was being read. Start again once it is written.")


def are_as_stored(corpora: Sequence[Located], fingerprints: Sequence[str]) -> bool:
    return len(corpora) == len(fingerprints) and all(map(Located.has_fingerprint, corpora, fingerprints))


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def data_files(data: DataConfig) -> list[Path]:
    """The files of a run's data that are still there."""
    paths = [*listed(data.train), *listed(data.valid), *(corpus.path for corpus in data.corpora.values())]
    files: list[Path] = []
    for path in filter(None, paths):
        with suppress(UserError, OSError), quiet():
            files += list_files(os.path.expanduser(path))[0]
    return files


def training_corpora(data: DataConfig) -> list[Located]:
    return [locate(name, data, "train" if data.valid else "both") for name in listed(data.train)]


def validation_corpora(data: DataConfig) -> list[Located]:
    """`data.valid`. The caps in `data` slice the training data only: a validation set stays whole."""
    uncapped = replace(data, max_documents=None, max_tokens=None)
    return [locate(name, uncapped, "valid") for name in listed(data.valid)]


def locate(
    name: str, data: DataConfig, role: Literal["train", "valid", "both"], stated: Reading | None = None
) -> Located:
    """Find a corpus. Its keys come from `stated`, its entry in `data.corpora`, `data` and its preset, in that order."""
    preset, own, trained_on = find_preset(name), data.corpora.get(name) or Corpus(), name in listed(data.train)
    if preset:
        if os.path.exists(name) and not own.path:
            raise UserError(f"{name} is both a preset and a local path. Write ./{name}, or start from another folder.")
        # `corpus=NAME` copies the preset into `data.corpora`, where it must not outrank the user's keys.
        own = replace(own, **{key: None for key, value in asdict(own).items() if value == getattr(preset, key)})
    levels = [stated, own, data if trained_on or not preset else None, preset]

    def setting(key: str) -> Any:
        return next((value for level in levels if (value := getattr(level, key, None)) is not None), None)

    reading = Reading(**{each.name: setting(each.name) for each in fields(Reading)})
    reading = replace(reading, prompt_column=reading.prompt_column or data.source_column)
    path = os.path.expanduser(setting("path") or name)
    kind, files = _find(path, reading, data.has_records)
    split = (stated and stated.split) or (None if trained_on and role == "valid" else own.split)
    # A corpus with a holdout of its own is always split that way. A preset's is meant for the whole set.
    sliced = role != "valid" and (reading.max_documents or reading.max_tokens)
    holdout = own.holdout or (preset.holdout if preset and not sliced else None)
    if role == "both":
        holdout = own.holdout or data.holdout or holdout or DEFAULT_HOLDOUT
    elif role == "valid" and split:
        holdout = None
    if kind == "files":
        both_uses = trained_on and name in listed(data.valid) and not holdout
        if split or (role != "valid" and data.split) or (preset and both_uses):
            raise UserError(f"{path} is plain files, which have no splits. Name the files of each use by their paths.")
        reading = replace(reading, config=None, revision=None, split=None)
    elif role == "valid" and not holdout:
        reading = replace(reading, split=split or reading.valid_split or "validation")
    reading = replace(reading, valid_split=None)
    if data.has_records and data.conditions:
        reading = RecordReading(**vars(reading), condition_columns=tuple(data.conditions))
    if holdout and holdout >= 1 and reading.max_tokens:
        raise UserError(f"The last {holdout:,.0f} documents of {name} lie beyond max_tokens. Hold out a share instead.")
    named = preset or name in data.corpora or kind == "hub"
    return Located(
        name if named else _short(path),
        kind,
        path,
        files,
        reading,
        holdout,
        molecules=data.tokenizer == "smiles",
        prompt_key="source" if data.source_column else "prompt",
        of_records=data.has_records,
    )


def _short(path: str) -> str:
    return Path(path).name.split(".")[0].strip("*?") or Path(path).parent.name


def _find(path: str, reading: Reading, of_records: bool) -> tuple[Literal["files", "saved", "hub"], tuple[Path, ...]]:
    files, matches = list_files(path)
    if any((Path(path) / marker).is_file() for marker in ("dataset_dict.json", "dataset_info.json")):
        return "saved", tuple(sorted(file for file in files if not file.name.startswith("cache-")))
    if files:
        formats = {format_of(file, reading) == "text": file for file in sorted(files) if not of_records}
        if len(formats) > 1 and Path(path).is_dir():
            raise UserError(
                f"{path} holds both plain text ({formats[True].name}) and structured data ({formats[False].name}). "
                f"Choose with a glob, such as '{Path(path, '*' + formats[False].suffix)}'."
            )
        return "files", tuple(sorted(files))
    if matches:
        raise UserError(f"There are no files in {path}.")
    if HUB_ID.fullmatch(path) and Path(path).suffix.lower() not in (".txt", ".gz", *FORMATS):
        return "hub", ()
    presets = ", ".join(preset_names())
    raise UserError(f"No file or folder matches {path}.\nData is a path, a glob, a hub id (owner/name) or: {presets}.")
