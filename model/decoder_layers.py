"""The layers of pretrained decoders. transformers' modules hold the weights, and these functions compute with them.

Their attention goes through a `Mixer`, which is all that makes them causal. They also take half as many operators as
transformers' own `forward`, which counts when one token is decoded at a time.
"""

from typing import Any

from torch import Tensor

from jumpflow.system.kernels import full_precision, norm, rotated
from jumpflow.system.packing import packed_product

from .mixing import Mixer


def rms_norm(module: Any, x: Tensor) -> Tensor:
    return norm(full_precision(x), module.variance_epsilon) * module.weight


def llama_layer(layer: Any, h: Tensor, mixer: Mixer, rotary: Tensor) -> Tensor:
    """Also that of Qwen2, and of Qwen3, which normalises its queries and keys."""
    attention, mlp, x = layer.self_attn, layer.mlp, rms_norm(layer.input_layernorm, h)
    by_head = (*h.shape[:2], -1, attention.head_dim)
    q, k, v = (each.view(by_head) for each in _projected(x, attention.q_proj, attention.k_proj, attention.v_proj))
    if "q_norm" in attention._modules:
        q, k = rms_norm(attention.q_norm, q), rms_norm(attention.k_norm, k)
    q, k = rotated(full_precision(q), rotary), rotated(full_precision(k), rotary)
    h = h + attention.o_proj(_attended(mixer, q, k, v))
    gate, up = _projected(rms_norm(layer.post_attention_layernorm, h), mlp.gate_proj, mlp.up_proj)
    return h + mlp.down_proj(mlp.act_fn(gate) * up)


def _projected(x: Tensor, *layers: Any) -> list[Tensor]:
    """Each layer's output. Where their weights are packed, one product gives them all."""
    bases = [layer._modules.get("base_layer", layer) for layer in layers]  # of a layer that has an adapter
    if not (packed := packed_product(x, *(base.weight for base in bases))):
        return [layer(x) for layer in layers]
    outputs = packed(x).split_with_sizes([base.out_features for base in bases], -1)
    with_biases = [y if base.bias is None else y + base.bias for y, base in zip(outputs, bases, strict=True)]
    return [
        y if own is base else own.with_update(x, y) for y, own, base in zip(with_biases, layers, bases, strict=True)
    ]


def gpt2_layer(layer: Any, h: Tensor, mixer: Mixer, query_gain: Tensor) -> Tensor:
    """`query_gain` is for the few models that do not divide their scores by √d alone."""
    q, k, v = layer.attn.c_attn(layer.ln_1(h)).unflatten(2, (3, -1, layer.attn.head_dim)).unbind(2)
    h = h + layer.attn.c_proj(_attended(mixer, q * query_gain, k, v))
    return h + layer.mlp.c_proj(layer.mlp.act(layer.mlp.c_fc(layer.ln_2(h))))


def _attended(mixer: Mixer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention, from queries, keys and values of [B, T, heads, d] to [B, T, D]."""
    if q.dtype != v.dtype:
        q, k = q.to(v.dtype), k.to(v.dtype)
    return mixer.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2).flatten(2)
