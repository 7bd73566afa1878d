"""From a column's cells to vectors: as they are, through a user's function, or through a frozen text encoder."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.data import CONDITION_KINDS
from ..errors import UserError, brief
from ..system.cache import digest, file_hash
from ..system.stock import load_stock, quiet_transformers

TEXTS_AT_ONCE = 32


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


class Encoder:
    """The base of encoders. It takes cells that are numbers already, or that spell them as JSON does."""

    takes_numbers = True
    revision: str | None = None

    def __init__(self, kind: str) -> None:
        self.kind = kind

    @property
    def identity(self) -> Any:
        """All that its outputs depend on beside the cells, for the cache."""
        return self.kind

    def encoded(self, cells: Sequence[Any]) -> Iterator[np.ndarray | str]:
        """For each cell its vectors, [n, W], or else what is wrong with it, in words that follow the column's name."""
        for cell in cells:
            try:
                yield "is missing." if is_missing(cell) else self._vectors(self._numbers(cell))
            except UserError as error:
                yield str(error)

    def _numbers(self, cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        for parse in (float, json.loads):
            with suppress(ValueError, RecursionError):
                return parse(cell)
        raise UserError(
            f"is {cell[:40]!r}. Write a number with a decimal point, as 0.5, or a list, as [0.5, 2]. "
            "For a text, name an encoder in data.conditions, such as hf://google-t5/t5-small."
        )

    def _vectors(self, numbers: Any) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(numbers.detach().cpu().float() if isinstance(numbers, torch.Tensor) else numbers)
                vectors = array.astype(np.float32)
        except (ValueError, TypeError, OverflowError):
            raise UserError("must be numbers, in rows of one length.") from None
        if vectors.ndim not in ((0, 1) if self.kind == "vector" else (1, 2)) or not vectors.size:
            expected = "a number or a vector" if self.kind == "vector" else "[length] or [length, width]"
            raise UserError(f"has the shape {list(vectors.shape)}, and as a {self.kind} condition it is {expected}.")
        vectors = vectors.reshape(1 if self.kind == "vector" else len(vectors), -1)
        if self.kind == "aligned" and len(rows := np.flatnonzero(~np.isnan(vectors).all(1))):
            vectors = vectors[: rows[-1] + 1]  # tracks of unequal length are padded with NaN in one array
        if not np.isfinite(vectors).all():
            raise UserError("has a NaN or a missing number." if np.isnan(vectors).any() else "has an infinite number.")
        return vectors

    def shown(self, cell: Any, vectors: np.ndarray) -> Any:
        """`Value.cell`."""
        if not self.takes_numbers:
            return cell
        if self.kind != "vector":
            return vectors
        return float(str(vectors[0, 0])) if vectors.size == 1 else vectors[0]  # 0.6, and not 0.6000000238


class Function(Encoder):
    """A user's function of one cell. It gives a vector, unless its attribute `kind` says otherwise."""

    takes_numbers = False

    def __init__(self, key: str, function: Callable[[Any], Any], code: Any) -> None:
        super().__init__(getattr(function, "kind", "vector"))
        if self.kind not in CONDITION_KINDS:
            raise UserError(f"{key}: the function's kind must be one of {', '.join(CONDITION_KINDS)}.")
        self.function, self.code = function, code

    @property
    def identity(self) -> Any:
        return [self.kind, self.code]

    def _numbers(self, cell: Any) -> Any:
        try:
            return self.function(cell)
        except Exception as error:
            raise UserError(f"made its function raise {type(error).__name__}: {brief(error)}") from None

    def _vectors(self, numbers: Any) -> np.ndarray:
        try:
            return super()._vectors(numbers)
        except UserError as error:
            raise UserError(f"{error} That is what its function gave, whose attribute `kind` may be set.") from None


class TextEncoder(Encoder):
    """The last hidden states of a Hugging Face model, from the hub or a folder. It is loaded on first use."""

    takes_numbers = False

    def __init__(self, location: str, revision: str | None, device: torch.device) -> None:
        super().__init__("sequence")
        self.location, self.device, self.is_on_the_hub = location, device, location.startswith("hf://")
        self.name, _, asked = (
            location.removeprefix("hf://").partition("@") if self.is_on_the_hub else (location, "", "")
        )
        with self._explained():
            self.revision = revision or self._present_revision(asked or None)

    @property
    def identity(self) -> Any:
        return self.revision

    def _present_revision(self, asked: str | None) -> str:
        """The hub's commit, or a hash of a folder's files."""
        if not self.is_on_the_hub:
            return digest([file_hash(file) for file in sorted(Path(self.name).iterdir()) if file.is_file()])
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, "config.json", revision=asked)).parent.name

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from ..tokens.pretrained import reject_if_empty

        transformers = quiet_transformers()
        revision = self.revision if self.is_on_the_hub else None
        with self._explained():
            if not self.is_on_the_hub and self._present_revision(None) != self.revision:
                raise ValueError("its files are not those that the model was trained with")
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False, revision=revision
            )
            reject_if_empty(tokenizer)
            model = load_stock("AutoModelForTextEncoding", self.name, 0, revision=revision)
        return tokenizer, model.to(self.device).eval()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the libraries raise many kinds
            raise UserError(f"Cannot load the text encoder {self.location}: {brief(error)}") from None

    def encoded(self, cells: Sequence[Any]) -> Iterator[np.ndarray | str]:
        """Each distinct text is encoded once, beside those of a similar length."""
        tokenizer, model = self._loaded
        texts = sorted({cell for cell in cells if isinstance(cell, str) and cell.strip()}, key=lambda t: (len(t), t))
        with self._explained():
            ids = {text: tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"] for text in texts}
        most = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 4096))
        found: dict[str, Any] = dict.fromkeys(texts, f"has over {most:,} tokens, which its encoder takes at most.")
        fitting = [text for text in texts if len(ids[text]) <= most]
        for first in range(0, len(fitting), TEXTS_AT_ONCE):
            batch = fitting[first : first + TEXTS_AT_ONCE]
            padded = tokenizer.pad({"input_ids": [ids[text] for text in batch]}, return_tensors="pt")
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                states = model(**padded.to(self.device)).last_hidden_state.cpu()
            for text, own, is_token in zip(batch, states, padded["attention_mask"].cpu().bool(), strict=True):
                found[text] = own[is_token].numpy()
        for cell in cells:
            yield "is missing." if is_missing(cell) else found[cell] if isinstance(cell, str) else "must be a text."
