"""From a sampler's name and the user's options to a sampler that is ready to run."""

import logging
import re
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ..config.fields import CONFIGS
from ..config.inference import GRID_KEYS, SAMPLER_KEYS, SampleOptions
from ..config.parts import SCHEDULES, is_users
from ..errors import UserError, brief
from ..flow import Sampler, Schedule, Shaping
from ..flow.requirements import needs_of
from ..flow.samplers.correcting import corrected
from ..flow.samplers.ending import end_first
from ..parts.checks import check_schedule
from ..parts.code import Code, Given
from ..parts.model import Model
from ..parts.needs import check_part
from ..parts.resolver import Part, resolve

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    """What a YAML file says of a sampler."""

    function: str
    """As FILE.py:NAME or package.module:NAME."""
    sources: list[str] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    end_first: bool = False
    """In a document's sequence, draw its end before the sampler starts."""


class _Loader(yaml.SafeLoader):
    """YAML would read 1e-3 as text, where the command line reads a number."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)


def built_in_samplers() -> dict[str, Path]:
    return {file.stem: file for file in sorted((CONFIGS / "sampler").glob("*.yaml"))}


def _entry(name: str) -> _Entry:
    known = built_in_samplers()
    file = known.get(name) or Path(name).expanduser()
    if is_users(name) and not file.is_file():
        return _Entry(name)
    if not file.is_file() or file.suffix == ".py":
        raise UserError(f"There is no sampler {name!r}. Choose {', '.join(known)}, or give FILE.py:NAME.")
    try:
        entry = yaml.load(file.read_bytes(), _Loader)
        function = entry["function"]
        if unknown := set(entry) - {each.name for each in fields(_Entry)}:
            log.warning(f"{file} has {', '.join(sorted(map(str, unknown)))}, which no sampler entry uses.")
        if function.rpartition(":")[0].endswith(".py"):
            function = str(file.parent / function)
        if not is_users(function):
            raise ValueError(f"it has {function}")
        return _Entry(function, entry.get("sources"), dict(entry.get("options") or {}), bool(entry.get("end_first")))
    except (yaml.YAMLError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{file} must name a sampler, as `function: file.py:name`: {brief(error)}") from None


def _sampler(name: str, entry: _Entry) -> Part:
    if isinstance(name, Given):
        target = name.target
    else:
        target = resolve("sampler", entry.function, {}, Code.named("sampler", entry.function))
    return Part("sampler", name, target, "options", leading=1)


def takes(sampler: str, key: str) -> bool:
    """Whether a sampler has any use for a key."""
    return _has_use(_sampler(sampler, _entry(sampler)), key)


def _has_use(sampler: Part, key: str) -> bool:
    return sampler.takes("kappas") if key in GRID_KEYS else sampler.takes_option(key)


def _schedule(options: SampleOptions) -> Part | None:
    """The schedule of the steps, if it is not the training one."""
    if not options.scheduler_type and not options.exponent:
        return None
    key, name = "scheduler_type", options.scheduler_type or "polynomial"
    code = Code.named(key, name) if is_users(name) else None
    part = Part(key, name, resolve(key, name, SCHEDULES, code), "options")
    if options.exponent not in (None, 1) and not part.takes("exponent"):
        raise UserError(f"An exponent has no effect on the {name} schedule.")
    return part


def sampler_name(options: SampleOptions, model: Model) -> str:
    """The sampler that is asked for, or else the model's default, which is the same in every command.

    A causal model samples from its causal side, unless it is its flow that was distilled or rewarded. A key that only
    the flow can use, such as `steps`, asks for the flow.
    """
    config = model.config
    is_causal = bool(config.flow.ar_weight)
    asks_for_the_flow = any(getattr(options, key) is not None for key in SAMPLER_KEYS) or (
        is_causal and options.predictor
    )
    if options.sampler or config.flow.sampling_steps or asks_for_the_flow or not model.path.masks:
        return options.sampler or "flow"
    return "speculative" if is_causal and not config.rl.reward else model.layout.default_sampler


def samples_causally(options: SampleOptions, model: Model) -> bool:
    name = sampler_name(options, model)
    return "causal" in needs_of(_sampler(name, _entry(name)).target)


def bind_sampler(options: SampleOptions, model: Model, length: int, particles: int = 1) -> Sampler:
    flow, name = model.config.flow, sampler_name(options, model)
    entry = _entry(name)
    sampler, own_schedule = _sampler(name, entry), _schedule(options)
    parts = model.blueprint.parts
    if entry.sources and parts.source_name not in entry.sources:
        needed = " or ".join(entry.sources)
        raise UserError(f"{sampler} needs the {needed} source; this model has {parts.source_name or flow.path}.")

    stated = {key: value for key in SAMPLER_KEYS if (value := getattr(options, key)) is not None}
    unused = [key for key in stated if not _has_use(sampler, key)]
    takers = [part for part in (sampler, own_schedule) if part]
    for option in (*entry.options, *options.options):
        if option in SAMPLER_KEYS and name in built_in_samplers() and sampler.declares(option):
            raise UserError(f"{option} is a key of its own. Write {option}=VALUE, and not options.{option}.")
        if not any(part.takes_option(option) for part in takers):
            unused.append(f"options.{option}")
    if unused:
        advice = f"For its own argument, set options.{unused[0]}." if sampler.declares(unused[0]) else ""
        raise UserError(f"{sampler} has no use for {', '.join(unused)}. {advice or 'Leave it out, or change sampler.'}")
    arguments = entry.options | {key: value for key, value in stated.items() if key not in GRID_KEYS} | options.options
    check_part(sampler, [name for name, value in arguments.items() if value], model.blueprint, model.network)

    offers = {}
    if sampler.takes("kappas"):
        schedule = model.path.schedule
        if own_schedule:
            exponent = {"exponent": options.exponent or 1.0}
            schedule = own_schedule.make(Schedule, exponent, options.options)
            check_schedule(own_schedule, schedule)
        steps = options.steps or flow.default_steps(length, min(options.approximate_cache or 0, length))
        offers["kappas"] = schedule.grid(steps)
    bound = sampler.bind(offers, arguments)
    is_weighed = options.regex is not None and particles > 1  # a length that is drawn apart has no weight
    if entry.end_first and not is_weighed and model.layout.rows == "document" and model.tokenizer.eos is not None:
        shaping = Shaping(options.temperature, options.top_k, options.top_p)
        bound = partial(end_first, sampler=bound, eos=model.tokenizer.eos, shaping=shaping)
    if options.corrections:
        bound = partial(corrected, sampler=bound, rounds=options.corrections)
    return bound
