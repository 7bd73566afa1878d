"""`jumpflow frontier`."""

from pathlib import Path

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import FrontierConfig
from ..errors import UserError, extra

KEYS, OPERAND = FrontierConfig, "work_dir"


def run(request: Request) -> None:
    config = build(FrontierConfig, request.stated)
    config.path()
    if Path(config.output).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"output={config.output} must end in .png, .svg or .pdf.")
    extra("plots", "matplotlib")

    from ..evaluation.frontier import frontier

    frontier(config)
