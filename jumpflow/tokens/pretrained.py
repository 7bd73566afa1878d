"""Tokenizers that are made once and kept: Hugging Face ones, from the hub or a path, and those in our cache."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers

from ..errors import UserError, brief, extra
from ..system.cache import VERSION, cache_root, cached, digest
from .tokenizers import EOS, Subwords, Tokenizer, from_spec

ALIASES = {"gpt2": "openai-community/gpt2"}
USUAL_EOS = (EOS, "</s>", "<eos>", "[SEP]", "[EOS]", "<|end_of_text|>")


def hub_tokenizer(name: str, allow_unknown: bool, cache_dir: str | None) -> Tokenizer:
    """Once it is cached, it needs neither the network nor `transformers`."""
    name = ALIASES.get(name, name)
    return cached_tokenizer(cache_dir, (name, allow_unknown), lambda: load_tokenizer(name, allow_unknown))


def load_tokenizer(name: str, allow_unknown: bool, **options: Any) -> Subwords:
    """`name` is a hub id, a folder or a `tokenizer.json`. A tokenizer with no end-of-text token gets one added."""
    path = Path(name).expanduser()
    if not path.is_file():
        return from_wrapper(load_wrapper(name, "AutoTokenizer", **options), allow_unknown)
    with _explained(name):
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    eos = next((i for token in USUAL_EOS if (i := backend.token_to_id(token)) is not None), None)
    return _subwords(backend, eos, None, allow_unknown)


def load_wrapper(name: str, kind: str, **options: Any) -> Any:
    """transformers' tokenizer of the class `kind`."""
    transformers, path = extra("pretrained", "transformers"), Path(name).expanduser()
    with _explained(name):
        source = str(path) if path.is_dir() else name
        wrapper = getattr(transformers, kind).from_pretrained(source, trust_remote_code=False, **options)
        reject_if_empty(wrapper)
        if isinstance(wrapper, transformers.EsmTokenizer):
            wrapper.backend_tokenizer = _by_letters(wrapper.get_vocab(), wrapper.all_special_tokens, wrapper.unk_token)
        if not hasattr(wrapper, "backend_tokenizer"):
            raise ValueError("it has no tokenizer.json. For one that splits single letters, use char or bytes.")
    return wrapper


def reject_if_empty(wrapper: Any) -> None:
    """Of a folder with a model and no tokenizer, transformers makes one that has special tokens alone."""
    if wrapper.get_vocab().keys() <= set(wrapper.all_special_tokens):
        raise ValueError("it has no tokenizer's files. Save the tokenizer beside the model.")


def _by_letters(vocabulary: dict[str, int], special: list[str], unknown: str) -> tokenizers.Tokenizer:
    """ESM's is written in Python alone. It takes a letter at a time, and passes over blanks."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token=unknown))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.WhitespaceSplit(), tokenizers.decoders.Fuse()
    backend.add_special_tokens(special)
    return backend


def from_wrapper(wrapper: Any, allow_unknown: bool) -> Subwords:
    eos = wrapper.sep_token_id if wrapper.eos_token_id is None else wrapper.eos_token_id
    bos = wrapper.cls_token_id if wrapper.bos_token_id is None else wrapper.bos_token_id
    chat = None
    if wrapper.chat_template:
        named = {name: token for name, token in wrapper.special_tokens_map.items() if isinstance(token, str)}
        chat = {"template": wrapper.get_chat_template(), "tokens": named}
    return _subwords(wrapper.backend_tokenizer, eos, bos, allow_unknown, chat)


def _subwords(
    backend: tokenizers.Tokenizer, eos: int | None, bos: int | None, allow_unknown: bool, chat: Any = None
) -> Subwords:
    if eos is None:
        backend.add_special_tokens([EOS])
        eos = backend.get_vocab()[EOS]
    return Subwords(backend.to_str(), eos, eos if bos is None else bos, allow_unknown, chat)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # both libraries raise bare exceptions
        raise UserError(
            f"Cannot load the tokenizer {name}: {brief(error)}\n"
            "data.tokenizer is bytes, char, smiles, bpe, ids, a hub name, a folder or a tokenizer.json."
        ) from None


def cached_tokenizer(cache_dir: str | None, key: Any, make: Callable[[], Tokenizer]) -> Tokenizer:
    def fill(folder: Path) -> None:
        (folder / "spec.json").write_text(json.dumps(make().spec))

    folder = cached(cache_root(cache_dir) / "tokenizers" / digest(VERSION, key), fill)
    return from_spec(json.loads((folder / "spec.json").read_text()))
