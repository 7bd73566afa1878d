"""The posterior, the losses, their gradients and the bounds of every kind of model, with seeded random weights.

To record them, run it with the release installed:  python -m released.numbers released/VERSION/numbers.json
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from support import randomised, tiny_decoder

from jumpflow import flow
from jumpflow.flow.paths.edit import EditPath
from jumpflow.flow.paths.metric import metric_path
from jumpflow.model import DiT, Shape, Transformer

V = 7


def ours(architecture, **options):
    return lambda path: architecture(Shape(V, 16, 2, 2, 8, output_size=path.output_size, **options))


def decoder(family, **options):
    return lambda path: tiny_decoder(family, V, **options)


def mixture(source, block_size=None):
    return partial(flow.MixturePath, source, block_size=block_size)


MASK, UNIFORM = flow.MaskSource(V), flow.TokenSource.uniform(V)
MODELS = {
    "mask": (ours(Transformer), mixture(MASK)),
    "uniform": (ours(Transformer, time_conditioning=True), mixture(UNIFORM)),
    "unigram, dit": (ours(DiT, time_conditioning=True), mixture(flow.TokenSource.unigram(torch.arange(V)))),
    "hybrid": (ours(Transformer, time_conditioning=True), mixture(flow.HybridSource(V, 0.2))),
    "metric": (
        ours(Transformer, time_conditioning=True),
        partial(flow.FunctionPath, partial(metric_path, vocab_size=V, metric="index", scale=1), V, 4),
    ),
    "edits": (ours(Transformer, time_conditioning=True), partial(EditPath, V, 0)),
    "blocks": (ours(Transformer), mixture(MASK, 4)),
    "blocks of one": (ours(Transformer), mixture(MASK, 1)),
    "blocks, uniform": (ours(Transformer, time_conditioning=True), mixture(UNIFORM, 3)),
    "blocks, uniform, dit": (ours(DiT, time_conditioning=True), mixture(UNIFORM, 3)),
    "blocks, causal": (ours(Transformer, causal=True), mixture(MASK, 4)),
    "llama": (decoder("llama"), mixture(MASK)),
    "llama, no shift": (decoder("llama", shifts=False), mixture(MASK)),
    "llama, blocks": (decoder("llama"), mixture(MASK, 4)),
    "qwen3, blocks, no shift": (decoder("qwen3", shifts=False), mixture(MASK, 4)),
    "gpt2, blocks, causal": (decoder("gpt2", causal=True), mixture(MASK, 3)),
    "gpt2, blocks of one, causal": (decoder("gpt2", causal=True), mixture(MASK, 1)),
}


def numbers(name):
    """On three sequences, with prompts and padding of different lengths."""
    build_network, build_path = MODELS[name]
    path = build_path()
    network, rng = randomised(build_network(path), 0.3), np.random.default_rng(0)
    present = torch.arange(11) < torch.tensor([[11], [6], [9]])
    free = present & (torch.arange(11) >= torch.tensor([[0], [2], [5]]))
    x_1 = flow.Sequences(torch.from_numpy(rng.integers(V, size=(3, 11))), free, present)

    noised = path.noise(x_1, [0.3, 0.6, 0.9], rng.spawn(3), for_bound=False)
    loss = flow.total_loss(network, path, noised, "cross_entropy")
    loss.backward()
    found = {
        "loss": [loss.item()],
        "gradient": [each.grad.norm().item() for each in network.parameters() if each.grad is not None][:12],
    }
    found |= {bound: nats.mean(0).tolist() for bound, nats in flow.estimate_bounds(network, path, x_1).by_name.items()}
    if name != "edits":
        log_p = flow.log_posterior(network, path, noised.x_t, torch.tensor([0.7, 0.4, 0.1]))
        found["posterior"] = log_p[present][:, 0].exp().tolist()
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(numbers(name))}" for name in MODELS)
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
