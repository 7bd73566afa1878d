"""Turning a run's files into tokens: text by a tokenizer, and records by the structure that the config selects."""

from dataclasses import replace

from ..errors import UserError
from ..tokens.prepare import Corpora, Prepared, prepare
from ..tokens.prompt_format import USUAL_CONTEXT
from ..tokens.records import Encoder
from ..tokens.tokenizers import Tokenizer, tolerant
from .blueprint import Blueprint
from .code import installed_hash
from .selection import STRUCTURE, Selection


def prepared(selection: Selection, corpora: Corpora, model: Blueprint | None) -> Prepared:
    """The data in the tokens of an earlier `model`, or else of a tokenizer or a structure that is fitted to it."""
    data, length = selection.config.data, selection.config.model.length
    tokenizer = tolerant(model.tokenizer, data.allow_unknown) if model else None
    if data.has_records:
        return encoder_of(selection, data.cache_dir).prepared(corpora, tokenizer or _fitted(selection, corpora))
    context = model.longest_history(length) if model else max(USUAL_CONTEXT, length)
    return prepare(data, corpora, tokenizer, selection.needs_replies, context)


def encoder_of(selection: Selection, cache_dir: str | None) -> Encoder:
    """The cache must not outlive a change to the structure's code, be it stored with the run or installed."""
    kind, stored = selection.structure, selection.code.get(STRUCTURE)
    installed = [*filter(None, map(installed_hash, kind.__mro__))]
    return Encoder(kind, [dict(stored.files) if stored else None, installed], cache_dir)


def _fitted(selection: Selection, corpora: Corpora) -> Tokenizer:
    data, fit = selection.config.data, replace(selection[STRUCTURE], target=selection.structure.fit, leading=1)
    if idle := next((name for name in data.options if not fit.takes_option(name)), None):
        hint = f" Did you mean data.options.{near}?" if (near := fit.nearest_argument(idle)) else ""
        raise UserError(f"{fit} has no option {idle}.{hint}")
    return encoder_of(selection, data.cache_dir).fitted(corpora, fit.bind({}, data.options), data.options)
