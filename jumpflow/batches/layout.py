"""How text is laid out in a sequence. Training, evaluation and sampling all go through here, so they agree.

    packed      text EOS text EOS te        documents joined, and cut anywhere
    wrapped     BOS xt EOS text EOS         the same, between two tokens that frame the sequence
    document    [label] [prompt] text EOS EOS EOS

A document is padded with EOS, which is noised and scored like any token: that is how a model learns where texts end.
The padding that evens out the sequences of a batch is another thing, and is neither seen nor scored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ..conditions.condition import Condition, Values
from ..data.labels import known_as
from ..errors import UserError
from ..flow.sequences import TokenSequence
from ..tokens.chat import chat_of, has_template
from ..tokens.store import Store
from ..tokens.tokenizers import Ids, Tokenizer


@dataclass(frozen=True)
class Layout:
    keeps_places: ClassVar[bool] = True
    """A token stays at its position while a sequence is sampled."""
    default_sampler: ClassVar[str] = "flow"
    """Under the mask source."""
    default_batch_tokens: ClassVar[int] = 0
    """A default batch is made larger until it has so many."""
    unit: ClassVar[str] = "token of the text"
    """What an aligned condition has a vector for, in a message."""
    fills_last_window: ClassVar[bool] = False
    """A long document's last part is scored after what precedes it, since training never pads a window."""

    rows: str
    length: int
    tokenizer: Tokenizer
    labels: Sequence[str] = ()
    score_frame: bool = False
    """The BOS and EOS of a wrapped sequence are free too. In sampling they are always given."""
    pad_to: int | None = None
    """A block size, if the EOS padding stops where its block does."""
    starts_texts: bool = False
    """Every sequence starts with the BOS, as in a model's pretraining."""
    starts_chats: bool = False
    """So does a sequence that holds a conversation. Some chat templates have no BOS."""
    declared_stops: Sequence[int] = ()
    """The tokens that a pretrained model's own configs end a text with."""
    context: int = 0
    """How far a sequence may grow beyond `length` outside of training: a pretrained decoder's context."""
    in_windows: bool = False
    """The model was trained on parts of documents that are longer than a sequence, so a sample may be longer too."""
    opening: Sequence[int] = ()
    """What stands in for a missing prompt, if the model has never learned to predict a first token."""
    conditions: Sequence[Condition] = ()

    @property
    def tokens_per_position(self) -> int:
        return 1

    @property
    def window_step(self) -> int:
        """A window of a long document starts at a multiple of so many tokens."""
        return 1

    @property
    def in_chat(self) -> "Layout":
        return replace(self, starts_texts=self.starts_chats)

    def of(self, store: Store) -> "Layout":
        return self.in_chat if store.summary.get("chat") else self

    @property
    def widest(self) -> "Layout":
        return replace(self, length=self.context) if self.context > self.length else self

    def holding(self, tokens: int) -> "Layout":
        """The same layout, made long enough for so many tokens, as far as the `context` allows."""
        if tokens <= self.width or self.context <= self.length:
            return self
        length = self.length + tokens - self.width
        return replace(self, length=min(self.context, length + -length % (self.pad_to or 1)))

    @property
    def holds_whole_documents(self) -> bool:
        return self.rows == "document" and not self.in_windows

    @property
    def stop_tokens(self) -> list[int]:
        """All tokens that end a response. The EOS comes last."""
        closing = [chat_of(self.tokenizer).end_of_turn] if has_template(self.tokenizer) else []
        return sorted({*closing, *self.declared_stops} - set(self.eos)) + self.eos

    @property
    def blank(self) -> int:
        """The id of a dropped condition. It is also the mask."""
        return self.tokenizer.vocab_size

    @property
    def eos(self) -> list[int]:
        return [] if self.tokenizer.eos is None else [self.tokenizer.eos]

    @property
    def width(self) -> int:
        """The most tokens of text in a sequence."""
        return self.length - len(self.head(None)) - len(self.tail)

    def head(self, label: str | None) -> list[int]:
        label = None if label is None else known_as(label, self.labels)
        if label is not None and label not in self.labels:
            known = f"It knows {', '.join(self.labels[:50])}." if self.labels else "It was trained without labels."
            raise UserError(f"The model has no label {label!r}. {known}")
        if self.labels:
            return [self.blank if label is None else self.blank + 1 + self.labels.index(label)]
        has_bos = self.rows == "wrapped" or self.starts_texts
        return [self.tokenizer.bos] if has_bos and self.tokenizer.bos is not None else []

    @property
    def tail(self) -> list[int]:
        return self.eos if self.rows == "wrapped" else []

    def sequence(
        self, text: Ids, prompt: Ids = (), label: str | None = None, *, pad_with_eos: bool = True
    ) -> TokenSequence:
        """`text` is free, and `prompt` given. The two must fit in `width`."""
        if self.starts_texts and list(prompt[:1]) == self.head(None):  # a chat template has its own
            prompt = prompt[1:]
        spare = self.width - len(prompt) - len(text) if self.rows == "document" and pad_with_eos else 0
        if self.pad_to:
            has_ended = len(text) > 0 and text[-1] in self.stop_tokens
            spare = min(spare, -(len(self.head(label)) + len(prompt) + len(text)) % self.pad_to) * has_ended
        return TokenSequence.join(
            (self.head(label), self.score_frame),
            (prompt, False),
            (text, True),
            (self.eos * spare, True),
            (self.tail, self.score_frame),
        )

    def conditioned(self, sequence: TokenSequence, values: Values, given: int = 0, skipped: int = 0) -> TokenSequence:
        """The sequence with all the model's conditions as its inputs. Those without a value are NaN.

        A track is aligned with the text. In the sequence that follows `given` tokens, and lacks its `skipped` first.
        """
        if not self.conditions:
            return sequence
        head, shared = len(self.head(None)), self.tokens_per_position
        positions = np.append(
            np.full(head, -1), np.arange((len(sequence) - head) // shared) + (skipped - given) // shared
        )
        inputs = {each.name: each.input(values.get(each.name), positions) for each in self.conditions}
        return replace(sequence, inputs=inputs)

    def track_lengths(self, store: Store) -> np.ndarray:
        """How many vectors an aligned condition needs for each document."""
        return (store.lengths - store.documents["given"] - len(self.eos)) // self.tokens_per_position

    def augmented(self, text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A document as one training example has it."""
        return text

    def scored_tokens(self, store: Store, spans: np.ndarray) -> np.ndarray:
        """How many tokens count as scored in each of a store's spans."""
        return np.asarray(spans["end"] - spans["start"])

    def mean_length(self, stores: Sequence[Store]) -> int:
        """The positions in a sequence of these documents, on average.

        It is below `length` if the EOS padding stops at a block.
        """
        if not self.pad_to or self.rows != "document":
            return self.length
        return min(self.length, math.ceil(sum(len(s.tokens) for s in stores) / sum(len(s.documents) for s in stores)))

    def check_fits(self, store: Store, ends: bool = True) -> None:
        """Reject documents that cannot be laid out. Without `ends`, each is taken as the start of a longer text."""

    def kept_of_prompt(self, prompt_length: Any, text_length: Any) -> Any:
        """If the two do not fit, the prompt loses its start, but keeps at least half of the sequence.

        Arrays work too.
        """
        return np.minimum(prompt_length, np.maximum(self.width - text_length, self.width // 2))

    def cropped_prompt(self, prompt: np.ndarray, text_length: int) -> np.ndarray:
        return prompt[len(prompt) - self.kept_of_prompt(len(prompt), text_length) :]
