"""`jumpflow sample`."""

from pathlib import Path

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import SampleConfig
from ..errors import UserError
from ..system.atomic import check_writable

KEYS = SampleConfig


def run(request: Request) -> None:
    config = build(SampleConfig, request.stated)
    location = config.path()
    inputs = [Path(name).expanduser().resolve() for name in (config.prompt_file, location) if name]
    for name in filter(None, (config.output, config.replay)):
        if Path(name).expanduser().resolve() in inputs:
            raise UserError(f"{name} is an input, and would be overwritten. Choose another name for the output.")
        check_writable(Path(name).expanduser())

    from ..sampling.job import sample

    sample(config)
