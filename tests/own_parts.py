"""Parts as users might write them, with every awkward thing in them that training has to cope with."""

import numpy as np
import torch
from torch import nn

from jumpflow import flow


class Layer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.mix, self.linear = nn.Conv1d(size, size, 3, padding=1), nn.Linear(size, size)

    def forward(self, h):
        return h + self.linear(self.mix(h.mT).mT.relu())


class Awkward(nn.Module):
    """It has frozen, tied, shared, scalar and unused weights, and buffers that are saved and that are not."""

    def __init__(self, vocab_size, input_size, hidden_size):
        super().__init__()
        self.vocab_size = vocab_size
        self.embedding, self.output = nn.Embedding(input_size, hidden_size), nn.Linear(hidden_size, input_size)
        self.output.weight = self.embedding.weight
        self.blocks = nn.ModuleList(Layer(hidden_size) for _ in range(3))
        self.blocks[0].linear.requires_grad_(False)
        self.blocks[2].mix.weight = self.blocks[1].mix.weight
        self.gain = nn.Parameter(torch.tensor(0.1))
        self.unused = nn.Linear(3, 3)
        self.register_buffer("trained", torch.tensor(False))
        self.register_buffer("barrier", torch.tensor([-torch.inf]))
        self.register_buffer("offset", torch.randn(hidden_size), persistent=False)

    def forward(self, x_t, t):
        self.trained |= self.training
        h = self.embedding(x_t) + self.offset
        for block in self.blocks:
            h = block(h)
        return self.output(self.gain * h)[..., : self.vocab_size]


class Normalised(nn.Module):
    """Its running statistics change in every pass, and differ between ranks."""

    def __init__(self, vocab_size, input_size):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(input_size, 8), nn.BatchNorm1d(8), nn.Linear(8, vocab_size)

    def forward(self, x_t, t):
        return self.head(self.norm(self.embedding(x_t).mT).mT)


class FixedLength(nn.Module):
    def __init__(self, vocab_size, input_size, length):
        super().__init__()
        self.embedding, self.across = nn.Embedding(input_size, vocab_size), nn.Linear(length, length)

    def forward(self, x_t, t):
        return self.across(self.embedding(x_t).mT).mT


class DeepHead(nn.Module):
    def __init__(self, vocab_size, input_size):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(input_size, 8), Layer(8)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, vocab_size), nn.LogSoftmax(-1))

    def encode(self, tokens, t, at, free, present):
        return self.layer(self.embedding(tokens)).flatten(0, 1)[at]


class Adapted(nn.Module):
    """It has an adapter of its own kind, and attributes with names that mean something else to jumpflow."""

    def __init__(self, vocab_size, input_size, lora_rank=None):
        super().__init__()
        self.masks, self.causal = {}, True
        self.embedding = nn.Embedding(input_size, vocab_size).requires_grad_(not lora_rank)
        self.adapter = lora_rank and nn.Sequential(
            nn.Embedding(input_size, lora_rank), nn.Linear(lora_rank, vocab_size)
        )

    def forward(self, x_t, t):
        return self.embedding(x_t) + (self.adapter(x_t) if self.adapter else 0)


class TwoPasses(flow.Objective):
    """It has a scalar parameter, a buffer that changes, and a frozen reference; and it runs the network twice."""

    def __init__(self, reference, pull=0.1):
        super().__init__()
        self.reference, self.pull = reference, pull
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.register_buffer("steps", torch.tensor(0))

    def before_step(self, step, ema):
        self.steps += 1

    def forward(self, network, batch):
        first, second = batch.noise(for_bound=True), batch.noise(for_bound=True)
        total = flow.total_loss(network, batch.path, first, "elbo") / self.log_scale.exp()
        ours, theirs = (flow.row_losses(each, batch.path, second, "elbo") for each in (network, self.reference))
        total = total + first.count * self.log_scale + self.pull * (ours - theirs).abs().sum() / self.steps
        return flow.Loss(total, first.count, {"bound": ours.sum() / second.count, "steps": float(self.steps)})


class ScaledTerm(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(1))

    def forward(self, s):
        return -s.log_p_x / self.log_scale.exp() + self.log_scale


def same_as_cross_entropy(s):
    return -s.log_p_x


def doubled(s):
    return -2 * s.log_p_x


class Square(flow.Schedule):
    def kappa(self, t):
        return t**2


def by_rank(vocab_size, power=1.0):
    return flow.TokenSource(torch.arange(1, vocab_size + 1) ** -power)


def random_source(vocab_size):
    return flow.TokenSource(torch.rand(vocab_size) + torch.from_numpy(np.random.rand(vocab_size)))


def with_its_own_exponent(s, exponent=2.0):
    return -exponent * s.log_p_x


class Attached(nn.Module):
    """It holds a parameter in a plain list, hooks another, has float32 tables, and calls a helper `encode`."""

    def __init__(self, vocab_size, input_size):
        super().__init__()
        self.embedding, self.head = nn.Embedding(input_size, 8), nn.Linear(8, vocab_size)
        self.listed = [self.embedding.weight]
        nn.init.zeros_(self.head.bias).register_hook(torch.zeros_like)
        self.register_buffer("frequency", torch.full((8,), 1234.567))
        self.register_buffer("phase", 6 * torch.rand(8), persistent=False)

    def encode(self, x_t):
        return self.listed[0][x_t] + (self.frequency + self.phase).sin()

    def forward(self, x_t, t):
        return self.head(self.encode(x_t))


class Taught(flow.Objective):
    """It replaces its teacher, fills a buffer late, and takes a gradient of its own before the learner does."""

    def __init__(self, reference):
        super().__init__()
        self.teacher = reference
        self.register_buffer("first_loss", None)

    def before_step(self, step, ema):
        if step == 3:
            self.teacher, self.kept = ema(), ema()

    def forward(self, network, batch):
        noised = batch.noise()
        total = flow.total_loss(network, batch.path, noised, "cross_entropy")
        if self.first_loss is None:
            self.first_loss = total.detach() / noised.count
        (gradient,) = torch.autograd.grad(total, network.head.weight, retain_graph=True)
        theirs = flow.total_loss(self.kept if batch.step > 6 else self.teacher, batch.path, noised, "cross_entropy")
        return flow.Loss(total / self.first_loss, noised.count, {"teacher": theirs, "size": gradient.norm()})


def vowels(responses):
    return [sum(map(text.count, "aeiou")) / max(1, len(text)) for text in responses]
