"""Prompts: reading them, and turning each into given tokens and gaps."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..config.data import Reading
from ..data.files import format_of, open_text
from ..data.tables import READERS
from ..errors import Misread, UserError
from ..rows.layout import Layout, Row
from ..tokens.store import Store

GAP = re.compile(r"<mask:([^<>]*)>")


@dataclass(frozen=True)
class Prompt:
    text: str | None = None
    label: str | None = None
    ids: tuple[int, ...] | None = None
    """Tokens to continue, in place of `text`. No gap is looked for in them, and nothing is added."""


def canvas(prompt: Prompt, layout: Layout, length: int, paired: bool) -> Row:
    """The sample's tokens before any is drawn. A prompt with gaps has its own length; one without is continued.

    A model that is `paired` was trained on prompts and responses, with an EOS between the two.
    """
    texts = GAP.split(prompt.text or "")
    if bad := [size for size in texts[1::2] if not re.fullmatch(r"[1-9]\d{0,8}", size)]:
        raise UserError(f"<mask:{bad[0]}> is no gap. Write <mask:N>, with N a whole number of tokens from 1 up.")
    gaps = [int(size) for size in texts[1::2]]
    try:
        (prompt.text or "").encode()
        given = [layout.tokenizer.encode(text) for text in texts[::2]]
    except (UserError, UnicodeError) as error:
        raise UserError(f"In the prompt {(prompt.text or '')[:40]!r}: {error}") from None
    if prompt.ids is not None:
        given = [list(prompt.ids)]
    elif paired and not gaps:
        if prompt.text is None:
            raise UserError("This model was trained to respond to prompts. Give one, with prompt= or prompt_file=.")
        given[0] += layout.eos
    gaps = gaps or [max(1, length - len(given[0]))]
    if (size := sum(map(len, given)) + sum(gaps)) > length:
        raise UserError(
            f"The prompt {(prompt.text or '')[:40]!r} needs {size:,} tokens, with what is to be drawn, "
            f"and the length is {length:,}. Shorten it, or set a larger length."
        )
    runs = zip(given, [*gaps, 0], strict=False)
    return Row.join(*(part for ids, gap in runs for part in ((ids, False), (np.full(gap, layout.blank), True))))


def read_prompts(path: Path, label: str | None, has_labels: bool) -> list[Prompt]:
    """A text file's lines, or a table's `prompt` column, with its `label` column if the model needs one."""
    if not path.is_file():
        raise UserError(f"There is no prompt_file at {path}.")
    columns = {"the column's name to prompt": "prompt"}
    if has_labels and label is None:
        columns["label=, or add that column"] = "label"
    prompts = []
    try:
        if (form := format_of(path)) in READERS:
            for where, (text, *own) in READERS[form](path, columns, Reading()):
                if not isinstance(text, str):
                    raise UserError(f"{where}: the prompt is not text.")
                prompts.append(Prompt(text, str(own[0]).strip() if own and own[0] not in (None, "") else label))
        else:
            with open_text(path, None) as file:
                prompts = [Prompt(line.removesuffix("\n"), label) for line in file if not line.isspace()]
    except Misread as error:
        raise UserError(error.cause) from None
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts


def prompts_like(store: Store, layout: Layout, count: int) -> list[Prompt]:
    """The conditions of evenly spaced documents: their prompts and labels, where they have any."""
    prompts = []
    for index in range(count):
        prompt, text, label = store.document(index * len(store.documents) // count)
        ids = tuple(layout.cropped_prompt(prompt, len(text)).tolist())
        prompts.append(Prompt(layout.tokenizer.decode(ids[:-1]), label, ids) if ids else Prompt(None, label, ()))
    return prompts
