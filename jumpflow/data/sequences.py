"""Scientists' files: the records of FASTA, and the molecules of a .smi file."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from ..errors import UserError

log = logging.getLogger(__name__)
NO_RESIDUE = re.compile(r"[^A-Za-z*.\-\s\d]", re.ASCII)
LAYOUT = re.compile(r"[\s\d]+")  # GenBank numbers its lines
FIELD = re.compile(r"""[^\s,;"']+""")
SMILES = re.compile(r"(?:\[[^\]]*\]|Br|Cl|[BCNOPSFIbcnops]|[^A-Za-z])++")
Record = tuple[str, Iterable[str]]  # where it is, and its text in chunks


def read_fasta(chunks: Iterable[str], path: Path) -> Iterator[Record]:
    """Each record's residues, in capitals, and without a final `*`. `chunks` are lines, or parts of long ones."""
    for number, parts in groupby(_residues(chunks, path), key=itemgetter(0)):
        yield f"{path}, line {number}", _without_stop(residues for _, residues in parts)


def _residues(chunks: Iterable[str], path: Path) -> Iterator[tuple[int, str]]:
    """Each run of residues, with the line of its record's header."""
    number, header, start = 1, 0, ""
    for chunk in chunks:
        start = start or chunk.lstrip(" \t\ufeff")[:1]  # files that were joined keep their byte order marks
        if start == ">":
            header = number
        elif start not in (";", "#") and (residues := LAYOUT.sub("", chunk)):
            if not header:
                raise UserError(f"{path}, line {number}: a FASTA record starts with a line `>name`, and this has none.")
            if odd := NO_RESIDUE.search(residues):
                advice = "A header must start a line." if odd[0] == ">" else "Is this a FASTA file?"
                raise UserError(f"{path}, line {number}: {odd[0]!r} is no residue. {advice}")
            yield header, residues.upper()
        if chunk.endswith("\n"):
            number, start = number + 1, ""


def _without_stop(parts: Iterator[str]) -> Iterator[str]:
    last = next(parts)
    for part in parts:
        yield last
        last = part
    yield last.removesuffix("*")


def read_smi(lines: Iterable[str], path: Path) -> Iterator[Record]:
    """The first field of each line. `#` starts a comment line. A header may come again, where files were joined."""
    header: list[str] | None = None
    for number, line in enumerate(lines, 1):
        fields, where = FIELD.findall(line.lstrip("\ufeff")), f"{path}, line {number}"
        if not fields or fields[0].startswith("#"):
            continue
        if header is None:
            header = fields if _is_header(fields, where) else []
        if fields != header:
            yield where, fields[:1]


def _is_header(fields: list[str], where: str) -> bool:
    if "smiles" in fields[0].lower():
        return True
    if SMILES.fullmatch(fields[0]):
        return False
    if any("smiles" in field.lower() for field in fields):
        raise UserError(f"{where}: the SMILES are not the first column. Save the file as a .csv, and name the column.")
    log.warning(f"{where} is taken as a header, since {fields[0][:40]!r} is no SMILES.")
    return True
