"""`prompt_file`: prompts or partial records, each with its label and its conditions."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..config.data import Reading, RecordReading
from ..config.inference import SampleConfig
from ..data.columns import Rows, rows_in
from ..data.files import suffix_of
from ..data.labels import label_of
from ..data.tables import MissingColumn, cell_of
from ..errors import UserError
from ..parts.model import Model
from ..structures.table import Table
from .conditions import encoded
from .prompts import Prompt, read_prompts
from .records import read_partial_records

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
        columns: dict[str, Any] = {"text_column": config.prompt_column, "label_column": config.label_column}
        own = RecordReading(**vars(reading) | columns, condition_columns=tuple(names))
        prompts = read_partial_records(path, config, structure, own)
    else:
        prompts = read_prompts(path, config, bool(model.layout.labels))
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
    """Those of these columns that the row has."""
    cells = {}
    for name in names:
        with suppress(MissingColumn):
            cells[name] = cell_of(row, name, "", where)
    return cells
