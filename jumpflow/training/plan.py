"""From what the user stated to a run that can start: fresh, fine-tuned or resumed. It writes to no work directory.

`train`, `prepare` and `sweep` all call `make_plan`. It runs one way: the stated keys, a checked config (`settings.py`),
the data and the defaults that follow from it, and the parts (`pairing.py`). Nothing changes the config afterwards.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..checkpoints.format import Checkpoint
from ..checkpoints.loading import load_checkpoint
from ..conditions.condition import Condition
from ..config.fields import changed, flatten, listed
from ..config.parts import is_users
from ..data.defaults import conversation_keys, with_data_defaults
from ..data.labels import check_labels, classes_among, known_as
from ..errors import UserError
from ..model.lora import with_new_adapter
from ..parts.blueprint import Blueprint
from ..parts.conditions import check_values, encoders_of, fitted, with_columns
from ..parts.encoding import encoder_of, prepared
from ..parts.selection import CONDITIONS, NETWORK, OBJECTIVE, Selection
from ..parts.weights import State, tensors_of
from ..system.hardware import pick_device
from ..tokens.bins import label_edges, relabelled
from ..tokens.prepare import Corpora, Prepared
from . import settings
from .length import fitted_to_data
from .pairing import check_before_reading, check_parts
from .replies import TrainingData
from .settings import Stated
from .tensors import check_files_unchanged, offered_tensors
from .workdir import WorkDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    data: Prepared
    weights: State | None = None
    resumed: Checkpoint | None = None

    def without_weights(self) -> "Plan":
        """The plan, once the learner has its weights. Every rank would otherwise keep a checkpoint to the end."""
        resumed = self.resumed and replace(self.resumed, model=None, ema=None, training=None, frozen={})
        return replace(self, weights=None, resumed=resumed)


def make_plan(keys: dict[str, Any], folder: WorkDir | None) -> Plan:
    stated = Stated(keys)
    stored = flatten(folder.stored_config() or {}) if folder else {}
    checkpoint = folder.resumable() if folder else None
    if checkpoint and not checkpoint.step and stated.edited_since(checkpoint.blueprint.code):
        checkpoint = None  # it failed in its first step, and its code has been fixed
    if checkpoint:
        plan = _resume(settings.resumed(stated, stored, checkpoint), checkpoint)
    elif folder and stored and settings.goes_on_from(stated, stored):
        selection = settings.fresh(stated, stored, folder.stored_code())
        plan = _start(selection, _origin(stored | stated.keys), stored | stated.keys)
    else:
        if keys.get("data.holdout") and keys.get("data.valid"):
            raise UserError("data.holdout has no effect beside data.valid. Give one of them.")
        origin = _origin(stated.keys)
        stated.keys = with_data_defaults(stated.keys, origin.blueprint.config.data if origin else None)
        select = partial(settings.fine_tuned, origin=origin) if origin else settings.fresh
        selection = select(stated)
        stated.defaults = {} if origin else settings.defaults_of_size(selection.config)
        if selection.config.data.has_records:
            stated.defaults |= _defaults_of_structure(selection, origin)
        plan = _start(select(stated) if stated.defaults else selection, origin, stated.keys)
    check_files_unchanged(plan.blueprint, stated.keys)
    objective = check_parts(plan.blueprint, plan.weights, stated.keys)
    for store in (*plan.data.train, *plan.data.valid.values()):
        check_values(store, plan.blueprint.layout, is_new=bool(plan.blueprint.config.init_from and not plan.resumed))
    plan = replace(plan, data=objective.prepared_data(TrainingData(plan.data, plan.blueprint, plan.weights)))
    for store in (*plan.data.train, *plan.data.valid.values()):
        plan.blueprint.layout.check_fits(store)
    if checkpoint and folder:
        _check_same_tokens(plan.data, checkpoint, folder)
    return plan


def _defaults_of_structure(selection: Selection, origin: Checkpoint | None) -> dict[str, Any]:
    """The defaults that follow from the fitted structure, and from the number of records."""
    if "stdlib" in listed(selection.config.data.train):
        raise UserError(f"data.structure={selection.config.data.structure} needs records. Set data.train.")
    check_before_reading(selection)
    data = prepared(selection, Corpora.find(selection.config.data), origin.blueprint if origin else None)
    count = sum(len(store.documents) for store in data.train)
    return encoder_of(selection, None).structure(data.tokenizer).defaults(count)


def _check_same_tokens(data: Prepared, checkpoint: Checkpoint, folder: WorkDir) -> None:
    """Unchanged files may be read otherwise by a later release. A run of format 1 or 2 has only logged their count."""
    if hashes := (checkpoint.data or {}).get("tokens"):
        is_same = hashes == data.fingerprints["tokens"]
    else:
        if (count := folder.logged_token_count()) is None:
            log.warning("The run's train.log is gone, so it is not known whether its data is read as the same tokens.")
        is_same = count in (None, sum(len(store.tokens) for store in data.train))
    if not is_same:
        raise settings.ResumeRejected(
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
    roles = corpora.changed_since(stored)
    settings.reject_resume([f"data.{role} (its contents, or how this release reads them)" for role in roles])
    try:
        data = prepared(selection, corpora, checkpoint.blueprint)
    except UserError as error:
        if "tokens" in stored:
            raise
        raise UserError(
            f"{error}\nThe run is of a release that may have read this data otherwise. If so, train anew."
        ) from None
    data, _ = _with_conditions(relabelled(data, config.data.label_edges), selection, corpora, checkpoint.blueprint)
    blueprint = replace(checkpoint.blueprint, config=config, code=selection.code)
    data = _from_weights(data, stored.get("init_from", []))
    return Plan(blueprint, data, checkpoint.weights("raw")[1], checkpoint)


def _with_conditions(
    data: Prepared, selection: Selection, corpora: Corpora, model: Blueprint | None
) -> tuple[Prepared, tuple[Condition, ...]]:
    """The data with its conditions' values, and the conditions: those of an earlier `model`, and any new ones."""
    config, known = selection.config, model.conditions if model else ()
    if not config.data.conditions:
        return data, ()
    encoders = encoders_of(selection, known, pick_device(config.training.device))
    attached = partial(with_columns, selection=selection, encoders=encoders, cache_dir=config.data.cache_dir)
    train = list(map(attached, data.train, corpora.train))
    valid = dict(zip(data.valid, map(attached, data.valid.values(), corpora.valid or corpora.train), strict=True))
    new = [fitted(name, own, train) for name, own in encoders.items() if all(name != each.name for each in known)]
    return replace(data, train=train, valid=valid), (*known, *new)


def _from_weights(data: Prepared, hashes: list[str]) -> Prepared:
    """The starting weights go by their contents too, as the same path may hold others later."""
    return replace(data, fingerprints=data.fingerprints | {"init_from": hashes}) if hashes else data


def _start(selection: Selection, origin: Checkpoint | None, keys: dict[str, Any]) -> Plan:
    """A run at step 0, with new weights or with those of `origin`."""
    check_before_reading(selection)
    corpora = Corpora.find(selection.config.data)
    selection = selection.with_keys(conversation_keys(selection.config.data, corpora.train, keys))
    config, old = selection.config, origin.blueprint if origin else None
    data, conditions = _with_conditions(prepared(selection, corpora, old), selection, corpora, old)
    edges = label_edges(data, config.data, keys)
    data, old_labels = relabelled(data, edges), old.labels if old else ()
    blueprint = Blueprint(
        changed(config, {"data.label_edges": edges}),
        data.tokenizer,
        labels=(*old_labels, *(label for label in _labels(data) if known_as(label, old_labels) not in old_labels)),
        tensors=offered_tensors(selection, data, inherited=old.tensors if old else {}),
        pretrained=old.pretrained if old else None,
        code=selection.code,
        first_seed=old.seed if old else None,
        conditions=conditions,
    )
    blueprint = fitted_to_data(blueprint, data, keys, is_trained=bool(origin and not origin.not_carried))
    if origin is None:
        return Plan(blueprint, data)
    if blueprint.labels != old_labels and CONDITIONS in getattr(selection[OBJECTIVE].target, "inherits", ()):
        new = blueprint.labels[len(old_labels)]
        raise UserError(f"{selection[OBJECTIVE]} needs the labels of init_from, and the data has a new one: {new!r}.")
    weights = _with_new_labels(origin.weights(None)[1], origin.blueprint, blueprint)
    if config.model.lora_rank and not origin.blueprint.config.model.lora_rank:
        weights = with_new_adapter(weights, tensors_of(blueprint.skeleton()), config.training.seed)
    is_another = config.model.architecture != origin.blueprint.config.model.architecture
    if is_another or is_users(config.model.architecture) or conditions != origin.blueprint.conditions:
        weights = _with_new_weights(weights, blueprint)
    return Plan(blueprint, _from_weights(data, [origin.weights_hash(None)]), weights)


def _with_new_weights(weights: State, new: Blueprint) -> State:
    """A network may add to the stored weights. What it adds starts as it makes it."""
    part, made = new.parts[NETWORK], tensors_of(new.network())
    if dropped := [name for name, tensor in weights.items() if name not in made or made[name].shape != tensor.shape]:
        raise UserError(
            f"{part} would drop {len(dropped):,} of the stored tensors of init_from, such as {', '.join(dropped[:3])}. "
            "It must have each of them, under its name and with its shape."
        )
    added = {name: tensor.detach() for name, tensor in made.items() if name not in weights}
    if added:
        log.info(f"{part} has the {len(weights):,} tensors of init_from, and these new ones: {', '.join(added)}.")
    return weights | added


def _with_new_labels(weights: State, old: Blueprint, new: Blueprint) -> State:
    """Each embedding with a row for every input id gets one for each new label, which starts as the blank's."""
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
