"""The stages of gpu.py. All train on random tokens, and print each result as soon as they have it."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch._functorch.config
import torch.distributed as dist
from baseline import Baseline
from contenders import Case
from measuring import matmul_peak, peak_bytes, seconds
from torch.nn.attention import SDPBackend, sdpa_kernel

from jumpflow.batches.examples import Examples
from jumpflow.config.fields import build
from jumpflow.config.inference import SampleOptions
from jumpflow.config.train import TrainConfig
from jumpflow.model.lora import with_new_adapter
from jumpflow.parts.blueprint import Blueprint
from jumpflow.parts.weights import State, tensors_of
from jumpflow.sampling.generate import Sampling
from jumpflow.sampling.prompts import Prompt
from jumpflow.system.hardware import name_of, pick_device, pick_dtype
from jumpflow.system.ranks import Ranks
from jumpflow.tokens.store import Store
from jumpflow.tokens.tokenizers import Identity
from jumpflow.training.learner import Learner

WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}  # Qwen2.5-0.5B
QWEN |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
TINY_QWEN = QWEN | {"hidden_size": 56, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 100}


@dataclass(frozen=True)
class Bench:
    case: Case
    steps: int
    """So many are timed together, since the host runs ahead of the device."""
    is_small: bool

    def blueprint(self, more: dict[str, Any] | None = None) -> Blueprint:
        """The default recipe, at the size of `model=small`."""
        case = self.case
        keys = {"model.n_blocks": case.layers, "model.hidden_size": case.width, "model.n_heads": case.width // 64}
        keys |= {"model.length": case.length, "training.batch_size": case.rows, "model.compile": case.compiled}
        return Blueprint(build(TrainConfig, keys | (more or {})), Identity(case.vocab_size, None))

    def learner(self, blueprint: Blueprint, state: State | None = None, ranks: Ranks = Ranks()) -> Learner:
        """Documents have lengths from half of the model's up, so that batches are padded."""
        rng, length, size = np.random.default_rng(0), blueprint.config.model.length, blueprint.tokenizer.vocab_size
        documents = [rng.integers(size, size=rng.integers(length // 2, length)) for _ in range(256)]
        examples = Examples([Store.in_memory(documents)], blueprint.layout, blueprint.config.data, 0)
        return Learner(blueprint, examples, state, self.case.device, ranks)

    def report(self, name: str, step: Callable[[int], Any], tokens: float, flops: float = 0, peak: float = 1) -> None:
        numbers = count(1)
        first = seconds(lambda: [step(next(numbers)) for _ in range(3)])
        each = seconds(lambda: [step(next(numbers)) for _ in range(self.steps)]) / self.steps
        memory = peak_bytes(lambda: step(next(numbers)), self.case.device)
        share = f", {flops / each / peak:.0%} of the peak" if flops else ""
        print(f"{name}: {tokens / each:,.0f} tokens/s{share}; a step adds {memory / 1e9:.2f} GB;", end=" ")
        print(f"the first three take {first:.0f} s.")


def training(bench: Bench) -> None:
    case, tokens = bench.case, bench.case.rows * bench.case.length
    peak = (
        matmul_peak(case.device, case.dtype, [(64, 64, 64)]) if bench.is_small else matmul_peak(case.device, case.dtype)
    )
    hardware = torch.cuda.get_device_name() if case.device.type == "cuda" else case.device.type
    print(f"{hardware}, torch {torch.__version__}. The peak is {peak / 1e12:,.2f} TFLOP/s in {name_of(case.dtype)}.")
    print(f"{case.layers} × {case.width}, with {case.rows} sequences of {case.length:,} tokens:")
    masked, dense = 3 * case.flops(0.5, 1), 3 * case.flops(1, 1)
    bench.report("the default recipe", bench.learner(bench.blueprint()).step, tokens, masked, peak)

    baseline = Baseline(case.blueprint({"flow.loss_function": "cross_entropy"}), case.device, case.dtype)
    x_1 = torch.randint(case.vocab_size, (case.rows, case.length), device=case.device)
    bench.report("the baseline", lambda step: baseline.step(step, x_1), tokens, dense, peak)

    uniform = {"flow.source_distribution": "uniform", "flow.loss_function": "elbo"}
    bench.report("the uniform source, by its ELBO", bench.learner(bench.blueprint(uniform)).step, tokens, dense, peak)

    torch.compiler.reset()
    # The key of this cache does not cover the choice of a kernel.
    with sdpa_kernel(WITHOUT_CUDNN), torch._functorch.config.patch(enable_autograd_cache=False):
        bench.report(
            "the default, without cuDNN attention", bench.learner(bench.blueprint()).step, tokens, masked, peak
        )


def decoder(bench: Bench) -> None:
    """Blocks of four, on padded sequences. Most batches have a length that is no multiple of eight."""
    if not find_spec("transformers"):
        return print("The decoder is left out, since transformers is not installed.")
    from transformers import Qwen2Config

    theirs = Qwen2Config(**(TINY_QWEN if bench.is_small else QWEN))
    theirs.shifts, theirs.mask_token_id = True, None
    keys = {"model.architecture": "decoder", "flow.block_size": 4, "flow.ar_weight": 1.0, "optim.optimizer": "adamw"}
    keys |= {"data.rows": "document", "model.length": bench.case.length // 2, "training.batch_size": 4}
    config = bench.blueprint(keys).config
    plain = Blueprint(config, Identity(theirs.vocab_size, None), pretrained=theirs.to_json_string(use_diff=False))
    weights = {
        name: torch.empty(each.shape, dtype=torch.bfloat16, device=bench.case.device).normal_(each.ndim == 1, 0.02)
        for name, each in tensors_of(plain.skeleton()).items()
    }
    adapted = plain.with_keys({"model.lora_rank": 16})
    learner = bench.learner(adapted, with_new_adapter(weights, tensors_of(adapted.skeleton()), 0))
    parameters = sum(each.numel() for each in learner.network.parameters())
    held = sum(each.nbytes for each in learner.network.parameters())
    print(f"A random decoder of {parameters / 1e9:.2f}B parameters, with LoRA, in {held / parameters:.2f} bytes each:")
    bench.report("training", learner.step, 4 * 0.75 * config.model.length)

    model, new_tokens = learner.ema_model(), 4 if bench.is_small else 32
    keys = {"sampler": "autoregressive", "top_p": 0.9, "max_new_tokens": new_tokens}
    list(Sampling(model, SampleOptions(**keys | {"max_new_tokens": 2}), [Prompt(ids=(1,))]))
    for sequences, has_cudnn in product((1, 16), (False, True)):
        sampling = Sampling(model, SampleOptions(**keys, num_samples=sequences), [Prompt(ids=(1, 2, 3))])
        with nullcontext() if has_cudnn else sdpa_kernel(WITHOUT_CUDNN):
            time = seconds(partial(list, sampling))  # only once, as cuDNN makes a plan for each new length
        way = "with top_p" if has_cudnn else "without cuDNN attention"
        print(f"decoding {sequences} at once, {way}: {sequences * new_tokens / time:,.0f} tokens/s.")


def saving(bench: Bench) -> None:
    from jumpflow.checkpoints.history import History
    from jumpflow.training.saving import Saver
    from jumpflow.training.workdir import WorkDir

    learner = bench.learner(bench.blueprint())
    with TemporaryDirectory() as scratch:
        saver = Saver(learner, folder := WorkDir(Path(scratch)))
        for step in (1, 2):  # a run's first save is waited for
            learner.step(step)
            waited = seconds(lambda: saver.save(step, {}, asdict(History()), is_best=True))  # noqa: B023
        written = seconds(saver.wait)
        print(f"A save of {folder.latest.stat().st_size / 1e9:.2f} GB holds training up for {waited:.1f} s,", end=" ")
        print(f"and then takes {written:.1f} s in the background.")

        checkpoint = folder.resumable()
        resumed = bench.learner(checkpoint.blueprint, checkpoint.weights("raw")[1])
        resumed.restore(checkpoint.ema, checkpoint.training)
    losses = [[_loss(each, step) for step in (3, 4)] for each in (learner, resumed)]
    print("The losses of two more steps, unbroken: {}; and resumed: {}.".format(*losses))
    np.testing.assert_allclose(*losses, rtol=1e-3)


def ranks(bench: Bench) -> None:
    """Over a group of one rank, and by NCCL on a GPU."""
    case = bench.case
    backend = "cpu:gloo,cuda:nccl" if case.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    losses = {}
    for name, strategy in (("no group", "ddp"), ("DDP", "ddp"), ("FSDP", "fsdp")):
        group = Ranks(is_group_of_one=name != "no group")
        learner = bench.learner(bench.blueprint({"training.strategy": strategy}), ranks=group)
        bench.report(name, learner.step, case.rows * case.length)
        losses[name] = _loss(learner, 100)
        assert learner.checkpoint(100, {}, {}, with_frozen=True).model.keys() == learner.parameters.keys()
        del learner
    print(f"The last losses: {losses}.")
    np.testing.assert_allclose(list(losses.values()), losses["no group"], rtol=1e-2)
    dist.destroy_process_group()


def sampling(bench: Bench) -> None:
    case = bench.case
    model, steps = bench.learner(bench.blueprint({"model.compile": False})).ema_model(), case.length // 8
    ways: dict[str, dict[str, Any]] = {"sampling": {}, "without cuDNN attention": {}}
    ways |= {"cuda_graph=true": {"cuda_graph": True}} if case.device.type == "cuda" else {}
    for name, options in ways.items():
        keys = {"num_samples": case.rows, "steps": steps} | options
        with sdpa_kernel(WITHOUT_CUDNN) if "cuDNN" in name else nullcontext():
            drawing = Sampling(model, SampleOptions(**keys), [Prompt()])
            first, second = (seconds(lambda: list(drawing)) for _ in range(2))  # noqa: B023
        print(f"{name}, in {steps} steps: {case.rows * case.length / second:,.0f} tokens/s;", end=" ")
        print(f"the first run takes {first:.1f} s.")


def _loss(learner: Learner, step: int) -> float:
    total, tokens = learner.step(step).read()["loss"]
    return round(total / tokens, 5)


STAGES = {each.__name__: each for each in (training, decoder, saving, ranks, sampling)}


def run(stage: str, is_small: bool) -> None:
    device = pick_device("cuda" if torch.cuda.is_available() else "cpu")
    case = Case(12, 768, 1024, 16, device, pick_dtype(None, device), compiled=True)
    small = replace(case, layers=2, width=64, length=32, rows=4, vocab_size=100, compiled=False)
    STAGES[stage](Bench(small, 2, True) if is_small else Bench(case, 10, False))


if __name__ == "__main__":
    run(sys.argv[1], "--small" in sys.argv)
