"""Holding validation data out of a training corpus. The split is made on text, so no tokenizer changes it."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from ..config.fields import UNLIMITED
from ..errors import UserError
from .corpora import Located
from .documents import Document, Piece, documents

GOLDEN = (math.sqrt(5) - 1) / 2
TRAIN, VALID = 0, 1
FEW = 20


def split_documents(corpus: Located, divisible_from: float) -> Iterator[tuple[int, Document]]:
    """Each document with its side, `TRAIN` or `VALID`.

    A share is taken as whole documents, spread evenly. A corpus with too few for that gives its last documents, or,
    if they are `FEW` and none is shorter than `divisible_from`, the end of each one.
    """
    share = corpus.holdout
    if share is None:
        return ((TRAIN, document) for document in documents(corpus))
    if share >= 1:
        total = None if corpus.kind == "hub" else sum(1 for _ in documents(corpus))
        return _last(corpus, int(share), total)
    enough = max(FEW, math.ceil(min(2 / min(share, 1 - share), UNLIMITED)))
    sizes = [sum(map(len, document.pieces)) for document in islice(documents(corpus), enough)]
    if len(sizes) == enough:
        # Multiples of the golden ratio never fall into step with a pattern in the file, as every tenth would.
        return ((int(i * GOLDEN % 1 < share), document) for i, document in enumerate(documents(corpus), 1))
    if len(sizes) < FEW and min(sizes, default=0) >= divisible_from:
        return _ends(documents(corpus), sizes, share)
    return _last(corpus, max(1, round(share * len(sizes))), len(sizes))


def _last(corpus: Located, count: int, total: int | None) -> Iterator[tuple[int, Document]]:
    """Where the `total` would cost a second download, the latest `count` documents wait in memory instead."""
    waiting: deque[Document] = deque()
    number = 0
    for number, document in enumerate(documents(corpus), 1):
        if total is not None:
            yield int(number > total - count), document
        else:
            waiting.append(document._replace(pieces=list(document.pieces)))
            if number > count:
                yield TRAIN, waiting.popleft()
    if 0 < number <= count:
        raise UserError(
            f"{corpus.name} has {number} document(s): too few to hold out {count}. "
            "Set data.valid or data.holdout, or data.split_by=line if each line is a document."
        )
    yield from ((VALID, document) for document in waiting)


def _ends(stream: Iterable[Document], sizes: Iterable[int], share: float) -> Iterator[tuple[int, Document]]:
    for document, size in zip(stream, sizes, strict=True):
        pieces = iter(document.pieces)
        straddling: list[Piece] = []
        start = _first(pieces, size - math.ceil(size * share), straddling)
        yield TRAIN, document._replace(pieces=start)
        deque(start, maxlen=0)  # whatever the reader left
        yield VALID, document._replace(pieces=(piece for part in (straddling, pieces) for piece in part))


def _first(pieces: Iterator[Piece], count: int, straddling: list[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        yield piece[:count]
        if len(piece) >= count:
            straddling.append(piece[count:])
            return
        count -= len(piece)
