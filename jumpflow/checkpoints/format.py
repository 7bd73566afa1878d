"""The checkpoint format, and the one place for its migrations. A checkpoint holds only tensors and plain values."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..config.fields import build
from ..config.train import TrainConfig
from ..errors import UserError
from ..parts.blueprint import Blueprint, Model, State
from ..system.hardware import pick_device, pick_dtype
from ..tokens.tokenizers import from_spec

FORMAT = 1
# MIGRATIONS[n] takes the contents of format n to those of format n + 1. A new config key needs one unless its default
# is what older runs did. Each released format keeps a small checkpoint in tests/fixtures/.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}


class Damaged(UserError):
    """A file that was cut short or corrupted."""


@dataclass(frozen=True)
class Checkpoint:
    blueprint: Blueprint
    step: int = 0
    model: State | None = None
    ema: State | None = None
    data: dict[str, list[str]] | None = None
    """Fingerprints of the `train` and `valid` corpora."""
    training: dict[str, Any] | None = None
    """What a resume needs beyond the weights."""

    def weights(self, which: str | None) -> tuple[str, State]:
        """The chosen weights with their name. By default, the EMA if there is one."""
        there = {name: state for name, state in (("ema", self.ema), ("raw", self.model)) if state is not None}
        which = which or next(iter(there))
        if which not in there:
            raise UserError(f"This checkpoint has no {which} weights. Use weights={' or weights='.join(there)}.")
        return which, there[which]

    def ready(
        self,
        weights: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        compile: bool = False,
    ) -> Model:
        """The model, for inference."""
        weights, state = self.weights(weights)
        device = pick_device(device)
        dtype = pick_dtype(dtype or (None if device.type == "cuda" else "float32"), device)
        model = Model(self.blueprint, state, device, dtype, self.step, weights)
        if compile:
            model.compile()
        return model

    def contents(self) -> dict[str, Any]:
        blueprint = self.blueprint
        return {
            "jumpflow_format": FORMAT,
            "config": asdict(blueprint.config),
            "tokenizer": blueprint.tokenizer.spec,
            "labels": list(blueprint.labels),
            "token_counts": blueprint.token_counts,
            "encoder": blueprint.encoder,
            "step": self.step,
            "model": self.model,
            "ema": self.ema,
            "data": self.data,
            "training": self.training,
        }

    @classmethod
    def from_contents(cls, contents: dict[str, Any]) -> "Checkpoint":
        for version in range(check_version(contents), FORMAT):
            contents = MIGRATIONS[version](contents)
        config, tokenizer = build(TrainConfig, contents["config"]), from_spec(contents["tokenizer"])
        blueprint = Blueprint(
            config, tokenizer, tuple(contents["labels"]), contents["token_counts"], contents["encoder"]
        )
        return cls(blueprint, *(contents[name] for name in ("step", "model", "ema", "data", "training")))


def check_version(contents: dict[str, Any]) -> int:
    version: int = contents["jumpflow_format"]
    if version > FORMAT:
        raise UserError(
            f"This checkpoint has format {version}, and this jumpflow reads up to {FORMAT}. Upgrade jumpflow."
        )
    return version


def read_file(path: Path, verify: bool = False) -> dict[str, Any]:
    """A `torch.save` file, mapped into memory, without running any code from it. `verify` checks every checksum."""
    with path.open("rb") as file:
        start = file.read(4)
    damaged = Damaged(f"{path} is cut short or damaged. Use an earlier checkpoint, or copy it again.")
    if not b"PK\x03\x04".startswith(start):
        raise Damaged(f"{path} is not a checkpoint. Give a run's folder, or a .pth file from its checkpoints/.")
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip():
                raise damaged
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than tensors and plain values. Loading it could run code.") from None
    except (zipfile.BadZipFile, RuntimeError, EOFError):
        raise damaged from None
    if not isinstance(contents, dict) or "model" not in contents:
        raise UserError(f"{path} is a PyTorch file, but not a checkpoint of jumpflow or of Meta's text example.")
    return contents
