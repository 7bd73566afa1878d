"""`jumpflow report`."""

from dataclasses import dataclass
from pathlib import Path

from ..config.arguments import Request
from ..config.fields import build, key, listed
from ..errors import UserError
from ..system.atomic import write_text
from ..system.console import print_path


@dataclass
class ReportConfig:
    runs: str | list[str] | None = key(None, "The work directories to show. They can also be given bare.")
    output: str = key("report.html", "The page to write.")


KEYS, OPERAND = ReportConfig, "runs"


def run(request: Request) -> None:
    config = build(ReportConfig, request.stated)
    if not config.runs:
        raise UserError("Say which runs to show: jumpflow report RUN...")

    from ..checkpoints.outputs import check_outputs, named_files
    from ..checkpoints.records import read_config
    from ..reports.page import page

    folders, output = [Path(run).expanduser() for run in listed(config.runs)], Path(config.output).expanduser()
    inputs = [file for folder in folders for file in named_files(read_config(folder) or {})]
    check_outputs({"output": config.output}, inputs)
    write_text(output, page(folders))
    print_path(output)
