"""From a sampler's config entry and the user's options to a sampler that is ready to run."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ..config.fields import CONFIGS
from ..config.inference import GRID_KEYS, SAMPLER_KEYS, SampleOptions
from ..config.train import FlowConfig
from ..errors import UserError, brief
from ..flow.chains import Sampler
from ..parts.blueprint import make_schedule

# Tokens that share a step are drawn independently, and in a block they are close together. An idle step costs no call.
STEPS_A_TOKEN_IN_BLOCKS = 8


def _entry(name: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """An entry has `function`, as `module.name` or `file.py:name`, and may have `sources` and default `options`."""
    known = {file.stem: file for file in sorted((CONFIGS / "sampler").glob("*.yaml"))}
    file = known.get(name) or Path(name)
    if not file.is_file():
        raise UserError(f"There is no sampler {name!r}. Choose {', '.join(known)}, or give the path of a YAML entry.")
    try:
        entry = yaml.safe_load(file.read_text(encoding="utf-8-sig"))
        script, _, function = entry["function"].rpartition(":")
        if script:
            return runpy.run_path(str(file.parent / script))[function], entry
        module, _, function = function.rpartition(".")
        return getattr(importlib.import_module(module), function), entry
    except (yaml.YAMLError, ImportError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{file} must name a sampler, as `function: file.py:name`: {brief(error)}") from None


def takes(sampler: str, key: str) -> bool:
    """Whether a sampler has any use for a key."""
    return ("kappas" if key in GRID_KEYS else key) in inspect.signature(_entry(sampler)[0]).parameters


def bind_sampler(options: SampleOptions, flow: FlowConfig, length: int) -> Sampler:
    function, entry = _entry(options.sampler)
    if flow.source_distribution not in entry.get("sources", [flow.source_distribution]):
        needed = " or ".join(entry["sources"])
        raise UserError(
            f"The {options.sampler} sampler needs the {needed} source; this model has {flow.source_distribution}."
        )
    stated = {key: value for key in SAMPLER_KEYS if (value := getattr(options, key)) is not None}
    stated |= options.options
    if unused := [key for key in stated if not takes(options.sampler, key)]:
        raise UserError(
            f"The {options.sampler} sampler has no use for {', '.join(unused)}. Leave it out, or change sampler."
        )
    arguments = entry.get("options", {}) | {key: value for key, value in stated.items() if key not in GRID_KEYS}
    if takes(options.sampler, "steps"):
        timing = flow
        if options.scheduler_type or options.exponent:
            timing = FlowConfig(scheduler_type=options.scheduler_type or "polynomial", exponent=options.exponent or 1.0)
        steps = options.steps or flow.sampling_steps or STEPS_A_TOKEN_IN_BLOCKS * (flow.block_size or 0) or length
        arguments["kappas"] = make_schedule(timing).grid(steps)
    return partial(function, **arguments)
