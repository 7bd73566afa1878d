"""A user's network, which has a `forward` or an `encode`, as a `Network`."""

import inspect
from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from jumpflow.errors import UserError

from .network import STATE, Denoiser, Network, check_has_outputs, check_shape, heads_of, optional_arguments
from .sequences import Sequences, TokenSequence
from .view import View

if TYPE_CHECKING:
    from .paths.process import Process


def as_network(module: Any, process: "Process") -> Network:
    """A built-in network as it is, and any other in its adapter. So is a subclass that has an `encode` of its own."""
    if isinstance(module, Network) and type(module).encode is Network.encode:
        return module
    return ThroughEncode(module) if has_two_halves(module) else ThroughForward(module, process)


def can_take(function: Any, count: int) -> bool:
    """Whether a function can be called with so many arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def has_two_halves(module: Any) -> bool:
    """A network with only a `forward` may have a `head` too, and a helper that it calls `encode`."""
    return hasattr(module, "head") and (_has_encode(module.__class__) or not isinstance(module, nn.Module))


@cache
def _has_encode(kind: type) -> bool:
    return can_take(getattr(kind, "encode", None), 6)


class _Adapter(Network):
    """A user's module, seen as a denoiser. It holds no weights, so that module stays what is trained and saved."""

    def __init__(self, module: Any, head: nn.Module, method: Any) -> None:
        self.module, self.head, self.method = module, head, getattr(method, "__func__", method)
        self.predicts_posterior = getattr(module, "predicts_posterior", False)
        self.fits_a_graph = getattr(module, "fits_a_graph", False)

    @property
    def input_names(self) -> Collection[str]:
        return optional_arguments(self.method)

    def parameters(self) -> Any:
        return self.module.parameters()

    @staticmethod
    def _check_is_whole(view: View) -> None:
        if view.spans:
            raise UserError("Blocks need a network that can hide the later ones, such as jumpflow.model.Transformer.")


class ThroughEncode(_Adapter):
    def __init__(self, module: Denoiser) -> None:
        super().__init__(module, module.head, module.encode)
        self.heads = heads_of(module)

    def run(self, view: View) -> Tensor:
        self._check_is_whole(view)
        hidden = self.module.encode(view.tokens, view.t[:, 0], view.at, view.free, view.present, **view.inputs)
        shape = {"len(at)": len(view.at), "D": None}
        return check_shape(hidden, "model.architecture: encode must give hidden states", shape)


class ThroughForward(_Adapter):
    """The adapter for a module with only a `forward`. Its hidden states are the logits at every position, [B, L, V].

    The module cannot be told where padding is, so it never gets any: sequences of unequal length go through it apart.
    If it has a `fixed_length`, shorter sequences are filled up to that with noise, which is the same in every call.
    """

    def __init__(self, module: nn.Module, process: "Process") -> None:
        super().__init__(module, IDENTITY, module.forward)
        self.process = process

    def run(self, view: View) -> Tensor:
        return self.run_with_outputs(view, {})[0]

    def run_with_outputs(self, view: View, wanted: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        self._check_is_whole(view)
        tokens, t, indices = view.tokens, view.t[:, 0], {"logits": view.at, **wanted}
        if view.present is None:
            outputs = self._outputs(tokens, t, view.inputs, indices)
        else:
            lengths, outputs = view.present.sum(1), {}
            for length in lengths.unique().tolist():
                alike = lengths == length
                inputs = {name: _unpadded(own[alike], length, tokens.shape[1]) for name, own in view.inputs.items()}
                for name, part in self._outputs(tokens[alike, :length], t[alike], inputs, indices).items():
                    if name not in outputs:
                        outputs[name] = part.new_zeros(*tokens.shape, *part.shape[2:])
                    outputs[name][alike, :length] = part
        picked = {name: outputs[name].flatten(0, 1).index_select(0, at) for name, at in indices.items()}
        return picked.pop("logits"), picked

    def _outputs(
        self, tokens: Tensor, t: Tensor, inputs: Mapping[str, Tensor], names: Collection[str]
    ) -> dict[str, Tensor]:
        """The module's outputs of these names, each [B, L, ...]."""
        count, length = tokens.shape
        if (missing := getattr(self.module, "fixed_length", length) - length) > 0:
            blank = TokenSequence.join(([0] * missing, True))
            noise = torch.from_numpy(self.process.begin(blank, np.random.default_rng(0)).tokens)
            tokens = torch.cat([tokens, noise.to(tokens).expand(count, -1)], dim=1)
        if (state := inputs.get(STATE)) is not None:
            zeros = state.new_zeros(count, tokens.shape[1] - length, *state.shape[2:])
            inputs = {**inputs, STATE: torch.cat([state[:, :length], zeros], dim=1)}
        given = self.module(tokens, t, **inputs)
        outputs = given if isinstance(given, Mapping) else {"logits": given}
        if "logits" not in outputs:
            raise UserError(f"model.architecture: forward must give logits, and its dict has only {[*outputs]}.")
        shape = {"B": count, "L": tokens.shape[1]}
        check_shape(
            outputs["logits"], "model.architecture: forward must give logits", shape | {"V": self.process.output_size}
        )
        further = [name for name in outputs if name != "logits"]
        check_has_outputs(set(names) - {"logits"}, further)
        if STATE in further and not self.carries_state:
            raise UserError("model.architecture gives an output named state, and forward has no argument state=None.")
        for name in names:
            if not isinstance(outputs[name], Tensor) or outputs[name].shape[:2] != tokens.shape:
                check_shape(
                    outputs[name], f"model.architecture: forward must give {name} for each position, as one", shape
                )
        return {name: outputs[name][:, :length] for name in names}

    def clean_states(self, x_1: Sequences, process: "Process") -> Tensor:
        raise UserError("This network gives logits alone. For embeddings it needs `encode` and `head`.")


def _unpadded(values: Tensor, length: int, padded_length: int) -> Tensor:
    """A track was padded with NaN as its sequence was, and is cut with it."""
    is_a_track = values.ndim == 3 and values.shape[1] == padded_length and values[:, length:].isnan().all()
    return values[:, :length] if is_a_track else values


IDENTITY = nn.Identity()
