"""From the keys that the user stated, and those of an earlier run, to a checked config and the code that it names.

It reads no data. `Binds`, in each key's declaration, says which keys a resume or a fine-tuning may change.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..checkpoints.format import Checkpoint
from ..checkpoints.history import is_finished
from ..config.data import DataConfig
from ..config.fields import Binds, as_flat, build, declared
from ..config.locations import anchored, anchored_encoder
from ..config.parts import IMPLIED, is_users
from ..config.train import TrainConfig, TrainingConfig
from ..errors import UserError
from ..parts.blueprint import Blueprint
from ..parts.code import Code
from ..parts.selection import (
    BUILT_IN,
    CONDITIONS,
    DEFAULTS,
    NETWORK,
    OBJECTIVE,
    PATH,
    SCORERS,
    WITH_CODE,
    Selection,
    trusted,
    users_parts,
)
from .length import with_label
from .optim import rate_factor

log = logging.getLogger(__name__)
Keys = dict[str, Any]  # dotted
FIXED_IN_A_RUN = (Binds.WEIGHTS, Binds.MODEL, Binds.RUN)
SMALL_WIDTH = 768
OF_THE_STEPS = ("optim.", "training.ema_decay", "training.precision")  # how the names of such keys start


class ResumeRejected(UserError):
    """The folder holds another run than the keys describe."""


class Stated:
    """The user's keys, with the parts that they imply, and the code that they name."""

    def __init__(self, keys: Keys) -> None:
        muon_keys = [name for name in keys if name.startswith("optim.muon_") and keys[name] != DEFAULTS[name]]
        if keys.get("optim.optimizer") == "adamw" and muon_keys:
            raise UserError("Muon's keys have no effect with optim.optimizer=adamw. Set optim.lr.")
        self.keys = dict(keys)
        self.defaults: Keys = {}
        """Those of a size or a structure. They give way to every key that is stated, stored or carried over."""
        self.trust_code = self.keys.pop("trust_code", False)  # consent is never stored
        self.keys |= _implied(keys)
        self.keys |= {key: anchored_encoder(keys[key]) for key in keys if key.startswith(f"{CONDITIONS}.")}
        self.code = {key: Code.named(key, name) for key, name in users_parts(keys).items()}
        for key in filter(keys.get, WITH_CODE):  # a `Given` is stored as its name
            self.keys[key] = [*map(str, keys[key])] if isinstance(keys[key], list) else str(self.keys[key])

    @property
    def fixed_code(self) -> dict[str, Code]:
        """The code of the parts that a resume cannot change, which leaves out metrics, rewards and samplers."""
        return {key: code for key, code in self.code.items() if key in BUILT_IN or key.startswith(CONDITIONS)}

    def edited_since(self, stored_code: Mapping[str, Code]) -> list[str]:
        """The parts that are named with other files than the stored ones, for a message."""
        edited = [key for key, code in self.fixed_code.items() if not code.has_files_of(stored_code.get(key, code))]
        what = {
            key: "its source or its values" if self.code[key].given else "the contents of its files" for key in edited
        }
        return [f"{key} ({what[key]})" for key in edited]

    def selection(self, values: Keys, stored_code: Mapping[str, Code]) -> Selection:
        """The config of `values`, whose parts may all run."""
        values = self.defaults | values
        code = {key: own for key, own in stored_code.items() if key in users_parts(values)} | self.code
        parts_alone = build(TrainConfig, {key: values[key] for key in BUILT_IN if key in values and key not in SCORERS})
        code = trusted(users_parts(values), code, self.trust_code)
        parts = Selection(parts_alone, code)
        own_defaults = parts[PATH].default_keys(values) | parts[OBJECTIVE].default_keys(values)
        config = build(TrainConfig, values | {key: own for key, own in own_defaults.items() if values.get(key) is None})
        return Selection(replace(config, data=anchored(config.data)), code)


def fresh(stated: Stated, earlier: Keys | None = None, earlier_code: Mapping[str, Code] | None = None) -> Selection:
    """`earlier` is the config of a run that was stopped before its first checkpoint."""
    selection = stated.selection(stated.keys if earlier is None else _overlaid(earlier, stated), earlier_code or {})
    selection.reject_idle(selection.idle_keys())
    return selection


def defaults_of_size(config: TrainConfig) -> Keys:
    """The defaults of a new network from the width of `model=small` on. The usual ones were tuned on the tiny one.

    Muon's recipe is that of nanochat, which was tuned at this width. The intervals, and AdamW's rate when it is alone,
    are those of Meta's flow_matching text example, which has this size. A shorter run still validates ten times.
    """
    width = config.model.hidden_size
    if width < SMALL_WIDTH:
        return {}
    scale = (width / SMALL_WIDTH) ** -0.5
    a_tenth = max(TrainingConfig.eval_freq, config.optim.n_iters // 10)
    keys: Keys = {"training.snapshot": min(2000, a_tenth), "training.eval_freq": min(20000, a_tenth)}
    if config.optim.optimizer == "adamw":
        return keys | {"optim.lr": round(3e-4 * scale, 6)}
    return keys | {"optim.lr": round(0.004 * scale, 5), "optim.muon_lr": 0.02, "optim.muon_momentum": 0.95}


def goes_on_from(stated: Stated, earlier: Keys) -> bool:
    """Whether a run that has saved nothing is to keep its stored config. Its code may have been fixed meanwhile."""
    changes = _changes(_bound(stated.keys, FIXED_IN_A_RUN), earlier, stated.keys)
    if train := stated.keys.get("data.train"):  # some of the stored keys followed from the data
        changes += _changes(["data.train"], earlier, {"data.train": anchored(DataConfig(train=train)).train})
    if changes:
        log.warning(f"Starting afresh, without the stored config, since these differ: {', '.join(changes)}.")
    return not changes


def resumed(stated: Stated, stored: Keys | None, checkpoint: Checkpoint) -> Selection:
    """`stored` is `.hydra/config.yaml`, which is newer than the checkpoint's if the last resume changed a key."""
    before, old_code = as_flat(checkpoint.blueprint.config), checkpoint.blueprint.code
    values = _overlaid(before | (stored or {}), stated)
    for key in stated.fixed_code:  # as with data, the files may have moved
        if _without_folder(values[key]) == _without_folder(before.get(key, "")):
            values[key] = before[key]
    with_its_label = with_label(values["model.length"], before["flow.block_size"])
    if checkpoint.blueprint.labels and with_its_label == before["model.length"]:  # the first start has added that
        values["model.length"] = with_its_label
    reject_resume(_changes(_bound(values, FIXED_IN_A_RUN), before, values))
    reject_resume(stated.edited_since(old_code))
    selection = stated.selection(values, old_code)
    reject_resume(_changes(selection.objective_keys(), before, values))
    return _as_trained_if_over(selection, checkpoint)


def _as_trained_if_over(selection: Selection, checkpoint: Checkpoint) -> Selection:
    """A run that takes no further step keeps the rates that it was trained with: tables are made from its config."""
    old, new = checkpoint.blueprint.config, selection.config
    if not (is_finished(checkpoint, old) and is_finished(checkpoint, new)):
        return selection
    before, now = as_flat(old), as_flat(new)
    as_trained = {name: value for name, value in before.items() if name.startswith(OF_THE_STEPS)}
    if changes := _changes(as_trained, before, now):
        log.warning(
            f"This run has finished, so these are not applied: {', '.join(changes)}. "
            "To try them, choose a new work_dir."
        )
    return replace(selection, config=build(TrainConfig, now | as_trained))


def earlier_step_keys(old: TrainConfig, new: TrainConfig, step: int) -> str:
    """The keys with which a resumed run took its steps so far, where an unbroken run of `new` would have differed."""
    before, now = as_flat(old), as_flat(new)
    changed = [name for name in before if name.startswith(OF_THE_STEPS) and before[name] != now[name]]
    if rate_factor(old.optim, step) == rate_factor(new.optim, step) == 1:  # the decay has yet to start in both
        changed = [name for name in changed if name != "optim.n_iters"]
    return ", ".join(f"{name}={before[name]}" for name in changed)


def reject_resume(changes: list[str]) -> None:
    if changes:
        raise ResumeRejected(
            f"This run cannot be resumed with a different {', '.join(changes)}.\n"
            "Choose a new work_dir, with init_from if it should start from this run's weights."
        )


def fine_tuned(stated: Stated, origin: Checkpoint) -> Selection:
    old = origin.blueprint
    before = as_flat(old.config)
    if not origin.data and "data.train" not in stated.keys:
        raise UserError("The model of init_from has no training data of its own to go on with. Set data.train.")
    values = _carried(stated, origin) | stated.keys

    # The user's own code may be given anew, and the network may be another. The weights must still fit.
    given_anew = [key for key in stated.fixed_code if is_users(before.get(key, ""))] + [NETWORK]
    renamed = [key for key in given_anew if _without_folder(values[key]) != _without_folder(before[key])]
    given_anew = [key for key in given_anew if not (key in renamed and key.startswith(CONDITIONS))]
    if values[NETWORK] != before[NETWORK]:
        given_anew += _names_within(values, "model.options")
    fixed = [key for key in _bound(before, [Binds.WEIGHTS]) if key not in given_anew]
    of_its_adapter = ["model.lora_rank", *_names_within(values, "model.options")] if before["model.lora_rank"] else []
    if changes := _changes(of_its_adapter, before, values):
        raise UserError(f"The model of init_from has an adapter, which must stay as it is: {', '.join(changes)}.")
    if changes := _changes(fixed, before, values):
        raise UserError(
            f"init_from fixes the network's conditions, sizes, source and tokenizer. Leave out {', '.join(changes)}."
        )

    selection = stated.selection(values, old.code)
    if idle := selection.idle_keys():  # those that were carried over were for a part that has been replaced
        selection.reject_idle([key for key in idle if _names_within(stated.keys, key)])
        dropped = {name for key in idle for name in _names_within(values, key)}
        selection = stated.selection({name: value for name, value in values.items() if name not in dropped}, old.code)
    objective = selection[OBJECTIVE]
    inherited = getattr(objective.target, "inherits", ())
    if set(inherited) & set(origin.not_carried):
        return fine_tuned(stated, replace(origin, not_carried=tuple(set(origin.not_carried) - set(inherited))))
    now = selection.values
    if changes := _changes([name for key in inherited for name in _names_within(now, key)], before, now):
        raise UserError(f"{objective} needs the model of init_from as it was trained. Leave out {', '.join(changes)}.")
    data = selection.config.data
    if data.paired and not data.source_column and not stated.keys.get("data.prompt_format"):
        return selection.with_keys({"data.prompt_format": _prompt_format(selection, old)})
    return selection


def _prompt_format(selection: Selection, origin: Blueprint) -> Any:
    """A fine-tuning joins prompts and responses as its origin has learned to.

    A model that has never seen a pair gets a separator, unless it is a pretrained decoder, or it is to reply before it
    has been taught what a separator means, as in reinforcement learning.
    """
    if selection.config.training.sampling.get("chat"):
        return "chat"
    is_plain = origin.context or not selection.needs_replies
    return origin.config.data.prompt_format or ("plain" if is_plain else "separator")


def _carried(stated: Stated, origin: Checkpoint) -> Keys:
    """What a fine-tuning takes from its origin, unless it is told otherwise."""
    before = as_flat(origin.blueprint.config)
    kept = _bound(before, [Binds.WEIGHTS, Binds.MODEL])
    carried = {name: before[name] for name in kept if name not in origin.not_carried}
    for key, (chooser, name) in IMPLIED.items():
        if carried.get(chooser) == name and key not in carried:  # the key that implied this part is left behind
            del carried[chooser]
    if not any(name.endswith(("prompt_column", "label_column")) or name.startswith(CONDITIONS) for name in stated.keys):
        carried["data.rows"] = "document" if origin.blueprint.labels else before["data.rows"]
    if "data.train" not in stated.keys:  # it goes on with the data that it had
        carried |= {name: value for name, value in before.items() if name.startswith("data.")}
        if any(name.startswith(CONDITIONS) for name in stated.keys):
            carried["data.rows"] = "document"
        del carried["data.prompt_format"]  # it follows once it is known that there are prompts
        if carried["data.crop"] == "windows":  # it follows from the length
            del carried["data.crop"]
    return carried


def _overlaid(stored: Keys, stated: Stated) -> Keys:
    values = {name: value for name, value in stored.items() if declared(TrainConfig, name).binds != Binds.COMMAND}
    if stored.get("optim.optimizer") == "adamw" and stored.get("optim.embedding_lr") == stored.get("optim.lr"):
        values["optim.embedding_lr"] = None  # it followed optim.lr, and goes on doing so
    values |= stated.keys
    return values | _implied(values)


def _implied(keys: Keys) -> Keys:
    """The parts that other keys choose, where the key for that part is left at its default."""
    return {
        chooser: name
        for key, (chooser, name) in IMPLIED.items()
        if keys.get(key) and keys.get(chooser, DEFAULTS[chooser]) == DEFAULTS[chooser]
    }


def _bound(names: Iterable[str], binds: Iterable[Binds]) -> list[str]:
    return [name for name in names if declared(TrainConfig, name).binds in binds]


def _changes(names: Iterable[str], before: Keys, now: Keys) -> list[str]:
    return [f"{name} (was {before.get(name)}, now {now[name]})" for name in names if now[name] != before.get(name)]


def _names_within(values: Keys, key: str) -> list[str]:
    """The key itself, or the entries of an option that is a mapping."""
    return [name for name in values if f"{name}.".startswith(f"{key}.")]


def _without_folder(part_name: str) -> str:
    return part_name.rpartition("/")[2]
