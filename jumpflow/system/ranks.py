"""The processes of one job. A job of one process needs no process group, and takes the same code path."""

import gc
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UserError

T = TypeVar("T")
_left_behind: list[Any] = []  # groups that ended in an error. A traceback keeps DDP, which must not hold one last.
TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    is_group_of_one: bool = False
    """One rank that runs DDP or FSDP all the same, so that one GPU can try them."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def summed(self, values: Tensor) -> Tensor:
        """The sum over ranks, in float64 and on the CPU, which every backend supports."""
        values = values.cpu().double().clone()
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gathered(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank. Every rank gets its result, or its error."""
        outcome: Any = None
        if self.is_first:
            try:
                outcome = work()
            except (UserError, OSError) as error:
                outcome = UserError(str(error))
        outcome = self.gathered(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Join the ranks that torchrun started, if any. Tensors on the CPU travel by gloo, and those on CUDA by NCCL."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    if dist.is_initialized():  # by the program that calls us, which also ends it
        yield Ranks(dist.get_rank(), dist.get_world_size())
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    own = dist.PrefixStore(_attempt(store, rank, size), store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=TIMEOUT)
    try:
        yield Ranks(rank, size)
    except BaseException:
        if device.type != "cuda":  # under NCCL it would wait for ranks that wait for this one
            _left_behind.append(dist.group.WORLD)
            dist.destroy_process_group()
        raise
    # DDP must go first. If it held the group last, it would keep the GIL while it waits for threads that need it.
    gc.collect()
    dist.destroy_process_group()


def _attempt(store: dist.Store, rank: int, size: int) -> str:
    """A new name that all ranks agree on.

    torchrun keeps its store across restarts, dead workers' addresses included, and its count of restarts differs
    between nodes. So each rank greets the first with a random word, and is answered under that word.
    """
    word = secrets.token_hex(8)
    if rank:
        store.set(f"greeting/{rank}", word)
        word = store.get(f"answer/{word}").decode()
        store.set(f"{word}/heard/{rank}", "yes")
        return word
    for other in range(1, size):
        while not store.check([f"{word}/heard/{other}"]):
            store.set(f"answer/{store.get(f'greeting/{other}').decode()}", word)
            time.sleep(0.005)
    return word
