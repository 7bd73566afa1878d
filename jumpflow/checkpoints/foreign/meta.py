"""A run of Meta's flow_matching text example."""

from pathlib import Path
from typing import Any

import yaml

from ...config.fields import flatten, leaves
from ...config.train import TrainConfig
from ...errors import UserError
from ..format import Checkpoint
from .gpt2_dit import read_dit

CONFIG = ".hydra/config.yaml"


def read(contents: dict[str, Any], config_file: Path, cache_dir: str | None) -> Checkpoint:
    theirs = flatten(yaml.safe_load(config_file.read_text(encoding="utf-8-sig")))
    if "compute.ngpus" not in theirs:
        raise UserError(f"{config_file.parents[1]} is not a run of jumpflow, nor of Meta's text example.")
    ours = {name for name, _, _ in leaves(TrainConfig)}
    keys = {name: value for name, value in theirs.items() if name in ours and name.startswith(("model.", "flow."))}
    keys |= {name: theirs[name] for name in ("data.train", "data.valid")}
    keys |= {"model.time_conditioning": True, "model.predicts_posterior": True, "model.compile": None}
    return read_dit(keys, contents["model"], int(contents.get("step", 0)), cache_dir)
