"""`jumpflow sweep`."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..config.arguments import Request
from ..config.fields import build, key, listed
from ..errors import UserError
from ..sweeps.grid import read_points
from ..system.console import print_table


@dataclass
class SweepConfig:
    file: str | list[str] | None = key(None, "The sweep's YAML file. It can also be given bare.")
    launcher: Literal["local", "slurm"] = key("local", "Run the points here, one after another, or as job arrays.")
    folder: str | None = key(None, "Where the points' work directories go (default: runs/ and the file's name).")
    status: bool = key(False, "Only show the table of points.")


KEYS, OPERAND = SweepConfig, "file"


def run(request: Request) -> None:
    config = build(SweepConfig, request.stated)
    if len(files := listed(config.file)) != 1:
        raise UserError("Give one sweep file: jumpflow sweep FILE.")
    file = Path(files[0]).expanduser()
    points = read_points(file, Path(config.folder or Path("runs", file.stem)).expanduser().absolute())

    from ..sweeps.launch import launch
    from ..sweeps.status import table

    status = 0 if config.status else launch(points, config.launcher)
    print_table(*table(points))
    if status:
        sys.exit(status)
