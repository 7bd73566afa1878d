"""A blueprint with its weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ..config.inference import SampleOptions
from ..errors import UserError
from ..system.compiling import compile_each, compiling
from ..system.kernels import autocast
from ..system.packing import Copy, PackedWeights, Place
from ..tokens.prompt_format import PromptFormat
from .blueprint import Blueprint
from .checks import layers_of
from .needs import check_keys
from .weights import State, tensors_of

if TYPE_CHECKING:
    from ..conditions.encoders import Encoder

BATCH_SIZE = 16
LONG_SEQUENCE = 1024  # tokens


class Model:
    """A network that is ready for inference. Its weights are cast once, here."""

    def __init__(
        self,
        blueprint: Blueprint,
        state: State,
        device: torch.device,
        dtype: torch.dtype,
        step: int = 0,
        weights: str = "ema",
        packs: bool = True,
    ) -> None:
        """Unless it `packs`, it keeps no second copy of its weights to decode faster with."""
        self.copies: dict[Place, Copy] | None = {} if packs else None
        self.is_compiled = False
        self.unrounded: State | None = None
        self.blueprint, self.device, self.dtype = blueprint, device, dtype
        self.step, self.weights = step, weights
        self.config, self.tokenizer = blueprint.config, blueprint.tokenizer
        self.layout, self.path = replace(blueprint.layout, context=blueprint.context), blueprint.path
        self.network: Any = blueprint.network(state, device, dtype).eval().requires_grad_(False)

    @cached_property
    def encoders(self) -> dict[str, "Encoder"]:
        """The conditions' encoders. They are imported here, as a bare GPU machine may lack their packages."""
        if not self.blueprint.conditions:
            return {}
        from .conditions import encoders_of

        return encoders_of(self.blueprint.parts, self.blueprint.conditions, self.device)

    def prompt_format(self, options: SampleOptions) -> PromptFormat:
        """The format that the model was trained with, unless the options choose the chat template or turn it off."""
        check_keys(
            {key: getattr(options, key) for key in ("chat", "system", "template_options")}, self.blueprint, self.network
        )
        style = self.config.data.prompt_format or "plain"
        is_for_chat = options.system is not None or bool(options.template_options)
        if options.chat is False and is_for_chat:
            raise UserError("system and template_options are for the chat template. Leave out chat=false.")
        if options.chat or is_for_chat:
            style = "chat"
        elif options.chat is False and style == "chat":
            style = "plain"
        context = self.blueprint.longest_history(self.config.model.length)
        return PromptFormat(self.tokenizer, style, options.system, options.template_options, context)

    def sequences_at_once(self, batch_size: int | None, longest: int) -> int:
        """Sequences that are longer than the model's length go in smaller batches, to take about the same memory."""
        batch_size = batch_size or max(BATCH_SIZE, self.layout.default_batch_tokens // self.layout.length)
        usual = max(self.layout.length, LONG_SEQUENCE)
        return max(1, batch_size * usual // max(usual, longest))

    def packed_weights(self) -> PackedWeights | None:
        """Use packed weights for one piece of work. They outlast it, so that only the first pays for them."""
        return None if self.copies is None else PackedWeights(self.copies)

    def keep_unrounded(self, state: State) -> None:
        """Keep a second copy of the weights that are rounded, so that `scoring` is in float32."""
        own = tensors_of(self.network)
        self.unrounded = {name: stored for name, stored in state.items() if own[name].dtype != stored.dtype}

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """The same network in float32, if it was not the user who chose 16 bits. A weight that they changed counts."""
        if self.unrounded is None:
            yield
            return
        reduced = {name: each for name, each in self.network.named_parameters() if each.dtype == self.dtype}
        if getattr(self.network, "keeps_narrow_weights", False):
            reduced = {name: each for name, each in reduced.items() if name in self.unrounded}
        dtype, before = self.dtype, [each.data for each in reduced.values()]
        try:
            for name, each in reduced.items():
                exact = self.unrounded.get(name, each).to(self.device, torch.float32)
                each.data = exact.where(exact.to(dtype) == each, each.data)
            self.dtype = torch.float32
            yield
        finally:
            self.dtype = dtype
            for each, data in zip(reduced.values(), before, strict=True):
                each.data = data

    def compile(self) -> None:
        """The last layer is left out. It serves a few positions, and every way to pick them would need a graph."""
        check_keys({"compile": True}, self.blueprint, self.network)
        self.is_compiled = compile_each(layers_of(self.network)[:-1], self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """What every use of the network is wrapped in. A CUDA graph records the current device alone."""
        on_its_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with on_its_device, autocast(self.device, self.dtype), compiling(self.is_compiled):
            yield
