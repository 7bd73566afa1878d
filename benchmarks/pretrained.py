"""Causal models as flows:  python benchmarks/pretrained.py both shakespeare.txt | loading"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from measuring import print_table, side_by_side

import jumpflow
from jumpflow.cli import main as command
from jumpflow.system.hardware import keep_freed_memory

LOADING = """
import re, sys, torch, jumpflow, jumpflow.model.decoder
def peak():  # getrusage would start from the parent's
    return 1024 * int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
before = peak()
run = jumpflow.load(sys.argv[1], device="cpu")
loaded = peak()
run.sample(num_samples=1, length=16, steps=1)
print(before, loaded, peak())
"""


def on_characters(text: Path, folder: Path, keys: dict[str, Any]) -> list[str]:
    common = {"data.train": text, "data.tokenizer": "char", "optim.n_iters": 600, "training.eval_freq": 0}
    run = jumpflow.train(common | keys | {"work_dir": folder})
    command(["eval", f"work_dir={folder}", "draws=4", f"output={folder}/result.json"])
    result = json.loads((folder / "result.json").read_text())
    cells = [f"{result[key]['bits_per_byte']:.3f}" if key in result else "" for key in ("elbo", "autoregressive")]
    if not run.config.flow.ar_weight:
        return [*cells, ""]
    samples = run.sample(sampler="speculative", num_samples=64)
    return [*cells, f"{sum(len(each.generated) for each in samples) / sum(each.calls for each in samples):.2f}"]


def both(text: Path, scratch: Path) -> None:
    runs = [{"flow.block_size": size, "flow.ar_weight": weight} for size, weight in ((1, 0), (4, 0), (4, 1), (4, 3))]
    results = side_by_side([partial(on_characters, text, scratch / str(n), keys) for n, keys in enumerate(runs)])
    table = [[*map(str, keys.values()), *cells] for keys, cells in zip(runs, results, strict=True)]
    print_table(["`flow.block_size`", "`flow.ar_weight`", "the flow's bound", "autoregressive", "tokens a pass"], table)


def loading(scratch: Path) -> None:
    """A random model of 1.7 billion parameters, in A2D's format and in shards. Mapped files count as memory."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151936}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**sizes), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weights in model.parameters():
        weights.data.copy_(0.02 * torch.randn(weights.shape[-1]))
    model.save_pretrained(scratch, max_shard_size="1GB")
    config = {"model_type": "a2d-qwen3", "architectures": ["A2DQwen3LMHeadModel"]} | sizes
    (scratch / "config.json").write_text(json.dumps(config))
    words = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *(f"w{number}" for number in range(151400))]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], mask_token="<|mask|>").save_pretrained(scratch)
    del model

    stored = sum(file.stat().st_size for file in scratch.glob("*.safetensors"))
    output = subprocess.run([sys.executable, "-c", LOADING, scratch], check=True, stdout=subprocess.PIPE, text=True)
    before, *peaks = map(int, output.stdout.split())
    cells = [f"{(peak - before) / stored:.2f}×" for peak in peaks]
    print_table(
        ["stored, GB", "imports, GB", "loading", "and a first sample"],
        [[f"{stored / 1e9:.2f}", f"{before / 1e9:.2f}", *cells]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["both", "loading"])
    parser.add_argument("paths", nargs="*", type=Path)
    options = parser.parse_args()
    keep_freed_memory()
    with TemporaryDirectory() as scratch:
        parts = {"both": partial(both, scratch=Path(scratch)), "loading": partial(loading, Path(scratch))}
        parts[options.part](*options.paths)


if __name__ == "__main__":
    main()
