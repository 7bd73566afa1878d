"""What a structure is: the part that takes the place of a tokenizer for data that is not text.

All of its records become sequences of one length. Each position belongs to a *field*, which has a vocabulary of its
own, and *relations* tell the network which positions belong together.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..config.data import Reading
from ..data.columns import Rows, rows_in
from ..data.tables import cell_of, json_values
from ..errors import UserError

GENERATE = -1  # in a partial record's tokens, a position that is to be drawn
GENERATE_PRESENT = -2  # the same, but never as the token 0, which then stands for a missing value
MOST_POSITIONS = 4096  # attention and the relations cost their square
WORK = 20_000_000  # positions that a default run trains on at most, which take two cores about ten minutes
MOST_CALLS = 256  # by default, a longer record is drawn in this many steps, and not one token per call


class CannotEncode(UserError):
    """A record that the structure has no tokens for. It is left out of the data, and its likelihood is zero."""


class Example(NamedTuple):
    """A record as a file has it."""

    record: Any
    where: str = ""
    """Its place in the file, for messages."""
    label: Any = None
    given: Any = None
    """A part of the record, such as a puzzle's clues, which is not noised in training, and is given in a task."""


class Structure(ABC):
    """A kind of record, and its tokens. It is made from what `fit` returns, which is stored with the run."""

    sizes: Sequence[int]
    """How many tokens each field has."""
    fields: np.ndarray
    """[L]: the field of each position."""
    tokens_per_position: int = 1
    """So many consecutive tokens are one position to the network, `positions` and `relations`, as codebooks are."""

    suffixes: ClassVar[Sequence[str]] = (".jsonl",)
    """The formats that `write` knows."""
    default_keys: ClassVar[Mapping[str, Any]] = {}
    """Defaults of config keys. Its steps and its batch size are the most that `defaults` gives."""

    @classmethod
    def read(cls, path: Path, reading: Reading) -> Iterator[Example]:
        """Read a file's records: by default from JSON Lines, as each object's `value`, or else the whole object."""
        for where, row in json_values(path, reading.encoding):
            if not isinstance(row, dict):
                raise UserError(f'{where}: expected an object, such as {{"value": ...}}, not {str(row)[:40]}.')
            label = reading.label_column and cell_of(row, reading.label_column, "data.label_column", where)
            if reading.text_column:
                record = cell_of(row, reading.text_column, "data.text_column", where)
            else:
                record = row.get("value", without_conditions(row, reading))
            yield Example(record, where, label, row.get("given"))

    @classmethod
    def condition_rows(cls, path: Path, reading: Reading) -> Rows:
        """For each record that `read` gives, where it is and a dict that has its conditions: by default, its row."""
        return rows_in(path, reading)

    @classmethod
    def fit(cls, records: Sequence[Any]) -> dict[str, Any]:
        """The constructor's arguments, as values that JSON can hold. Further arguments come from `data.options`."""
        return {}

    @abstractmethod
    def encode(self, record: Any) -> np.ndarray:
        """The record's tokens, [L], each counted from 0 within its field."""

    @abstractmethod
    def decode(self, tokens: np.ndarray, rng: np.random.Generator) -> Any:
        """The record of any tokens, [L]."""

    def encode_partial(self, given: Any) -> np.ndarray:
        """The tokens of a partial record, with −1 wherever one is to be generated."""
        return self.encode(given)

    def fields_of(self, count: int) -> np.ndarray:
        """The fields of a record of so many tokens. Only clips differ in length."""
        return self.fields

    def of_length(self, tokens: np.ndarray, positions: int) -> np.ndarray:
        """The tokens of a partial record, given that its aligned conditions have so many positions."""
        if positions != (own := len(self.fields) // self.tokens_per_position):
            raise UserError(f"the aligned conditions have {positions:,} vectors, and the model has {own:,} positions.")
        return tokens

    def with_given(self, record: Any, given: Any) -> Any:
        """A decoded record, with whatever its tokens could not hold of the partial record that it completes."""
        return record

    def tidy(self, record: Any) -> Any:
        """A record that was read, in the types that `decode` gives."""
        return record

    def is_one(self, records: Any) -> bool:
        """Whether a value from Python is one record, and not a collection of them."""
        return not isinstance(records, list | tuple)

    @property
    def positions(self) -> Sequence[np.ndarray]:
        """Coordinates, each [L]. The network learns an embedding for every value of each."""
        return [np.arange(len(self.fields))]

    @property
    def relations(self) -> Sequence[np.ndarray]:
        """Boolean matrices, each [L, L]. Every layer mixes into a position those that its row marks."""
        return []

    def augment(self, tokens: np.ndarray, given: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """An equivalent training example. `given` is True at the positions that are not noised."""
        return tokens, given

    def epochs(self, count: int) -> float:
        """The most passes over `count` records, by default. A model that went on would learn to copy them."""
        return 40

    def defaults(self, count: int) -> dict[str, Any]:
        """The defaults of a run on `count` records: minutes on a laptop, and fewer for a small data set."""
        keys: dict[str, Any] = {"model.architecture": "relational", "optim.n_iters": 2000, "training.batch_size": 64}
        keys |= {"model.hidden_size": 64, "model.n_blocks": 4, "training.num_samples": 16, **self.default_keys}
        keys.setdefault("training.precision", "float32")  # so small a network is slower in 16 bits
        length = len(self.fields) // self.tokens_per_position
        batch_size = max(2, min(keys["training.batch_size"], max(16, count // 32), 8192 // length))
        affordable = WORK / (batch_size * length * (1 + length / 200))  # the second term is attention's
        steps = max(50, int(min(keys["optim.n_iters"], self.epochs(count) * count / batch_size, affordable)))
        keys |= {"training.batch_size": batch_size, "optim.n_iters": steps, "training.eval_freq": -(-steps // 4)}
        is_long = len(self.fields) > MOST_CALLS
        return keys | ({"flow.sampling_steps": MOST_CALLS, "training.num_samples": 0} if is_long else {})

    def describe(self) -> str:
        """What was inferred from the data, for the log."""
        return f"A record has {len(self.fields):,} positions in {len(self.sizes):,} field(s)."

    def as_json(self, record: Any) -> Any:
        return record

    def text(self, record: Any) -> str:
        """A record on one line, for the terminal and for `Sample.text`."""
        return json.dumps(self.as_json(record), ensure_ascii=False, default=plain)

    def from_text(self, text: str) -> Any:
        """The partial record that is typed as `given=TEXT`."""
        try:
            return json.loads(text)
        except ValueError:
            raise UserError(f"given={text[:40]} is no JSON. For a table, write given.COLUMN=VALUE.") from None

    def write(self, records: Sequence[Any], suffix: str) -> bytes:
        """A file's contents, in the format of one of the `suffixes`. `read` takes them back."""
        values = map(self.as_json, records)
        return json_lines([value if isinstance(value, dict) else {"value": value} for value in values])

    def draw(self, figure: Any, records: Sequence[Any], real: Sequence[Any]) -> None:  # noqa: B027
        """Show samples on an empty matplotlib figure, for the report and for `output=FILE.png`."""


def checked(tokens: Any, structure: Structure, least: int = -2) -> np.ndarray:
    """A user's structure may give anything."""
    ids, fields = np.asarray(tokens), structure.fields_of(np.size(tokens))
    fits = ids.shape == fields.shape and ids.dtype.kind in "iu"
    if not fits or ids.min() < least or (ids >= np.asarray(structure.sizes)[fields]).any():
        raise UserError(f"data.structure must give {len(fields):,} tokens, each from 0 to below its field's size.")
    return ids.astype(np.int64, copy=False)


def without_conditions(row: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
    """A row without its conditions' columns. As everywhere, a column's case and outer spaces do not count."""
    names = {name.casefold() for name in getattr(reading, "condition_columns", ())}
    return {name: cell for name, cell in row.items() if name.strip().casefold() not in names}


def plain(value: Any) -> Any:
    """What JSON is given in place of an array, a date or a decimal number."""
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "as_integer_ratio"):
        return float(value)
    raise UserError(f"A record holds a {type(value).__name__}, which cannot be stored. Give texts, numbers or dates.")


def json_lines(rows: Sequence[Any]) -> bytes:
    return "".join(json.dumps(row, default=plain) + "\n" for row in rows).encode()


def check_length(length: int, what: str) -> None:
    if length > MOST_POSITIONS:
        raise UserError(f"{what} would take {length:,} positions, and a structure has at most {MOST_POSITIONS:,}.")


def panels(figure: Any, count: int, per_row: int, size: tuple[float, float]) -> list[Any]:
    """A grid of so many axes, each of this size in inches."""
    columns = min(per_row, count)
    rows = -(-count // columns)
    figure.set_size_inches(columns * size[0], rows * size[1])
    return [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
