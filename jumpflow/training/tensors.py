"""The tensors that a run's parts are offered, and that are stored with the model: `counts` and `metric`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..config.train import FlowConfig
from ..data.embeddings import read_embeddings
from ..errors import UserError
from ..parts.blueprint import Blueprint
from ..parts.selection import Selection
from ..tokens.prepare import Prepared
from ..tokens.tokenizers import Identity, Tokenizer


def offered_tensors(selection: Selection, data: Prepared, inherited: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that the model of `init_from` has are `inherited`, since its weights go with them."""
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
    """As the model will meet the tokens, each corpus at its weight."""
    counts = torch.stack([torch.from_numpy(store.counts) for store in data.train]).double()
    if weights:
        shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
        counts *= (shares * counts.sum() / counts.sum(1))[:, None]
    return counts.sum(0)


def _embeddings(file: str, tokenizer: Tokenizer) -> Tensor:
    """An EOS that was added to the user's ids gets zeros, and so is equally far from them all."""
    ids = tokenizer.size if isinstance(tokenizer, Identity) else tokenizer.vocab_size
    rows = torch.from_numpy(read_embeddings(file, "flow.metric", ids))
    return torch.nn.functional.pad(rows, (0, 0, 0, tokenizer.vocab_size - ids))
