"""From what the user stated to a run that can start: fresh, fine-tuned or resumed. It writes to no work directory.

It runs one way: the stated keys, a checked config (`settings.py`), the data, and the parts (`pairing.py`).
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.format import Checkpoint
from ..checkpoints.loading import load_checkpoint
from ..config.fields import flatten
from ..config.train import FlowConfig
from ..data.defaults import with_data_defaults
from ..data.documents import holds_conversations
from ..data.embeddings import read_embeddings
from ..data.labels import check_labels, classes_among, known_as
from ..errors import UserError
from ..model.lora import with_new_adapter
from ..parts.blueprint import Blueprint
from ..parts.selection import Selection
from ..parts.weights import State, tensors_of
from ..tokens.bins import relabelled, with_label_bins
from ..tokens.prepare import Corpora, Prepared, prepare
from ..tokens.prompt_format import USUAL_CONTEXT
from ..tokens.tokenizers import Identity, Tokenizer, tolerant
from . import settings
from .length import fitted_to_data
from .pairing import check_before_reading, check_parts
from .replies import with_own_replies
from .settings import Stated
from .workdir import WorkDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    data: Prepared
    weights: State | None = None
    resumed: Checkpoint | None = None


def make_plan(keys: dict[str, Any], folder: WorkDir | None) -> Plan:
    stated = Stated(keys)
    stored = flatten(folder.stored_config() or {}) if folder else {}
    checkpoint = folder.resumable() if folder else None
    if checkpoint:
        plan = _resume(settings.resumed(stated, stored, checkpoint), checkpoint)
    elif folder and stored and settings.goes_on_from(stated, stored):
        selection = settings.fresh(stated, stored, folder.stored_code())
        plan = _start(selection, _origin(stored | stated.keys), stored | stated.keys)
    else:
        origin = _origin(stated.keys)
        stated.keys = with_data_defaults(stated.keys, origin.blueprint.config.data if origin else None)
        plan = _start(settings.fine_tuned(stated, origin) if origin else settings.fresh(stated), origin, stated.keys)
    _check_same_embeddings(plan.blueprint, stated)
    objective = check_parts(plan.blueprint, plan.weights, stated.keys)
    if reply_length := getattr(objective, "own_replies", None):
        assert plan.weights is not None
        plan = replace(plan, data=with_own_replies(plan.data, plan.blueprint, plan.weights, reply_length))
    for store in (*plan.data.train, *plan.data.valid.values()):
        plan.blueprint.layout.check_pairs_fit(store)
    if checkpoint and folder:
        _check_same_tokens(plan.data, checkpoint, folder)
    return plan


def _check_same_tokens(data: Prepared, checkpoint: Checkpoint, folder: WorkDir) -> None:
    """Unchanged files may be read otherwise by a later release. A run of format 1 or 2 has only logged their count."""
    if hashes := (checkpoint.data or {}).get("tokens"):
        is_same = hashes == data.fingerprints["tokens"]
    else:
        if (count := folder.logged_token_count()) is None:
            log.warning("The run's train.log is gone, so it is not known whether its data is read as the same tokens.")
        is_same = count in (None, sum(len(store.tokens) for store in data.train))
    if not is_same:
        raise settings.ResumeRefused(
            "This run cannot be resumed exactly: this release reads its data as other tokens, as the changelog says.\n"
            f"To go on from its weights, give its other keys with init_from={folder.path} and a new work_dir."
        )


def _origin(keys: dict[str, Any]) -> Checkpoint | None:
    return load_checkpoint(keys["init_from"], keys.get("data.cache_dir")) if keys.get("init_from") else None


def _resume(selection: Selection, checkpoint: Checkpoint) -> Plan:
    config = selection.config
    check_before_reading(selection)
    corpora = Corpora.find(config.data)
    stored = checkpoint.data or {}
    changed = corpora.changed_since(stored)
    settings.refuse_resume([f"data.{role} (its contents, or how this release reads them)" for role in changed])
    try:
        data = _prepared_for(checkpoint.blueprint, checkpoint.blueprint.tokenizer, selection, corpora)
    except UserError as error:
        if "tokens" in stored:
            raise
        raise UserError(
            f"{error}\nThe run is of a release that may have read this data otherwise. If so, train anew."
        ) from None
    data = relabelled(data, config.data.label_edges)
    blueprint = replace(checkpoint.blueprint, config=config, code=selection.code)
    data = _from_weights(data, stored.get("init_from", []))
    return Plan(blueprint, data, checkpoint.weights("raw")[1], checkpoint)


def _prepared_for(model: Blueprint, tokenizer: Tokenizer, selection: Selection, corpora: Corpora) -> Prepared:
    context = model.longest_history(selection.config.model.length)
    return prepare(selection.config.data, corpora, tokenizer, selection.needs_replies, context)


def _from_weights(data: Prepared, hashes: list[str]) -> Prepared:
    """The starting weights go by their contents too, as the same path may hold others later."""
    return replace(data, fingerprints=data.fingerprints | {"init_from": hashes}) if hashes else data


def _start(selection: Selection, origin: Checkpoint | None, keys: dict[str, Any]) -> Plan:
    """A run at step 0, with new weights or with those of `origin`."""
    config = selection.config
    check_before_reading(selection)
    corpora = Corpora.find(config.data)
    are_conversations = [holds_conversations(corpus) for corpus in corpora.train]
    if all(are_conversations):
        config.data.prompt_format = "chat"
    elif config.data.prompt_format and not (config.data.paired or any(are_conversations)):
        raise UserError("data.prompt_format has no effect without data.prompt_column, or conversations.")
    if any(are_conversations):
        if keys.get("data.rows") not in (None, "document") or config.data.paired:
            raise UserError("Each reply of a conversation takes a row. Leave out data.rows and data.prompt_column.")
        config.data.rows = "document"
    if origin is None:
        data = prepare(config.data, corpora, context=max(USUAL_CONTEXT, config.model.length))
        data = with_label_bins(data, config.data, keys)
        counts = _token_counts(selection, data)
        embeddings = _embeddings(config.flow.metric, data.tokenizer)
        blueprint = Blueprint(config, data.tokenizer, _labels(data), counts, code=selection.code, embeddings=embeddings)
        return Plan(fitted_to_data(blueprint, data, keys, is_trained=False), data)

    old = origin.blueprint
    data = _prepared_for(old, tolerant(old.tokenizer, config.data.allow_unknown), selection, corpora)
    data = with_label_bins(data, config.data, keys)
    blueprint = Blueprint(
        config,
        data.tokenizer,
        labels=(*old.labels, *(label for label in _labels(data) if known_as(label, old.labels) not in old.labels)),
        token_counts=_token_counts(selection, data) if old.token_counts is None else old.token_counts,
        pretrained=old.pretrained,
        code=selection.code,
        first_seed=old.seed,
        embeddings=old.embeddings,
    )
    blueprint = fitted_to_data(blueprint, data, keys, is_trained=not origin.not_carried)
    weights = _with_new_labels(origin.weights(None)[1], old, blueprint)
    if config.model.lora_rank and not old.config.model.lora_rank:
        weights = with_new_adapter(weights, tensors_of(blueprint.skeleton()), config.training.seed)
    return Plan(blueprint, _from_weights(data, [origin.weights_hash(None)]), weights)


def _embeddings(metric: str, tokenizer: Tokenizer) -> torch.Tensor | None:
    """An EOS that was added to the user's ids gets zeros, and so is equally far from them all."""
    if metric == FlowConfig.metric:
        return None
    ids = tokenizer.size if isinstance(tokenizer, Identity) else tokenizer.vocab_size
    rows = torch.from_numpy(read_embeddings(metric, "flow.metric", ids))
    return torch.nn.functional.pad(rows, (0, 0, 0, tokenizer.vocab_size - ids))


def _check_same_embeddings(blueprint: Blueprint, stated: Stated) -> None:
    """A model keeps its own, so their file may be gone. If it is named again, it must not have changed."""
    metric = stated.keys.get("flow.metric")
    if blueprint.embeddings is not None and metric and Path(metric).expanduser().exists():
        found = _embeddings(metric, blueprint.tokenizer)
        if found is None or not found.equal(blueprint.embeddings):
            raise UserError(f"flow.metric={metric} has changed since this model was first trained. Leave the key out.")


def _with_new_labels(weights: State, old: Blueprint, new: Blueprint) -> State:
    """Each table with a row for every input id gets one for each new label, which starts as the blank's."""
    added = len(new.labels) - len(old.labels)
    if not added:
        return weights
    grown = dict(weights)
    for name, tensor in tensors_of(new.skeleton()).items():
        table = weights.get(name, tensor)
        if table.ndim and len(table) + added == len(tensor):
            grown[name] = torch.cat([table, table[[old.layout.blank] * added]])
    return grown


def _labels(data: Prepared) -> tuple[str, ...]:
    stores = (*data.train, *data.valid.values())
    labels = classes_among({label for store in stores for label in store.labels})
    check_labels(labels, sum(len(store.documents) for store in stores))
    return labels


def _token_counts(selection: Selection, data: Prepared) -> torch.Tensor | None:
    """Counts as the model will meet them, each corpus at its weight, if a part takes them."""
    if not any(part.takes("counts") for part in selection.flow_parts()):
        return None
    counts = torch.stack([torch.from_numpy(store.counts) for store in data.train]).double()
    if weights := selection.config.data.weights:
        shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
        counts *= (shares * counts.sum() / counts.sum(1))[:, None]
    return counts.sum(0)
