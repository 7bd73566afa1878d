"""From what the user stated to a run that can start: fresh, fine-tuned or resumed. It writes to no work directory."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..checkpoints.format import Checkpoint
from ..checkpoints.loading import load_checkpoint
from ..config.fields import as_flat, build, flatten
from ..config.train import TrainConfig
from ..data.corpora import anchored
from ..errors import UserError
from ..parts.blueprint import Blueprint, State
from ..tokens.prepare import Corpora, Prepared, prepare
from ..tokens.tokenizers import Identity, tolerant
from .workdir import WorkDir

log = logging.getLogger(__name__)
# What fine-tuning takes from its checkpoint and cannot change, and what it takes unless told otherwise.
INHERITED = (
    *("model.architecture", "model.hidden_size", "model.n_blocks", "model.n_heads", "model.cond_dim"),
    *("model.time_conditioning", "model.predicts_posterior", "flow.source_distribution"),
    *("data.tokenizer", "data.vocab_size", "data.eos_id"),
)
SUGGESTED = (
    *("model.length", "model.dropout"),
    *("flow.loss_function", "flow.scheduler_type", "flow.exponent", "flow.block_size"),
)
# What a resume cannot change. Paths to data may: the files' contents are compared instead.
FIXED = ("init_from", "model.", "data.", "flow.", "optim.optimizer", "training.seed", "training.batch_size")
EXCEPT = (
    *("model.compile", "model.activation_checkpointing", "flow.sampling_steps"),
    *("data.train", "data.valid", "data.cache_dir", "data.num_workers"),
)


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    data: Prepared
    weights: State | None = None
    resumed: Checkpoint | None = None


def make_plan(stated: dict[str, Any], folder: WorkDir | None) -> Plan:
    if stated.get("optim.optimizer") == "adamw" and any(name.startswith("optim.muon_") for name in stated):
        raise UserError("Muon's keys have no effect with optim.optimizer=adamw. Set optim.lr.")
    stored = folder.stored_config() if folder else None
    if folder and (checkpoint := folder.resumable()):
        return _resume(stated, stored, checkpoint)
    if stored:  # it was stopped before its first checkpoint
        if changes := _changes(_fixed(stated), flatten(stored), stated):
            log.warning(f"Starting afresh, without the stored config, since these differ: {', '.join(changes)}.")
        else:
            stated = _overlaid(flatten(stored), stated)
    if stated.get("init_from"):
        return _fine_tune(stated, load_checkpoint(stated["init_from"], stated.get("data.cache_dir")))
    config = _config(stated)
    if config.model.architecture == "encoder":
        raise UserError("model.architecture=encoder comes from a pretrained model. Set init_from=hf://owner/name.")
    data = prepare(config.data, Corpora.find(config.data))
    return Plan(Blueprint(config, data.tokenizer, _labels(data), _token_counts(config, data)), data)


def _config(values: dict[str, Any]) -> TrainConfig:
    config = build(TrainConfig, values)
    return replace(config, data=anchored(config.data))


def _resume(stated: dict[str, Any], stored: dict[str, Any] | None, checkpoint: Checkpoint) -> Plan:
    """`stored` is `.hydra/config.yaml`, which is newer than the checkpoint's if the last resume changed a key."""
    before = as_flat(checkpoint.blueprint.config)
    values = _overlaid(flatten(stored) if stored else before, stated)
    rounds = ["optim.n_iters", "flow.sampling_steps"] if before["flow.distillation_rounds"] else []  # they place them
    changes = _changes(_fixed(values) + rounds, before, values)
    if not changes:
        config = _config(values)
        corpora = Corpora.find(config.data)
        now, then = corpora.fingerprints(), checkpoint.data or {}
        changes = [f"data.{role} (its contents)" for role in now if now[role] != then[role]]
    if changes:
        raise UserError(
            f"This run cannot be resumed with a different {', '.join(changes)}.\n"
            "Choose a new work_dir, with init_from if it should start from this run's weights."
        )
    blueprint = replace(checkpoint.blueprint, config=config)
    return Plan(blueprint, prepare(config.data, corpora, blueprint.tokenizer), checkpoint.model, checkpoint)


def _overlaid(stored: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    values = stored | {"training.stop_at": None}
    if stored.get("optim.optimizer") == "adamw" and stored.get("optim.embedding_lr") == stored.get("optim.lr"):
        values["optim.embedding_lr"] = None  # it followed optim.lr, and goes on doing so
    return values | stated


def _fixed(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(FIXED) and name not in EXCEPT and not name.endswith(".path")]


def _changes(names: Iterable[str], before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{name} (was {before.get(name)}, now {now[name]})" for name in names if now[name] != before.get(name)]


def _fine_tune(stated: dict[str, Any], checkpoint: Checkpoint) -> Plan:
    old = checkpoint.blueprint
    before = as_flat(old.config)
    values = {name: before[name] for name in (*INHERITED, *SUGGESTED)}
    if stated.get("flow.scheduler_type", "polynomial") != "polynomial":
        del values["flow.exponent"]
    if not any(name.endswith(("prompt_column", "label_column")) for name in stated):
        values["data.rows"] = "document" if old.labels else before["data.rows"]
    if distilling := stated.get("flow.distillation_rounds"):
        del values["flow.loss_function"]
    if not checkpoint.data and "data.train" not in stated:
        raise UserError("The model of init_from has no training data of its own to go on with. Set data.train.")
    if "data.train" not in stated:  # it goes on with the data that it had
        values |= {name: value for name, value in before.items() if name.startswith("data.")}
    values |= stated
    if changes := _changes(INHERITED, before, values):
        raise UserError(f"init_from fixes the architecture, source and tokenizer. Leave out {', '.join(changes)}.")
    config = _config(values)
    if distilling and config.flow.block_size != old.config.flow.block_size:
        raise UserError("A teacher has to sample as it was trained to. Leave out flow.block_size.")
    if config.data.rows != "packed" and isinstance(old.tokenizer, Identity) and old.tokenizer.eos is None:
        raise UserError(f"data.rows={config.data.rows} needs an EOS id, and the model of init_from has none.")
    data = prepare(config.data, Corpora.find(config.data), tolerant(old.tokenizer, config.data.allow_unknown))
    labels = (*old.labels, *(label for label in _labels(data) if label not in old.labels))
    weights = dict(checkpoint.weights(None)[1])
    if old.encoder:
        longest = json.loads(old.encoder)["longest_row"]
        if labels or config.model.length > longest:
            raise UserError(f"This pretrained encoder takes no labels, and a model.length of at most {longest}.")
    elif added := len(labels) - len(old.labels):  # a new label starts as the blank
        table = weights["embedding.weight"]
        weights["embedding.weight"] = torch.cat([table, table[old.layout.blank].expand(added, -1)])
    return Plan(replace(old, config=config, tokenizer=data.tokenizer, labels=labels), data, weights)


def _labels(data: Prepared) -> tuple[str, ...]:
    return tuple(sorted({label for store in (*data.train, *data.valid.values()) for label in store.labels}))


def _token_counts(config: TrainConfig, data: Prepared) -> torch.Tensor | None:
    """Counts as the model will meet them: each corpus at its weight."""
    if config.flow.source_distribution != "unigram":
        return None
    counts = torch.stack([torch.from_numpy(store.counts) for store in data.train]).double()
    if config.data.weights:
        shares = torch.tensor(config.data.weights, dtype=torch.float64) / sum(config.data.weights)
        counts *= (shares * counts.sum() / counts.sum(1))[:, None]
    return counts.sum(0)
