"""Everything about a model but its weights, and how its parts are made from that."""

import inspect
import json
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batches.edits import EditLayout
from ..batches.layout import Layout
from ..batches.records import RecordLayout
from ..conditions.condition import Condition
from ..config.fields import changed, listed
from ..config.train import TrainConfig
from ..errors import UserError
from ..flow import FunctionPath, Objective, Process, Schedule, Source
from ..flow.objectives.next_token import WithNextTokens
from ..flow.objectives.objective import PerPosition
from ..flow.paths.edit import EditPath
from ..flow.paths.fields import Fields
from ..model import Shape
from ..structures import Structure
from ..system.hardware import CPU
from ..tokens.prompt_format import USUAL_CONTEXT
from ..tokens.tokenizers import Tokenizer
from .checks import check_attributes, check_network, check_schedule, check_term
from .code import Code
from .resolver import Part
from .selection import FLOW_KEYS, NETWORK, OBJECTIVE, OBJECTIVE_KEYS, PATH, SCHEDULE, SOURCE, Selection
from .weights import State, assign, misfits


@dataclass(frozen=True)
class Blueprint:
    config: TrainConfig
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """What parts are offered that comes from the data or from a file, by the argument's name.

    It is saved with the model.
    """
    pretrained: str | None = None
    """A pretrained network's own config, as JSON."""
    code: Mapping[str, Code] = field(default_factory=dict)
    first_seed: int | None = None
    """That of the run that first made the network, if it was another: a part may draw what it does not save."""
    conditions: tuple[Condition, ...] = ()

    def __post_init__(self) -> None:
        """Settle the one default that follows from the parts. A flow whose network has no say in it gets the time."""
        if self.config.model.time_conditioning is None:
            can_do_without = self.network_takes("time_conditioning") or self.config.flow.ar_weight
            is_timed = not (can_do_without and self.path.masks)
            object.__setattr__(self, "config", changed(self.config, {"model.time_conditioning": is_timed}))

    def with_keys(self, values: Mapping[str, Any]) -> "Blueprint":
        return replace(self, config=changed(self.config, values)) if values else self

    @cached_property
    def parts(self) -> Selection:
        return Selection(self.config, self.code)

    @cached_property
    def structure(self) -> Structure | None:
        """The fitted structure of the model's records, or None for text."""
        return (
            self.parts.structure(**json.loads(self.tokenizer.spec["state"])) if self.config.data.has_records else None
        )

    @cached_property
    def layout(self) -> Layout:
        if self.structure:
            length = len(self.structure.fields) + bool(self.labels)
            of_records = {"structure": self.structure, "conditions": self.conditions}
            return RecordLayout("document", length, self.tokenizer, self.labels, **of_records)  # type: ignore[arg-type]
        flow = self.config.flow
        pad_to = flow.block_size if flow.ar_weight or self.pretrained else None
        if isinstance(self.path, EditPath):
            return EditLayout(**vars(self._frame), has_source=self.path.has_source)
        return replace(self._frame, pad_to=pad_to)

    @property
    def _frame(self) -> Layout:
        """As much of the layout as does not depend on the path."""
        data = self.config.data
        layout = Layout(data.rows or "packed", self.config.model.length, self.tokenizer, self.labels, data.score_frame)
        starts_texts = self.theirs.get("starts_texts", False)
        stops = [token for token in listed(self.theirs.get("eos_token_id")) if token < self.tokenizer.vocab_size]
        return replace(
            layout,
            in_windows=data.crop == "random" or (data.crop == "windows" and not self.context),
            starts_texts=starts_texts,
            starts_chats=self.theirs.get("starts_chats", starts_texts),
            declared_stops=stops if self.context else (),
            conditions=self.conditions,
        )

    @cached_property
    def theirs(self) -> dict[str, Any]:
        """A pretrained network's own config."""
        return dict(json.loads(self.pretrained or "{}"))

    @property
    def context(self) -> int:
        """The most tokens that a pretrained decoder takes, in whole blocks. It is 0 for any other network."""
        return self._their_context - self._their_context % (self.config.flow.block_size or 1)

    @property
    def _their_context(self) -> int:
        theirs = self.theirs
        return int(theirs.get("n_positions") or theirs["max_position_embeddings"]) if "shifts" in theirs else 0

    def longest_history(self, length: int) -> int:
        """The most tokens that a conversation of the data keeps, for this network at this `model.length`."""
        return self._their_context or max(USUAL_CONTEXT, length)

    @property
    def is_causal_lm(self) -> bool:
        """Whether the weights started as those of a causal language model."""
        return bool(self.context) and self.theirs["mask_token_id"] is None

    @cached_property
    def path(self) -> Process:
        """Each field of a structure has a path of its own, with the `counts` of its own tokens."""
        counts, sizes = self.tensors.get("counts"), self.structure.sizes if self.structure else ()
        if len(sizes) < 2:
            return self._path_over(self.tokenizer.vocab_size, counts)
        by_field = [None] * len(sizes) if counts is None else counts.split(list(sizes))
        return Fields([*map(self._path_over, sizes, by_field)])

    def _path_over(self, vocab_size: int, counts: Tensor | None) -> Process:
        part, options = self.parts[PATH], self.config.flow.options
        vocabulary = {"vocab_size": vocab_size, "counts": counts}
        made: dict[str, Any] = dict.fromkeys(["source", "schedule"])
        with self._seeded():
            if part.takes("source"):
                source = self.parts[SOURCE]
                made["source"] = source.make(Source, self._offers(source, FLOW_KEYS) | vocabulary, options)
                check_attributes(source, made["source"], {"vocab_size": vocab_size})
            if part.takes("schedule"):
                schedule = self.parts[SCHEDULE]
                made["schedule"] = schedule.make(Schedule, self._offers(schedule, FLOW_KEYS), options)
                check_schedule(schedule, made["schedule"])
            offers = self._offers(part, FLOW_KEYS) | vocabulary | made
            of_the_data = {"end_token": self.tokenizer.eos, "has_source": bool(self.config.data.source_column)}
            offers |= {name: value for name, value in of_the_data.items() if name not in options}
            path: Process = (
                part.make(Process, offers, options) if inspect.isclass(part.target) else self._path_of(part, offers)
            )
        kept = {"vocab_size": vocab_size, "block_size": self.config.flow.block_size}
        check_attributes(part, path, kept | ({"schedule": made["schedule"]} if made["schedule"] else {}))
        return path

    def _path_of(self, function: Part, offers: Mapping[str, Any]) -> Process:
        if not (function.declares("x") and function.declares("t")):
            raise UserError(f"{function} must be a function of x and t, or a class derived from jumpflow.flow.Path.")
        flow, size = self.config.flow, offers["vocab_size"]
        log_p = function.bind({"x": None, "t": None, **offers}, flow.options)  # each call gives x and t anew
        steps = flow.default_steps(self._frame.width)
        return FunctionPath(log_p, size, steps, offers["schedule"], flow.block_size, str(function))

    def _offers(self, part: Part, keys: Mapping[str, str]) -> dict[str, Any]:
        return {
            **self.parts.offers(part, keys),
            "vocab_size": self.tokenizer.vocab_size,
            "counts": None,
            **self.tensors,
        }

    @property
    def seed(self) -> int:
        return self.config.training.seed if self.first_seed is None else self.first_seed

    @property
    def is_exact(self) -> bool:
        """Whether the bound is the chain rule's exact likelihood, which no noise changes."""
        return self.path.masks and self.path.block_size == 1 and not self.config.model.time_conditioning

    def objective(self, reference: Callable[[], nn.Module], **made_on_demand: Callable[[], Any]) -> Objective:
        """For an objective that takes it, `reference` makes a frozen copy of the network.

        Other offers are made so too.
        """
        part, options = self.parts[OBJECTIVE], self.config.flow.options
        offers = self._offers(part, OBJECTIVE_KEYS) | {"path": self.path}
        for name, make in made_on_demand.items():
            if part.takes(name) and name not in options and not part.has_default(name):
                offers[name] = make()
        copy = reference() if part.takes("reference") else None
        bound = part.bind(offers | {"reference": copy}, options)
        with self._seeded(self.config.training.seed):
            made = bound() if inspect.isclass(part.target) else bound
        if inspect.isclass(part.target) and not isinstance(made, Objective):
            check_term(part, made)
        objective = made if isinstance(made, Objective) else PerPosition(made)
        if copy is not None and copy not in objective.modules():
            raise UserError(f"{part} must be a module that keeps `reference` as an attribute, so that it is saved.")
        return objective

    def with_further_terms(self, objective: Objective) -> Objective:
        """What a step minimises. The further terms have no state, so it is `objective` that is saved."""
        if self.config.flow.ar_weight and not self.parts[OBJECTIVE].takes("ar_weight"):
            return WithNextTokens(objective, self.config.flow.ar_weight)
        return objective

    def network_takes(self, argument: str) -> bool:
        """Whether the network takes an argument, by its name or as part of a `Shape`."""
        part = self.parts[NETWORK]
        return part.takes(argument) or (part.takes("shape") and hasattr(self._shape, argument))

    def network(
        self,
        state: State | None = None,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        copy: bool = False,
    ) -> nn.Module:
        """A new network on the CPU, or one with the weights of `state`, which must fit it exactly."""
        if state is None:
            return self._new_network("cpu")
        network = self.skeleton()
        if odd := misfits(network, state):
            raise UserError(self._why_unfit(odd, state))
        assign(network, state, device, dtype, copy)
        return network.to(device)

    def skeleton(self) -> nn.Module:
        """A network whose weights are not to be read. It costs nothing if its class has no tensor but those weights."""
        only_weights = vars(self.parts[NETWORK].target).get("_only_weights", False)  # a subclass may have more
        return self._new_network("meta" if only_weights else "cpu")

    def _new_network(self, device: str) -> nn.Module:
        part, model, shape = self.parts[NETWORK], self.config.model, self._shape
        offers = asdict(shape) | {"input_size": shape.input_size, "length": model.length}
        offers |= {"shape": shape, "pretrained": self.pretrained, "lora_rank": model.lora_rank}
        if self.structure:
            offers["structure"] = self.structure
        elif part.takes("structure") and not part.has_default("structure") and "structure" not in model.options:
            raise UserError(f"{part} is for records. Set data.structure.")
        for name in ("causal", "lora_rank", "conditions"):
            if not offers[name] and (part.has_default(name) or name in model.options):
                del offers[name]  # it is the network's own argument
        if shape.output_size is None and (part.has_default("output_size") or "output_size" in model.options):
            del offers["output_size"]  # it is the network's own argument
        else:
            offers["output_size"] = shape.output_size or shape.vocab_size
        with self._seeded(), torch.device(device):
            network: Any = part.make(nn.Module, offers, model.options)
        check_network(part, network)
        if not hasattr(network, "predicts_posterior"):
            network.predicts_posterior = model.predicts_posterior
        if part.takes("length"):
            network.fixed_length = model.length
        return network

    @property
    def _shape(self) -> Shape:
        model = self.config.model
        return Shape(
            vocab_size=self.tokenizer.vocab_size,
            hidden_size=model.hidden_size,
            n_blocks=model.n_blocks,
            n_heads=model.n_heads,
            cond_dim=model.cond_dim,
            dropout=model.dropout,
            n_labels=len(self.labels),
            time_conditioning=bool(model.time_conditioning),
            predicts_posterior=model.predicts_posterior,
            output_size=None if self.path.output_size == self.path.vocab_size else self.path.output_size,
            causal=bool(self.config.flow.ar_weight),
            conditions=tuple(each.shape for each in self.conditions),
        )

    @contextmanager
    def _seeded(self, seed: int | None = None) -> Iterator[None]:
        """A part is made alike on every rank and in every load, and making it disturbs no other draws."""
        seed = self.seed if seed is None else seed
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def _why_unfit(self, odd: list[str], state: State) -> str:
        ours, theirs = self.tokenizer.vocab_size, len(state.get("head.weight", ()))
        if "head.weight" in odd and theirs not in (0, ours) and self.path.output_size == ours:
            return f"The tokenizer does not match the weights: it has {ours:,} tokens, and they have {theirs:,}."
        return f"The weights do not fit {self.parts[NETWORK]}: {len(odd)} differ, such as {', '.join(odd[:3])}."
