"""Prompts: reading them, turning each into given tokens and gaps, and putting what was drawn back into its text."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path

from ..config.data import Reading
from ..config.inference import SampleConfig, SampleOptions
from ..data.conversations import Message
from ..data.files import format_of, open_text
from ..data.labels import label_of
from ..data.tables import READERS
from ..errors import UserError
from ..parts.model import Model
from ..rows.layout import Layout, Row
from ..tokens.chat import Chat
from ..tokens.store import Store
from ..tokens.tokenizers import Tokenizer

log = logging.getLogger(__name__)
GAP = re.compile(r"<mask:([^<>]*)>")
ALMOST_A_GAP = re.compile(r"< ?mask(?: ?[:=_ ]? ?\d+)? ?/?>|\[mask(?::\d+)?\]", re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    text: str | None = None
    label: str | None = None
    ids: tuple[int, ...] | None = None
    """Tokens to continue, in place of `text`. No gap is looked for in them, and nothing is added."""


@dataclass(frozen=True)
class Canvas:
    """A sample's tokens before any is drawn: given texts, each followed by a gap, which may be empty at the end."""

    row: Row
    texts: Sequence[str]
    """As they were typed."""
    sizes: Sequence[tuple[int, int]]
    """How many tokens each text has, and its gap."""
    has_gaps: bool
    """The prompt said how long they are. One that did not is continued, as far as the model likes."""

    def written_out(self, tokens: list[int], tokenizer: Tokenizer) -> tuple[str, str]:
        """The whole text of a sample that may have ended early, and its drawn parts alone.

        Given text stays as it was typed, whatever the tokenizer makes of it. Words that are tokens apart stay apart.
        """
        text, response, decoded, end = "", "", "", 0
        for typed, (given, gap) in zip(self.texts, self.sizes, strict=True):
            for size, is_drawn in ((given, False), (gap, True)):
                before, end = decoded, end + size
                decoded = tokenizer.decode(tokens[:end])
                new = decoded[len(commonprefix([before, decoded])) :]  # noqa: RUF071
                if not is_drawn:
                    lacks_space = text and new.startswith(" ") and not typed[:1].isspace()
                    text += f" {typed}" if lacks_space else typed
                    continue
                if text[-1:].isspace() and not before[-1:].isspace():  # the typed space stands for the token's own
                    new = new.removeprefix(" ")
                text, response = text + new, response + new
        return text, response


def chat_canvas(prompt: Prompt, layout: Layout, length: int, chat: Chat) -> Canvas:
    """The prompt is a user's turn, unless it has its `ids` already. A sample's text shows it without the template."""
    text, ids = prompt.text or "", list(prompt.ids or ())
    if not ids:
        if prompt.text is None or GAP.search(text):
            raise UserError("chat=true needs a prompt to reply to, and one without a gap.")
        try:
            text.encode()
            ids = chat.prompt([Message("user", text)])
        except (UserError, UnicodeError) as error:
            raise UserError(f"In the prompt {text[:40]!r}: {error}") from None
    if ids[:1] == layout.head(None):  # the row starts with it already
        del ids[0]
    return replace(canvas(replace(prompt, ids=tuple(ids)), layout, length, False), texts=[f"{text}\n"])


def canvas(prompt: Prompt, layout: Layout, length: int, paired: bool) -> Canvas:
    """A prompt with gaps has its own length; one without is continued.

    A model that is `paired` was trained on prompts and responses with an EOS between, which goes before the first gap.
    """
    shown = repr((prompt.text or "")[:40])
    if prompt.ids is None:
        texts, gaps = _split(prompt.text or "", layout)
        try:
            (prompt.text or "").encode()
            given = [layout.tokenizer.encode(text) for text in texts]
        except (UserError, UnicodeError) as error:
            raise UserError(f"In the prompt {shown}: {error}") from None
        if paired and prompt.text is None:
            raise UserError("This model was trained to respond to prompts. Give one, with prompt= or prompt_file=.")
        if paired:
            given[0] += layout.eos
            texts[0] += layout.tokenizer.decode(layout.eos)
    else:
        texts, gaps, given = [layout.tokenizer.decode(prompt.ids)], [], [list(prompt.ids)]

    if layout.resizes:
        return _resizing_canvas(texts, given, bool(gaps), layout, length, shown)
    lengths = [*gaps, 0] if gaps else [max(1, length - len(given[0]))]
    if (size := sum(map(len, given)) + sum(lengths)) > length:
        raise UserError(
            f"The prompt {shown} needs {size:,} tokens, with what is to be drawn, "
            f"and the length is {length:,}. Shorten it, or set a larger length."
        )
    parts = []
    for ids, gap in zip(given, lengths, strict=True):
        parts += [(ids, False), ([layout.blank] * gap, True)]
    return Canvas(Row.join(*parts), texts, list(zip(map(len, given), lengths, strict=True)), has_gaps=bool(gaps))


def _resizing_canvas(
    texts: list[str], given: list[list[int]], has_gaps: bool, layout: Layout, length: int, shown: str
) -> Canvas:
    """Each gap has a blank for its mark, and the first also has all the room. A source is in it from the start.

    `length` is that of the whole text, or with a source that of the edited one.
    """
    source = given[0][:-1] if layout.has_source else []
    taken = len(source) if layout.has_source else sum(map(len, given))
    if taken >= length:
        raise UserError(
            f"The prompt {shown} has {taken:,} tokens, and leaves no room in a length of {length:,}. "
            "Shorten it, or set a larger length."
        )
    gaps = [[layout.blank]] * (len(given) - 1) + [[] if has_gaps else [layout.blank]]
    gaps[0] = source + gaps[0] + [layout.blank] * (length - taken)
    for number in range(1, len(given) - 1):
        if not given[number]:  # two gaps that touch are one
            gaps[number] = []
    row = Row.join(*(part for ids, gap in zip(given, gaps, strict=True) for part in ((ids, False), (gap, True))))
    return Canvas(row, texts, [(len(ids), len(gap)) for ids, gap in zip(given, gaps, strict=True)], has_gaps)


def _split(text: str, layout: Layout) -> tuple[list[str], list[int]]:
    """The texts around the gaps, and the gaps' sizes. One of any length has the size 0."""
    parts = GAP.split(text)
    texts, sizes = parts[::2], parts[1::2]
    if bad := [size for size in sizes if not re.fullmatch(r"[1-9]\d{0,8}|\?", size)]:
        form = "<mask:?>" if layout.resizes else "<mask:N>, with N a whole number of tokens from 1 up"
        raise UserError(f"<mask:{bad[0]}> is no gap. Write {form}.")
    if sizes and layout.has_source:
        raise UserError("This model edits its whole prompt, and takes no gap in it.")
    if layout.resizes and set(sizes) - {"?"}:
        raise UserError("This model chooses the length of a gap itself. Write <mask:?>.")
    if not layout.resizes and "?" in sizes:
        raise UserError("<mask:?> needs a model with flow.path=edit. For this one write <mask:N>, a gap of N tokens.")
    if almost := ALMOST_A_GAP.search("\n".join(texts)):
        log.warning(
            f"{almost[0]} in a prompt is taken as text. A gap is written <mask:{'?' if layout.resizes else 'N'}>."
        )
    return texts, [0 if size == "?" else int(size) for size in sizes]


def read_prompts(path: Path, config: SampleConfig, has_labels: bool) -> list[Prompt]:
    """A text file's lines, or a table's prompt column, with its label column if the model needs one."""
    if not path.is_file():
        raise UserError(f"There is no prompt_file at {path}: it must be a plain file.")
    reading = Reading(prompt_column=config.prompt_column, encoding=config.encoding, unquoted=config.unquoted)
    if config.label_column and (config.label is not None or not has_labels):
        raise UserError("label_column has no effect beside label=, or for a model that has no labels.")
    try:
        if (form := format_of(path, reading)) in READERS:
            prompts = _from_table(path, form, reading, config, has_labels and config.label is None)
        elif config.prompt_column or config.label_column:
            raise UserError(f"{path} has no columns. Use JSON Lines, CSV or Parquet.")
        else:
            with open_text(path, config.encoding) as file:
                prompts = [Prompt(line.removesuffix("\n"), config.label) for line in file if not line.isspace()]
    except UserError as error:  # here the keys have no prefix
        raise UserError(re.sub(r"\bdata\.(?=encoding|unquoted)", "", str(error))) from None
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts


def _from_table(path: Path, form: str, reading: Reading, config: SampleConfig, with_labels: bool) -> list[Prompt]:
    columns = {"prompt_column": config.prompt_column or "prompt"}
    if with_labels:
        columns["label_column, or label="] = config.label_column or "label"
    prompts, unlabelled = [], []
    for where, cells in READERS[form](path, columns, reading):
        if not isinstance(cells[0], str):
            raise UserError(f"{where}: the prompt is not text.")
        prompts.append(Prompt(cells[0], label_of(cells[1]) if with_labels else config.label))
        if with_labels and prompts[-1].label is None:
            unlabelled.append(where)
    if unlabelled:
        log.warning(f"{unlabelled[0]}: the label is missing. {len(unlabelled):,} prompt(s) are sampled with none.")
    return prompts


def prompts_like(store: Store, count: int, model: Model, options: SampleOptions) -> list[Prompt]:
    return [asked_for(store, index, model, options) for index in evenly_spaced(store, count)]


def evenly_spaced(store: Store, count: int) -> list[int]:
    return [number * len(store.documents) // count for number in range(count)]


def asked_for(store: Store, index: int, model: Model, options: SampleOptions) -> Prompt:
    """A document's prompt and label, or the user's own in their place.

    A model that was not trained on such prompts gets their text, as in `sample`.
    """
    prompt, text, label = store.document(index)
    label, decode = options.label or label, model.tokenizer.decode
    if options.prompt is not None:
        return Prompt(options.prompt, label)
    if not (ids := tuple(model.layout.cropped_prompt(prompt, len(text)).tolist())):
        return Prompt(None, label, ())
    if "conversations" in store.summary or (model.config.data.paired and not options.chat):
        return Prompt(decode(ids[:-1]), label, ids)
    return Prompt(decode(prompt[:-1].tolist()), label)
