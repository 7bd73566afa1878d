"""From each format to the next. A new config key needs a migration unless its default is what older runs did.

One gets the contents of a checkpoint or of an export, or a work directory's `config` alone.
"""

import copy
from collections.abc import Callable
from typing import Any

from ..config.fields import UNLIMITED

Contents = dict[str, Any]


def _from_format_1(contents: Contents) -> Contents:
    """Distillation became an objective, whose state is its teacher. A step's metrics got names.

    Whole numbers now have limits.
    """
    config = copy.deepcopy(contents["config"])
    for group in ("data", "training", "optim", "logging"):  # any larger number meant "never", as this one does
        for name, value in config[group].items():
            if isinstance(value, int) and value > UNLIMITED and name != "seed":
                config[group][name] = UNLIMITED
    if config["flow"].get("distillation_rounds"):
        config["flow"]["loss_function"] = "distillation"
    contents = contents | {"config": config, "code": {}, "frozen": None, "buffers": [], "seed": None}
    if training := contents.get("training"):
        unlogged = [{"loss": loss, "grad_norm": norm} for loss, norm in training["history"]["unlogged"]]
        contents["training"] = {
            "optimizers": training["optimizers"],
            "objective": {f"teacher.{name}": weights for name, weights in training.get("teacher", {}).items()},
            "history": training["history"] | {"unlogged": unlogged},
        }
    return contents


def _from_format_2(contents: Contents) -> Contents:
    """Some defaults now follow from the model or the data. A run keeps those that it has had.

    The tensors that parts are offered are kept by name.
    """
    config = copy.deepcopy(contents["config"])
    config["data"].pop("reading_rules", None)
    if config["data"]["rows"] != "document":  # it had no effect, and is not to be carried into a fine-tuning
        config["data"]["crop"] = None
    if config["flow"].get("path") == "metric":
        config["flow"].setdefault("options", {}).setdefault("scale", 3.0)
    if config["flow"].get("loss_function") == "rl":
        config["flow"].setdefault("options", {}).setdefault("kl_weight", 0.01)
    sampling = config["training"].setdefault("sampling", {})
    if config["flow"].get("ar_weight"):
        sampling.setdefault("sampler", "flow")
    if config["model"]["architecture"] == "decoder" and config["data"]["rows"] != "document" and "prompt" in sampling:
        sampling.setdefault("stop_at_eos", bool(sampling.get("chat")))
    tensors = {"counts": contents.get("token_counts"), "metric": contents.get("embeddings")}
    return contents | {"config": config, "tensors": {name: own for name, own in tensors.items() if own is not None}}


MIGRATIONS: dict[int, Callable[[Contents], Contents]] = {1: _from_format_1, 2: _from_format_2}
