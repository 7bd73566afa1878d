"""`jumpflow report`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.arguments import Request
from ..config.fields import build, key, listed
from ..config.train import TrainConfig
from ..errors import UserError, extra
from ..system.atomic import is_stream, write_bytes
from ..system.console import print_path

if TYPE_CHECKING:
    from ..reports.study import Study

log = logging.getLogger(__name__)
TABLES, PICTURES = (".html", ".htm", ".csv", ".md", ".tex"), (".pdf", ".svg", ".png")


@dataclass
class ReportConfig:
    runs: str | list[str] | None = key(None, "Work directories, or folders of sweeps. They can also be given bare.")
    output: str | list[str] = key(
        "report.html", "A page (.html), a table (.csv, .md, .tex) or the curves (.pdf, .svg, .png); or a [list]."
    )
    names: list[str] | None = key(None, "A [list] of names for the legend and the table: one for each row, or run.")


KEYS, OPERAND = ReportConfig, "runs"


def run(request: Request) -> None:
    config = build(ReportConfig, request.stated)
    if not config.runs:
        raise UserError("Say which runs to show: jumpflow report RUN...")
    if config.names is not None and not (config.names and all(map(str.strip, config.names))):
        raise UserError("names needs a name for each row of the table, as in names=[mask,uniform].")
    outputs = [Path(name).expanduser() for name in listed(config.output)]
    for output in outputs:
        if output.suffix.lower() not in (*TABLES, *PICTURES) and not is_stream(output):
            raise UserError(f"output={output} must end in one of {', '.join((*TABLES, *PICTURES))}.")

    from ..checkpoints.outputs import check_outputs
    from ..data.corpora import data_files
    from ..reports.study import Study

    study = Study([Path(folder).expanduser() for folder in listed(config.runs)], config.names or ())
    inputs = [file for each in study.runs for file in data_files(build(TrainConfig, each.config).data)]
    for output in outputs:
        check_outputs({"output": str(output)}, inputs)
    for warning in study.warnings():
        log.warning(warning)
    for output, contents in {output: _contents(study, output.suffix.lower()) for output in outputs}.items():
        write_bytes(output, contents)
        print_path(output)


def _contents(study: "Study", suffix: str) -> bytes:
    from ..reports import paper

    if as_table := {".csv": paper.as_csv, ".md": paper.as_md, ".tex": paper.as_tex}.get(suffix):
        return as_table(study).encode()
    extra("plots", "matplotlib")
    from ..reports.curves import curves
    from ..reports.page import page

    return curves(study, suffix) if suffix in PICTURES else page(study).encode()
