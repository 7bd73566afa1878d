"""The `jumpflow` command: it finds the subcommand, and turns a user's mistake into a short message."""

import importlib
import os
import sys
import time
from collections.abc import Sequence
from types import ModuleType

from . import __version__
from .config.arguments import for_each_job
from .config.reference import help_text
from .errors import UserError
from .parts.importing import came_through_users_code
from .system import console
from .system.logs import printable

COMMANDS = {
    "train": "Train a model, or resume a run.",
    "sample": "Draw samples, continue prompts or fill gaps.",
    "chat": "Talk to a model that has a chat template.",
    "eval": "Measure likelihood bounds and sample quality.",
    "prepare": "Tokenize a training job's data ahead of it.",
    "frontier": "Plot sample quality against entropy and cost, over samplers, steps and temperatures.",
    "export": "Write a model as safetensors with a model card, ready to upload.",
    "report": "Write a page, a table or curves about runs and sweeps.",
    "sweep": "Run a grid of experiments, locally or on Slurm.",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    console.enable()
    try:
        _dispatch(argv)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader of our results, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError, FloatingPointError) as error:
        if came_through_users_code(error) and not isinstance(error, UserError):
            raise
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # if the first rank has the same message, torchrun ends this one before it repeats it
        sys.exit(f"Error: {printable(str(error))}")


def _dispatch(argv: Sequence[str]) -> None:
    name, *arguments = argv or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in ("-h", "--help"):
        print("usage: jumpflow COMMAND KEY=VALUE ...\n")
        print(*(f"  {command:10}{meaning}" for command, meaning in COMMANDS.items()), sep="\n")
        print("\n`jumpflow COMMAND --help` shows a command's keys.")
    elif name not in COMMANDS:
        raise UserError(f"{name!r} is no command. The commands are: {', '.join(COMMANDS)}.")
    else:
        # A command's module has `KEYS`, its config, and `run`. `OPERAND` names a key that bare arguments go to.
        command = importlib.import_module(f"jumpflow.commands.{name}")
        if flags := [place for place, word in enumerate(arguments) if word in ("-h", "--help")]:
            print(_help(name, command, topic="".join(arguments[flags[0] + 1 :][:1])))
        else:
            for_each_job(command.KEYS, arguments, command.run, getattr(command, "OPERAND", None))


def _help(name: str, command: ModuleType, topic: str) -> str:
    """A command with many keys has `EXAMPLES` and `MAIN_KEYS`. The others are shown if their names have the `topic`."""
    if topic and "=" not in topic:
        found = help_text(command.KEYS, lambda key: topic == "all" or topic in key)
        return found or f"No key of {name} has {topic!r} in its name."
    operand = getattr(command, "OPERAND", "")
    usage = f"usage: jumpflow {name} {operand.upper() + ' ' if operand else ''}KEY=VALUE ...\n\n{COMMANDS[name]}"
    if not hasattr(command, "MAIN_KEYS"):
        return f"{usage}\n\n{help_text(command.KEYS, lambda key: True)}"
    examples = "\n".join(f"  jumpflow {name} {each}" for each in command.EXAMPLES)
    keys = help_text(command.KEYS, lambda key: key in command.MAIN_KEYS)
    rest = "`--help all` lists every key, and `--help WORD` those that have the word in their name."
    return f"{usage}\n\n{examples}\n\n{keys}\n\n{rest}"
