"""Processes that are forked from one that has imported torch, which saves most of their time.

The tests of launching and restarts use torchrun itself, and those that depend on the environment start a new Python.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
HEAVY = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "jumpflow.evaluation.evaluate"]
CONTEXT.set_forkserver_preload([*HEAVY, "jumpflow.training.job", "hydra._internal.hydra"])


class Forked:
    """A script in a process of its own, with the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, script, arguments, env=None):
        self.folder = tempfile.TemporaryDirectory()
        self.streams = [Path(self.folder.name, name) for name in ("out", "err")]
        argv = [script, *map(str, arguments)]
        self.process = CONTEXT.Process(target=_run, args=(argv, os.environ | (env or {}), self.streams))
        self.process.start()

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def terminate(self):
        self.process.kill()

    def communicate(self, timeout):
        self.process.join(timeout)
        self.returncode = self.process.exitcode
        return [stream.read_text() if stream.exists() else "" for stream in self.streams]


def run_on_ranks(script, arguments, ranks):
    """Returns the first exit status that is not 0, or 0, and what the ranks wrote to stdout and to stderr."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(ranks)}
    env |= {"LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    jobs = [Forked(script, arguments, env | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))) for rank in range(ranks)]
    running, status = [job.process for job in jobs], 0
    while running and not status:
        ended = wait([process.sentinel for process in running], timeout=900)
        status = 0 if ended else 124
        for process in [each for each in running if each.sentinel in ended]:
            process.join()
            running.remove(process)
            status = status or process.exitcode
    for process in running:
        process.kill()
    return status, *map("".join, zip(*(job.communicate(10) for job in jobs), strict=True))


def _run(argv, env, streams):
    import quick_hydra

    gc.freeze()
    quick_hydra.install()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ |= env
    for descriptor, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
