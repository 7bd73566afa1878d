"""A frozen model's own replies to the data's prompts, for an objective that trains on those."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.format import hash_of
from ..config.inference import SampleOptions
from ..errors import UserError
from ..parts.blueprint import Blueprint
from ..parts.model import Model
from ..parts.weights import State, tensors_of
from ..sampling.generate import Sampling
from ..sampling.prompts import Prompt
from ..system.cache import VERSION, cache_root, cached, digest
from ..system.console import progress
from ..system.hardware import pick_device
from ..tokens.chat import has_template
from ..tokens.prepare import Prepared
from ..tokens.store import Store, StoreWriter

log = logging.getLogger(__name__)
BATCH_SIZE = 64


@dataclass(frozen=True)
class TrainingData:
    """What an objective can choose to train on."""

    as_read: Prepared
    blueprint: Blueprint
    weights: State | None

    def with_own_replies(self, length: int) -> Prepared:
        """Greedy replies of up to `length` tokens. They are written once, and then found in the cache."""
        data, blueprint, config, weights = self.as_read, self.blueprint, self.blueprint.config, self.weights
        assert weights is not None
        if config.data.paired:
            raise UserError("The model writes the responses itself. Name the column of prompts as data.text_column.")
        frozen = [name for name, tensor in tensors_of(blueprint.skeleton()).items() if not tensor.requires_grad]
        model_hash = hash_of({name: weights[name].float() for name in frozen})

        def answered(store: Store) -> Store:
            def fill(folder: Path) -> None:
                model = Model(blueprint, weights, pick_device(config.training.device), torch.float32)
                _write_replies(model, _prompts(store, model), length, folder / "all")

            key = digest(
                VERSION, store.summary["sha256"], blueprint.tokenizer.spec, model_hash, length, config.model.length
            )
            return Store.open(cached(cache_root(config.data.cache_dir) / "replies" / key, fill) / "all")

        valid = {name: answered(store) if config.training.eval_freq else store for name, store in data.valid.items()}
        return replace(data, train=[answered(store) for store in data.train], valid=valid)


def _prompts(store: Store, model: Model) -> list[tuple[int, ...]]:
    """A conversation's, or else each text: as a user's turn if the model has a chat template. Each comes once."""
    prompt_format, prompts = model.prompt_format(SampleOptions(chat=has_template(model.tokenizer))), []
    for index in range(len(store.documents)):
        given, text, _ = store.document(index)
        prompts.append(tuple(given.tolist() or prompt_format.prompt(model.tokenizer.decode(text[:-1].tolist()))))
    return sorted(set(prompts), key=lambda ids: (len(ids), ids))


def _write_replies(model: Model, prompts: list[tuple[int, ...]], length: int, folder: Path) -> None:
    fitting = [ids for ids in prompts if len(ids) + length < model.layout.width]
    message = f"leave no space for a reply of {length} tokens in model.length={model.layout.length:,}"
    if not fitting:
        raise UserError(f"The prompts {message}.")
    if len(fitting) < len(prompts):
        log.warning(f"{len(prompts) - len(fitting):,} of {len(prompts):,} prompts {message}, and are left out.")
    is_chat = has_template(model.tokenizer)
    with (
        closing(StoreWriter(folder, model.tokenizer, None, None)) as writer,
        progress("Writing replies", len(fitting), "prompts") as bar,
    ):
        keys: dict[str, Any] = {"max_new_tokens": length, "batch_size": BATCH_SIZE, "temperature": 0, "chat": is_chat}
        options = SampleOptions(num_samples=1, sampler="autoregressive", **keys)
        for ids, sample in zip(fitting, Sampling(model, options, [Prompt(ids=ids) for ids in fitting]), strict=True):
            writer.add_prompt(ids, None, None)
            writer.add(sample.generated, len(sample.response.encode()))
            writer.end_document(None, sample.stop_token)
            bar.advance()
        writer.summary["chat"] = is_chat
        writer.finish()
