"""The one resolver: from a part's name to what it names, and from what that declares to its arguments."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from ..config.parts import is_users
from ..errors import UserError
from .code import FROM_PYTHON, Code

T = TypeVar("T")


@dataclass(frozen=True)
class Part:
    """A function or a class, with the key and the name that chose it."""

    key: str
    name: str
    target: Callable[..., Any]
    options_key: str
    """Where the user gives it further arguments, as in `flow.options`, if anywhere."""
    leading: int = 0
    """How many arguments it gets by position when it is called, as a sampler gets its chain."""
    wrapper_takes: tuple[str, ...] = ()
    """What is taken on its behalf, as the path that is made of a function takes the schedule."""

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        if inspect.isclass(self.target) and self.target.__init__ is nn.Module.__init__:
            return []  # it says that it takes anything, and takes nothing
        parameters = list(inspect.signature(self.target).parameters.values())
        if len(parameters) < self.leading:
            raise UserError(f"{self} takes no argument, and is called with one.")
        return parameters[self.leading :]

    @cached_property
    def _declared(self) -> dict[str, inspect.Parameter]:
        return {
            each.name: each for each in self._parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }

    def takes(self, argument: str) -> bool:
        return self.declares(argument) or argument in self.wrapper_takes

    def declares(self, argument: str) -> bool:
        return argument in self._declared

    def takes_option(self, option: str) -> bool:
        """`**options` takes every option of the user's, but nothing else that is on offer."""
        return self.declares(option) or any(each.kind is each.VAR_KEYWORD for each in self._parameters)

    def default_keys(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults of config keys that it changes, given the keys that are stated."""
        return dict(self.target.default_keys(stated)) if hasattr(self.target, "default_keys") else {}

    def nearest_argument(self, name: str) -> str | None:
        return next(iter(difflib.get_close_matches(name, self._declared, n=1, cutoff=0.7)), None)

    def has_default(self, argument: str) -> bool:
        return self.declares(argument) and self._declared[argument].default is not inspect.Parameter.empty

    def bind(self, offers: Mapping[str, Any], options: Mapping[str, Any]) -> Callable[..., Any]:
        """The target, with those of the offers and options that it declares."""
        arguments = {name: value for name, value in offers.items() if self.declares(name)}
        if clash := next((name for name in options if name in arguments), None):
            raise UserError(f"{self.options_key}.{clash} is not free to set: {self} gets {clash} from the run.")
        arguments |= {name: value for name, value in options.items() if self.takes_option(name)}
        for name, parameter in self._declared.items():
            if name not in arguments and parameter.default is parameter.empty:
                advice = f"Set {self.options_key}.{name}=VALUE." if self.options_key else "Give it a default."
                raise UserError(
                    f"{self} has an argument {name}, which nothing gives. {advice} "
                    f"On offer are: {', '.join(offers) or 'none'}."
                )
        return partial(self.target, **arguments)

    def make(self, kind: type[T] | Any, offers: Mapping[str, Any], options: Mapping[str, Any]) -> T:
        """What the target gives, which must be a `kind`."""
        made = self.bind(offers, options)()
        if not isinstance(made, kind):
            raise UserError(f"{self} must give a {kind.__name__}, not a {type(made).__name__}.")
        return made


def resolve(key: str, name: str, built_in: Mapping[str, str], code: Code | None) -> Callable[..., Any]:
    """What `name` stands for: an entry of `built_in`, or something in the user's `code`."""
    if code and code.given:
        return code.given
    if name.startswith(f"{FROM_PYTHON}:"):
        raise UserError(f"{key} was given to jumpflow.train as a function, which is not stored. Give it there again.")
    location, _, attribute = (name if is_users(name) else built_in[name]).rpartition(":")
    target: Any = _users_module(key, name, code) if is_users(name) else importlib.import_module(location)
    for word in attribute.split("."):
        if not hasattr(target, word):
            raise UserError(f"{key}={name}: {location} has no {attribute}.{_what_it_defines(target)}")
        target = getattr(target, word)
    if not callable(target):
        raise UserError(f"{key}={name}: {attribute} is neither a function nor a class.")
    return target


def _users_module(key: str, name: str, code: Code | None) -> ModuleType:
    location = name.rpartition(":")[0]
    if code is None or not code.is_trusted:
        raise UserError(f"{key}={name} is stored code. To run it, add trust_code=true.")
    try:
        return code.module(location)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise  # it is there, and lacks something that it imports
        raise UserError(f"{key}={name}: there is no module {error.name}. For a file, write FILE.py:NAME.") from None


def _what_it_defines(module: Any) -> str:
    names = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return f" It has: {', '.join(names)}." if names else ""
