"""Hydra takes longer to compose a config than most tests take to train. Here it composes each set of presets once.

The tests in commands/ that are about arguments, and every process that is started anew, use Hydra as it is.
"""

import copy
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser

from jumpflow.config import arguments as arguments_module
from jumpflow.config.arguments import Arguments
from jumpflow.config.composing import compose
from jumpflow.config.fields import flatten
from jumpflow.training import api

CALLERS = (arguments_module, api)


@cache
def _of_presets(schema, groups):
    return compose(schema, Arguments(groups=dict(groups)))[0]


@cache
def _parsed(override):
    """Its keys and values, or None unless it sets one plain value."""
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
    except Exception:
        return None
    is_plain = parsed.is_force_add() and not parsed.is_sweep_override() and not override.startswith("++hydra")
    return flatten({parsed.key_or_group: parsed.value()}) if is_plain and "$" not in override else None


def quick_compose(schema, arguments):
    overrides, has_files = [*map(_parsed, arguments.overrides)], any("." in name for name in arguments.groups.values())
    if arguments.multirun or arguments.config_dir or has_files or None in overrides:
        return compose(schema, arguments)
    stated, settings = copy.deepcopy(_of_presets(schema, tuple(arguments.groups.items())))
    return [(stated | {key: copy.deepcopy(value) for each in overrides for key, value in each.items()}, settings)]


def install():
    for module in CALLERS:
        module.compose = quick_compose
