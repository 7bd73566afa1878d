"""Ranks as torchrun would start them, but forked from a process that has imported torch, which saves most of the time.

The tests of launching, signals and restarts use torchrun itself.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "hydra"])


def run_on_ranks(script, arguments, ranks):
    """Returns the first exit status that is not 0, or 0, and what the ranks wrote to stdout and to stderr."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(ranks)}
    env |= {"LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.TemporaryDirectory() as folder:
        streams, status = [Path(folder, name) for name in ("out", "err")], 0
        argv = [script, *map(str, arguments)]
        running = [CONTEXT.Process(target=_rank, args=(rank, argv, env, streams)) for rank in range(ranks)]
        for process in running:
            process.start()
        while running and not status:
            ended = wait([process.sentinel for process in running], timeout=900)
            status = 0 if ended else 124
            for process in [each for each in running if each.sentinel in ended]:
                process.join()
                running.remove(process)
                status = status or process.exitcode
        for process in running:
            process.kill()
        return status, *(stream.read_text() for stream in streams)


def _rank(rank, argv, env, streams):
    gc.freeze()
    os.environ |= env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    for descriptor, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
