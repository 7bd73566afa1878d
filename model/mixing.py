"""Token mixing: attention and the mix of neighbours, which are the only links between positions.

A mixer is made from a `View`, and applies its visibility rule in every layer. There is one for each way that the inputs
can lie in memory: as whole sequences, as a batch with a pattern of blocks, and end to end beside a KV cache.
The axes that every layer moves are moved without einops, which would cost a small sampling call a tenth of its time.
"""

import copy
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, reduce
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jumpflow.flow.view import HIDDEN, View, Visibility
from jumpflow.system.kernels import attention, attention_bias, linear, product_type, rotated, to_device

REACH = 2  # neighbours that are mixed in on each side
TILE = 256  # queries that attend at once, in a batch with a pattern of blocks


def mixer_for(view: View, h: Tensor, head_size: int | None = None, sharing: int = 1) -> "Mixer":
    """The mixer for the states `h`, in a network in which `sharing` query heads have the same keys.

    With a `head_size`, it is for one of our own networks, which also needs rotary angles and the neighbours.
    """
    if view.cache is None:
        return TiledMixer(view, h, head_size, sharing) if view.spans else Mixer(view, h, head_size)
    last = view.cache.last_call
    if last is None or last.spans != view.spans:
        last = view.cache.last_call = CachedMixer(view, h, head_size, sharing)
    return last


class Mixer:
    """Every token sees its whole sequence, but for the padding."""

    positions: Tensor
    """[T]."""
    rotary: Tensor

    def __init__(self, view: View, h: Tensor, head_size: int | None) -> None:
        self.device, self.present, length = view.tokens.device, view.present, view.tokens.shape[1]
        self.mask = None if view.present is None else view.present[:, None, None, :]
        if head_size:
            self.rotary = rotary_table(length, head_size, h.dtype, self.device)[:, :length]
        else:
            self.positions = torch.arange(length, device=self.device)

    def layer(self, number: int) -> "Mixer":
        """The mixer of one layer."""
        return self

    def spread(self, x: Tensor) -> Tensor:
        """From a vector for each time of a view, [B, times, C], to what broadcasts over its inputs."""
        return x

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, is_last: bool = False) -> Tensor:
        """Attend, with tensors of [B, heads, T, d]. In the last layer, only the wanted outputs need be right."""
        return attention(queries, keys, values, self.mask)

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        """Each input's mix of the states `h`, [B, T, D], around it. `weights` is [D, 2·REACH + 1]."""
        return _convolved(self._unpadded(h), weights, padding=REACH)

    def _unpadded(self, h: Tensor) -> Tensor:
        return h if self.present is None else h * self.present[..., None]

    def self_attention(
        self, qkv: nn.Linear, x: Tensor, at: Tensor | None, normalise: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """From [B, T, D] to the same, or to [n, D] if only the inputs `at` are wanted."""
        count, length, size = x.shape
        head_size = self.rotary.shape[-1]
        heads = size // head_size
        if at is None or len(at) >= length or type(self) is not Mixer:
            q, k, v = qkv(x).view(count, length, 3, heads, head_size).unbind(2)
            queries, keys = (_by_head(normalise(rotated(part, self.rotary)), v) for part in (q, k))
            mixed = self.attend(queries, keys, v.transpose(1, 2), is_last=at is not None).transpose(1, 2).flatten(2)
            return mixed if at is None else picked(mixed, at)

        # There are so few queries that putting them all to every sequence is cheaper, and needs no ragged shapes.
        q = linear(picked(x, at), qkv.weight[:size]).view(1, len(at), heads, head_size)
        k, v = linear(x, qkv.weight[size:]).view(count, length, 2, heads, head_size).unbind(2)
        queries = _by_head(normalise(rotated(q, self.rotary.index_select(1, at % length))), v).expand(count, -1, -1, -1)
        mixed = self.attend(queries, _by_head(normalise(rotated(k, self.rotary)), v), v.transpose(1, 2))
        return mixed[at // length, :, torch.arange(len(at), device=at.device)].flatten(1)


class RuledMixer(Mixer):
    """The mixer for a view with spans, whose inputs have positions and times of their own."""

    def __init__(self, view: View, h: Tensor, head_size: int | None) -> None:
        self.device, self.present, self.spans = view.tokens.device, view.present, view.spans
        self.rule = Visibility(view.spans, view.clean_block)
        self.positions, self.groups = self.placed(self.rule.positions), self.placed(self.rule.groups)
        if head_size:
            table = rotary_table(int(self.rule.positions.max()) + 1, head_size, h.dtype, self.device)
            self.rotary = table.index_select(1, self.positions)

    def placed(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.groups)


class TiledMixer(RuledMixer):
    """The mixer for sequences with one pattern, as in block training. The pairs that it rules out are never formed.

    The inputs are cut into tiles, and a tile of queries meets only the tiles of keys that it sees some of.
    """

    def __init__(self, view: View, h: Tensor, head_size: int | None, sharing: int) -> None:
        super().__init__(view, h, head_size)
        (span,) = view.spans
        edges = [*range(0, span.end, TILE), *range(span.end, span.width, TILE), span.width]
        tiles, visible = [slice(*ends) for ends in pairwise(edges)], self.rule.mask(slice(None))[0]
        self.widths = [tile.stop - tile.start for tile in tiles]
        self.seen_tiles = [[number for number, keys in enumerate(tiles) if visible[own, keys].any()] for own in tiles]
        self.masks, self.is_padded = [], view.present is not None
        for own, seen in zip(tiles, self.seen_tiles, strict=True):
            mask = self.placed(np.hstack([visible[own, tiles[number]] for number in seen]))[None, None]
            if view.present is not None:
                mask = mask & torch.cat([view.present[:, None, None, tiles[number]] for number in seen], dim=3)
            self.masks.append(attention_bias(mask, sharing, product_type(h)))
        # Only a causal network has a use for the outputs at clean tokens, unless there are no others.
        self.unread_tiles = 0 if view.clean_block == 1 or not span.groups else edges.index(span.end)
        if head_size:
            columns = self.rule.neighbours(REACH)
            self.windows = [self._windows(part) for part in (columns[: span.end], columns[span.end :]) if len(part)]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, is_last: bool = False) -> Tensor:
        """Padded batches differ in length. The compiler would need a graph for every number of their tiles."""
        if torch.compiler.is_compiling() and self.is_padded:
            return _outside_the_compiler(self._attended, queries, keys, values, is_last)
        return self._attended(queries, keys, values, is_last)

    def _attended(self, queries: Tensor, keys: Tensor, values: Tensor, is_last: bool) -> Tensor:
        query_tiles, key_tiles, value_tiles = (part.split(self.widths, dim=2) for part in (queries, keys, values))
        mixed = []
        for number, (own, seen, mask) in enumerate(zip(query_tiles, self.seen_tiles, self.masks, strict=True)):
            if is_last and number < self.unread_tiles:
                mixed.append(torch.zeros_like(own))
                continue
            k, v = (torch.cat([tiles[other] for other in seen], dim=2) for tiles in (key_tiles, value_tiles))
            mixed.append(attention(own, k, v, mask))
        return torch.cat(mixed, dim=2)

    def _windows(self, columns: np.ndarray) -> tuple[Tensor, Tensor, int]:
        """Lay the inputs' neighbours out in a line, so that one convolution mixes them. It is faster than a gather.

        Inputs whose windows overlap share their entries. Returns the column of each entry, the start of each input's
        window, and the windows' size, which leaves out later neighbours that none of them sees.
        """
        size = int(np.flatnonzero((columns != HIDDEN).any(0))[-1]) + 1
        columns = columns[:, :size]
        is_new = np.ones(columns.shape, bool)
        is_new[1:, :-1] = (columns[1:, :-1] != columns[:-1, 1:]).any(1, keepdims=True)
        entries = np.where(columns == HIDDEN, len(self.rule.positions), columns)[is_new]
        return self.placed(entries), self.placed(is_new.sum(1).cumsum() - size), size

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        states = F.pad(self._unpadded(h), (0, 0, 0, 1))  # a hidden neighbour is zero
        mixed = [
            _convolved(states.index_select(1, entries), weights[:, :size], padding=0).index_select(1, starts)
            for entries, starts, size in self.windows
        ]
        return torch.cat(mixed, dim=1)


class Tile(NamedTuple):
    """Sequences in neighbouring slots that have equally many inputs, and so attend as one batch without padding."""

    inputs: slice
    slots: slice
    columns: int
    mask: Tensor | None


class CachedMixer(RuledMixer):
    """A layer writes its inputs' keys and values into the cache, and then reads all that they see from there.

    That is hidden from the compiler, since the spans differ from call to call, and the entries from layer to layer.
    """

    entries: dict[str, Tensor]

    def __init__(self, view: View, h: Tensor, head_size: int | None, sharing: int) -> None:
        super().__init__(view, h, head_size)
        assert view.cache is not None
        self.tiles: list[Tile] = []
        done = 0
        for (width, _), run in groupby(enumerate(view.spans), lambda each: (each[1].width, each[1].slot - each[0])):
            slots = [span.slot for _, span in run]
            inputs = slice(done, done + len(slots) * width)
            visible = self.rule.mask(inputs, len(slots))
            mask = None if visible.all() else attention_bias(self.placed(visible[:, None]), sharing, product_type(h))
            self.tiles.append(Tile(inputs, slice(slots[0], slots[-1] + 1), visible.shape[2], mask))
            done = inputs.stop

        view.cache.reserve(max(tile.columns for tile in self.tiles))
        self.layers, self.capacity = view.cache.layers, (view.cache.slots, view.cache.columns)
        self.slots, self.columns = self.placed(self.rule.slots), self.placed(self.rule.columns)
        if head_size:  # `HIDDEN` comes to stand for a slot's last column, which is always zero
            columns = self.rule.neighbours(REACH) % view.cache.columns
            self.neighbour_index = self.placed((self.rule.slots[:, None] * view.cache.columns + columns).ravel())

    def layer(self, number: int) -> "CachedMixer":
        own = copy.copy(self)
        own.entries = self.layers[number]
        _running.set(weakref.ref(own))
        return own

    def _written(self, name: str, x: Tensor) -> Tensor:
        """The cache's tensor of that name, once it has the inputs' own entries, `x`, [1, heads, T, size]."""
        if name not in self.entries:
            self.entries[name] = x.new_zeros(self.capacity[0], x.shape[1], self.capacity[1], x.shape[3])
        stored = self.entries[name].clone() if x.requires_grad else self.entries[name]
        stored.transpose(1, 2).index_put_((self.slots, self.columns), x[0].transpose(0, 1))
        return stored

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, is_last: bool = False) -> Tensor:
        return _uncompiled(CachedMixer._attended, _cached_attention, self, queries, keys, values).transpose(1, 2)

    def neighbours(self, h: Tensor, weights: Tensor) -> Tensor:
        return _uncompiled(CachedMixer._gathered, _cached_neighbours, self, h, weights)

    def _attended(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The attention's output, [1, T, heads, d]."""
        all_keys, all_values = self._written("keys", keys), self._written("values", values)
        mixed = []
        for inputs, slots, columns, mask in self.tiles:
            own = queries[0, :, inputs].unflatten(1, (slots.stop - slots.start, -1)).transpose(0, 1)
            own = attention(own, all_keys[slots, :, :columns], all_values[slots, :, :columns], mask)
            mixed.append(own.transpose(1, 2).flatten(0, 1))
        return (mixed[0] if len(mixed) == 1 else torch.cat(mixed))[None]

    def _gathered(self, h: Tensor, weights: Tensor) -> Tensor:
        """For so few inputs, a gather is faster than a convolution."""
        states = self._written("states", h[None]).view(-1, h.shape[2])
        around = states.index_select(0, self.neighbour_index).view(1, h.shape[1], 2 * REACH + 1, h.shape[2])
        return (around * weights.T.contiguous()).sum(2)


# An operator takes only tensors, so it finds the mixer of the layer that is running here.
_running: ContextVar[Callable[[], Any]] = ContextVar("running_mixer")


@torch.library.custom_op("jumpflow::cached_attention", mutates_args=())
def _cached_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return _running.get()()._attended(queries, keys, values).contiguous()


@torch.library.custom_op("jumpflow::cached_neighbours", mutates_args=())
def _cached_neighbours(h: Tensor, weights: Tensor) -> Tensor:
    return _running.get()()._gathered(h, weights).to(h.dtype).contiguous()


_cached_attention.register_fake(lambda queries, keys, values: queries.new_empty(queries.transpose(1, 2).shape))
_cached_neighbours.register_fake(lambda h, weights: h.new_empty(h.shape))


def _uncompiled(method: Callable[..., Tensor], as_operator: Any, mixer: CachedMixer, *tensors: Tensor) -> Tensor:
    """The compiler takes an operator as it is, and so keeps a layer in one graph. An operator has no gradient."""
    if not torch.compiler.is_compiling():
        return method(mixer, *tensors)
    if any(tensor.requires_grad for tensor in tensors):
        return _outside_the_compiler(method, mixer, *tensors)
    return as_operator(*tensors)


@torch._disable_dynamo  # `torch.compiler.disable` would import the compiler, and add two seconds to every start
def _outside_the_compiler(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


def picked(x: Tensor, at: Tensor) -> Tensor:
    """The states [n, D] at the indices `at` of the flattened [B·T], from states [B, T, D]."""
    return x.flatten(0, 1).index_select(0, at)


def _by_head(x: Tensor, like: Tensor) -> Tensor:
    """From [B, T, heads, d] to [B, heads, T, d], in the type of `like`."""
    return (x if x.dtype == like.dtype else x.to(like.dtype)).transpose(1, 2)


def _convolved(h: Tensor, weights: Tensor, padding: int) -> Tensor:
    """A depthwise convolution of [B, T, D] with [D, size]. As a channels-last image, `h` needs no copy."""
    if torch.compiler.is_compiling():  # it fuses shifted products with what is around them, but no convolution
        padded, size = F.pad(h, (0, 0, padding, padding)), weights.shape[1]
        length = padded.shape[1] - size + 1
        return reduce(torch.add, [padded[:, at : at + length] * weights[:, at] for at in range(size)])
    image = h[:, None].permute(0, 3, 1, 2)  # [B, D, 1, T]
    with torch.autocast("cpu", enabled=False):  # in bfloat16, its gradient takes twice as long there
        mixed = F.conv2d(image, weights[:, None, None].to(h.dtype), padding=(0, padding), groups=len(weights))
    return mixed.permute(0, 2, 3, 1).squeeze(1)


def rotary_table(length: int, head_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Cosines and sines for `rotated`, [2, at least `length`, 1, head_size]. The first half of the sines is negated."""
    return _rotary_table(2 ** length.bit_length(), head_size, dtype, device)


@cache  # a CUDA graph keeps its address, so it is never dropped
@torch.inference_mode(False)  # training may use it next
def _rotary_table(length: int, head_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    frequencies = 10000 ** (-torch.arange(0, head_size, 2, dtype=dtype, device=device) / head_size)
    angles = torch.arange(length, dtype=dtype, device=device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])
