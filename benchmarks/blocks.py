"""Block flows, the approximate cache and distillation:  python benchmarks/blocks.py shakespeare.txt [PART ...]"""

import argparse
import math
import statistics
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from measuring import in_turn, print_table, seconds, seconds_a_call

import jumpflow
from jumpflow.batches.scoring import ScoredSequences
from jumpflow.checkpoints.loading import load_checkpoint
from jumpflow.cli import main as command
from jumpflow.config.fields import build
from jumpflow.config.inference import EvalConfig, SampleOptions
from jumpflow.config.train import TrainConfig
from jumpflow.evaluation.datasets import find_data
from jumpflow.evaluation.likelihood import measure
from jumpflow.evaluation.quality import entropy, real_samples
from jumpflow.flow import Sequences, estimate_bounds
from jumpflow.parts.blueprint import Blueprint
from jumpflow.parts.model import Model
from jumpflow.sampling.generate import Sampling
from jumpflow.sampling.prompts import Prompt
from jumpflow.system.hardware import keep_freed_memory, pick_device, pick_dtype
from jumpflow.system.ranks import Ranks
from jumpflow.tokens.tokenizers import Identity

SCRATCH = TemporaryDirectory()
SAMPLES = 256


@cache
def trained(text: Path | None, block_size: int | None, length: int = 128) -> Path:
    """On the text by characters, or else on the default corpus with its BPE."""
    folder = Path(SCRATCH.name, f"{'text' if text else 'default'}-{block_size or 'full'}-{length}")
    data = [f"data.train={text}", "data.tokenizer=char"] if text else []
    keys = [f"flow.block_size={block_size or 'null'}", "optim.n_iters=600", "training.eval_freq=0"]
    keys += [f"model.length={length}", f"training.batch_size={2048 // length}"]
    command(["train", f"work_dir={folder}", *data, *keys])
    return folder


def speed(text: Path) -> None:
    """One token a call, so every call of a full-sequence run costs the same, and a few of them are enough to time."""
    device, table = pick_device(None), []
    for rows in (1, 8):
        samplings = []
        for block_size in (None, 16):
            keys = {"model.n_blocks": 4, "model.hidden_size": 256, "model.length": 1024, "flow.block_size": block_size}
            blueprint = Blueprint(build(TrainConfig, keys), Identity(50257, None))
            model = Model(
                blueprint,
                blueprint.network().state_dict(),
                device,
                pick_dtype("float32" if device.type == "cpu" else None, device),
            )
            samplings.append(Sampling(model, SampleOptions(num_samples=rows, sampler="random_order"), [Prompt()]))
        full, blocks = samplings
        times = [
            (
                1024 * seconds_a_call(lambda s=full: list(s), full.model.network.embedding, 4),
                seconds(lambda s=blocks: list(s)),
            )
            for _ in range(3)
        ]
        slow, fast = (rows * 1024 / statistics.median(side) for side in zip(*times, strict=True))
        table.append([str(rows), f"{slow:,.1f}", f"{fast:,.1f}", f"{fast / slow:.1f}×"])
    print_table(["rows", "full sequence, tokens/s", "blocks of 16", "speed"], table)


def bounds(text: Path) -> None:
    table = []
    for block_size in (1, 4, 16, None):
        checkpoint = load_checkpoint(trained(text, block_size))
        (data,) = find_data(EvalConfig(), checkpoint, model := checkpoint.ready())
        bound = measure(model, ScoredSequences.of(data.store, model.layout), 4, 0, 16, Ranks()).summary()["elbo"]
        error = f" ± {bound['bits_per_byte_stderr']:.3f}" if bound["stderr"] else ", exact"
        table.append([str(block_size or "full"), f"{bound['bits_per_byte']:.3f}{error}"])
    print_table(["`flow.block_size`", "bits a character"], table)


def judged(judge: Model, samples: list[list[int]]) -> list[str]:
    """The samples' perplexity under the autoregressive model, and their entropy, each with its standard error."""
    with judge.running():
        nats = estimate_bounds(judge.network, judge.path, Sequences.of(torch.tensor(samples)), draws=1).elbo[0].numpy()
    nats, entropies, root = nats / len(samples[0]), np.array([*map(entropy, samples)]), math.sqrt(len(samples))
    perplexity = math.exp(nats.mean())
    return [
        f"{perplexity:.2f} ± {perplexity * nats.std(ddof=1) / root:.2f}",
        f"{entropies.mean():.3f} ± {entropies.std(ddof=1) / root:.3f}",
    ]


def approximate(text: Path) -> None:
    """Every row of the table takes 128 steps in all, for 512 tokens."""
    judge, run = load_checkpoint(trained(text, 1, 512)).ready(), jumpflow.load(trained(text, None, 512))
    table = []
    for sampler in ("flow", "spread"):
        sizes, drawn = (512, 128, 32), {}

        def draw(size: int, sampler: str = sampler, drawn: dict[int, list[list[int]]] = drawn) -> float:
            """Each turn draws further samples."""
            options = {"approximate_cache": size if size < 512 else None, "seed": len(drawn.setdefault(size, []))}
            sample = partial(run.sample, num_samples=16, sampler=sampler, steps=size // 4, **options)
            return seconds(lambda: drawn[size].extend(each.tokens for each in sample()))

        times = in_turn([partial(draw, size) for size in sizes], 3)
        for size, time in zip(sizes, times, strict=True):
            name = str(size) if size < 512 else "off"
            table.append([f"`{sampler}`", name, f"{times[0] / time:.1f}×", *judged(judge, drawn[size])])
    print_table(["sampler", "`approximate_cache`", "speed", "perplexity", "entropy, nats"], table)


def distillation(text: Path) -> None:
    for data in (None, text):
        distilled(data)


def distilled(text: Path | None) -> None:
    checkpoint = load_checkpoint(trained(text, 1))
    judge, teacher = checkpoint.ready(), trained(text, None)
    student = teacher.with_name(f"{teacher.name}-student")
    command(["train", "experiment=distill", f"init_from={teacher}", f"work_dir={student}"])
    real = real_samples(
        find_data(EvalConfig(), checkpoint, judge)[0].store,
        judge,
        SAMPLES,
        judge.layout.width,
    )
    table = [["held-out text", "", "", *judged(judge, real)]]
    for name, folder, steps, keys in (
        ("teacher", teacher, 32, {}),
        ("teacher", teacher, 8, {}),
        ("student", student, 8, {}),
        ("teacher", teacher, 8, {"temperature": 0.9}),
        ("teacher", teacher, 8, {"sampler": "spread"}),
        ("student", student, 8, {"sampler": "spread"}),
    ):
        samples = [sample.tokens for sample in jumpflow.load(folder).sample(num_samples=SAMPLES, steps=steps, **keys)]
        stated = " ".join(f"`{key}={value}`" for key, value in keys.items())
        table.append([name, str(steps), stated, *judged(judge, samples)])
    print_table(["by characters" if text else "default corpus", "steps", "", "perplexity", "entropy, nats"], table)


def main() -> None:
    parts = {"speed": speed, "bounds": bounds, "approximate": approximate, "distillation": distillation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    options = parser.parse_args()
    if set(options.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    keep_freed_memory()
    for part in options.parts or parts:
        parts[part](options.text)


if __name__ == "__main__":
    main()
