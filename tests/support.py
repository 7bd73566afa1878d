"""Running the commands, in this process and in real ones."""

import contextlib
import io
import json
import os
import random
import string
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import yaml
from forked import Forked, run_on_ranks

from jumpflow.cli import main
from jumpflow.system import console
from jumpflow.tokens.tokenizers import train_bpe

ROOT = Path(__file__).parents[1]
MAIN = str(ROOT / "jumpflow/__main__.py")
PYTHONPATH = os.pathsep.join([str(ROOT), str(ROOT / "tests/children")])
SMALL = [
    *("model.hidden_size=32", "model.n_blocks=2", "model.n_heads=2", "model.length=16", "model.cond_dim=16"),
    *("data.tokenizer=char", "training.batch_size=8", "training.eval_tokens=128", "training.num_samples=1"),
    *("training.device=cpu", "training.precision=float32", "optim.n_iters=8", "logging.log_freq=2"),
]
KEYS = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in SMALL)}


def write_corpus(path, lines=400, seed=0):
    rng = random.Random(seed)
    parts = [["the cat", "a dog", "one bird"], ["sees", "likes", "finds"], ["the moon", "a tree", "some fish"]]
    path.write_text("".join(" ".join(map(rng.choice, parts)) + ".\n" for _ in range(lines)))
    return path


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_masked_lm(folder, family="bert", **more):
    """A tiny Hugging Face encoder with random weights, over bytes."""
    import transformers

    special = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<m>", "pad_token": "<p>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_bpe([], 257).backend, model_max_length=30, **special
    )
    sizes = {
        "vocab_size": 264,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
    theirs = transformers.AutoModelForMaskedLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes, **ids, **more)
    ).eval()
    theirs.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return theirs, tokenizer


def causal_config(family, vocab_size):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": family == "llama"}
    if family == "qwen3":
        sizes["head_dim"] = 16
    return transformers.AutoConfig.for_model(
        family, vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, initializer_range=0.2, **sizes
    )


def tiny_decoder(family, vocab_size, shifts=True, **options):
    from jumpflow.model.decoder import Decoder

    config = causal_config(family, vocab_size)
    config.shifts, config.mask_token_id = shifts, None
    return Decoder(config.to_json_string(use_diff=False), 16, 0.0, **options)


def write_causal_lm(folder, family, starts_texts=False):
    """A tiny Hugging Face decoder with random weights and a chat template. It has 260 tokens, and 264 outputs."""
    import transformers

    template = (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    backend = train_bpe([], 257).backend
    backend.add_special_tokens(["<|spare|>", "<|turn|>", "<|end|>"])
    backend.encode_special_tokens = False
    first = {"bos_token": "<|spare|>", "add_bos_token": True} if starts_texts else {}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template, **first
    )
    config = causal_config(family, 264)
    config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return theirs


def write_llama2(folder):
    """A tiny random Llama whose tokenizer is of Llama 2's kind: it has a BOS, and puts a space before every text."""
    import tokenizers
    import transformers
    from tokenizers import decoders, normalizers, processors

    space = "\u2581"
    merges = [(space, "o"), (space + "o", "w"), (space + "ow", "l"), (space, "a"), (space + "a", "n"), ("a", "w")]
    merges += [(space, space), ("i", "s"), (space, "is")]
    names = ["<unk>", "<s>", "</s>", space, *string.ascii_letters, *",.?:/[]\n", *map("".join, merges)]
    model = tokenizers.models.BPE({name: number for number, name in enumerate(names)}, merges, unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    backend.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[I] {{ m.content }} [/I]"
        "{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
    ).save_pretrained(folder)
    config = causal_config("llama", len(names))
    config.bos_token_id, config.eos_token_id, config.tie_word_embeddings = 1, 2, False
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.save_pretrained(folder)
    return theirs


def write_bytes_lm(folder):
    """`write_causal_lm`'s model, without the outputs that are no token."""
    theirs = write_causal_lm(folder, "gpt2")
    theirs.resize_token_embeddings(260)
    theirs.save_pretrained(folder)
    return theirs


@torch.no_grad()
def causal_nats(theirs, ids, first):
    """What a model of transformers charges for the ids from `first` on."""
    ids = torch.tensor(ids)
    logits = theirs(ids[None]).logits[0, first - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, ids[first:], reduction="sum").item()


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def saved(folder, name="checkpoint.pth"):
    return torch.load(Path(folder, "checkpoints", name), weights_only=True)


def losses(folder):
    """The lines of metrics, without what depends on the clock."""
    lines = read_jsonl(Path(folder, "metrics.jsonl"))
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def assert_same_run(a, b, tolerance=0.0):
    for part in ("step", "model", "ema"):
        torch.testing.assert_close(saved(a)[part], saved(b)[part], atol=tolerance, rtol=0)
    torch.testing.assert_close(losses(a), losses(b), atol=tolerance, rtol=0)


def snapshot(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path(folder).rglob("*") if file.is_file()}


def randomised(network, scale=0.2):
    """Zero-initialised layers would hide most faults."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * scale
    return network.eval()


@torch.no_grad()
def run_to_the_end(engine, requests, after_step=lambda: None):
    """The tokens of the requests, or of those that have taken their places in the list."""
    for request in requests:
        engine.add(request)
    while engine.slots:
        engine.step()
        after_step()
    return np.array([request.sequence.tokens for request in requests])


def played(film):
    """A replay's tokens at each of its frames."""
    tokens = []
    for frame in film["frames"]:
        for at, count, texts in frame:
            tokens[at : at + count] = texts
        yield list(tokens)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def shared(name):
    if not (path := ROOT.parent / "shared" / name).exists():
        pytest.skip(f"{name} is outside data, and is not beside this checkout")
    return path


def from_hub(name):
    """Skip where the hub cannot be reached."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return name


class Output(NamedTuple):
    out: str
    err: str


class Commands:
    def __init__(self, corpus):
        self.small = [*SMALL, f"data.train={corpus}"]

    def __call__(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        # `shown` leaves the logger as it was, so that caplog goes on working.
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), console.shown():
            main([str(argument) for argument in arguments])
        return Output(out.getvalue(), err.getvalue())

    def error(self, *arguments):
        """The message of a command that must be refused."""
        with pytest.raises(SystemExit) as stop:
            self(*arguments)
        message = stop.value.code
        assert isinstance(message, str) and message.count("\n") <= 1, message
        return message

    def train(self, folder, *keys):
        self("train", *self.small, f"work_dir={folder}", *keys)
        return Path(folder)

    def evaluate(self, folder, *keys):
        self("eval", f"work_dir={folder}", "output=result.json", *keys)
        return json.loads(Path("result.json").read_text())

    def sample(self, folder, *keys):
        self("sample", f"work_dir={folder}", "output=samples.jsonl", *keys)
        return read_jsonl("samples.jsonl")

    def start(
        self, *arguments, ranks=None, launcher=("--standalone",), program=("-m", "jumpflow"), env=None, **options
    ):
        """A process of its own, under torchrun if `ranks` is given. With no further option, it is forked."""
        if not (ranks or env or options) and program == ("-m", "jumpflow"):
            return Forked(MAIN, arguments, {"PYTHONPATH": PYTHONPATH})
        torchrun = ["-m", "torch.distributed.run", *launcher, f"--nproc_per_node={ranks}"] if ranks else []
        command = [sys.executable, *torchrun, *program, *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": PYTHONPATH} | (env or {})
        return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)

    def finish(self, process, status=0):
        try:
            output = Output(*process.communicate(timeout=900))
        finally:
            process.terminate()
        assert process.returncode == status, output.err
        return output

    def on_ranks(self, ranks, *arguments, script=MAIN, status=0):
        found, *output = run_on_ranks(script, arguments, ranks)
        assert found == status, output[1]
        return Output(*output)

    def spawn(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)
