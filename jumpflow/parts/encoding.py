"""From the structure that a config selects to what fits it, and turns files into tokens with it."""

from dataclasses import replace

from ..errors import UserError
from ..tokens.prepare import Corpora
from ..tokens.records import Encoder
from ..tokens.tokenizers import Tokenizer
from .code import installed_hash
from .selection import STRUCTURE, Selection


def encoder_of(selection: Selection, cache_dir: str | None) -> Encoder:
    """The cache must not outlive a change to the structure's code, be it stored with the run or installed."""
    kind, stored = selection.structure, selection.code.get(STRUCTURE)
    installed = [*filter(None, map(installed_hash, kind.__mro__))]
    return Encoder(kind, [dict(stored.files) if stored else None, installed], cache_dir)


def fitted_structure(selection: Selection, corpora: Corpora) -> Tokenizer:
    data, fit = selection.config.data, replace(selection[STRUCTURE], target=selection.structure.fit, leading=1)
    if idle := next((name for name in data.options if not fit.takes_option(name)), None):
        hint = f" Did you mean data.options.{near}?" if (near := fit.nearest_argument(idle)) else ""
        raise UserError(f"{fit} has no option {idle}.{hint}")
    return encoder_of(selection, data.cache_dir).fitted(corpora, fit.bind({}, data.options), data.options)
