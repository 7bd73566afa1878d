"""`jumpflow train`."""

from ..config.arguments import Request
from ..config.train import TrainConfig

KEYS = TrainConfig


def run(request: Request) -> None:
    from ..training.job import train

    train(request)
