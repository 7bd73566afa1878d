"""How a document becomes a sequence for an edit flow, which draws a text's length and so needs no EOS after it."""

from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from ..flow.sequences import TokenSequence
from ..tokens.store import Store
from ..tokens.tokenizers import Ids
from .layout import Layout


@dataclass(frozen=True)
class EditLayout(Layout):
    keeps_places = False

    has_source: bool = False
    """The prompt is what the flow starts from. So it stands twice: given, and free before the text."""

    @property
    def holds_whole_documents(self) -> bool:
        return True

    def sequence(
        self, text: Ids, prompt: Ids = (), label: str | None = None, *, pad_with_eos: bool = True
    ) -> TokenSequence:
        source = np.asarray(prompt if self.has_source else (), np.int64)
        return super().sequence(np.concatenate([source, text]), prompt, label, pad_with_eos=False)

    def check_fits(self, store: Store, ends: bool = True) -> None:
        """A source and a target that were cropped would no longer belong together."""
        if not ends:
            raise UserError("A model that draws a text's length scores whole texts only, and not how one starts.")
        if self.has_source and (longest := store.summary["longest"]) > self.width:
            raise UserError(
                f"A source and its target take up to {longest:,} tokens, and a sequence holds {self.width:,}. "
                f"Raise model.length, or set data.max_length={self.width - 1} to leave the longer ones out."
            )
