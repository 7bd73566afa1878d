"""The parts that a training config selects. Finding them needs no data, and runs no stored code without consent."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..config.data import CONDITION_NAME
from ..config.fields import as_flat, changed, leaves, listed
from ..config.parts import bare_name, is_users
from ..config.train import FlowConfig, TrainConfig
from ..errors import UserError
from ..structures import Structure
from ..structures.codebooks import Codebooks
from .code import FROM_PYTHON, Code
from .resolver import Part, resolve

BUILT_IN = {name: entry.metadata["parts"] for name, _, entry in leaves(TrainConfig) if entry.metadata["parts"]}
DEFAULTS = as_flat(TrainConfig())
NETWORK, OBJECTIVE = "model.architecture", "flow.loss_function"
PATH, SOURCE, SCHEDULE = "flow.path", "flow.source_distribution", "flow.scheduler_type"
STRUCTURE, CONDITIONS = "data.structure", "data.conditions"
METRICS, REWARD = SCORERS = "training.metrics", "rl.reward"
SAMPLER = "training.sampling.sampler"
WITH_CODE = [*BUILT_IN, SAMPLER]
FOR_INFERENCE = [key for key in BUILT_IN if key not in (OBJECTIVE, *SCORERS)]
# The keys that the parts under `flow` are offered, by the name of the argument.
FLOW_KEYS = {
    name: key for name, _, _ in leaves(FlowConfig) if (key := f"flow.{name}") not in (*BUILT_IN, "flow.options")
}
OBJECTIVE_KEYS = FLOW_KEYS | {
    "length": "model.length",
    "n_iters": "optim.n_iters",
    "patience": "training.patience",
    "init_from": "init_from",
}


def users_parts(values: Mapping[str, Any], keys: Collection[str] = WITH_CODE) -> dict[str, str]:
    """The names of the user's parts, by the key that their code is stored under. Each scorer has one of its own.

    The functions that encode conditions go with the structure, as all that opens a model needs them.
    """
    keys = [*keys, *(key for key in values if STRUCTURE in keys and key.startswith(f"{CONDITIONS}."))]
    return {
        f"{key}.{bare_name(name)}" if key in SCORERS else key: name
        for key in keys
        for name in listed(values.get(key))
        if isinstance(name, str) and is_users(name)
    }


def is_code_key(key: str) -> bool:
    """Whether code may be stored under it. It becomes the name of a folder."""
    if key.startswith(f"{CONDITIONS}."):
        return bool(CONDITION_NAME.fullmatch(key.removeprefix(f"{CONDITIONS}.")))
    is_a_scorers = any(key.startswith(f"{scorers}.") for scorers in SCORERS)
    return key in WITH_CODE or (is_a_scorers and all(word.isidentifier() for word in key.split(".")))


@dataclass(frozen=True)
class Selection:
    config: TrainConfig
    code: Mapping[str, Code] = field(default_factory=dict)
    """By key, for each part that is the user's."""

    @cached_property
    def values(self) -> dict[str, Any]:
        """The config, by its dotted keys."""
        return as_flat(self.config)

    def __getitem__(self, key: str) -> Part:
        group, name = key.partition(".")[0], self.values[key]
        target = resolve(key, name, BUILT_IN[key], self.code.get(key))
        is_term = key == OBJECTIVE and not inspect.isclass(target)  # it gets a `Scored` first
        wrapper_takes = ("schedule", "block_size") if key == PATH and not inspect.isclass(target) else ()
        return Part(key, name, target, f"{group}.options", leading=int(is_term), wrapper_takes=wrapper_takes)

    def with_keys(self, values: Mapping[str, Any]) -> "Selection":
        return replace(self, config=changed(self.config, values))

    def offers(self, part: Part, keys: Mapping[str, str]) -> dict[str, Any]:
        """A key under `flow` that is not set leaves the part its own default, or its option of that name."""
        unset = [key for key in FLOW_KEYS.values() if self.values[key] == DEFAULTS[key]]
        has_its_own = [name for name in keys if part.has_default(name) or name in self.config.flow.options]
        return {name: self.values[key] for name, key in keys.items() if not (key in unset and name in has_its_own)}

    @property
    def source_name(self) -> str | None:
        """The name of the source distribution, or None if the path has none."""
        return self.config.flow.source_distribution if self[PATH].takes("source") else None

    @property
    def structure(self) -> type[Structure]:
        part = self[STRUCTURE]
        if not (inspect.isclass(part.target) and issubclass(part.target, Structure)):
            raise UserError(f"{part} must be a class that is derived from jumpflow.structures.Structure.")
        return Codebooks if self.config.data.codebooks else part.target

    @property
    def needs_replies(self) -> bool:
        """False if the objective has the model write its own replies, so that the data may be prompts alone."""
        return getattr(self[OBJECTIVE].target, "needs_replies", True) and not self[OBJECTIVE].takes("rollouts")

    def consented(self, keys: Collection[str], trust_code: bool) -> "Selection":
        """A selection in which these parts may run. Stored code among them takes `trust_code`."""
        return replace(self, code=trusted(users_parts(self.values, keys), self.code, trust_code))

    def flow_parts(self) -> list[Part]:
        """The parts under `flow` that are in use: a path may have no source, or no schedule."""
        path = self[PATH]
        optional = [key for argument, key in (("source", SOURCE), ("schedule", SCHEDULE)) if path.takes(argument)]
        return [path, *(self[key] for key in (*optional, OBJECTIVE))]

    def idle_keys(self) -> list[str]:
        """The keys under `flow`, and the options, that are set and that no part takes."""
        parts, network = self.flow_parts(), self[NETWORK]
        used = {"flow.sampling_steps", "flow.ar_weight", *(part.key for part in parts)}
        used |= {key for argument, key in FLOW_KEYS.items() if any(part.takes(argument) for part in parts)}
        if not self[PATH].takes("block_size"):  # other parts may ask about blocks, but only a path can make them
            used.discard("flow.block_size")
        changed_keys = [key for key, default in DEFAULTS.items() if self.values[key] != default]
        idle = [key for key in changed_keys if key.startswith("flow.") and key not in used]
        if self.config.model.lora_rank and not network.takes("lora_rank"):
            idle.append("model.lora_rank")
        if self.config.rl.reward and not self[OBJECTIVE].takes("rollouts"):
            idle.append(REWARD)
        for group, takers in (("flow", parts), ("model", [network])):
            options = getattr(self.config, group).options
            idle += [f"{group}.options.{name}" for name in options if not any(p.takes_option(name) for p in takers)]
        return idle

    def reject_idle(self, keys: Sequence[str]) -> None:
        if keys:
            takers = [self[NETWORK]] if keys[0].startswith("model.") else self.flow_parts()
            group, _, option = keys[0].partition(".options.")
            near = next(filter(None, (part.nearest_argument(option) for part in takers)), None)
            hint = f" Did you mean {group}.options.{near}?" if near else ""
            raise UserError(f"{keys[0]} would have no effect: none of {', '.join(map(str, takers))} takes it.{hint}")

    def objective_keys(self) -> list[str]:
        """The keys whose values the objective is given."""
        objective = self[OBJECTIVE]
        return [key for argument, key in OBJECTIVE_KEYS.items() if objective.takes(argument)]


def trusted(names: Mapping[str, str], code: Mapping[str, Code], trust_code: bool) -> dict[str, Code]:
    """The code, in which the parts of these `names` may run. Without consent, the error lists all that are stored."""
    stored = {key: code.get(key, Code()) for key, name in names.items() if not name.startswith(FROM_PYTHON)}
    stored = {key: own for key, own in stored.items() if not own.is_trusted}
    if stored and not trust_code:
        parts = "; ".join(f"{key}={names[key]}, in {_files(key, own)}" for key, own in stored.items())
        raise UserError(
            f"This would run code that is stored with the model: {parts}. "
            "Read it, and if you trust it, add trust_code=true (in Python, trust_code=True)."
        )
    return {**code, **{key: replace(own, is_trusted=True) for key, own in stored.items()}}


def _files(key: str, code: Code) -> str:
    """What to read before trusting a part."""
    if not code.files:
        return "an installed module"
    if code.folder:
        return ", ".join(str(code.folder / file) for file in code.files)
    return f"{', '.join(code.files)} (in the checkpoint, under ['code']['{key}'])"
