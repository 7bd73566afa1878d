"""What a result was made with."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__

PACKAGES = ("numpy", "tokenizers", "transformers", "datasets", "hydra-core")


def environment(device: torch.device, ranks: int) -> dict[str, Any]:
    packages = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(sys.orig_argv),
        "jumpflow": __version__,
        "commit": _commit(),
        "python": platform.python_version(),
        "packages": {"torch": str(torch.__version__)} | packages,  # its metadata may leave out the CUDA build
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "ranks": ranks,
    }


@cache
def _commit() -> str | None:
    """The checkout's commit, marked if there are changes on top of it. None for an installed package."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    describe = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip() or None
