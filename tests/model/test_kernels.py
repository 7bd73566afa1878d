"""The choice of product and of precision, and that no choice changes more than the rounding."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_run, losses, saved

import jumpflow
from jumpflow.model.mixing import rotary_table
from jumpflow.system import hardware, kernels, packing
from jumpflow.training.optim import QUINTIC, orthogonalised

ZEN_3 = {"sse4a": True}
ZEN_5 = {"sse4a": True, "avx512_dq": True, "avx512_bf16": True}
INTEL = {"avx512_dq": True, "avx512_bf16": True}
needs_mkl = pytest.mark.skipif(not kernels.HAS_MKL, reason="this build of torch has no MKL")


@pytest.fixture
def onednn(monkeypatch):
    """Sends even the smallest products to oneDNN, and counts them."""
    for name, value in {"USES_ONEDNN": True, "LEAST_WORK": 1, "LEAST_WIDTH": 1}.items():
        monkeypatch.setattr(kernels, name, value)
    monkeypatch.setattr(kernels, "onednn_linear", spy := Mock(wraps=kernels.onednn_linear))
    return spy


@needs_mkl
def test_onednn_is_chosen_only_where_mkl_is_held_back_and_torch_has_it(monkeypatch):
    monkeypatch.delenv("MKL_ENABLE_INSTRUCTIONS", raising=False)
    assert [kernels.prefers_onednn(cpu) for cpu in (ZEN_5, ZEN_3, INTEL, {})] == [True, False, False, False]
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    assert kernels.prefers_onednn(INTEL)
    monkeypatch.setattr(kernels, "HAS_ONEDNN", False)
    assert not kernels.prefers_onednn(ZEN_5)


@needs_mkl
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 12), (12, 4), (1, 5), (5, 1)])
def test_a_linear_layer_has_torchs_values_and_derivatives(onednn, inputs, outputs):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, 7, inputs), (outputs, inputs), (outputs,))]

    def derivatives(linear):
        y = linear(*tensors)
        first = torch.autograd.grad(y.sin().sum(), tensors, retain_graph=True)
        (again,) = torch.autograd.grad(y.sin().sum(), tensors[0], create_graph=True)
        return y, first, torch.autograd.grad(again.square().sum(), tensors[1])

    torch.testing.assert_close(derivatives(kernels.linear), derivatives(F.linear), atol=1e-3, rtol=1e-4)
    assert onednn.call_count >= 3


@needs_mkl
@pytest.mark.parametrize(("dtype", "bytes_per_weight"), [(torch.float32, 4), (torch.bfloat16, 2)])
def test_packed_weights_give_the_same_are_kept_and_are_never_stale(monkeypatch, dtype, bytes_per_weight):
    monkeypatch.setattr(packing, "LEAST_PACKED", 1)
    monkeypatch.setattr(packing, "_packed", packs := Mock(wraps=packing._packed))
    torch.manual_seed(0)
    layer, x, copies = kernels.Linear(512, 6, dtype=dtype).requires_grad_(False), torch.randn(2, 3, 512), {}
    data = layer.weight.data
    changes = [data.neg_, lambda: data.mul_(2), lambda: data.copy_(data.flip(1)), data[4, 5:6].zero_]
    for change in [lambda: None, *changes]:
        change()
        for _ in range(2):
            with torch.no_grad(), packing.fixed_weights(packing.PackedWeights(copies)):
                torch.testing.assert_close(layer(x), x @ layer.weight.float().T + layer.bias)
                torch.testing.assert_close(kernels.linear(x, 2 * layer.weight), 2 * x @ layer.weight.float().T)
    assert packs.call_count == 1 + len(changes)
    assert [copy.size for copy in copies.values()] == [data.numel() * bytes_per_weight]


@needs_mkl
@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_weights_beyond_the_range_of_float16_are_not_packed_in_it(scale):
    weight, x = (scale * torch.randn(64, 64)).bfloat16(), torch.randn(2, 64)
    torch.testing.assert_close(packing._packed([weight]).product(x) / scale, x @ weight.float().T / scale)


def test_frozen_weights_of_16_bits_give_the_gradient_of_their_wide_copy_and_keep_none(monkeypatch):
    monkeypatch.setitem(kernels.CONVERTED, "cpu", 4 * 8)
    weight, x, kept = torch.randn(10, 8).bfloat16(), torch.randn(2, 3, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        ours = kernels.linear(x, weight)
    results = ([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (ours, x @ weight.float().T))
    torch.testing.assert_close(*results)
    assert [each.data_ptr() for each in kept] == [weight.data_ptr()]


@needs_mkl
def test_a_run_on_onednn_resumes_exactly_and_follows_the_plain_one(cli, onednn, monkeypatch):
    cli.train("whole")
    cli.train("parts", "training.stop_at=3")
    cli("train", "work_dir=parts")
    assert_same_run("whole", "parts")
    samples, calls = jumpflow.load("whole").sample(), onednn.call_count
    monkeypatch.setattr(kernels, "USES_ONEDNN", False)
    torch.testing.assert_close(losses(cli.train("plain")), losses("whole"), atol=1e-3, rtol=0)
    assert jumpflow.load("whole").sample() == samples and onednn.call_count == calls > 0


@pytest.mark.parametrize("shape", [(16, 64), (64, 16), (16, 16)])
@pytest.mark.parametrize("rank", [1, 5, 16])
def test_muon_applies_the_quintic_five_times_to_each_singular_value(shape, rank):
    torch.manual_seed(0)
    matrices = (torch.randn(3, shape[0], rank) * 0.5 ** torch.arange(rank)) @ torch.randn(3, rank, shape[1])
    u, s, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = sum(factor * s**power for factor, power in zip(QUINTIC, (1, 3, 5), strict=True))
    torch.testing.assert_close(orthogonalised(matrices).double(), u * s[:, None] @ vh, atol=3e-3, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_bfloat16_is_the_default_where_it_pays_and_a_resume_keeps_float32(cli, monkeypatch):
    def train_on(cpu, folder, *keys):
        monkeypatch.setattr(hardware, "CPU_FEATURES", cpu)
        log = cli("train", *cli.small, "training.precision=null", f"work_dir={folder}", *keys).err
        assert f"in {saved(folder)['training']['precision']}" in log
        return saved(folder)["training"]["precision"]

    monkeypatch.setattr(hardware, "_has_amx", lambda: False)
    assert train_on(ZEN_5, "fast", "training.stop_at=1") == train_on(ZEN_5, "fast", "training.stop_at=2") == "bfloat16"
    assert train_on(ZEN_3, "fast", "training.stop_at=3") == "float32"
    assert train_on(INTEL, "slow", "training.stop_at=1") == train_on(ZEN_5, "slow", "training.stop_at=2") == "float32"
    assert train_on(ZEN_5, "slow", "training.precision=bfloat16") == "bfloat16"
    assert hardware.resumed_precision(None, hardware.CPU) == "float32"  # as release 0.1 wrote it
    monkeypatch.setattr(hardware, "_has_amx", lambda: True)
    assert hardware.pick_dtype(hardware.resumed_precision(None, hardware.CPU), hardware.CPU) == torch.bfloat16


def test_a_run_in_bfloat16_is_validated_in_float32(cli, monkeypatch):
    measure = Mock(wraps=jumpflow.training.validation.measure)
    monkeypatch.setattr("jumpflow.training.validation.measure", measure)
    cli.train("run", "training.precision=bfloat16")
    assert [call.args[0].network.head.weight.dtype for call in measure.call_args_list] == [torch.float32]


@pytest.mark.parametrize("mask_shape", [None, (1, 1, 5, 7), (3, 1, 1, 7), (3, 1, 5, 7)])
def test_attention_by_products_has_the_fused_kernels_values_and_gradients(monkeypatch, mask_shape):
    monkeypatch.setattr(kernels, "SCORES", 4 * 5 * 7)  # so that a chunk of heads ends within a row
    torch.manual_seed(0)
    tensors = [torch.randn(3, 3, length, 4, dtype=torch.float64, requires_grad=True) for length in (5, 7, 7)]
    mask = mask_shape and (torch.rand(mask_shape) < 0.5).index_fill(3, torch.tensor(2), True)
    bias = None if mask is None else kernels.attention_bias(mask, 1, torch.float64)
    ours, theirs = kernels._ByProducts.apply(*tensors, bias), F.scaled_dot_product_attention(*tensors, mask)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), tensors)] for y in (ours, theirs)))


def test_the_norm_and_the_rotation_have_their_gradients_in_bfloat16_too():
    torch.manual_seed(0)
    x, rotary = torch.randn(2, 5, 3, 8).bfloat16(), rotary_table(5, 8, torch.float32, hardware.CPU)[:, :5]
    results = []
    for own in (x.clone().requires_grad_(), x.float().requires_grad_()):
        y = kernels.norm(kernels.rotated(own, rotary))
        results.append([y.float(), torch.autograd.grad((y * x.flip(0)).sum(), own)[0].float()])
    torch.testing.assert_close(*results, atol=0.04, rtol=0.02)
