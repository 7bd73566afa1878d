"""What would matter on GPUs, as far as a CPU can count it:  python benchmarks/scale.py [PART ...]

The parts are saves, lora, logits and graphs. Nothing here is a timing.
"""

import argparse
import gc
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from contenders import Case
from gpu_stages import QWEN, TINY_QWEN, Bench
from measuring import peak_bytes, print_table
from torch import Tensor
from torch._inductor import compile_fx, metrics
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jumpflow
from jumpflow import flow
from jumpflow.checkpoints.history import History
from jumpflow.flow import draw, fused
from jumpflow.flow.chains import NextTokens
from jumpflow.flow.decoding import LeftToRight, Query
from jumpflow.flow.losses import TERMS, Scoring
from jumpflow.model import Shape, Transformer
from jumpflow.system.compiling import compiling
from jumpflow.system.hardware import CPU
from jumpflow.system.ranks import Ranks
from jumpflow.training.saving import Saver
from jumpflow.training.workdir import WorkDir

POSITIONS, VOCABULARY = 192, 4096
SPARSE = (
    "gather",
    "scatter",
    "index_fill",
    "searchsorted",
    "empty",
    "zeros",
    "detach",
)  # in the names of operators that touch few logits


def _saving_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    bench, table = Bench(Case(4, 256, 32, 4, CPU, torch.float32, 8191), 0, True), []
    for strategy in ("ddp", "fsdp"):
        ranks = Ranks(rank, 2)
        learner = bench.learner(bench.blueprint({"training.strategy": strategy}), ranks=ranks)
        learner.step(1)
        saver = Saver(learner, WorkDir(Path(folder, strategy)))
        added = peak_bytes(lambda: saver.save(1, {}, asdict(History()), False), CPU)  # noqa: B023
        size = 4 * sum(each.numel() for each in learner.parameters.values())
        table.append([strategy.upper(), *(f"{each / size:.1%}" for each in ranks.gathered(added))])
    if not rank:
        print_table(["what a save adds, of the model's size", "on the rank that writes", "on another"], table)
    learner = saver = None  # DDP must go before its group
    gc.collect()
    dist.destroy_process_group()


def saves(scratch: Path) -> None:
    torch.multiprocessing.spawn(_saving_rank, (str(scratch),), 2)


def _write_decoder(folder: Path, family: str, sizes: dict[str, Any]) -> int:
    """With random weights in bfloat16. Returns their number."""
    import tokenizers
    import transformers

    words = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "<|endoftext|>"]
    transformers.Qwen2Tokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[]).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(family, **sizes | {"vocab_size": len(words), "eos_token_id": 256})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def _live_bytes() -> int:
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def lora(scratch: Path) -> None:
    """All the tensors that a job holds between its steps, and while it draws its rollouts. The adapter has rank 4."""
    frozen, seen = _write_decoder(scratch / "lm", "qwen2", QWEN | {"num_hidden_layers": 2}), []

    def reward(responses: list[str]) -> list[float]:
        seen.append(_live_bytes())
        return [float(len(each)) for each in responses]

    common = {"init_from": scratch / "lm", "model.lora_rank": 4, "optim.n_iters": 5, "training.batch_size": 1}
    common |= {"model.length": 8, "training.eval_freq": 0, "optim.optimizer": "adamw", "logging.log_freq": 1}
    rl = {"experiment": "rl", "rl.reward": reward, "flow.options.group_size": 2}
    table, texts = [], [f"text {number}" for number in range(20)]
    for name, keys in (("fine-tuning", {"training.snapshot": 2}), ("reinforcement learning", rl)):
        table.append([name])
        for precision in ("float32", "bfloat16"):
            seen.clear()
            before, own = _live_bytes(), {"work_dir": scratch / f"{name} {precision}", "training.precision": precision}
            jumpflow.train(common | keys | own, texts=texts, callbacks=[lambda _: seen.append(_live_bytes())])
            table[-1].append(f"{(max(seen) - before) / frozen:.2f}")
    print_table(["bytes per frozen parameter, with LoRA", "computing in float32", "in bfloat16"], table)


class Traffic(TorchDispatchMode):
    """The bytes that operators read and write in tensors that are as large as the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view and not any(name in op.__name__ for name in SPARSE):
            tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
            self.bytes += sum(each.nbytes for each in tensors if each.numel() >= POSITIONS * VOCABULARY // 2)
        return result


def _moved(work: Callable[[], Any], compiled: tuple[Any, str, Callable[..., Any]] | None = None) -> str:
    """`compiled` names the function that compiles, with a stand-in for it. Its bytes are the compiler's own count."""
    metrics.reset()
    if compiled:
        torch.compiler.reset()
        with compiling(True), torch._inductor.config.patch(fx_graph_cache=False), _compilers_count():
            work()
    with patch.object(*compiled) if compiled else compiling(False), compiling(bool(compiled)), Traffic() as eager:
        work()
    return f"{(eager.bytes + metrics.num_bytes_accessed) / (POSITIONS * VOCABULARY):.0f}"


@contextmanager
def _compilers_count() -> Iterator[None]:
    """It counts only while it would log the count."""
    log = compile_fx.inductor_metrics_log
    with patch.object(log, "isEnabledFor", return_value=True), patch.object(log, "info"):
        yield


def logits(scratch: Path) -> None:
    """A loss is in bfloat16, and has the head's three products. A draw starts from float32 logits."""
    table, network = [], Transformer(Shape(VOCABULARY, 16, 1, 2))
    x_1 = flow.Sequences.of(torch.randint(VOCABULARY, (1, POSITIONS)))
    losses = [(flow.MaskSource(VOCABULARY), "cross_entropy")]
    for source, name in losses + [(flow.TokenSource.uniform(VOCABULARY), name) for name in TERMS]:
        path = flow.MixturePath(source)
        noised = path.noise(x_1, [1.0], [np.random.default_rng(0)], for_bound=True)
        scoring = Scoring(network, path, noised, torch.randn(POSITIONS, 16, requires_grad=True))

        def loss(scoring: Scoring = scoring, name: str = name) -> None:
            with torch.autocast("cpu", torch.bfloat16):
                scoring.total(TERMS[name])

        compiled = (fused, "_by_the_compiler", lambda scoring, term, logits: (0, logits.padded))
        table.append(
            [f"`{name}`, {'mask' if source.masks else 'uniform'} source", _moved(loss), _moved(loss, compiled)]
        )

    values, rngs = torch.randn(POSITIONS, VOCABULARY), np.random.default_rng(0).spawn(POSITIONS)
    for name, shaping in (("greedy", flow.Shaping(0)), ("at temperature 1", flow.Shaping())):
        ask, queries = flow.Ask(np.arange(POSITIONS), 0), [Query(None, flow.AskNext(1, draw=True), 0)] * POSITIONS
        answers = [NextTokens(values[:1], values[:0].view(1, 0, VOCABULARY), shaping)] * POSITIONS
        causal = _moved(lambda: LeftToRight(1).with_draws(queries, rngs, values, answers))  # noqa: B023
        table.append([f"a causal draw, {name}", causal, causal])

        def drawn(ask: flow.Ask = ask, shaping: flow.Shaping = shaping) -> None:
            draw.draw_tokens([ask], rngs[:1], [(slice(None), values)], shaping)

        compiled = (draw, "most_probable", lambda logits: torch.zeros(POSITIONS, 3))
        table.append([f"a flow's draw with its probability, {name}", _moved(drawn), _moved(drawn, compiled)])
    print_table(["bytes moved per logit", "eager", "compiled"], table)


def graphs(scratch: Path) -> None:
    """Prompts of several lengths, alone and in batches, with the cache. A graph break would add a graph."""
    sizes = TINY_QWEN | {"num_hidden_layers": 12, "hidden_size": 112}
    for family in ("qwen2", "qwen3", "gpt2"):
        _write_decoder(scratch / family, family, sizes | ({"num_key_value_heads": 14} if family == "gpt2" else {}))
    for architecture in ("transformer", "dit"):
        keys = {"model.architecture": architecture, "model.n_blocks": 12, "flow.block_size": 4, "flow.ar_weight": 1}
        keys |= {"optim.n_iters": 2, "training.eval_freq": 0, "data.tokenizer": "bytes", "model.length": 32}
        jumpflow.train(keys | {"work_dir": scratch / architecture}, texts=[f"{n} text " * 20 for n in range(20)])
    table = []
    logging.disable(logging.WARNING)  # of samples that are cut off
    for name in ("qwen2", "qwen3", "gpt2", "transformer", "dit"):
        torch.compiler.reset()
        plain, compiled = (jumpflow.load(scratch / name, compile=on) for on in (False, True))
        (counters := torch._dynamo.utils.counters).clear()
        asked = [
            {"prompt": prompts, "sampler": sampler, "temperature": 0, "num_samples": 1, "max_new_tokens": 12}
            for prompts in (["a"], ["a longer one"], ["ab", "abcd", "c"])
            for sampler in ("autoregressive", "speculative", "confidence")
        ]
        same = all(plain.sample(**keys) == compiled.sample(**keys) for keys in asked)
        table.append([name, str(counters["stats"]["unique_graphs"]), json.dumps(same)])
    print_table(["cached decoder", "graphs", "the same samples"], table)


def main() -> None:
    parts = {each.__name__: each for each in (saves, lora, logits, graphs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    for name in parser.parse_args().parts or parts:
        with TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
