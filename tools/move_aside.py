"""Rename a work directory that `train.py` would reject to resume with these keys, so that a new run can take its place.

python tools/move_aside.py data.train=my.txt work_dir=runs/quickstart
"""

import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from jumpflow.config.arguments import Request, for_each_job
from jumpflow.config.train import TrainConfig
from jumpflow.errors import UserError
from jumpflow.training.plan import make_plan
from jumpflow.training.settings import ResumeRejected
from jumpflow.training.workdir import WorkDir


def move_aside(request: Request) -> None:
    folder = WorkDir(Path(request.stated["work_dir"]).expanduser())
    try:
        make_plan(request.stated, folder)
    except ResumeRejected:
        if not folder.is_held():
            names = (Path(f"{folder.path}.old{number}") for number in count(1))
            moved = folder.path.rename(next(name for name in names if not name.exists()))
            print(f"{folder.path} had other settings or other data. It is now {moved}.")


if __name__ == "__main__":
    with suppress(UserError):  # whatever else is wrong, train.py says it
        for_each_job(TrainConfig, sys.argv[1:], move_aside)
