"""`jumpflow sample`."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path

from ..config.arguments import Request
from ..config.fields import build
from ..config.inference import SampleConfig
from ..console import printable, progress, stderr

KEYS = SampleConfig
log = logging.getLogger(__name__)


def run(request: Request) -> None:
    config = build(SampleConfig, request.stated)
    location = config.path()

    from ..ranks import joined
    from ..run import load
    from ..sampling.generate import Sampling
    from ..sampling.prompts import Prompt, read_prompts
    from ..sampling.watching import REPLAY_SAMPLES, LiveView, Replay

    loaded = load(
        location, weights=config.weights, device=config.device, dtype=config.dtype, cache_dir=config.cache_dir
    )
    prompts = [Prompt(config.prompt, config.label)]
    if config.prompt_file:
        prompts = read_prompts(Path(config.prompt_file).expanduser(), config.label, bool(loaded.labels))
    with joined(loaded.device) as ranks, ExitStack() as stack:
        sampling = Sampling(loaded._model, config, prompts, ranks)
        live, replay, first, output = LiveView(loaded.tokenizer), Replay(loaded.tokenizer), [], None
        if ranks.is_first:
            if config.live and not stderr.is_terminal:
                log.warning("live=true needs a terminal. To watch later, use replay=FILE.html.")
            sampling.watchers = [live] * (config.live and stderr.is_terminal) + [replay] * bool(config.replay)
            stack.callback(live.display.stop)
            if config.output:
                (path := Path(config.output).expanduser()).parent.mkdir(parents=True, exist_ok=True)
                output = stack.enter_context(path.open("w", encoding="utf-8", buffering=1))
        bar = stack.enter_context(
            progress("Sampling", len(sampling), "samples", shown=bool(output) and not config.live)
        )
        for number, sample in enumerate(sampling):
            live.display.stop()
            if output:
                output.write(json.dumps(sample.record()) + "\n")
            elif ranks.is_first:
                heading = f"── sample {number + 1} ──\n" if len(sampling) > 1 else ""
                print(heading + printable(sample.text), flush=True)
            first += [sample] * (number < REPLAY_SAMPLES)
            bar.advance()
        if config.replay and ranks.is_first:
            replay.write(Path(config.replay).expanduser(), first)
        cost = sampling.total_cost()
        log.info(
            f"{len(sampling):,} samples from step {loaded.step:,} ({loaded.weights} weights): {cost.calls:,} network calls, "
            f"{cost.rows / len(sampling):,.1f} a sample; {cost.tokens / cost.seconds:,.0f} tokens/s."
        )
