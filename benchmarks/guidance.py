"""Train one model on two labels, Python and the prose of a file, and measure how guidance steers its samples.

python benchmarks/guidance.py shakespeare.txt
"""

import argparse
import json
import math
import sysconfig
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import jumpflow
from jumpflow.cli import main as command
from jumpflow.system.console import print_table

SIZE, DOCUMENT, SAMPLES = 1_000_000, 2000, 64


def trigrams(text: str) -> list[str]:
    return [text[i : i + 3] for i in range(len(text) - 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path)
    python = "".join(file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    texts = {"python": python[:SIZE], "prose": parser.parse_args().prose.read_text("utf-8")[:SIZE]}
    counts = {label: Counter(trigrams(text)) for label, text in texts.items()}

    def lean(text: str) -> float:
        """By character trigrams, which the model has no part in: nats a character in favour of Python."""
        return sum(math.log((counts["python"][g] + 1) / (counts["prose"][g] + 1)) for g in trigrams(text)) / max(
            1, len(text)
        )

    with TemporaryDirectory() as scratch:
        rows = [
            {"text": text[i : i + DOCUMENT], "kind": label}
            for label, text in texts.items()
            for i in range(0, len(text), DOCUMENT)
        ]
        Path(scratch, "both.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        keys = [
            "data.label_column=kind",
            "data.crop=random",
            "model.length=32",
            "training.batch_size=32",
            "optim.n_iters=500",
        ]
        command(["train", f"data.train={scratch}/both.jsonl", f"work_dir={scratch}/run", *keys])
        run, table = jumpflow.load(f"{scratch}/run"), []
        for weight in (0, 0.5, 1, 2, 4):
            table.append([str(weight)])
            for label, sign in (("python", 1), ("prose", -1)):
                leans = [
                    lean(sample.text)
                    for sample in run.sample(label=label, guidance=weight, num_samples=SAMPLES, batch_size=SAMPLES)
                ]
                table[-1] += [f"{sum(sign * x > 0 for x in leans) / SAMPLES:.0%}", f"{sum(leans) / SAMPLES:+.2f}"]
    print_table(["w", "label=python: classed so", "mean lean", "label=prose: classed so", "mean lean"], table)


if __name__ == "__main__":
    main()
