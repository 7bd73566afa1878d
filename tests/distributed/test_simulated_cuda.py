"""The CUDA path, on a simulated device. That lasts until its process ends, so it gets a process of its own."""

import os
import subprocess
import sys

import pytest
import torch
from support import ROOT

PROGRAM = """
import sys, pytest, simcuda
try:
    simcuda.install()
except Exception as error:
    print(repr(error))
    sys.exit(77)
files = ["tests/distributed/test_gpu.py", "tests/simulated_cuda/test_commands.py"]
quicker = "not (follows_float32 and (uniform or blocks))"  # other tests train these; a simulated step is slow
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", quicker, *files]))
"""


@pytest.mark.skipif(
    torch.backends.cuda.is_built() or sys.platform != "linux" or not torch.__version__.startswith("2.13."),
    reason="the simulated device needs Linux, and a CPU-only build of torch 2.13",
)
def test_the_gpu_tests_and_the_commands_pass_on_a_simulated_device():
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(ROOT / "tests" / name) for name in ("simulated_cuda", "children"))
    }
    env.pop("PYTEST_XDIST_WORKER", None)  # that pytest is no worker of this one
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, env=env, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip(f"the simulated device cannot be built: {result.stdout.strip()[:200]}")
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
