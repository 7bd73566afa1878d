"""The tensors that a run's parts are offered, and that are stored with the model: `counts` and `metric`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.train import FlowConfig
from ..errors import UserError, brief
from ..parts.blueprint import Blueprint
from ..parts.selection import Selection
from ..tokens.prepare import Prepared
from ..tokens.tokenizers import Identity, Tokenizer


def offered_tensors(selection: Selection, data: Prepared, inherited: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that parts may ask for. Those of `init_from` are `inherited`, since its weights go with them."""
    tensors, config = dict(inherited), selection.config
    if "counts" not in tensors and any(part.takes("counts") for part in selection.flow_parts()):
        tensors["counts"] = _token_counts(data, config.data.weights)
    if "metric" not in tensors and config.flow.metric != FlowConfig.metric:
        tensors["metric"] = _embeddings(config.flow.metric, data.tokenizer)
    return tensors


def check_files_unchanged(blueprint: Blueprint, stated: Mapping[str, Any]) -> None:
    """A model keeps its own embeddings, so their file may be gone. If it is named again, it must not have changed."""
    file, own = stated.get("flow.metric"), blueprint.tensors.get("metric")
    is_named = own is not None and file and Path(file).expanduser().exists()
    if is_named and not _embeddings(stated["flow.metric"], blueprint.tokenizer).equal(blueprint.tensors["metric"]):
        raise UserError(f"flow.metric={file} has changed since this model was first trained. Leave the key out.")


def _token_counts(data: Prepared, weights: list[float] | None) -> Tensor:
    """Each token's count as the model will meet it, with each corpus at its weight."""
    counts = torch.stack([torch.from_numpy(store.counts) for store in data.train]).double()
    if weights:
        shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
        counts *= (shares * counts.sum() / counts.sum(1))[:, None]
    return counts.sum(0)


def _embeddings(name: str, tokenizer: Tokenizer) -> Tensor:
    """Read a .npy file of embeddings, [V, D]. An EOS that we added gets zeros, and so is equally far from all ids."""
    ids = tokenizer.size if isinstance(tokenizer, Identity) else tokenizer.vocab_size
    file = Path(name).expanduser()
    if not file.is_file():
        raise UserError(
            f"flow.metric={name}: there is no such file. Give index, or a .npy file with a row for each token."
        )
    try:
        table = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"flow.metric={name} is no array as np.save writes it: {brief(error)}") from None
    if table.dtype.kind not in "fiu" or table.ndim != 2 or len(table) != ids or table.shape[1] < 2:
        raise UserError(
            f"flow.metric={name} holds {table.dtype.name} of shape {list(table.shape)}. It needs a row of two or more "
            f"numbers for each of the {ids:,} token ids, as the angles between rows are the distances."
        )
    with np.errstate(over="ignore"):
        rows = np.array(table, np.float32, order="C")
        broken = np.flatnonzero(~np.isfinite(np.square(rows).sum(1)))
    if len(broken):
        raise UserError(
            f"flow.metric={name}: the row of id {broken[0]} has a number that is not finite, or is too large."
        )
    return F.pad(torch.from_numpy(rows), (0, 0, 0, tokenizer.vocab_size - ids))
