"""Everything about a model but its weights, and the model that results once they are added."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..config.train import FlowConfig, TrainConfig
from ..errors import UserError
from ..flow import Cosine, MaskSource, MixturePath, Polynomial, Schedule, SineSquared, Source, TokenSource
from ..model import DiT, Shape, Transformer
from ..model.network import Network
from ..rows.layout import Layout
from ..system.hardware import autocast, compile_each
from ..tokens.tokenizers import Tokenizer

State = dict[str, Tensor]
# Not cuDNN's, which makes a plan for every new shape: in inference the shapes change from call to call.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def make_schedule(flow: FlowConfig) -> Schedule:
    schedules = {"polynomial": Polynomial(flow.exponent), "cosine": Cosine(), "sine_squared": SineSquared()}
    return schedules[flow.scheduler_type]


@dataclass(frozen=True)
class Blueprint:
    config: TrainConfig
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()
    token_counts: Tensor | None = None
    """The training data's, for the unigram source."""
    encoder: str | None = None
    """A pretrained encoder's own config, as JSON."""

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.config.data.rows or "packed", self.config.model.length, self.tokenizer, self.labels)

    @cached_property
    def path(self) -> MixturePath:
        return MixturePath(self._source(), make_schedule(self.config.flow), self.config.flow.block_size)

    @property
    def autoregressive(self) -> bool:
        """Then the bound is the exact likelihood, and no noise changes it."""
        flow = self.config.flow
        return flow.block_size == 1 and flow.source_distribution == "mask" and not self.config.model.time_conditioning

    def _source(self) -> Source:
        match self.config.flow.source_distribution:
            case "mask":
                return MaskSource(self.tokenizer.vocab_size)
            case "uniform":
                return TokenSource.uniform(self.tokenizer.vocab_size)
            case "unigram":
                assert self.token_counts is not None
                return TokenSource.unigram(self.token_counts)

    def network(self, state: State | None = None) -> Network:
        """A new network, or one that holds the very tensors of `state`, which must fit it exactly."""
        model = self.config.model
        network: Network
        if self.encoder:
            from ..model.encoder import Encoder

            network = Encoder.from_config(self.encoder, self.tokenizer.vocab_size)
        else:
            shape = Shape(
                vocab_size=self.tokenizer.vocab_size,
                hidden_size=model.hidden_size,
                n_blocks=model.n_blocks,
                n_heads=model.n_heads,
                cond_dim=model.cond_dim,
                dropout=model.dropout,
                n_labels=len(self.labels),
                time_conditioning=bool(model.time_conditioning),
                predicts_posterior=model.predicts_posterior,
            )
            with torch.device("cpu" if state is None else "meta"):
                network = {"transformer": Transformer, "dit": DiT}[model.architecture](shape)
        if state is not None:
            self._check_fit(network.state_dict(), state)
            network.load_state_dict(state, assign=True)
        return network

    def _check_fit(self, expected: State, given: State) -> None:
        if "head.weight" in given and len(given["head.weight"]) != self.tokenizer.vocab_size:
            raise UserError(
                f"The tokenizer does not match the weights: it has {self.tokenizer.vocab_size:,} tokens, "
                f"and they have {len(given['head.weight']):,}."
            )
        shapes = ({(name, tensor.shape) for name, tensor in state.items()} for state in (expected, given))
        if odd := sorted({name for name, _ in set.symmetric_difference(*shapes)}):
            raise UserError(
                f"The weights do not fit the stored config: {len(odd)} differ, such as {', '.join(odd[:3])}."
            )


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
        cast = {name: tensor.to(device, dtype) for name, tensor in state.items()}
        self.network = blueprint.network(cast).to(device).eval().requires_grad_(False)

    def compile(self) -> None:
        """The last block is left out. It serves a few positions, and every way to pick them would need a graph."""
        compile_each(self.network.blocks[:-1], self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """What every use of the network is wrapped in."""
        with autocast(self.device, self.dtype), sdpa_kernel(ATTENTION_KERNELS):
            yield
