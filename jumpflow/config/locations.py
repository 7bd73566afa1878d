"""What the names of data in a config point at: presets, and local paths."""

import glob
import os
import sysconfig
from dataclasses import replace
from typing import Any

import yaml

from .data import Corpus, DataConfig
from .fields import CONFIGS


def preset_names() -> list[str]:
    return ["stdlib", *sorted(file.stem for file in (CONFIGS / "corpus").glob("*.yaml"))]


def find_preset(name: str) -> Corpus | None:
    if name == "stdlib":
        return Corpus(path=os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py"))
    if name not in preset_names():
        return None
    return Corpus(**yaml.safe_load((CONFIGS / f"corpus/{name}.yaml").read_text())["corpora"][name])


def anchored(data: DataConfig) -> DataConfig:
    """`data` with its local paths made absolute, so that a stored config means the same from any folder."""

    def anchor(name: str) -> str:
        path = os.path.expanduser(name)
        if name in data.corpora or find_preset(name) or os.path.isabs(path):
            return name
        if os.path.exists(path):
            return os.path.abspath(path)
        return os.path.join(glob.escape(os.getcwd()), path) if glob.glob(path, recursive=True) else name

    def each(names: Any) -> Any:
        return [anchor(name) for name in names] if isinstance(names, list) else names and anchor(names)

    corpora = {name: replace(corpus, path=each(corpus.path)) for name, corpus in data.corpora.items()}
    cache_dir = data.cache_dir and os.path.abspath(os.path.expanduser(data.cache_dir))
    return replace(data, train=each(data.train), valid=each(data.valid), corpora=corpora, cache_dir=cache_dir)


def anchored_encoder(source: str) -> str:
    """A value of `data.conditions`, made absolute if it is a text encoder's folder."""
    return os.path.abspath(os.path.expanduser(source)) if "/" in source and ":" not in source else source
