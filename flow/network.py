"""The way into a network: a view goes in, hidden states come out, and the head makes logits of them, in chunks.

A user's `forward` or `encode` is adapted to that in `adapters.py`.

The logits are those of u(x), the distribution of a position's clean token given all *other* positions. The posterior
is p(x | x_t) ∝ u(x)·p_t(z | x), with z the position's current token, so the network never has to learn to copy z.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from jumpflow.errors import UserError
from jumpflow.system import kernels
from jumpflow.system.kernels import full_precision, to_device

from .sequences import Noised, Sequences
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
    marks_given: bool = False
    """With time conditioning, it tells a given token from a noisy one by `View.free`."""
    fits_a_graph: bool = False
    """A call launches the same kernels for any input of one shape, and never waits for the device."""
    keeps_narrow_weights: bool = False
    """Frozen weights stay in the 16 bits that they are stored in, whatever type computes."""
    condition_names: Collection[str] = ()
    """The inputs that it takes from the data. Unlike `input_names`, they work with any view."""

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
        heads = heads_of(self)
        check_has_outputs(wanted, heads.keys())
        widest = next((indices for indices in wanted.values() if indices is not view.at), view.at)
        hidden = self.run(replace(view, at=widest))

        def at(indices: Tensor) -> Tensor:
            return hidden if indices is widest else hidden[indices]

        return at(view.at), {name: _applied(heads[name], at(indices)) for name, indices in wanted.items()}

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        """`run`, as a `Denoiser`."""
        return self.run(whole_view(Sequences(tokens, free, present), t, at, self.shifts))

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
    if view.inputs and (unknown := view.inputs.keys() - {*network.input_names, *network.condition_names}):
        raise UserError(f"model.architecture has no argument for the input {min(unknown)}, with the default None.")
    return view.to(network.device_of_weights())


def heads_of(network: Any) -> nn.ModuleDict:
    """An attribute of that name may also be a count of attention heads."""
    heads = getattr(network, "heads", None)
    return heads if isinstance(heads, nn.ModuleDict) else nn.ModuleDict()


def check_has_outputs(wanted: Collection[str], there: Collection[str]) -> None:
    if missing := set(wanted) - set(there):
        others = f"Its further outputs are: {', '.join(there)}." if there else "It gives logits alone."
        others += " They are the modules of an nn.ModuleDict named heads, or the entries of a dict from forward."
        raise UserError(f"model.architecture gives no output named {min(missing)}. {others}")


def _applied(head: nn.Module, hidden: Tensor) -> Tensor:
    return head(hidden.to(next(head.parameters(), hidden).dtype))


@cache
def optional_arguments(function: Callable[..., Any]) -> tuple[str, ...]:
    """The arguments whose default is None. In a network's method, they are its named inputs."""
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
    head: Any = network.head
    is_plain = type(head) in (nn.Linear, kernels.Linear) and "forward" not in vars(head)
    if not is_plain or head.out_features != process.output_size:
        return None
    hooks = (head._forward_pre_hooks, head._forward_hooks, head._backward_pre_hooks, head._backward_hooks)
    return None if any(hooks) else head


def head_outputs(network: Network, process: "Process", hidden: Tensor, outputs: slice | Tensor) -> Tensor:
    """Some of the head's outputs, from hidden states [n, D], in full precision. They may be changed in place."""
    if linear := linear_head(network, process):
        is_whole = isinstance(outputs, slice) and outputs == slice(0, linear.out_features)
        weight = linear.weight if is_whole else _rows(linear.weight, outputs)
        logits = full_precision(kernels.linear(hidden.to(torch.promote_types(weight.dtype, torch.float32)), weight))
        return logits if linear.bias is None else logits.add_(linear.bias[outputs])
    converts_its_weights = isinstance(network.head, kernels.Linear)
    logits = network.head(hidden) if converts_its_weights else _applied(network.head, hidden)
    check_shape(logits, "model.architecture: the head must give logits", {"n": len(hidden), "V": process.output_size})
    return logits[:, outputs].to(torch.promote_types(logits.dtype, torch.float32), copy=True)


def _rows(weight: Tensor, index: slice | Tensor) -> Tensor:
    return weight[index] if isinstance(index, slice) else weight.index_select(0, index)  # it is the faster


def check_shape(output: Any, what: str, expected: Mapping[str, int | None]) -> Tensor:
    """Return a user's `output`, if it is a tensor with these axes. None allows any size."""
    sizes, is_tensor = list(expected.values()), isinstance(output, Tensor)
    fits = is_tensor and output.ndim == len(sizes)
    if fits and all(size in (None, found) for size, found in zip(sizes, output.shape, strict=True)):
        return output
    shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in expected.items())
    found = f"shape {list(output.shape)}" if is_tensor else f"a {type(output).__name__}"
    raise UserError(f"{what} of shape [{shape}], not {found}.")
