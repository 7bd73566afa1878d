import gc
import os

import pytest
import quick_hydra
import torch
from support import Commands, write_corpus

quick_hydra.install()
gc.set_threshold(50_000, 20, 20)
torch.set_num_threads(1)  # the tests run in several processes, on tiny models
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_MODE": "offline",
    "PYTHONFAULTHANDLER": "1",
}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the processes that tests start compiles its imports anew


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["JUMPFLOW_CACHE"] = str(folder := tmp_path_factory.mktemp("cache"))
    return folder


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def real_hydra(monkeypatch):
    for module in quick_hydra.CALLERS:
        monkeypatch.setattr(module, "compose", quick_hydra.compose)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "sentences.txt")


@pytest.fixture(scope="session")
def cli(corpus, cache):
    return Commands(corpus)


@pytest.fixture(scope="session")
def trained(cli, tmp_path_factory):
    """A small finished run for a source, made once. Tests must not change it."""
    runs = {}

    def get(source="mask"):
        if source not in runs:
            folder = tmp_path_factory.mktemp(source) / "run"
            keys = ["data.tokenizer=bytes", "model.length=32", "optim.n_iters=200", "training.eval_freq=100"]
            runs[source] = cli.train(folder, f"flow.source_distribution={source}", *keys)
        return runs[source]

    return get
