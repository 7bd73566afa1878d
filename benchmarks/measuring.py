"""Clocks, memory and tables, for the CPU and for CUDA."""

import contextlib
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from multiprocessing import get_context
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from jumpflow.system.hardware import bfloat16_pays
from jumpflow.system.kernels import HAS_MKL
from jumpflow.system.packing import onednn_linear

T = TypeVar("T")
SHAPES = ((2048, 2048, 2048), (2048, 768, 3072), (1024, 256, 1024))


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
    return max(accumulate((size for _, size in events), initial=0))


def in_turn(sides: Sequence[Callable[[], float]], turns: int) -> list[float]:
    """The median of the seconds that each side reports, with the sides taking turns."""
    times = [[side() for side in sides] for _ in range(turns)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def matmul_peak(device: torch.device, dtype: torch.dtype, shapes: Sequence[tuple[int, int, int]] = SHAPES) -> float:
    """FLOP/s: the best product that the machine can do, of any kernel that torch has, at any of the shapes."""
    best = 0.0
    for shape in shapes:
        rows, inner, columns = (4 * size if device.type == "cuda" else size for size in shape)
        x, weight = (torch.randn(size, inner, device=device, dtype=dtype) for size in (rows, columns))
        kernels = [partial(F.linear, x, weight), partial(torch.mm, x, weight.T.contiguous())]
        if device.type == "cpu" and HAS_MKL and (dtype == torch.float32 or bfloat16_pays(device)):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            kernels += [partial(onednn_linear, x, weight), partial(onednn_linear, x, packed)]
        if device.type == "cpu" and HAS_MKL and dtype == torch.float32:
            packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
            kernels.append(partial(torch.ops.mkl._mkl_linear, x, packed, weight, None, rows))
        best = max(best, 2 * rows * inner * columns / min(seconds(kernel) for kernel in kernels for _ in range(4)))
    return best


def side_by_side(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Their results. Each has a process and one thread, and as many run at once as there are cores."""
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return list(pool.map(operator.call, jobs))


def mean_and_spread(values: Sequence[float], digits: int = 3) -> str:
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, as the docs have it."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    print("", lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n", flush=True)
