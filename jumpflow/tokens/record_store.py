"""A store of records, which can also give them as their files have them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

from ..data.corpora import Located
from ..errors import UserError
from ..structures.structure import Example, Structure
from .store import Store


@dataclass(frozen=True)
class RecordFiles:
    """A corpus, as a kind of structure reads it."""

    kind: type[Structure]
    corpus: Located

    @cached_property
    def examples(self) -> list[Example]:
        corpus, reading = self.corpus, self.corpus.reading
        if corpus.kind != "files":
            raise UserError(f"Records are read from files, and {corpus.path} is none. In Python, give records=.")
        stream = chain.from_iterable(self.kind.read(file, reading) for file in corpus.files)
        examples = list(islice(stream, reading.max_documents))
        corpus.check_unchanged()
        if not examples:
            raise UserError(f"{corpus.path} is empty: it holds no records.")
        return examples


@dataclass(frozen=True, kw_only=True)
class RecordStore(Store):
    files: RecordFiles

    def example(self, index: int) -> Example:
        """A record as it was read, with all that its tokens do not hold."""
        return self.files.examples[self.documents["record"][index]]

    def records(self, structure: Structure, most: int | None = None) -> list[Any]:
        count = len(self.documents)
        return [structure.tidy(self.example(index).record) for index in range(0, count, -(-count // (most or count)))]
