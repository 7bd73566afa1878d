"""The way into a network: a view goes in, hidden states come out, and the head makes logits of them, in chunks.

A user's `forward` or `encode` is adapted to that at the end of this file.

The logits are those of u(x), the distribution of a position's clean token given all *other* positions. The posterior
is p(x | x_t) ∝ u(x)·p_t(z | x), with z the position's current token, so the network never has to learn to copy z.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from jumpflow.errors import UserError
from jumpflow.system import kernels
from jumpflow.system.kernels import full_precision, to_device

from .sequences import Noised, Sequences, TokenSequence
from .view import View, block_training_view, whole_view

if TYPE_CHECKING:
    from .paths.process import Field, Process


# The most logits that exist at once. On a CPU a chunk stays under 32 MB, above which malloc maps fresh pages each time.
CHUNK_LOGITS = {"cpu": 8_000_000}
ACCELERATOR_CHUNK_BYTES = 512_000_000
LOSS_BYTES = 4  # per logit, in float32
DRAW_BYTES = 64  # per logit, with its copies in float64 as it is shaped, sorted and summed
DENOISERS_ARGUMENTS = ("t", "at", "free", "present")
STATE = "state"  # the output that returns to the network as an input, at a sequence's next call


class Denoiser(Protocol):
    """A user's network in two halves, so that logits are built only where they are needed."""

    @property
    def head(self) -> nn.Module:
        """The second half: hidden states [n, D] to logits [n, V], each on its own. An `nn.Linear` is the fastest."""

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        """The first half: hidden states [n, D] at the rising indices `at` of the flattened [B·L]. `t` is [B]."""


class Network:
    """A network as the rest of the code meets it: `run` takes a view of whole sequences, and `head` gives the logits.

    The attributes below are all that a network can declare about itself.
    """

    head: nn.Module
    predicts_posterior: bool = False
    """The logits are those of p(x | x_t) itself, and not of u(x). With the mask source the two are equal."""
    causal: bool = False
    """With blocks, a clean token sees no later one, and its output predicts the next."""
    shifts: bool = False
    """The output at a noisy token predicts the next position too, as in a pretrained causal model."""
    frozen_causal: bool = False
    """Clean tokens get the outputs of a frozen pretrained model, and only drafting has been trained."""
    fits_a_graph: bool = False
    """A call launches the same kernels for any input of one shape, and never waits for the device."""
    keeps_narrow_weights: bool = False
    """Frozen weights stay in the 16 bits that they are stored in, whatever type computes."""

    @property
    def input_names(self) -> Collection[str]:
        """What `View.inputs` may have. The network must also run without any of them."""
        return ()

    @property
    def carries_state(self) -> bool:
        return STATE in self.input_names

    def run(self, view: View) -> Tensor:
        """Hidden states [n, D] at `view.at`. The view is on the network's device."""
        raise NotImplementedError

    def run_with_outputs(self, view: View, wanted: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """`run`, and each further output that is `wanted`, at indices that are `view.at` or else all there are.

        Each comes from a module in `heads`, an `nn.ModuleDict`, which acts on the hidden states.
        """
        heads = heads if isinstance(heads := getattr(self, "heads", None), nn.ModuleDict) else nn.ModuleDict()
        _check_has_outputs(wanted, heads.keys())
        widest = max([view.at, *wanted.values()], key=len)
        hidden = self.run(replace(view, at=widest))

        def at(indices: Tensor) -> Tensor:
            return hidden if indices is widest else hidden[indices]

        return at(view.at), {name: _applied(heads[name], at(indices)) for name, indices in wanted.items()}

    def encode(
        self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None, **inputs: Tensor
    ) -> Tensor:
        """`run`, as a `Denoiser`."""
        return self.run(whole_view(Sequences(tokens, free, present, inputs=inputs), t, at, self.shifts))

    def clean_states(self, x_1: Sequences, process: "Process") -> Tensor:
        """What represents each clean token, for embeddings: [B·L, D]."""
        return hidden_states(self, training_view(self, process, process.noised_as_given(x_1, torch.ones(len(x_1)))))

    def device_of_weights(self) -> torch.device:
        weight = getattr(self.head, "weight", None)
        return weight.device if isinstance(weight, Tensor) else next(self.parameters()).device  # type: ignore[attr-defined]


class BlockDenoiser(Network):
    """A network that obeys the visibility rule of any view. So it can run on blocks, and from a KV cache."""


def hidden_states(network: Network, view: View) -> Tensor:
    """The way into a network: [n, D], on its device."""
    return network.run(_placed(view, network))


def hidden_and_named(
    network: Network, view: View, names: Collection[str], with_state: bool
) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
    """`hidden_states`, the further outputs of these names at the same positions, and perhaps the state, [B, T, ...]."""
    view = _placed(view, network)
    wanted = dict.fromkeys(names, view.at)
    if not with_state:
        return (*network.run_with_outputs(view, wanted), None) if names else (network.run(view), {}, None)
    everywhere = torch.arange(view.tokens.numel(), device=view.at.device)
    hidden, named = network.run_with_outputs(view, wanted | {STATE: everywhere})
    state = named.pop(STATE)
    if STATE in names:
        named[STATE] = state[view.at]
    return hidden, named, state.unflatten(0, view.tokens.shape)


def _placed(view: View, network: Network) -> View:
    if view.inputs and (unknown := view.inputs.keys() - set(network.input_names)):
        raise UserError(f"model.architecture has no argument for the input {min(unknown)}, with the default None.")
    return view.to(network.device_of_weights())


def _check_has_outputs(wanted: Collection[str], there: Collection[str]) -> None:
    if missing := set(wanted) - set(there):
        others = f"Its further outputs are: {', '.join(there)}." if there else "It gives logits alone."
        raise UserError(f"model.architecture gives no output named {min(missing)}. {others}")


def _applied(head: nn.Module, hidden: Tensor) -> Tensor:
    return head(hidden.to(next(head.parameters(), hidden).dtype))


@cache
def optional_arguments(function: Callable[..., Any]) -> tuple[str, ...]:
    """Those whose default is None. In a network's method, they are its named inputs."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(each.name for each in parameters if each.default is None and each.name not in DENOISERS_ARGUMENTS)


def training_view(network: Network, process: "Process", noised: Noised) -> View:
    if noised.block_size:
        return block_training_view(noised, noised.block_size, network.causal, network.shifts, process.vocab_size)
    return whole_view(noised.x_t, noised.t, noised.at, network.shifts)


def slices(count: int, width: int, device: torch.device, bytes_per_logit: int = LOSS_BYTES) -> list[slice]:
    """Cut `count` positions, each with `width` logits, into runs that fit the budget."""
    size = max(1, CHUNK_LOGITS.get(device.type, ACCELERATOR_CHUNK_BYTES // bytes_per_logit) // width)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


class Chunk(NamedTuple):
    """Some of n positions, all of which belong to one field."""

    positions: slice | Tensor
    field: "Field"


class Chunks:
    """n positions, cut so that each chunk has one vocabulary. `fields` is [n], or None if they all have the first."""

    def __init__(
        self, process: "Process", count: int, fields: Tensor | None, device: torch.device, bytes_per_logit: int
    ) -> None:
        self.order = None if fields is None else fields.argsort(stable=True)
        self.parts: list[Chunk] = []
        self.sizes: list[int] = []
        counts, done = [count] if fields is None else fields.bincount().tolist(), 0
        for field, own_count in zip(process.fields, counts, strict=False):
            for part in slices(own_count, field.process.output_size, device, bytes_per_logit):
                self.parts.append(Chunk(part if self.order is None else self.order[done:][part], field))
                self.sizes.append(part.stop - part.start)
            done += own_count

    def of(self, x: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk, with its part of `x`, [n, ...]. One split serves all, which keeps the backward pass cheap."""
        in_order = x if self.order is None else x[to_device(self.order, x.device)]
        return zip(self.parts, [in_order] if len(self.parts) == 1 else in_order.split(self.sizes), strict=True)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """The opposite of `of`."""
        whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        return whole if self.order is None else whole[to_device(self.order.argsort(), whole.device)]


def linear_head(network: Network, process: "Process") -> nn.Linear | None:
    """The head, if calling it would do nothing but x·Wᵀ + b. Only then may a fast path use its weights instead."""
    head = network.head
    if type(head) is not nn.Linear or head.out_features != process.output_size or "forward" in vars(head):
        return None
    hooks = (head._forward_pre_hooks, head._forward_hooks, head._backward_pre_hooks, head._backward_hooks)
    return None if any(hooks) else head


def head_outputs(network: Network, process: "Process", hidden: Tensor, outputs: slice | Tensor) -> Tensor:
    """Some of the head's outputs, from hidden states [n, D], in full precision. They may be changed in place."""
    if linear := linear_head(network, process):
        is_whole = isinstance(outputs, slice) and outputs == slice(0, linear.out_features)
        weight = linear.weight if is_whole else linear.weight[outputs]
        logits = full_precision(kernels.linear(hidden.to(weight.dtype), weight))
        return logits if linear.bias is None else logits.add_(linear.bias[outputs])
    like = hidden if isinstance(network.head, kernels.WideningLinear) else next(network.head.parameters(), hidden)
    logits = network.head(hidden.to(like.dtype))
    check_shape(logits, "model.architecture: the head must give logits", {"n": len(hidden), "V": process.output_size})
    return logits[:, outputs].to(torch.promote_types(logits.dtype, torch.float32), copy=True)


def as_network(module: Any, process: "Process") -> Network:
    """A built-in network as it is, and any other in its adapter. So is a subclass that has an `encode` of its own."""
    if isinstance(module, Network) and type(module).encode is Network.encode:
        return module
    return ThroughEncode(module) if has_two_halves(module) else ThroughForward(module, process)


def check_shape(output: Any, what: str, expected: Mapping[str, int | None]) -> Tensor:
    """Return a user's `output`, if it is a tensor with these axes. None allows any size."""
    sizes, is_tensor = list(expected.values()), isinstance(output, Tensor)
    fits = is_tensor and output.ndim == len(sizes)
    if fits and all(size in (None, found) for size, found in zip(sizes, output.shape, strict=True)):
        return output
    shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in expected.items())
    found = f"shape {list(output.shape)}" if is_tensor else f"a {type(output).__name__}"
    raise UserError(f"{what} of shape [{shape}], not {found}.")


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
    """It holds no weights, so the user's module stays what is trained and saved."""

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
        self.heads = getattr(module, "heads", None)

    def run(self, view: View) -> Tensor:
        self._check_is_whole(view)
        hidden = self.module.encode(view.tokens, view.t[:, 0], view.at, view.free, view.present, **view.inputs)
        shape = {"len(at)": len(view.at), "D": None}
        return check_shape(hidden, "model.architecture: encode must give hidden states", shape)


class ThroughForward(_Adapter):
    """Its hidden states are the logits themselves, so they are built at every position: [B, L, V].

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
                inputs = {name: own[alike] for name, own in view.inputs.items()}
                for name, part in self._outputs(tokens[alike, :length], t[alike], inputs, indices).items():
                    if name not in outputs:
                        outputs[name] = part.new_zeros(*tokens.shape, *part.shape[2:])
                    outputs[name][alike, :length] = part
        picked = {name: outputs[name].flatten(0, 1).index_select(0, at) for name, at in indices.items()}
        return picked.pop("logits"), picked

    def _outputs(
        self, tokens: Tensor, t: Tensor, inputs: Mapping[str, Tensor], names: Collection[str]
    ) -> dict[str, Tensor]:
        """Those of these names, each [B, L, ...]."""
        count, length = tokens.shape
        if (missing := getattr(self.module, "fixed_length", length) - length) > 0:
            blank = TokenSequence.join(([0] * missing, True))
            noise = torch.from_numpy(self.process.begin(blank, np.random.default_rng(0)).tokens)
            tokens = torch.cat([tokens, noise.to(tokens).expand(count, -1)], dim=1)
        if (state := inputs.get(STATE)) is not None:
            zeros = state.new_zeros(count, tokens.shape[1] - length, *state.shape[2:])
            inputs = {**inputs, STATE: torch.cat([state[:, :length], zeros], dim=1)}
        given = self.module(tokens, t, **inputs)
        outputs = given if isinstance(given, Mapping) and "logits" in given else {"logits": given}
        shape = {"B": count, "L": tokens.shape[1]}
        check_shape(
            outputs["logits"], "model.architecture: forward must give logits", shape | {"V": self.process.output_size}
        )
        further = [name for name in outputs if name != "logits"]
        _check_has_outputs(set(names) - {"logits"}, further)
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


IDENTITY = nn.Identity()
