"""`jumpflow prepare`: it takes a training job's arguments, and fills the cache for it."""

from pathlib import Path

from ..config.arguments import Request
from ..config.train import TrainConfig
from ..system.console import print_table
from ..system.logs import quiet

KEYS = TrainConfig


def run(request: Request) -> None:
    from ..tokens.prepare import Corpora
    from ..training.plan import make_plan
    from ..training.workdir import WorkDir

    folder = request.stated.get("work_dir")
    plan = make_plan(request.stated, WorkDir(Path(folder).expanduser()) if folder else None)
    with quiet():  # the plan has spoken of them
        corpora, data = Corpora.find(plan.blueprint.config.data), plan.data
    stores = [("train", corpus.name, store) for corpus, store in zip(corpora.train, data.train, strict=True)]
    stores += [("valid", name, store) for name, store in data.valid.items()]
    rows = []
    for role, name, store in stores:
        sizes = len(store.documents), len(store.tokens), store.summary["bytes"]
        rows.append([role, name, *(f"{size:,}" for size in sizes), store.summary["sha256"][:12]])
    print_table(["use", "corpus", "documents", "tokens", "bytes", "tokens' hash"], rows)
