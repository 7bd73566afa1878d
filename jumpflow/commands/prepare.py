"""`jumpflow prepare`: it takes a training job's arguments, and fills the cache for it."""

from ..config.arguments import Request
from ..config.fields import build
from ..config.parts import with_path_defaults
from ..config.train import TrainConfig
from ..system.console import print_table

KEYS = TrainConfig


def run(request: Request) -> None:
    from ..data.corpora import with_default_rows
    from ..tokens.prepare import Corpora, prepare

    if request.stated.get("init_from"):
        from ..training.plan import make_plan

        plan = make_plan(request.stated, None)
        corpora, data = Corpora.find(plan.blueprint.config.data), plan.data
    else:  # without a checkpoint to read, torch is not needed
        config = build(TrainConfig, with_path_defaults(with_default_rows(request.stated))).data
        data = prepare(config, corpora := Corpora.find(config))
    stores = [("train", corpus.name, store) for corpus, store in zip(corpora.train, data.train, strict=True)]
    stores += [("valid", name, store) for name, store in data.valid.items()]
    rows = [
        [
            role,
            name,
            *(f"{n:,}" for n in (len(s.documents), len(s.tokens), s.summary["bytes"])),
            s.summary["sha256"][:12],
        ]
        for role, name, s in stores
    ]
    print_table(["use", "corpus", "documents", "tokens", "bytes", "tokens' hash"], rows)
