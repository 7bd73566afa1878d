"""From a prompt to its given tokens and its gaps, and from what was drawn there back to text."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..batches.layout import Layout
from ..conditions.condition import track_length
from ..config.inference import SampleOptions
from ..errors import UserError, blamed
from ..flow.sequences import TokenSequence
from ..tokens.prompt_format import PromptFormat
from ..tokens.tokenizers import shared_start
from .prompts import Prompt

log = logging.getLogger(__name__)
GAP = re.compile(r"<mask:([^<>]*)>")
ALMOST_A_GAP = re.compile(r"< ?mask(?: ?[:=_ ]? ?\d+)? ?/?>|\[mask(?::\d+)?\]", re.IGNORECASE)
REPLY_TOKENS = 256  # a pretrained decoder may draw at least so many by default, however long the prompt is


@dataclass(frozen=True)
class Canvas:
    """A sample's tokens before any is drawn: given texts, each followed by a gap, which may be empty at the end."""

    sequence: TokenSequence
    texts: Sequence[str]
    """As they were typed."""
    sizes: Sequence[tuple[int, int]]
    """How many tokens each text has, and its gap."""
    has_gaps: bool
    """The prompt said how long they are. One that did not is continued, as far as the model likes."""
    layout: Layout
    """That of the sequences in which it is drawn."""
    track_start: int = 0
    """Where the text begins that a track is aligned with: after the prompt, if the model responds to prompts."""

    def written_out(self, tokens: list[int]) -> tuple[str, str]:
        """The whole text of a sample that may have ended early, and its drawn parts alone.

        Given text stays as it was typed, whatever the tokenizer makes of it. Words that are tokens apart stay apart.
        """
        text, response, decoded, end = "", "", "", 0
        for typed, (given, gap) in zip(self.texts, self.sizes, strict=True):
            for size, is_drawn in ((given, False), (gap, True)):
                before, end = decoded, end + size
                decoded = self.layout.tokenizer.decode(tokens[:end])
                new = decoded[shared_start(before, decoded) :]
                if not is_drawn:
                    lacks_space = text and new.startswith(" ") and not typed[:1].isspace()
                    text += f" {typed}" if lacks_space else typed
                    continue
                if text[-1:].isspace() and not before[-1:].isspace():  # the typed space stands for the token's own
                    new = new.removeprefix(" ")
                text, response = text + new, response + new
        return text, response


class Given(NamedTuple):
    """A prompt's texts as a sample shows them, their ids, and the sizes of the gaps between them."""

    texts: list[str]
    ids: list[list[int]]
    gaps: list[int]
    layout: Layout
    shown: str
    """The start of the prompt, for messages."""


def given_by(
    prompt: Prompt, prompt_format: PromptFormat, layout: Layout, options: SampleOptions, gap_size: Callable[[str], int]
) -> Given:
    """`gap_size` reads what stands after the colon of a gap."""
    shown = repr((prompt.text or "")[:40])
    if prompt.conversation or prompt_format.style == "chat":
        layout = layout.in_chat
    with blamed(f"In the prompt {shown}"):
        texts, given, gaps = _parts(prompt, prompt_format, layout, gap_size)
    if gaps and (options.max_new_tokens or options.stop is not None):
        raise UserError(f"The prompt {shown} has gaps, which say how much is drawn. Leave out max_new_tokens and stop.")
    if layout.starts_texts and given[0][:1] == layout.head(None):  # the sequence starts with it already
        del given[0][0]
    given[0] = given[0] or ([] if gaps else list(layout.opening))
    return Given(texts, given, gaps, layout, shown)


def canvas(
    prompt: Prompt, prompt_format: PromptFormat, layout: Layout, options: SampleOptions, stops: bool, is_paired: bool
) -> Canvas:
    """A prompt with gaps has its own length. One without is continued, up to a stop token if the sample `stops`."""
    texts, given, gaps, layout, shown = given_by(prompt, prompt_format, layout, options, _gap_size)
    length = options.length or layout.widest.width if gaps else sample_length(len(given[0]), layout, options, stops)
    lengths = [*gaps, 0] if gaps else [max(1, length - len(given[0]))]
    track_start = 0 if prompt_format.style == "plain" and not is_paired else len(given[0])
    if track := track_length(layout.conditions, prompt.conditions):  # it says how long the text is
        if options.length or options.max_new_tokens:
            raise UserError("An aligned condition says how long the text is. Leave out length and max_new_tokens.")
        lengths = lengths if gaps else [max(1, track_start + track - len(given[0]))]
        if (tokens := sum(map(len, given)) + sum(lengths) - track_start) != track:
            raise UserError(
                f"The prompt {shown} makes a text of {tokens:,} tokens, and its track has {track:,} vectors."
            )
        length = track_start + track if layout.in_windows else layout.width
    if (size := sum(map(len, given)) + sum(lengths)) > length:
        raise UserError(
            f"The prompt {shown} needs {size:,} tokens, with what is to be drawn, "
            f"and the length is {length:,}. Shorten it, or set a larger length."
        )
    parts = []
    for ids, gap in zip(given, lengths, strict=True):
        parts += [(ids, False), ([layout.blank] * gap, True)]
    sizes = list(zip(map(len, given), lengths, strict=True))
    return Canvas(TokenSequence.join(*parts), texts, sizes, bool(gaps or track), layout.holding(size), track_start)


def _parts(
    prompt: Prompt, prompt_format: PromptFormat, layout: Layout, gap_size: Callable[[str], int]
) -> tuple[list[str], list[list[int]], list[int]]:
    """The text before the first gap is the prompt proper.

    A line break stands for its separator, or for the template.
    """
    is_chat = bool(prompt.conversation) or prompt_format.style == "chat"
    line_break = "\n" if is_chat else layout.tokenizer.decode(prompt_format.separator)
    if prompt.ids is not None:
        if outside := [token for token in prompt.ids if not 0 <= token < layout.tokenizer.vocab_size]:
            raise UserError(f"the id {outside[0]} is outside the vocabulary.")
        text = layout.tokenizer.decode(prompt.ids) if prompt.text is None else prompt.text + line_break
        return [text], [list(prompt.ids)], []
    if prompt.text is None and prompt_format.style != "plain":
        who = (
            "A reply in the chat template needs a prompt" if is_chat else "This model was trained to respond to prompts"
        )
        raise UserError(f"{who}. Give one, with prompt= or prompt_file=.")
    if is_chat:  # a user's message has no gaps
        return [f"{prompt.text}{line_break}"], [prompt_format.prompt(prompt.conversation or prompt.text or "")], []
    parts = GAP.split(prompt.text or "")
    (first, *later), gaps = parts[::2], [gap_size(size) for size in parts[1::2]]
    if almost := ALMOST_A_GAP.search("\n".join(parts[::2])):
        log.warning(
            f"{almost[0]} in a prompt is taken as text. A gap is written <mask:N>, or for an edit flow <mask:?>."
        )
    later_ids = [list(map(int, ids)) for ids in layout.tokenizer.continue_batch(later)]
    return [first + line_break, *later], [prompt_format.prompt(first), *later_ids], gaps


def sample_length(given: int, layout: Layout, options: SampleOptions, stops: bool) -> int:
    """The most tokens that a sample may have, with the `given` ones of its prompt."""
    if options.length:
        return options.length
    if options.max_new_tokens:
        length = given + options.max_new_tokens
        # Only running text slides through a window. A response must see all of its prompt.
        is_response = layout.holds_whole_documents or (stops and layout.context)
        return min(length, layout.widest.width) if is_response else length
    # With blocks, positions that a reply does not use cost nothing.
    may_grow = given >= layout.width or (stops and layout.pad_to)
    return min(max(layout.width, given + REPLY_TOKENS), layout.widest.width) if may_grow else layout.width


def _gap_size(size: str) -> int:
    if size == "?":
        raise UserError("<mask:?> needs a model with flow.path=edit. For this one write <mask:N>, a gap of N tokens.")
    if not re.fullmatch(r"[1-9]\d{0,8}", size):
        raise UserError(f"<mask:{size}> is no gap. Write <mask:N>, with N a whole number of tokens from 1 up.")
    return int(size)
