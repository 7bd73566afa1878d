"""`jumpflow report`."""

from dataclasses import dataclass
from pathlib import Path

from ..config.arguments import Request
from ..config.fields import build, key, listed
from ..errors import UserError
from ..system.atomic import write_text


@dataclass
class ReportConfig:
    runs: str | list[str] | None = key(None, "The work directories to show. They can also be given bare.")
    output: str = key("report.html", "The page to write.")


KEYS, OPERAND = ReportConfig, "runs"


def run(request: Request) -> None:
    config = build(ReportConfig, request.stated)
    if not config.runs:
        raise UserError("Say which runs to show: jumpflow report RUN...")

    from ..reports.page import page

    write_text(
        output := Path(config.output).expanduser(), page([Path(run).expanduser() for run in listed(config.runs)])
    )
    print(output)
