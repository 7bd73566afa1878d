"""The paths against each other:  python benchmarks/paths.py sources shakespeare.txt | digits

Runs take one thread each, side by side, in a folder that is then deleted. Nothing here is timed.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from measuring import mean_and_spread, print_table, side_by_side

import jumpflow
from jumpflow import flow
from jumpflow.evaluation.quality import entropy
from jumpflow.flow.samplers.correcting import corrected

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
SOURCES, SEEDS, STEPS = ("mask", "uniform", "hybrid"), (0, 1, 2), (8, 32, 128)
SAMPLES, CORRECTIONS = 32, 16
NOTHING_GIVEN = {"data.prefix_rate": 0, "data.span_rate": 0}  # so that all sources are trained on the same task


def on_characters(text: Path, folder: Path, keys: dict[str, Any]) -> jumpflow.Run:
    common = {"data.train": text, "data.tokenizer": "char", "optim.n_iters": 600, "training.eval_freq": 0}
    return jumpflow.train(common | NOTHING_GIVEN | keys | {"work_dir": folder})


def held_out_rows(run: jumpflow.Run, text: Path, count: int) -> torch.Tensor:
    """Evenly spaced rows of the last twentieth, all of which is held out."""
    whole = text.read_text()
    ids = torch.tensor(run.tokenizer.encode(whole[-len(whole) // 20 :]))
    rows = ids[: len(ids) // 128 * 128].view(-1, 128)
    return rows[torch.linspace(0, len(rows) - 1, count).long()]


def mending(run: jumpflow.Run, clean: np.ndarray) -> dict[str, float]:
    """5% of the tokens are replaced by other ones, drawn evenly."""
    rng, size = np.random.default_rng(0), run.tokenizer.vocab_size
    is_wrong = rng.random(clean.shape) < 0.05
    noisy = np.where(is_wrong, (clean + rng.integers(1, size, clean.shape)) % size, clean)
    rows = iter(noisy)

    def write(chain: flow.Chain) -> Any:
        chain.tokens[:] = next(rows)
        yield from ()

    sampler, start = partial(corrected, sampler=write, rounds=CORRECTIONS), flow.Sequences.of(torch.tensor(noisy))
    is_right = flow.sample(run.network, run.path, sampler, start, rng.spawn(len(noisy))).numpy() == clean
    return {
        "errors corrected, %": 100 * is_right[is_wrong].mean(),
        "right tokens spoilt, %": 100 * (~is_right[~is_wrong]).mean(),
    }


def one_source(text: Path, scratch: Path, source: str, seed: int) -> dict[Any, Any]:
    keys = {"flow.source_distribution": source, "training.seed": seed}
    run = on_characters(text, scratch / f"{source}-{seed}", keys)
    rows = held_out_rows(run, text, 256)
    bound = flow.estimate_bounds(run.network, run.path, flow.Sequences.of(rows), draws=4).elbo.mean().item()
    found: dict[Any, Any] = {"ELBO, bits per character": bound / 128 / math.log(2)}
    for steps in STEPS:
        for corrections in (0, CORRECTIONS) if run.path.mends else (0,):
            samples = run.sample(num_samples=SAMPLES, steps=steps, corrections=corrections, seed=seed)
            found[steps, corrections] = [sample.tokens for sample in samples]
    return found | (mending(run, rows[::2].numpy()) if run.path.mends else {})


def train_judge(text: Path, scratch: Path) -> None:
    on_characters(text, scratch / "judge", {"flow.block_size": 1})


def judged(judge: jumpflow.Run, by_seed: list[list[list[int]]]) -> str:
    """The perplexity, with its spread over the seeds, and the entropy."""
    perplexities = []
    for samples in by_seed:
        bounds = flow.estimate_bounds(judge.network, judge.path, flow.Sequences.of(torch.tensor(samples)), draws=1)
        perplexities.append(math.exp(bounds.elbo.mean().item() / 128))
    return f"{mean_and_spread(perplexities, 1)} ({np.mean([entropy(each) for own in by_seed for each in own]):.2f})"


def sources(text: Path, scratch: Path) -> None:
    jobs = [partial(one_source, text, scratch, source, seed) for source in SOURCES for seed in SEEDS]
    _, *results = side_by_side([partial(train_judge, text, scratch), *jobs])
    by_source = {source: results[number * len(SEEDS) :][: len(SEEDS)] for number, source in enumerate(SOURCES)}
    figures = [name for name in results[-1] if isinstance(name, str)]
    table = [
        [source, *(mean_and_spread([run[name] for run in runs]) if name in runs[0] else "" for name in figures)]
        for source, runs in by_source.items()
    ]
    print_table(["source", *figures], table)
    judge = jumpflow.load(scratch / "judge")
    table = [
        [source, str(rounds), *(judged(judge, [run[steps, rounds] for run in runs]) for steps in STEPS)]
        for source, runs in by_source.items()
        for rounds in (0, CORRECTIONS)
        if (STEPS[0], rounds) in runs[0]
    ]
    print_table(["source", "`corrections`", *(f"{steps} steps" for steps in STEPS)], table)
    print(f"Held-out text: {judged(judge, [held_out_rows(judge, text, 96).tolist()])}")


def one_digit_path(scratch: Path, name: str, keys: dict[str, Any], images: np.ndarray, labels: np.ndarray) -> Any:
    from digits import drawn, trained

    keys_of_the_run = {"training.eval_freq": 0, "data.span_rate": 0}  # no path is trained to inpaint
    run = trained(images.reshape(-1, 8, 8), labels, keys, work_dir=scratch / name, **keys_of_the_run)
    return {steps: drawn(run, 50, steps) for steps in (2, 4, 8, 32)}


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Between Gaussians that are fitted to two sets of images."""
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    shared = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real.clip(0)).sum()
    return float(np.square(a.mean(0) - b.mean(0)).sum() + cov_a.trace() + cov_b.trace() - 2 * shared)


def digits(scratch: Path) -> None:
    from digits import as_picture
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from sklearn.svm import SVC

    images, test_images, labels, _ = train_test_split(*load_digits(return_X_y=True), test_size=500, random_state=0)
    paths = {"mask": {}, "uniform": {"source_distribution": "uniform"}, "metric": {"path": "metric"}}
    paths["metric, scale 3"] = {"path": "metric", "options": {"scale": 3}}
    results = side_by_side([partial(one_digit_path, scratch, *each, images, labels) for each in paths.items()])
    classifier, asked = SVC().fit(images, labels), np.arange(10).repeat(50)

    def cell(samples: np.ndarray) -> str:
        flat = samples.reshape(-1, 64)
        return f"{frechet_distance(flat, test_images):.0f}, {(classifier.predict(flat) == asked).mean():.0%}"

    table = [[name, *map(cell, found.values())] for name, found in zip(paths, results, strict=True)]
    print_table(["path", *(f"{steps} steps" for steps in results[0])], table)
    print(f"500 training images are at a distance of {frechet_distance(images[:500], test_images):.0f}.")
    picture = Figure(figsize=(11, 3.2), layout="constrained")
    for row, steps in zip(picture.subplots(2, len(paths)), (2, 8), strict=True):
        for axes, name, found in zip(row, paths, results, strict=True):
            axes.imshow(as_picture(found[steps][:, :4]), cmap="gray_r")
            axes.set_title(f"{name}: {steps} steps", fontsize=10)
            axes.axis("off")
    picture.savefig("digits.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("sources").add_argument("text", type=Path)
    parts.add_parser("digits")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if options.part == "sources":
            sources(options.text, Path(scratch))
        else:
            digits(Path(scratch))


if __name__ == "__main__":
    main()
