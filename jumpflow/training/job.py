"""A training job from start to finish: its folder, its ranks, its logs and its last words."""

import logging
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..config.arguments import Request
from ..config.showing import as_tree
from ..errors import UserError
from ..system.console import is_first_rank
from ..system.hardware import keep_freed_memory, memory_advice, name_of, pick_device
from ..system.logs import logging_to, recording
from ..system.provenance import environment
from ..system.ranks import Ranks, joined
from .learner import micro_batches
from .logbook import MetricsLog
from .loop import Callback, Training
from .plan import make_plan
from .workdir import WorkDir, earlier_folder, new_folder

log = logging.getLogger(__name__)
MOST_OVERHEAD = 0.2


def train(request: Request, callbacks: Sequence[Callback] = ()) -> tuple[Path, int]:
    """Returns the run's folder, and the number of the signal that cut the training short, or 0."""
    stated = request.stated.get("work_dir")
    path = Path(stated).expanduser() if stated else earlier_folder(request)
    folder = WorkDir(path) if path else None
    with ExitStack() as stack:
        planning = stack.enter_context(ExitStack())
        messages = planning.enter_context(recording())  # for train.log, which is opened once the plan stands
        if folder and is_first_rank():  # what the folder holds is read only once it is ours
            stack.callback(folder.release)
            folder.hold()
        # The data is prepared before the ranks join, so no collective's timeout runs while one of them tokenizes.
        plan = make_plan(request.stated, folder)
        config = plan.blueprint.config
        device = pick_device(config.training.device)
        keep_freed_memory()
        ranks = stack.enter_context(joined(device))
        micro_batches(config.training, ranks)
        if len(set(ranks.gathered((path, plan.resumed and plan.resumed.step)))) > 1:
            raise UserError("The ranks do not find the same run. Set work_dir to a folder that all nodes share.")
        folder = folder or WorkDir(ranks.on_first(lambda: new_folder(request)))
        plan = replace(plan, blueprint=plan.blueprint.with_keys({"work_dir": str(folder.path.absolute())}))
        stack.callback(folder.release)
        with memory_advice("training.micro_batch_size", "model.length, model.hidden_size or model.n_blocks"):
            training = Training(plan, folder, device, ranks, callbacks)
            plan = training.plan  # which has no weights any more
            planning.close()
            signalled = _run(training, request, messages)
            del training  # DDP must be gone before the ranks part
    return folder.path, signalled


def _run(training: Training, request: Request, messages: list[logging.LogRecord]) -> int:
    plan, config, folder = training.plan, training.config, training.folder
    ranks, learner = training.ranks, training.learner
    ranks.on_first(folder.hold)
    with ExitStack() as stack:
        metrics = None
        if ranks.is_first:
            folder.record(as_tree(config), request, environment(learner.device, ranks.size))
            folder.keep_code(plan.blueprint.code, afresh=not plan.resumed)
            folder.separate_links()
            stack.enter_context(logging_to(folder.path / "train.log", messages))
            resumed_step = plan.resumed.step if plan.resumed else None
            metrics = stack.enter_context(MetricsLog(folder.path, config, resumed_step))
        log.info(_sizes(training))
        resume = _resume_command(folder.path, ranks, has_code=bool(plan.blueprint.code))
        if any(own.given for own in plan.blueprint.code.values()):
            resume = f"jumpflow.train, as before, with work_dir={folder.path}"
        log.info(f"Resuming from step {training.step:,}." if plan.resumed else f"To resume this run: {resume}")
        signalled = training.run(metrics)
        if not training.finished:
            log.info(f"Saved and stopped at step {training.step:,}. To go on: {resume}")
        elif training.step < config.optim.n_iters:
            log.info(
                f"Stopped early at step {training.step:,}, for lack of a new best. The best is checkpoints/best.pth."
            )
        else:
            log.info(f"Finished at step {training.step:,}.")
        if (share := training.share_between_steps()) > MOST_OVERHEAD:
            log.info(
                f"Validating and saving took {share:.0%} of the time, which train/tokens_per_second leaves out. "
                "A higher training.eval_freq or training.snapshot would lower that."
            )
    return 0 if training.finished else signalled


def _sizes(training: Training) -> str:
    learner, data = training.learner, training.plan.data
    trained = sum(parameter.numel() for parameter in learner.parameters.values())
    frozen = sum(parameter.numel() for parameter in learner.network.parameters()) - trained
    parameters = f"{trained:,} parameters" + (f" and {frozen:,} frozen ones" if frozen else "")
    tokens = sum(len(store.tokens) for store in data.train)
    labels = f"{count:,} labels, " if (count := len(training.plan.blueprint.labels)) else ""
    hardware = f"{training.ranks.size} × {learner.device.type} in {name_of(learner.dtype)}"
    return f"{parameters}, {data.tokenizer.vocab_size:,} ids, {labels}{tokens:,} training tokens; {hardware}."


def _resume_command(folder: Path, ranks: Ranks, has_code: bool) -> str:
    script = getattr(sys.modules["__main__"], "__file__", "")
    program = [os.path.relpath(script)] if script.endswith("train.py") else ["-m", "jumpflow", "train"]
    local = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={os.environ.get('MASTER_ADDR')}"]
    nodes = ["--standalone"] if local == ranks.size else [f"--nnodes={ranks.size // local}", *meeting]
    launcher = ["python"] if ranks.size == 1 else ["torchrun", *nodes, f"--nproc_per_node={local}"]
    consent = ["trust_code=true"] if has_code else []
    return shlex.join([*launcher, *program, f"work_dir={folder}", *consent])
