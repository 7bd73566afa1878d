"""The rows in which a sample's canvas is filled: one, or a sliding window where the canvas outgrows a row."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import UserError
from ..rows.layout import Layout, Row

Window = tuple[Row, slice]


def windows(canvas: Row, head: list[int], layout: Layout, block_size: int | None) -> Iterator[Window]:
    """Each row, with its part of the canvas. It is given half of the one before, which must be filled by then."""
    width, size, done = layout.width, len(canvas.tokens), 0
    while done < size:
        start = max(0, min(done - width // 2, size - width))
        part = slice(start, min(start + width, size))
        room = width - (part.stop - start)
        if block_size:  # the last block is drawn whole, as in training, and then cut
            surplus = min(room, -(len(head) + part.stop - start) % block_size)
            ending = layout.tail if surplus == room else []
        else:  # a document that is shorter than its row is told that it ends there
            surplus, ending = 0, layout.eos * room if layout.rows == "document" else layout.tail
        row = Row.join((head, False), (canvas.tokens[part], False), ([layout.blank] * surplus, True), (ending, False))
        row.free[len(head) :][: part.stop - start] = canvas.free[part] & (np.arange(start, part.stop) >= done)
        yield row, part
        done = part.stop


def check_order(canvas: Row, head: list[int], layout: Layout, block_size: int, is_causal: bool) -> None:
    """A block is drawn before the later ones exist, so it cannot be given their text."""
    gap, given = np.flatnonzero(canvas.free)[0], np.flatnonzero(~canvas.free).max(initial=0)
    if is_causal and given > gap:
        raise UserError("This sampler draws from left to right, so it takes no text after a gap. Set sampler=flow.")
    part = next(part for _, part in windows(canvas, head, layout, block_size) if gap < part.stop)
    first, last = ((len(head) + place - part.start) // block_size for place in (gap, given))
    if given >= part.stop or last > first:
        raise UserError(
            f"This model draws {block_size}-token blocks from left to right, so a gap cannot be given text in a "
            "later block. End the prompt at its first gap, or use a model without flow.block_size."
        )


def end_of(canvas: Row, ends: Sequence[int]) -> int | None:
    """Where the first of `ends` after the last given token is, if there is one."""
    after = np.flatnonzero(~canvas.free).max(initial=-1) + 1
    return next((after + place for place in np.flatnonzero(np.isin(canvas.tokens[after:], ends))), None)
