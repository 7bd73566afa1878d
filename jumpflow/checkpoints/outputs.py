"""Where a command may write: never over one of its inputs, a file of a run or an export, or another of its outputs."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..config.fields import flatten, listed
from ..config.parts import is_users
from ..errors import UserError
from ..system.atomic import compressed, is_stream

OF_A_RUN = [
    *(".hydra/*", ".lock", "checkpoints/*", "code/*", "wandb/*", "samples/step_*"),
    *("metrics.jsonl", "train.log", "environment.jsonl", f"evals/{'[0-9]' * 8}-*.json"),
]
OF_A_PUBLISHED_MODEL = [
    *("*config.json", "*.safetensors*", "jumpflow.json", "README.md", "code/*"),
    *("tokenizer*", "vocab.*", "merges.txt", "chat_template.*", "special_tokens_map.json", "added_tokens.json"),
]
WEIGHTS = (".pth", ".pt", ".ckpt", ".safetensors")


def check_outputs(outputs: Mapping[str, str | None], inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    """Fail now, before the work whose results are to go there. `outputs` is by key."""
    sources = [Path(name).expanduser() for name in inputs if name]
    taken: dict[Any, str] = {}
    for key, name in outputs.items():
        if not name or is_stream(Path(name).expanduser()):
            continue
        path = Path(os.path.realpath(Path(name).expanduser()))
        if path.is_dir():
            raise UserError(f"{key}={name} is a folder. Give the name of a file.")
        if (other := taken.setdefault(_identity(path), key)) != key:
            raise UserError(f"{other} and {key} are the same file, {name}. Give each a name of its own.")
        if path.exists() and any(_identity(path) == _identity(source) for source in sources):
            raise UserError(f"{name} is an input, and would be overwritten. Choose another {key}.")
        if owner := _owner(path):
            raise UserError(f"{name} belongs to the model in {owner}, and would be overwritten. Choose another {key}.")
        compressed(Path(name), b"")  # it may need an extra
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def named_files(config: Mapping[str, Any]) -> list[str]:
    """Every text in a config that may be the path of an input, or of a part's code."""
    free_text = ("output", "scores", "replay", "prompt", "label", "regex", "ban", "given")
    values = [
        each for key, value in flatten(config).items() if key.split(".")[0] not in free_text for each in listed(value)
    ]
    texts = [value.rpartition(":")[0] if is_users(value) else value for value in values if isinstance(value, str)]
    return [text for text in texts if os.path.isfile(os.path.expanduser(text))]


def _identity(path: Path) -> Any:
    """A key for a file that is the same for two spellings of its path, and for two links to it."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path


def _owner(path: Path) -> Path | None:
    if path.exists() and path.suffix in WEIGHTS:
        return path
    for folder in path.parents:
        within = path.relative_to(folder).as_posix()
        is_run = (folder / ".hydra/config.yaml").exists() or (folder / "checkpoints/checkpoint.pth").exists()
        is_published = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
        patterns = [*(OF_A_RUN if is_run else ()), *(OF_A_PUBLISHED_MODEL if is_published else ())]
        if any(fnmatch(within, pattern) for pattern in patterns):
            return folder
    return None
