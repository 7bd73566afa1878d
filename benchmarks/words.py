"""How many of a run's sampled words are real. Further arguments are keys of `jumpflow sample`.

python benchmarks/words.py runs/docstrings.txt work_dir=runs/quickstart sampler=entropy_bounded temperature=0.85
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from jumpflow.cli import main


def words(text: str) -> list[str]:
    return re.findall(r"[A-Za-z]{4,}", text)


if __name__ == "__main__":
    corpus, *keys = sys.argv[1:]
    known = set(words(Path(corpus).read_text(encoding="utf-8")))
    with tempfile.TemporaryDirectory() as folder:
        main(["sample", *keys, f"output={folder}/samples.jsonl"])
        with open(f"{folder}/samples.jsonl", encoding="utf-8") as lines:
            drawn = [word for line in lines for word in words(json.loads(line)["text"])]
    real, distinct = sum(word in known for word in drawn) / len(drawn), len(set(drawn)) / len(drawn)
    print(f"Of {len(drawn):,} words of four letters or more, {real:.0%} are in the corpus and {distinct:.0%} distinct.")
