"""Our own two networks. test_contract.py has what holds for every network."""

import pytest
import torch
import yaml
from support import ROOT, randomised

from jumpflow.model import DiT, Shape, Transformer
from jumpflow.model.mixing import rotary_table
from jumpflow.system.kernels import norm, rotated, squared_relu


def encode(network, tokens, at=None, present=None, t=0.3):
    at = torch.arange(tokens.numel()) if at is None else at
    return network.encode(tokens, torch.full((len(tokens),), t), at, torch.ones_like(tokens, dtype=torch.bool), present)


@pytest.fixture(params=[Transformer, DiT])
def architecture(request):
    return request.param


def test_attention_is_bidirectional_and_knows_positions(architecture):
    network, tokens = (
        randomised(architecture(Shape(9, 16, 1, 2, cond_dim=4)), 0.3),
        torch.zeros(1, 20, dtype=torch.long),
    )
    states = [encode(network, tokens.index_fill(1, torch.tensor(place), 1))[0] for place in (10, 15)]
    assert not torch.allclose(states[0], encode(network, tokens)[0], atol=1e-5)
    assert not torch.allclose(*states, atol=1e-5)


@pytest.mark.parametrize("timed", [False, True])
def test_time_matters_only_if_it_is_an_input(architecture, timed):
    network, tokens = randomised(architecture(Shape(9, 16, 1, 2, time_conditioning=timed))), torch.randint(9, (1, 6))
    assert torch.equal(encode(network, tokens, t=0.1), encode(network, tokens, t=0.9)) != timed


ROTARY = rotary_table(8, 6, torch.float64, torch.device("cpu"))[:, 3:8]


def turned(x):
    """Each pair (i, i + d/2) as a complex number, times e^(i·position·frequency)."""
    angles = torch.arange(3, 8)[:, None, None] * 10000 ** (-torch.arange(3).double() / 3)
    z = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag], dim=-1)


@pytest.mark.parametrize("scale", [1, 1e-3])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (squared_relu, lambda x: x.relu() ** 2),
        (norm, lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()),
        (lambda x: rotated(x, ROTARY), turned),
    ],
    ids=["squared_relu", "norm", "rotated"],
)
def test_a_layer_with_its_own_gradient_is_its_formula(ours, plain, scale):
    torch.manual_seed(0)
    whole = (scale * torch.randn(2, 5, 3, 2, 6).double()).requires_grad_()
    x, upstream = whole[:, :, 1], torch.randn(2, 2, 5, 6).double().transpose(1, 2)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, upstream)) for y in (ours(x), plain(x))))
    torch.testing.assert_close(ours(x.detach()), plain(x))


def test_the_small_dit_has_the_published_size():
    """MDLM has 169,627,218 parameters, of which 769 are the mask's logit."""
    sizes = yaml.safe_load((ROOT / "configs/model/small.yaml").read_text())
    assert sizes.pop("length") == 1024
    with torch.device("meta"):
        assert sum(p.numel() for p in DiT(Shape(50257, **sizes)).parameters()) == 169_627_218 - 769


def test_calling_a_network_gives_all_its_logits(architecture):
    network, tokens = randomised(architecture(Shape(9, 16, 2, 2, time_conditioning=True))), torch.randint(9, (3, 7))
    expected = network.head(encode(network, tokens)).view(3, 7, 9)
    torch.testing.assert_close(network(tokens, torch.full((3,), 0.3)), expected)
