"""`prompt_file`: prompts or partial records, each with its label and its conditions."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ..config.data import Reading, RecordReading
from ..config.inference import SampleConfig
from ..data.columns import Rows, rows_in
from ..data.corpora import Located
from ..data.documents import Piece, content_of, documents, holds_conversations
from ..data.files import SEQUENCE_FORMATS, open_text, suffix_of
from ..data.labels import label_of
from ..data.tables import READERS, MissingColumn, cell_of
from ..errors import UserError
from ..parts.model import Model
from ..structures import Structure
from ..structures.table import Table
from .conditions import encoded
from .prompts import Prompt

log = logging.getLogger(__name__)


def read_prompt_file(config: SampleConfig, model: Model) -> list[Prompt]:
    """A file may have any of the model's conditions as columns, and it may have nothing else."""
    path, structure = Path(config.prompt_file or "").expanduser(), model.blueprint.structure
    if not path.is_file():
        raise UserError(f"There is no prompt_file at {path}: it must be a plain file.")
    names = list(model.config.data.conditions)
    # A partial record may have nothing but empty cells.
    reading = Reading(encoding=config.encoding, unquoted=config.unquoted, keep_blank=bool(structure))
    rows = []
    if names and (suffix_of(path) != ".txt" or isinstance(structure, Table)):
        with suppress(MissingColumn):
            rows = list(_rows(path, reading, model))
    found = [_cells(row, names, where) for where, row in rows]
    if both := sorted({name for cells in found for name in cells} & set(config.conditions)):
        raise UserError(f"prompt_file has the column {both[0]}. Leave out conditions.{both[0]}.")

    label = [config.label_column or "label"] if model.layout.labels and config.label is None else []
    if any(found) and all(len(_cells(row, names + label, where)) == len(row) for where, row in rows):
        labels = [label_of(next(iter(_cells(row, label, where).values()), config.label)) for where, row in rows]
        prompts = [Prompt(label=own) for own in labels]
    elif structure:
        prompts = _partial_records(path, config, structure, reading, names)
    else:
        prompts = _text_prompts(path, config, bool(model.layout.labels))
    if not prompts:
        raise UserError(f"{path} holds no {'records' if structure else 'prompts'}.")
    if not any(found):
        if rows and not config.conditions:
            log.warning(f"{path} has no column for {' or '.join(names)}, so the samples have no conditions.")
        return prompts
    places = [f"{where} (record {number + 1})" for number, (where, _) in enumerate(rows)]
    if len(prompts) != len(rows):
        raise UserError(f"{path} has {len(prompts):,} prompts, and conditions for {len(rows):,}.")
    return [replace(each, conditions=own) for each, own in zip(prompts, encoded(model, found, places), strict=True)]


def _rows(path: Path, reading: Reading, model: Model) -> Rows:
    """A structure's own files may keep the columns in a place of their own, as graphs do."""
    names, structure = list(model.config.data.conditions), model.blueprint.structure
    has_columns = any(_cells(row, names, where) for where, row in islice(rows_in(path, reading), 1))
    return structure.condition_rows(path, reading) if structure and not has_columns else rows_in(path, reading)


def _cells(row: dict[str, object], names: list[str], where: str) -> dict[str, object]:
    """The row's cells in those of these columns that it has."""
    cells = {}
    for name in names:
        with suppress(MissingColumn):
            cells[name] = cell_of(row, name, "", where)
    return cells


def _partial_records(
    path: Path, config: SampleConfig, structure: Structure, reading: Reading, conditions: list[str]
) -> list[Prompt]:
    """Read a file in any format of the structure. Where a record has a given part, that part is the prompt."""
    if config.given or (config.label_column and config.label is not None):
        raise UserError("prompt_file says what is given, and its label_column the labels. Leave out given or label.")
    reading = replace(reading, text_column=config.prompt_column, label_column=config.label_column)
    examples = structure.read(path, RecordReading(**vars(reading), condition_columns=tuple(conditions)))
    return [
        Prompt(label=label_of(label) or config.label, given=record if given is None else given, where=where)
        for record, where, label, given in examples
    ]


def _text_prompts(path: Path, config: SampleConfig, has_labels: bool) -> list[Prompt]:
    """A table's prompts or conversations, with their labels if the model needs them; or another file's documents.

    The file is read as training data would be, but that each line of plain text is a prompt.
    """
    if config.label_column and (config.label is not None or not has_labels):
        raise UserError("label_column has no effect beside label=, or for a model that has no labels.")
    reading = Reading(text_column=config.prompt_column, encoding=config.encoding, unquoted=config.unquoted)
    corpus = Located(path.name, "files", str(path), (path,), replace(reading, split_by="line"))
    try:
        if corpus.formats[0] in READERS:
            return _from_table(corpus, config, has_labels and config.label is None)
        if config.prompt_column or config.label_column:
            raise UserError(f"{path} has no columns. Use JSON Lines, CSV or Parquet.")
        _check_no_gap_among_sequences(corpus)
        return [_prompt(document.pieces, config.label) for document in documents(corpus)]
    except UserError as error:  # here the keys have no prefix
        raise UserError(re.sub(r"\bdata\.(?=encoding|unquoted)", "", str(error))) from None


def _check_no_gap_among_sequences(corpus: Located) -> None:
    if corpus.formats[0] in SEQUENCE_FORMATS.values():
        with open_text(corpus.files[0], corpus.reading.encoding) as file:
            if any("<mask:" in line for line in file):
                raise UserError(
                    f"{corpus.path} has gaps, which its format cannot hold. Use a .txt file, a prompt per line."
                )


def _prompt(pieces: Iterable[Piece], label: str | None) -> Prompt:
    whole = list(pieces)
    if all(isinstance(piece, str) for piece in whole):
        return Prompt("".join(map(str, whole)), label)
    return Prompt(label=label, ids=tuple(np.concatenate(whole).tolist()))


def _from_table(corpus: Located, config: SampleConfig, with_labels: bool) -> list[Prompt]:
    """A column of prompts comes before one of conversations, and a conversation's last reply is left out."""
    columns = {"prompt_column": config.prompt_column or "prompt"}
    if with_labels:
        columns["label_column, or label="] = config.label_column or "label"
    prompts, unlabelled = [], []
    try:
        for where, cells in READERS[corpus.formats[0]](corpus.files[0], columns, corpus.reading):
            prompts.append(_prompt([content_of(cells[0], where)], label_of(cells[1]) if with_labels else config.label))
            if with_labels and prompts[-1].label is None:
                unlabelled.append(where)
    except UserError:
        if prompts or with_labels or not _holds_conversations(corpus):
            raise
        conversations = filter(None, (document.conversation for document in documents(corpus)))
        return [Prompt.of(each if each.awaits_reply else each.before(-1), config.label) for each in conversations]
    if unlabelled:
        log.warning(f"{unlabelled[0]}: the label is missing. {len(unlabelled):,} prompt(s) are sampled with none.")
    return prompts


def _holds_conversations(corpus: Located) -> bool:
    with suppress(MissingColumn):
        return holds_conversations(corpus)
    return False
