"""A file of samples: JSON Lines, or by its name FASTA or SMILES."""

import json
import logging
import re
import textwrap
from pathlib import Path
from typing import IO

from ..data.files import DECOMPRESSORS, FORMATS, SEQUENCE_FORMATS, suffix_of
from ..data.scientific import SMILES
from ..errors import UserError
from ..system.atomic import compressed, is_stream, naming
from .samples import Sample

log = logging.getLogger(__name__)
FASTA_WIDTH = 60
BLOCK = 1 << 16  # bytes that are compressed together
READS_BACK = {
    "fasta": re.compile(r"[A-Za-z*.-]+"),
    "a3m": re.compile(r"[A-Z*-]+"),
    "smi": re.compile(rf"(?!#)(?=[\w()\[\]=#$:/\\@+*%.>~-]+$){SMILES.pattern}", re.ASCII),
}


class SampleFile:
    """A file of samples. The first sample opens it, so that a job that fails at once spares an earlier file."""

    def __init__(self, name: str, responses_only: bool) -> None:
        self.path, self.responses_only = Path(name).expanduser(), responses_only
        self.format = SEQUENCE_FORMATS.get(suffix_of(self.path))
        if not self.format and FORMATS.get(suffix_of(self.path), "json") != "json":
            raise UserError(f"output={name} would not be in its format. Text is written as .jsonl, .fasta or .smi.")
        self.file: IO[bytes] | None = None
        self.pending, self.comments = bytearray(), 0

    def write(self, number: int, sample: Sample) -> None:
        if not self.format:
            self._add(json.dumps(sample.record()) + "\n")
            return
        documents = (sample.response if self.responses_only else sample.text).strip("\n").split("\n")
        label = "" if sample.label is None else f" label={json.dumps(sample.label)}"
        for place, document in enumerate(documents, 1):  # a packed sequence has several
            name = f"sample_{number}.{place}" if len(documents) > 1 else f"sample_{number}"
            self._add(self._record(self.format, name + label, document))

    def _add(self, text: str) -> None:
        self.pending += text.encode()
        if len(self.pending) >= BLOCK or self.path.suffix.lower() not in DECOMPRESSORS:
            self._flush()

    def _flush(self) -> None:
        """Compressed blocks that follow each other are read as one file."""
        block, self.pending = compressed(self.path, bytes(self.pending)), bytearray()
        with naming(self.path):
            self.file = self.file or self.path.open("ab" if is_stream(self.path) else "wb")
            self.file.write(block)
            self.file.flush()

    def _record(self, form: str, name: str, text: str) -> str:
        """A text that would be read back as another is kept in a comment."""
        if not READS_BACK[form].fullmatch(text):
            self.comments += 1
            return f"{'#' if form == 'smi' else ';'} {name} {json.dumps(text)}\n"
        if form == "smi":
            return f"{text}\t{name}\n"
        return f">{name}\n{textwrap.fill(text, FASTA_WIDTH, break_on_hyphens=False)}\n"

    def close(self) -> None:
        if self.pending:
            self._flush()
        if self.file:
            with naming(self.path):
                self.file.close()
        if self.comments:
            log.warning(f"{self.comments:,} sample(s) are empty, or no sequence, and are in {self.path} as comments.")
