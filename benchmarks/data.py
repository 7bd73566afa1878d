"""How the time and memory of preparing and reading data grow with the corpus. It needs Linux.

python benchmarks/data.py --megabytes 50 500
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from jumpflow.batches.examples import Examples
from jumpflow.batches.layout import Layout
from jumpflow.config.data import DataConfig
from jumpflow.data.documents import PIECE
from jumpflow.system.console import print_table
from jumpflow.tokens.pretrained import hub_tokenizer
from jumpflow.tokens.store import Store
from jumpflow.tokens.tokenizers import Bytes

TOKENIZER = "openai-community/gpt2"
DOCUMENT = 2000  # characters, as in web text
TRAIN = [
    "optim.n_iters=20",
    "training.num_samples=0",
    "training.eval_tokens=256",
    "training.batch_size=2",
    "model.n_blocks=1",
]


def measured(*arguments: str) -> tuple[float, float]:
    """A command's seconds, and its peak of memory that is not a mapped file's, in MB."""
    started, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, "-m", "jumpflow", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.02)
    assert process.returncode == 0, arguments
    return time.perf_counter() - started, peak / 1024


def tokenizer_speed(texts: list[str], cache: str) -> float:
    """MB/s of the library's fastest batch call alone, on text in memory, with the ids left inside it."""
    backend = hub_tokenizer(TOKENIZER, False, cache).backend
    backend.encode_batch_fast(texts)
    started = time.perf_counter()
    for _ in range(3):
        backend.encode_batch_fast(texts, add_special_tokens=False)
    return 3 * sum(len(text.encode()) for text in texts) / 1e6 / (time.perf_counter() - started)


def preparation(sizes: list[int], scratch: Path) -> None:
    text = "".join(file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    line, cache, rows = text.replace("\n", " "), str(scratch / "cache"), []
    documents = [text[i : i + DOCUMENT] for i in range(0, len(text), DOCUMENT)]
    forms = {
        "one-line.txt": (line, [line[i : i + PIECE] for i in range(0, len(line), PIECE)]),
        "documents.jsonl": ("".join(json.dumps({"text": document}) + "\n" for document in documents), documents),
    }
    for name, (block, texts) in forms.items():
        for size in sizes:
            copies = round(size * 1e6 / len(text.encode()))
            with (scratch / name).open("w", encoding="utf-8") as file:
                file.writelines(block for _ in range(copies))
            keys = [f"data.train={scratch / name}", f"data.tokenizer={TOKENIZER}", f"data.cache_dir={cache}"]
            own = tokenizer_speed(texts, cache)
            seconds, memory = measured("prepare", *keys)
            training = measured("train", *keys, *TRAIN, f"work_dir={scratch / f'{name}-{size}'}")[1]
            speed = copies * len(text.encode()) / 1e6 / seconds
            rows.append(
                [
                    name,
                    str(size),
                    f"{seconds:.1f}",
                    f"{speed:.2f}",
                    f"{speed / own:.0%}",
                    f"{memory:.0f}",
                    f"{training:.0f}",
                ]
            )
    print_table(["file", "MB", "seconds", "MB/s", "of the tokenizer's own", "prepare (MB)", "train (MB)"], rows)


def late_start(scratch: Path) -> None:
    """From opening a store of 10 billion tokens, a sparse file, to a batch of 512 rows of 1,024."""
    (file := scratch / "tokens.bin").touch()
    os.truncate(file, 2 * 10**10)
    times: dict[int, list[float]] = {0: [], 1_000_000: []}
    for seed in range(9):
        for step, taken in times.items():
            started = time.perf_counter()
            store = Store(np.asarray(np.memmap(file, np.uint16, "r")), np.empty(0), [], np.empty(0), {"longest": 0})
            examples = Examples([store], Layout("packed", 1024, Bytes()), DataConfig(), seed)
            for index in range(step * 512, (step + 1) * 512):
                examples.sequence(index, np.random.default_rng([seed, index]))
            taken.append(time.perf_counter() - started)
    print_table(
        ["first step", "ms to its batch (median of 9)"],
        [[f"{s:,}", f"{statistics.median(t) * 1e3:.0f}"] for s, t in times.items()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    with TemporaryDirectory() as folder:
        preparation(parser.parse_args().megabytes, Path(folder))
        late_start(Path(folder))
