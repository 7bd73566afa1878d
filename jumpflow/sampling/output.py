"""A file of samples: JSON Lines, or by its name FASTA or SMILES."""

import json
import logging
import re
import textwrap
from pathlib import Path
from typing import IO

from ..data.files import DECOMPRESSORS, SEQUENCE_FORMATS
from ..errors import UserError
from ..system.atomic import is_stream
from .generate import Sample

log = logging.getLogger(__name__)
FASTA_WIDTH = 60
READS_BACK = {"fasta": re.compile(r"[A-Za-z*.-]+"), "smi": re.compile(r"(?!#)[\w()\[\]=#$:/\\@+*%.>~-]+", re.ASCII)}
COMMENT = {"fasta": ";", "smi": "#"}


class SampleFile:
    """It is opened by the first sample, so that a job that fails at once spares an earlier file."""

    def __init__(self, name: str, responses_only: bool) -> None:
        self.path, self.responses_only = Path(name).expanduser(), responses_only
        self.format = SEQUENCE_FORMATS.get(self.path.suffix.lower())
        if self.path.suffix.lower() in DECOMPRESSORS and Path(self.path.stem).suffix.lower() in SEQUENCE_FORMATS:
            raise UserError(f"Samples are not compressed. Set output={self.path.with_suffix('')}.")
        self.file: IO[str] | None = None
        self.comments = 0

    def write(self, number: int, sample: Sample) -> None:
        mode = "a" if is_stream(self.path) else "w"
        self.file = self.file or self.path.open(mode, buffering=1)
        if not self.format:
            self.file.write(json.dumps(sample.record()) + "\n")
            return
        documents = (sample.response if self.responses_only else sample.text).strip("\n").split("\n")
        label = "" if sample.label is None else f" label={json.dumps(sample.label)}"
        for place, document in enumerate(documents, 1):  # a packed row has several
            name = f"sample_{number}.{place}" if len(documents) > 1 else f"sample_{number}"
            self.file.write(self._record(self.format, name + label, document))

    def _record(self, form: str, name: str, text: str) -> str:
        """A text that would be read back as another is kept in a comment."""
        if not READS_BACK[form].fullmatch(text):
            self.comments += 1
            return f"{COMMENT[form]} {name} {json.dumps(text)}\n"
        if form == "smi":
            return f"{text}\t{name}\n"
        return f">{name}\n{textwrap.fill(text, FASTA_WIDTH, break_on_hyphens=False)}\n"

    def close(self) -> None:
        if self.file:
            self.file.close()
        if self.comments:
            log.warning(f"{self.comments:,} sample(s) are empty, or no sequence, and are in {self.path} as comments.")
