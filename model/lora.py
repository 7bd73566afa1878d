"""Low-rank adapters (LoRA, arXiv 2106.09685) on the linear layers of a pretrained model's blocks."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.errors import UserError

from .layers import zeroed

ADAPTER = re.compile(r"body\.(?P<layer>.+)\.(?P<factor>lora_[AB])\.default\.weight")
Gate = Callable[[], Tensor | None]


def linear_layers(module: nn.Module) -> dict[str, nn.Module]:
    """GPT-2 calls its own Conv1D."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
    }


class Adapted(nn.Module):
    """x ↦ W·x + B·A·x. The weights have the names that peft gives them.

    `gate` gives 1 or 0 for each position, [B, T, 1], or None for 0 everywhere.
    """

    def __init__(self, base_layer: Any, rank: int, gate: Gate | None) -> None:
        super().__init__()
        outputs, inputs = base_layer.weight.shape[:: 1 if isinstance(base_layer, nn.Linear) else -1]
        self.base_layer, self.gate = base_layer, gate
        self.lora_A = nn.ModuleDict({"default": nn.Linear(inputs, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": zeroed(nn.Linear(rank, outputs, bias=False))})

    @property
    def weight(self) -> Tensor:
        """Some of transformers' models read its type."""
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.with_update(x, self.base_layer(x))

    def with_update(self, x: Tensor, y: Tensor) -> Tensor:
        """`y` is W·x."""
        down, up = (cast(Tensor, factor["default"].weight) for factor in (self.lora_A, self.lora_B))
        if self.gate is None:
            return y + F.linear(F.linear(x, down), up)
        is_on = self.gate()
        return y if is_on is None else y + F.linear(F.linear(x, down) * is_on, up)


def add_adapter(
    body: nn.Module, blocks: nn.Module, rank: int, gate: Gate | None = None, endings: str | tuple[str, ...] = ""
) -> None:
    """Adapt the linear layers of `blocks` whose names have one of the `endings`, and freeze all else in `body`."""
    body.requires_grad_(False)
    for name, layer in linear_layers(blocks).items():
        if name.endswith(endings):
            blocks.set_submodule(name, Adapted(layer, rank, gate))


def with_new_adapter(weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """A model's weights under the names of its adapted form, `wanted`, with an adapter that adds nothing yet.

    An adapter that is not peft's starts as its network made it.
    """
    old_names = {name: name.replace(".base_layer.", ".") for name in wanted}
    if lost := sorted(weights.keys() - old_names.values()):
        raise UserError(f"With model.lora_rank, the network has no place for the weights of init_from, as {lost[0]}.")
    generator, adapted = torch.Generator().manual_seed(seed), {}
    for name, like in wanted.items():
        if match := ADAPTER.fullmatch(name):
            bound = (match["factor"] == "lora_A") / math.sqrt(like.shape[1])
            adapted[name] = torch.empty(like.shape).uniform_(-bound, bound, generator=generator)
        else:
            adapted[name] = weights.get(old_names[name], like)
    return adapted


def merged(weights: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """The weights of the model without an adapter: W + scale·B·A for each adapted layer, under its plain name."""
    plain = {name.replace(".base_layer.", "."): weights[name] for name in weights if not ADAPTER.fullmatch(name)}
    for layer, update in _updates(weights) if scale else ():
        plain[f"{layer}.weight"] = plain[f"{layer}.weight"].float() + scale * update
    return plain


def unmerged(weights: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """The opposite of `merged`, from its result together with the adapter's weights."""
    adapted = dict(weights)
    for layer, update in _updates(weights):
        adapted[f"{layer}.base_layer.weight"] = adapted.pop(f"{layer}.weight").float() - scale * update
        if f"{layer}.bias" in adapted:
            adapted[f"{layer}.base_layer.bias"] = adapted.pop(f"{layer}.bias")
    return adapted


def _updates(weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each adapted layer's name, and its B·A in the layout of its weight."""
    layers = sorted({f"body.{match['layer']}" for name in weights if (match := ADAPTER.fullmatch(name))})
    is_transposed = _is_gpt2s(layers)
    for layer in layers:
        update = weights[f"{layer}.lora_B.default.weight"].float() @ weights[f"{layer}.lora_A.default.weight"].float()
        yield layer, update.T if is_transposed else update


def _is_gpt2s(layers: Iterable[str]) -> bool:
    """Whether a layer is of GPT-2's kind, which keeps its weight as [in, out]."""
    return any(layer.endswith(".mlp.c_proj") for layer in layers)


def in_pefts_format(weights: Mapping[str, Tensor], rank: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What adapter_config.json and adapter_model.safetensors hold."""
    matches = {name: match for name in weights if (match := ADAPTER.fullmatch(name))}
    layers = sorted({match["layer"] for match in matches.values()})
    tensors = {f"base_model.model.{m['layer']}.{m['factor']}.weight": weights[name] for name, m in matches.items()}
    described = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": layers}
    return described | {"fan_in_fan_out": _is_gpt2s(layers)}, tensors
