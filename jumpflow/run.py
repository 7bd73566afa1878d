"""The Python interface: `jumpflow.load`, and the `Run` that it returns."""

import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import flow
from .batches.scoring import ScoredSequences
from .checkpoints.loading import load_checkpoint
from .conditions.condition import Values
from .config.fields import build, check, listed
from .config.inference import EvalConfig, Loading, SampleOptions
from .data.conversations import Conversation, read_conversation
from .data.labels import stated_label
from .errors import UserError
from .evaluation import probes
from .evaluation.likelihood import DEFAULT_DRAWS, Score, measure, record_scores, require_bounds, with_values
from .parts.code import Given
from .parts.model import Model
from .parts.needs import require
from .sampling.conditions import from_python, in_step
from .sampling.generate import Sampling
from .sampling.prompts import Prompt
from .sampling.samples import Sample
from .sampling.streaming import pieces
from .structures.from_python import as_list, is_frame
from .system.ranks import Ranks
from .tokens.store import Store
from .tokens.tokenizers import Identity

__all__ = ["Run", "Sample", "Score", "load"]
SURROGATE = re.compile("[\ud800-\udfff]")
Messages = Sequence[Mapping[str, Any]]


def load(
    path: str | os.PathLike[str],
    *,
    weights: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    compile: bool = False,
    cache_dir: str | None = None,
    trust_code: bool = False,
    block_size: int | None = None,
    row_length: int | None = None,
) -> "Run":
    """Open a run's folder, a checkpoint file, an export, an https URL, or `hf://owner/name[@revision]`.

    `weights` is `ema` (the default, where there is one) or `raw`. No process group is needed. A model whose network,
    path or schedule is a user's needs `trust_code`, as opening it runs that code. `block_size` is for a
    published diffusion model, and `row_length` for any pretrained decoder.
    """
    check(Loading, {"block_size": block_size, "row_length": row_length})
    checkpoint = load_checkpoint(path, cache_dir, block_size, row_length)
    return Run(checkpoint.ready(weights, device, dtype, compile, trust_code))


class Run:
    """What `load` returns: a model, with its `config`, `tokenizer`, `labels`, `step`, and which `weights` it has.

    `network` and `path` are what the functions of `jumpflow.flow` take.
    """

    def __init__(self, model: Model) -> None:
        self._model, self.device, self.dtype = model, model.device, model.dtype
        self.config, self.tokenizer, self.network, self.path = model.config, model.tokenizer, model.network, model.path
        self.labels, self.step, self.weights = model.blueprint.labels, model.step, model.weights

    def sample(
        self,
        *,
        prompt: str | Sequence[str] | None = None,
        label: str | Sequence[str | None] | None = None,
        messages: Messages | Sequence[Messages] | None = None,
        given: Any = None,
        conditions: Any = None,
        **options: Any,
    ) -> list[Sample]:
        """`num_samples` samples for each prompt. The options are the keys of `jumpflow sample`.

        `messages` takes the place of `prompt`: a conversation to reply to, as a list of dicts with `role` and
        `content`, or a list of conversations. For a model of records, `given` does: a partial record, or several.
        `conditions` is a dict by column. It and `label` may have one value for each prompt, and then need no prompts.
        A `reward` or a `predictor` may be the function itself.
        """
        sampling = self._sampling(prompt, label, messages, options | {"conditions": conditions}, given)
        samples = list(sampling)
        sampling.warn_if_cut_off()
        return samples

    def stream(
        self, *, prompt: str | None = None, label: str | None = None, messages: Messages | None = None, **options: Any
    ) -> Iterator[str]:
        """The response of one sample, as it grows: pieces of text that join to what `sample` would give."""
        self._require("stream", "text")
        sampling = self._sampling(prompt, label, messages, {"num_samples": 1} | options)
        if len(sampling) != 1:
            raise UserError("stream draws one sample, for one prompt or conversation. For more, use sample.")
        return pieces(sampling)

    def _require(self, who: str, *needs: str) -> None:
        require(who, needs, self._model.blueprint, self.network)

    def _sampling(
        self, prompt: Any, label: Any, messages: Any, options: dict[str, Any], records: Any = None
    ) -> Sampling:
        options |= {
            key: Given(options[key]) for key in ("reward", "sampler", "predictor") if callable(options.get(key))
        }
        conditions = options.pop("conditions", None)
        prompts = self._prompts(prompt, messages, records)
        labels = [label] if isinstance(label, str) or not np.ndim(label) else list(label)
        values = from_python(self._model, {} if conditions is None else conditions)
        each = in_step({"prompt" if records is None else "given": prompts, "label": labels, "conditions": values})
        prompts = [replace(one, label=stated_label(name), conditions=own) for one, name, own in each]
        return Sampling(self._model, build(SampleOptions, options), prompts)

    def _prompts(self, prompt: Any, messages: Any, records: Any) -> list[Prompt]:
        if prompt is not None or messages is not None:
            self._require("A prompt or a conversation", "text")
        if records is not None:
            self._require("given", "records")
            partial = self._records(records, may_be_one=True)
            places = [f"In given[{number}]" if len(partial) > 1 else "" for number in range(len(partial))]
            return [Prompt(given=each, where=place) for each, place in zip(partial, places, strict=True)]
        given = [prompt] if prompt is None or isinstance(prompt, str) else list(prompt)
        if not all(text is None or isinstance(text, str) for text in given):
            raise UserError("prompt is a string, or a list of strings. Give a conversation as messages.")
        if messages is not None:
            if prompt is not None:
                raise UserError("Give prompt or messages, not both.")
            is_several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
            given = [_conversation(turns) for turns in (messages if is_several else [messages])]
        return [Prompt.of(each, None) for each in given]

    def _records(self, records: Any, may_be_one: bool) -> list[Any]:
        structure = self._model.blueprint.structure
        assert structure is not None
        if hasattr(records, "notna") and not is_frame(records):  # one row of a DataFrame
            records = records.to_frame().T
        is_one = not is_frame(records) and structure.is_one(records)
        if is_one and not may_be_one:
            raise UserError("score takes several records: a list, an array of them, or a DataFrame.")
        return [records] if is_one else as_list(records)

    def score(
        self,
        texts: Any,
        *,
        prompts: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        whole: bool | None = None,
        draws: int = DEFAULT_DRAWS,
        seed: int = 0,
        batch_size: int | None = None,
        chat: bool | None = None,
        messages: Sequence[Messages] | None = None,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        conditions: Any = None,
    ) -> list[Score]:
        """The path's bound for each text, given its prompt, its label and its conditions if there are any.

        If `whole`, the bound also covers that the text ends there. That is the default for a model that was trained on
        whole documents. A text's score depends on the text and the seed, and not on the other texts. With `chat`,
        each text is the reply to its prompt, in the model's chat template. With `messages`, it is the reply to its
        conversation.

        A model of records takes records in place of texts. One that it cannot encode has infinitely many nats.
        """
        require_bounds(self._model)
        keys = check(EvalConfig, {"draws": draws, "seed": seed, "batch_size": batch_size})
        if any(each is not None for each in (prompts, whole, chat, messages, system, template_options)):
            self._require("Scoring with a prompt, a conversation or whole=", "text")
        if self._model.blueprint.structure:
            records = self._records(texts, may_be_one=False)
            with self._model.scoring():
                return record_scores(self._model, records, labels, self._values(conditions, len(records)), **keys)
        lists = [part for part in (texts, prompts, labels, messages) if part is not None]
        if any(isinstance(part, str) or len(part) != len(texts) for part in lists):
            raise UserError("score takes a list of texts, and lists of as many prompts, conversations and labels.")
        texts, prompts = _strings("texts", texts), None if prompts is None else _strings("prompts", prompts)
        names = None if labels is None else [stated_label(label) for label in labels]
        if messages is not None and (prompts is not None or chat is False):
            raise UserError("messages takes the place of prompts, and always goes through the chat template.")
        in_chat = {"chat": chat if messages is None else True, "system": system}
        options = build(SampleOptions, in_chat | {"template_options": template_options or {}})
        model, layout, prompt_format = self._model, self._model.layout, self._model.prompt_format(options)
        if not len(texts):
            return []
        if messages is not None:
            pairs = [
                prompt_format.exchange(_conversation(turns), text) for turns, text in zip(messages, texts, strict=True)
            ]
        elif prompts is not None:
            pairs = prompt_format.pairs(list(zip(prompts, texts, strict=True)))
        elif prompt_format.style == "chat":
            raise UserError("A reply in the chat template needs prompts or messages. For plain texts, give chat=False.")
        else:
            pairs = [((), self.tokenizer.encode(text)) for text in texts]
            prompt_format.check_text("".join(texts))
        responses = [[*ids, *listed(prompt_format.end)] for _, ids in pairs]
        sizes, is_chat = [self._text_bytes(text) for text in texts], prompt_format.style == "chat"
        store = Store.in_memory(responses, [given for given, _ in pairs], names, sizes, is_chat)
        store = with_values(store, self._values(conditions, len(texts)), model, range(len(texts)))
        if whole is False and any(each.kind == "aligned" and each.name in store.columns for each in layout.conditions):
            raise UserError("An aligned condition says where a text ends. Leave out whole=False.")
        sequences = ScoredSequences.by_document(
            store, layout, ends=layout.rows == "document" if whole is None else whole
        )
        with model.scoring():
            return measure(model, sequences, **keys, ranks=Ranks(), each_alone=True).scores()

    def _values(self, conditions: Any, count: int) -> list[Values]:
        return from_python(self._model, {} if conditions is None else conditions, count)

    def _text_bytes(self, text: str) -> int:
        has_bits_per_byte = not isinstance(self.tokenizer, Identity) and not self.tokenizer.loses(text)
        return len(text.encode()) if has_bits_per_byte else 0

    def embed(self, texts: Sequence[str], *, batch_size: int = 16) -> Tensor:
        """Embeddings [n, D], in float32 on the CPU: the last layer's mean state over each text's own tokens."""
        self._require("embed", "text", "optional conditions")
        check(EvalConfig, {"batch_size": batch_size})
        if not (listed := _strings("texts", texts)):
            raise UserError("embed needs at least one text.")
        return probes.embeddings(self._model, listed, batch_size)

    def log_odds(self, text: str, mutants: Sequence[str], offset: int = 1, *, batch_size: int = 16) -> list[float]:
        """For each mutant, such as `A24G` or `A24G:L25P`: Σ log p(new) − log p(old), with all its sites masked.

        `offset` is the number of the text's first token. Mutants of the same sites share a pass.
        """
        self._require("log_odds", "text", "optional conditions")
        check(EvalConfig, {"batch_size": batch_size})
        (text,) = _strings("text", [text])
        with self._model.scoring():
            return probes.log_odds(self._model, text, _strings("mutants", mutants), operator.index(offset), batch_size)

    def log_posterior(self, x_t: Tensor | Sequence[Sequence[int]], t: Tensor | Sequence[float] | float) -> Tensor:
        """log p(x_1 | x_t), [batch, length, V], for inspection. `x_t` is [batch, length], and the mask's id is V."""
        self._require("log_posterior", "optional conditions")
        tokens = torch.as_tensor(x_t).cpu().long()
        size = self.tokenizer.vocab_size
        limit = size + 1 + len(self.labels)
        times = torch.as_tensor(t).cpu().double().flatten()
        if tokens.ndim != 2 or not ((tokens >= 0) & (tokens < limit)).all():
            raise UserError(f"x_t must be [batch, length], with ids from 0 to {limit - 1}.")
        if len(times) not in (1, len(tokens)) or not ((times >= 0) & (times <= 1)).all():
            raise UserError("t must be one time from 0 to 1, or one for each sequence.")
        with self._model.scoring(), self._model.running():
            sequences = flow.Sequences(tokens, tokens <= size)
            return flow.log_posterior(self.network, self.path, sequences, times.expand(len(tokens)))


def _conversation(turns: Any) -> Conversation:
    if not isinstance(turns, list | tuple):
        raise UserError('A conversation is a list of turns, such as [{"role": "user", "content": "..."}].')
    try:
        conversation = read_conversation({"messages": list(turns) or "[]"})
    except UserError as error:
        raise UserError(f"In messages, {error}") from None
    if not conversation.awaits_reply:
        raise UserError("A conversation that is to be replied to ends with a turn of the user or of a tool.")
    return conversation


def _strings(name: str, values: Sequence[str]) -> list[str]:
    if isinstance(values, str):
        raise UserError(f"{name} is a list of strings, and not one string.")
    listed = list(values)
    if not all(isinstance(value, str) and not SURROGATE.search(value) for value in listed):
        raise UserError(f"{name} must hold only strings of Unicode characters.")
    return listed
