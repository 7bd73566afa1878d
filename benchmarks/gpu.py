"""The GPU tests and the headline table on CUDA, in at most eight minutes:  python benchmarks/gpu.py

It needs torch, NumPy, einops, PyYAML and pytest, and no installing of jumpflow. A stage that outruns its share of the
time is stopped, and what it printed stands.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGES = [  # each with the second by which it must end
    (
        "the tests",
        ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-v", "tests/distributed/test_gpu.py"],
        230,
    ),
    ("the table", ["-u", "benchmarks/speed.py", "small", "mini"], 470),
]


def main() -> None:
    started, faults = time.monotonic(), []
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit(f"{sys.executable} has no torch that finds a CUDA device.")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    for name, arguments, deadline in STAGES:
        left = deadline - (time.monotonic() - started)
        try:
            if subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, timeout=left).returncode:
                faults.append(f"{name} failed")
        except subprocess.TimeoutExpired:
            faults.append(f"{name} ran out of time")
    print(f"{time.monotonic() - started:.0f} seconds.")
    sys.exit("; ".join(faults) or None)


if __name__ == "__main__":
    main()
