"""Choosing a device and a precision, and getting the most from them."""

import ctypes
import logging
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..errors import UserError
from .kernels import CPU_FEATURES, is_amd

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
NVIDIA_DEVICE = Path("/dev/nvidiactl")


def pick_device(stated: str | torch.device | None) -> torch.device:
    """CUDA, then MPS, then the CPU. Under torchrun each rank gets its own GPU."""
    alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    there = {"cuda": torch.cuda.is_available(), "mps": alone and torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind, present in there.items() if present]
    kind, _, index = str(stated or kinds[0]).partition(":")
    if kind not in kinds or not (index or "0").isdecimal():
        raise UserError(f"The device {stated} is not available. This machine has: {', '.join(kinds)}.")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if stated is None and kind == "cpu" and not is_hidden and (torch.cuda.device_count() or NVIDIA_DEVICE.exists()):
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        log.warning(
            f"This runs on the CPU. The machine has an NVIDIA GPU, but torch cannot use it: it {build}. "
            "Install the build that suits the driver (see nvidia-smi), or set the device to cpu."
        )
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise UserError(f"There is no GPU {number}: this machine has {torch.cuda.device_count()}. Start fewer ranks.")
    return torch.device(kind, number)


def _has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def bfloat16_pays(device: torch.device) -> bool:
    """Emulated, it is many times slower than float32. Of Intel's CPUs, only those with AMX gain much."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    amd_has_it = is_amd(CPU_FEATURES) and bool(CPU_FEATURES.get("avx512_bf16")) and torch.backends.mkldnn.is_available()
    return device.type == "cpu" and (_has_amx() or amd_has_it)


def resumed_precision(saved: str | None, device: torch.device) -> str | None:
    """The default of a resumed run: on a CPU, one that was in float32 stays in it.

    A checkpoint that does not say is from a release that chose bfloat16 on a CPU only with AMX.
    """
    was_float32 = saved == "float32" if saved else not _has_amx()
    return "float32" if device.type == "cpu" and was_float32 else None


def name_of(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pick_dtype(stated: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if stated is None:
        return torch.bfloat16 if bfloat16_pays(device) else torch.float32
    name = name_of(stated)
    if name not in ("float32", "bfloat16", "float16"):
        raise UserError(f"dtype must be float32, bfloat16 or float16, not {stated}.")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def keep_freed_memory() -> None:
    """glibc hands freed tensors back to the system, and pays in page faults for the next: a fifth of a small step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # as malloc.h numbers them
        for option, size in ((trim_threshold, 1 << 30), (mmap_threshold, 1 << 25)):
            ctypes.CDLL(None).mallopt(option, size)


def memory_limit() -> int:
    """The bytes of main memory that this process could have at most."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return machine if cap == resource.RLIM_INFINITY else min(machine, cap)


@contextmanager
def memory_advice(key: str, sizes: str = "length") -> Iterator[None]:
    """Turn running out of memory into advice to lower `key`, or else the sizes that change the results."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        signs = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(
                f"Out of memory. Set a lower {key}: it does not change the results. Or else lower {sizes}."
            ) from None
        raise
