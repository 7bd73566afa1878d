"""`jumpflow train`."""

import os
import sys

from ..config.arguments import Request
from ..config.train import TrainConfig
from ..system.console import print_path

KEYS = TrainConfig


def run(request: Request) -> None:
    from ..training.job import train

    folder, signalled = train(request)
    if os.environ.get("RANK", "0") == "0":
        print_path(folder)
    if signalled:
        sys.exit(128 + signalled)
