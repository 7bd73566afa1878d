"""The checkpoint format. A checkpoint holds only tensors and plain values."""

import hashlib
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ..conditions.condition import Condition
from ..config.fields import build, listed
from ..config.showing import from_tree
from ..config.train import TrainConfig
from ..errors import UserError, brief
from ..parts.blueprint import Blueprint
from ..parts.code import Code
from ..parts.model import Model
from ..parts.selection import FOR_INFERENCE, is_code_key
from ..parts.weights import State
from ..system.hardware import pick_device, pick_dtype
from ..tokens.tokenizers import from_spec
from .migrations import MIGRATIONS

FORMAT = 3


class Damaged(UserError):
    """A file that was cut short or corrupted."""


@dataclass(frozen=True)
class Checkpoint:
    blueprint: Blueprint
    step: int = 0
    model: State | None = None
    ema: State | None = None
    data: dict[str, list[str]] | None = None
    """Fingerprints of the `train` and `valid` corpora. Since format 3, also hashes of the `tokens` that the former
    were read as, and of the weights of any `init_from`."""
    training: dict[str, Any] | None = None
    """What a resume needs beyond the weights."""
    frozen: State = field(default_factory=dict)
    """The weights that are not trained. `model` and `ema` leave them out, and a work directory stores them once."""
    buffers: tuple[str, ...] = ()
    """Which entries of `model` and `ema` are no parameters."""
    not_carried: tuple[str, ...] = ()
    """Keys that say how another project's model runs as it stands, and that a fine-tuning does not take over."""
    row_length: int | None = None
    """The most tokens that a pretrained decoder is to see at once, if the user has said."""

    def weights(self, which: str | None) -> tuple[str, State]:
        """The chosen weights with their name. By default, the EMA if there is one."""
        there = {name: state for name, state in (("ema", self.ema), ("raw", self.model)) if state is not None}
        which = which or next(iter(there))
        if which not in there:
            raise UserError(f"This checkpoint has no {which} weights. Use weights={' or weights='.join(there)}.")
        return which, self.frozen | there[which]

    def weights_hash(self, which: str | None) -> str:
        """What ties a result to the weights that gave it."""
        return hash_of(self.weights(which)[1])

    def ready(
        self,
        weights: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        compile: bool = False,
        trust_code: bool = False,
    ) -> Model:
        """The model, for inference."""
        consented = self.blueprint.parts.consented(FOR_INFERENCE, trust_code is True)
        weights, state = self.weights(weights)
        device = pick_device(device)
        chosen = pick_dtype(dtype or (None if device.type == "cuda" else "float32"), device)
        model = Model(replace(self.blueprint, code=consented.code), state, device, chosen, self.step, weights)
        if not dtype and chosen != torch.float32:
            model.keep_unrounded(state)
        model.layout = replace(
            model.layout, opening=self._opening(), context=0 if self.row_length else model.layout.context
        )
        if compile:
            model.compile()
        return model

    def _opening(self) -> list[int]:
        """A causal model is given a BOS, since it predicts no first token unless it was tuned to."""
        blueprint, data = self.blueprint, self.blueprint.config.data
        has_learned_it = self.data and not data.paired and not blueprint.config.model.options.get("frozen_causal")
        if not blueprint.is_causal_lm or blueprint.layout.starts_texts or has_learned_it:
            return []
        return listed(blueprint.tokenizer.bos)

    def contents(self) -> dict[str, Any]:
        blueprint = self.blueprint
        return {
            "jumpflow_format": FORMAT,
            "config": asdict(blueprint.config),
            "tokenizer": blueprint.tokenizer.spec,
            "labels": list(blueprint.labels),
            "conditions": [asdict(each) for each in blueprint.conditions],
            "tensors": dict(blueprint.tensors),
            "encoder": blueprint.pretrained,
            "code": {key: dict(own.files) for key, own in blueprint.code.items()},
            "seed": blueprint.seed,
            "step": self.step,
            "buffers": list(self.buffers),
            "model": self.model,
            "ema": self.ema,
            "frozen": f"frozen_{hash_of(self.frozen)}.pth" if self.frozen else None,
            "data": self.data,
            "training": self.training,
        }

    @classmethod
    def from_contents(cls, contents: dict[str, Any], code: Mapping[str, Code], frozen: State) -> "Checkpoint":
        """Make a checkpoint from contents of the current format, and from what they keep in other files."""
        blueprint = Blueprint(
            config=build(TrainConfig, contents["config"]),
            tokenizer=from_spec(contents["tokenizer"]),
            labels=tuple(contents["labels"]),
            tensors=contents["tensors"],
            pretrained=contents["encoder"],
            code=code,
            first_seed=contents["seed"],
            conditions=tuple(Condition(**each) for each in contents.get("conditions", ())),
        )
        return cls(
            blueprint,
            step=contents["step"],
            model=contents["model"],
            ema=contents["ema"],
            data=contents["data"],
            training=contents["training"],
            frozen=frozen,
            buffers=tuple(contents["buffers"]),
        )


def migrated(contents: dict[str, Any]) -> dict[str, Any]:
    """The contents of any released format, as those of the current one."""
    version = contents["jumpflow_format"]
    if version > FORMAT:
        raise UserError(
            f"This checkpoint has format {version}, and this jumpflow reads up to {FORMAT}. Upgrade jumpflow."
        )
    for older in range(version, FORMAT):
        contents = MIGRATIONS[older](contents)
    if strange := {key for key in contents["code"] if not is_code_key(key)}:
        raise UserError(f"The stored code is damaged: {strange.pop()} is no key that names a part.")
    return contents


def stored_keys(tree: dict[str, Any]) -> dict[str, Any]:
    """The dotted keys of a work directory's config.yaml, of any released format."""
    config = {name: value for name, value in tree.items() if name != "jumpflow_format"}
    return from_tree(migrated({"jumpflow_format": tree["jumpflow_format"], "config": config, "code": {}})["config"])


def hash_of(state: State) -> str:
    """A hash of the tensors' names, shapes, types and values."""
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def read_file(path: Path, for_resuming: bool = False) -> dict[str, Any]:
    """A `torch.save` file, checked against its checksums, and without running any code from it.

    All of it comes from one opening of the file, so a save that lands meanwhile cannot mix two files. The result is
    in memory of its own, and lacks the optimizers' state, which is half of the file.

    `for_resuming`, it has that state. It and the weights then stay mapped, so the ranks of a node share their memory.
    """
    damaged = Damaged(f"{path} is cut short or damaged. Use an earlier checkpoint, or copy it again.")
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise Damaged(f"{path} is not a checkpoint. Give a run's folder, or a .pth file from its checkpoints/.")
        try:
            _verify(file)
            file.seek(0)
            contents = torch.load(f"/dev/fd/{file.fileno()}", map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise UserError(f"{path} holds more than tensors and plain values. Loading it could run code.") from None
        except Exception:  # a flipped bit in the archive's own headers can raise any kind
            raise damaged from None
        if not isinstance(contents, dict) or "model" not in contents:
            raise UserError(f"{path} is a PyTorch file, but not a checkpoint of jumpflow or of Meta's text example.")
        if not for_resuming:
            contents.pop("optimizer", None)
            if isinstance(contents.get("training"), dict):
                contents["training"]["optimizers"] = {}
        stay_mapped = ("model", "ema", "training") if for_resuming else ()
        contents = {name: item if name in stay_mapped else _unmapped(item) for name, item in contents.items()}
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise Damaged(f"{path} was being written while it was read. Try again.")
    return contents


def _verify(file: BinaryIO) -> None:
    """torch can be told to write no checksums, and then leaves them all at zero."""
    with zipfile.ZipFile(file) as archive:
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile


def _unmapped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unmapped(item) for name, item in value.items()}
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextmanager
def well_formed(what: object) -> Iterator[None]:
    """Turn a missing or mistyped entry of a stored description into a message that names its file."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise Damaged(f"{what} is damaged ({type(error).__name__}: {brief(error)}). Copy it again.") from None
