"""Scientists' files: the records of FASTA and A3M, and the molecules of a .smi file."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path

from ..errors import UserError

log = logging.getLogger(__name__)
NO_RESIDUE = re.compile(r"[^A-Za-z*.\-\s\d]", re.ASCII)
LAYOUT = re.compile(r"[\s\d]+")  # GenBank numbers its lines
INSERTION = re.compile(r"[a-z.]+")
ANNOTATION = re.compile(r">(ss|sa)_(pred|conf|dssp)\b")  # records of HH-suite that hold no sequence
FIELD = re.compile(r"""[^\s,;"']+""")
SMILES = re.compile(r"(?=.*[A-Za-z*])(?:\[[^\]\s]*\]|Br|Cl|[BCNOPSFIbcnops]|[^A-Za-z\s])++")
RING_BOND = re.compile(r"\[[^\]]*\]|(%\d\d|\d)")
FIRST_LINES = 100  # of a .smi file, which show where its molecules stand
Record = tuple[str, Iterable[str]]  # where it is, and its text in chunks


def read_fasta(chunks: Iterable[str], path: Path, has_insertions: bool) -> Iterator[Record]:
    """Each record's residues, in capitals, and without a final `*`. `chunks` are lines, or parts of long ones.

    In A3M, small letters and dots are insertions. They are left out, so that the records are aligned.
    """
    for number, parts in groupby(_residues(chunks, path), key=itemgetter(0)):
        matches = (INSERTION.sub("", residues) if has_insertions else residues.upper() for _, residues in parts)
        yield f"{path}, line {number}", _without_stop(matches)


def _residues(chunks: Iterable[str], path: Path) -> Iterator[tuple[int, str]]:
    """Each run of residues, with the line of its record's header."""
    number, header, start, is_annotation = 1, 0, "", False
    for chunk in chunks:
        start = start or chunk.lstrip(" \t\ufeff")[:1]  # files that were joined keep their byte order marks
        if start == ">":
            header, is_annotation = number, bool(ANNOTATION.match(chunk))
        elif start not in (";", "#") and not is_annotation and (residues := LAYOUT.sub("", chunk)):
            if not header:
                raise UserError(f"{path}, line {number}: a FASTA record starts with a line `>name`, and this has none.")
            if odd := NO_RESIDUE.search(residues):
                advice = "A header must start a line." if odd[0] == ">" else "Is this a FASTA file?"
                raise UserError(f"{path}, line {number}: {odd[0]!r} is no residue. {advice}")
            yield header, residues
        if chunk.endswith("\n"):
            number, start = number + 1, ""


def _without_stop(parts: Iterator[str]) -> Iterator[str]:
    last = next(parts)
    for part in parts:
        yield last
        last = part
    yield last.removesuffix("*")


def read_smi(lines: Iterable[str], path: Path) -> Iterator[Record]:
    """The molecules of a .smi file, from the one field that holds them. `#` starts a comment line.

    A header may come again, where files were joined.
    """
    numbered = ((f"{path}, line {number}", _fields(line)) for number, line in enumerate(lines, 1))
    rows = ((where, fields) for where, fields in numbered if any(fields) and not fields[0].startswith("#"))
    if not (first := list(islice(rows, FIRST_LINES))):
        return
    column = _column_of_molecules([fields for _, fields in first])
    header = first[0][1] if _is_header(*first[0], column) else None
    for where, fields in chain(first, rows):
        if fields != header:
            yield where, [molecule_in(_at(fields, column), where)]


def molecule_in(cell: str, where: str) -> str:
    """The cell without outer blanks. Only the alphabet of SMILES is checked, and no chemistry."""
    if (molecule := cell.strip()) and SMILES.fullmatch(molecule):
        return molecule
    raise UserError(f"{where}: {cell[:40]!r} is no SMILES. Correct or delete it, or check which column is read.")


def _fields(line: str) -> list[str]:
    """Between tabs, a name may have blanks, and so may a SMILES with extensions. The first word stands for each."""
    line = line.lstrip("\ufeff").strip(" \n")
    return [_at(FIELD.findall(cell), 0) for cell in line.split("\t")] if "\t" in line else FIELD.findall(line)


def _at(fields: list[str], column: int) -> str:
    return fields[column] if column < len(fields) else ""


def _column_of_molecules(rows: list[list[str]]) -> int:
    """The first of those with the most SMILES. An id such as NSC12 is in their alphabet, but leaves rings open."""

    def likeness(field: str) -> int:
        rings = Counter(filter(None, RING_BOND.findall(field)))
        return bool(SMILES.fullmatch(field)) * (1 + all(count % 2 == 0 for count in rings.values()))

    return max(range(max(map(len, rows))), key=lambda column: sum(likeness(_at(row, column)) for row in rows))


def _is_header(where: str, fields: list[str], column: int) -> bool:
    if SMILES.fullmatch(_at(fields, column)):
        return False
    if not any("smiles" in field.lower() for field in fields):
        log.warning(f"{where} is taken as a header, since {_at(fields, column)[:40]!r} is no SMILES.")
    return True
