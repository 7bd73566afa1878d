import gc
import os

import pytest
import quick_hydra
import torch
from filelock import FileLock
from support import Commands, write_corpus

quick_hydra.install()
gc.set_threshold(50_000, 20, 20)
torch.set_num_threads(1)  # the tests run in several processes, on tiny models
os.fsync = lambda descriptor: None  # no test cuts the power
if not torch.cuda.is_available():  # seeding an absent device formats the whole stack, at every training step
    torch.manual_seed = torch.default_generator.manual_seed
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


@pytest.fixture
def without_listing_packages(monkeypatch):
    """The evaluation harness runs `pip list` for the record of each evaluation."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """The path of this name in a folder that all workers share. The first to ask for it calls `make(path)`."""
    own = tmp_path_factory.getbasetemp()
    root = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "common"

    def get(name, make):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{path.parent.name}.lock"):
            if not path.exists():
                make(path)
        return path

    return get


@pytest.fixture(scope="session")
def corpus(made_once):
    return made_once("corpus/sentences.txt", write_corpus)


@pytest.fixture(scope="session")
def cli(corpus, cache):
    return Commands(corpus)


@pytest.fixture(scope="session")
def trained(cli, made_once):
    """A small finished run for a source, made once. Tests must not change it."""

    def get(source="mask"):
        keys = ["data.tokenizer=bytes", "model.length=32", "optim.n_iters=200", "training.eval_freq=100"]
        return made_once(f"{source}/run", lambda run: cli.train(run, f"flow.source_distribution={source}", *keys))

    return get
