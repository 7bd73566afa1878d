"""What a GPU makes of jumpflow, in at most eight minutes:  python benchmarks/gpu.py [STAGE ...] [--small]

It needs torch, NumPy, einops, PyYAML and pytest, and no installing of jumpflow. The stage `decoder` also needs
transformers, and `saving` all that training does. The most telling stages come first. Each has a process of
its own, which is stopped if it outruns its time, and what it has printed stands.

`--small` runs tiny models on whatever device there is, and compiles nothing.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEADLINES = {"training": 150, "decoder": 250, "saving": 290, "ranks": 350, "sampling": 400, "tests": 475}
"""The second by which each stage must end."""
TESTS = ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-v", "tests/distributed/test_gpu.py"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(DEADLINES)} (default: all)")
    parser.add_argument("--small", action="store_true")
    options, started, faults = parser.parse_args(), time.monotonic(), []
    if set(options.stages) - set(DEADLINES):
        parser.error(f"the stages are {', '.join(DEADLINES)}")
    asks_for_cuda = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if not options.small and subprocess.run(asks_for_cuda).returncode:
        sys.exit(f"{sys.executable} has no torch that finds a CUDA device. To try the benchmark here, give --small.")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    for name in options.stages or DEADLINES:
        arguments = TESTS if name == "tests" else ["-u", "benchmarks/gpu_stages.py", name, *["--small"] * options.small]
        left = DEADLINES["tests" if options.stages else name] - (time.monotonic() - started)
        try:
            if subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, timeout=left).returncode:
                faults.append(f"{name} failed")
        except subprocess.TimeoutExpired:
            faults.append(f"{name} ran out of time")
    print(f"{time.monotonic() - started:.0f} seconds.")
    sys.exit("; ".join(faults) or None)


if __name__ == "__main__":
    main()
