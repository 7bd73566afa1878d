"""`jumpflow sample`."""

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import SampleConfig

KEYS = SampleConfig


def run(request: Request) -> None:
    config = build(SampleConfig, request.stated)
    config.path()

    from ..sampling.job import sample

    sample(config)
