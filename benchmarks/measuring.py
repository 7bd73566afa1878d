"""Clocks, memory and tables, for the CPU and for CUDA."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import nn


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    started = now()
    work()
    return now() - started


class Enough(Exception):
    pass


def seconds_a_call(work: Callable[[], object], module: nn.Module, calls: int) -> float:
    """The median time from one call of `module` to the next, over the first `calls` that `work` makes."""
    times = []

    def tick(*_: object) -> None:
        times.append(now())
        if len(times) > calls:
            raise Enough

    with module.register_forward_pre_hook(tick), contextlib.suppress(Enough):
        work()
    return float(np.median(np.diff(times)))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` holds in tensors at once, above what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(size for _, size in events))


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s: the best of ten large square products."""
    size = 8192 if device.type == "cuda" else 2048
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: torch.mm(a, b, out=out)) for _ in range(10))


def mean_and_spread(values: Sequence[float]) -> str:
    spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.3f}{spread}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, as the docs have it."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    print("", lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n", flush=True)
