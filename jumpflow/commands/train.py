"""`jumpflow train`."""

import sys

from ..config.arguments import Request
from ..config.train import TrainConfig
from ..system.console import is_first_rank, print_path

KEYS = TrainConfig
EXAMPLES = (
    "data.train=my.txt work_dir=runs/text",
    "data.train=my.csv data.structure=table work_dir=runs/table",
    "data.train=my.txt model=mini flow.source_distribution=uniform optim.n_iters=20000",
    "experiment=finetune init_from=hf://HuggingFaceTB/SmolLM2-135M data.train=my.txt",
    "work_dir=runs/text    # resumes that run",
)
MAIN_KEYS = (
    *("model", "work_dir", "init_from", "data.train", "data.valid", "data.structure", "data.tokenizer"),
    *("data.text_column", "data.prompt_column", "data.label_column", "model.length"),
    *("flow.source_distribution", "flow.loss_function", "flow.block_size", "optim.n_iters", "optim.lr"),
    *("training.batch_size", "training.micro_batch_size", "training.eval_freq", "training.seed"),
)


def run(request: Request) -> None:
    from ..training.job import train

    folder, signalled = train(request)
    if is_first_rank():
        print_path(folder)
    if signalled:
        sys.exit(128 + signalled)
