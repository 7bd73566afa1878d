"""A blueprint with its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from ..system.hardware import attention_kernels, autocast, compile_each
from ..tokens.chat import Chat
from .blueprint import Blueprint
from .checks import require_blocks
from .weights import State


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
    ) -> None:
        self.blueprint, self.device, self.dtype = blueprint, device, dtype
        self.step, self.weights = step, weights
        self.config, self.tokenizer = blueprint.config, blueprint.tokenizer
        self.layout, self.path = blueprint.layout, blueprint.path
        self.network: Any = blueprint.network(state, device, dtype).eval().requires_grad_(False)

    @cached_property
    def chat(self) -> Chat:
        """Kept, since making it parses the whole tokenizer."""
        return Chat(self.tokenizer)

    def compile(self) -> None:
        """The last block is left out. It serves a few positions, and every way to pick them would need a graph."""
        compile_each(require_blocks(self.network, "compile")[:-1], self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """What every use of the network is wrapped in."""
        with autocast(self.device, self.dtype), attention_kernels():
            yield
