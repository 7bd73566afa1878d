"""A sampling job from start to finish: its prompts, its ranks, its watchers and its outputs."""

import logging
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..checkpoints.loading import load_checkpoint
from ..checkpoints.outputs import check_outputs, named_files
from ..config.inference import SampleConfig
from ..data.corpora import data_files
from ..system.console import progress, stderr
from ..system.hardware import keep_freed_memory, memory_advice
from ..system.logs import printable
from ..system.ranks import joined
from .generate import Sampling
from .output import SampleFile
from .prompt_file import read_prompt_file
from .prompts import Prompt
from .records import RecordFile
from .watching import REPLAY_SAMPLES, LiveView, Replay

log = logging.getLogger(__name__)


def sample(config: SampleConfig) -> None:
    keep_freed_memory()
    checkpoint = load_checkpoint(config.path(), config.cache_dir, config.block_size, config.row_length)
    inputs: list[Any] = [*named_files(asdict(config)), *data_files(checkpoint.blueprint.config.data)]
    check_outputs({"output": config.output, "replay": config.replay}, inputs)
    model = checkpoint.ready(config.weights, config.device, config.dtype, config.compile, config.trust_code)
    prompts = read_prompt_file(config, model) if config.prompt_file else [Prompt(config.prompt, config.label)]
    with joined(model.device) as ranks, memory_advice("batch_size"):
        sampling = Sampling(model, config, prompts, ranks)
        if ranks.is_first:
            _show(sampling, config)
        else:
            for _ in sampling:
                pass
        cost = sampling.total_cost()
    sampling.warn_if_cut_off()
    log.info(
        f"{len(sampling):,} sample(s) from step {model.step:,} ({model.weights} weights): "
        f"{cost.calls:,} network calls, {cost.passes / len(sampling):,.1f} per sample; "
        f"{cost.tokens / cost.seconds:,.0f} tokens/s."
    )


def _file(name: str, sampling: Sampling) -> SampleFile | RecordFile:
    if structure := sampling.model.blueprint.structure:
        return RecordFile(name, structure, len(sampling))
    return SampleFile(name, responses_only=sampling.model.config.data.paired or sampling.is_chat)


def _show(sampling: Sampling, config: SampleConfig) -> None:
    live, replay, first = LiveView(sampling.layout), Replay(sampling.layout), []
    if config.live and not stderr.is_terminal:
        log.warning("live=true needs a terminal. To watch later, use replay=FILE.html.")
    elif config.live:
        sampling.watchers.append(live)
    if config.replay:
        sampling.watchers.append(replay)
    output = _file(config.output, sampling) if config.output else None
    with (
        ExitStack() as stack,
        progress("Sampling", len(sampling), "samples", shown=bool(config.output) and not config.live) as bar,
    ):
        stack.callback(live.display.stop)
        if output:
            stack.callback(output.close)
        for number, drawn in enumerate(sampling):
            live.display.stop()
            if output:
                output.write(number + 1, drawn)
            else:
                has_title = len(sampling) > 1 and not sampling.model.blueprint.structure  # a record takes one line
                print(f"── sample {number + 1} ──\n" * has_title + printable(drawn.text), flush=True)
            if number < REPLAY_SAMPLES:
                first.append(drawn)
            bar.advance()
    if config.replay:
        replay.write(Path(config.replay).expanduser(), first)
