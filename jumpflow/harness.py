"""An adapter for lm-evaluation-harness. This module is the harness's own command, with the model `jumpflow` added:

python -m jumpflow.harness --model jumpflow --model_args work_dir=runs/mine --tasks lambada_openai

A pretrained decoder gets the ids that the harness's `hf` model would give it. If it samples from its causal side, it is
scored by that side too, exactly, and so has the `hf` model's results. Any other model is scored by its bound.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from .batches.scoring import ScoredSequences
from .checkpoints.loading import load_checkpoint
from .config.fields import build, check
from .config.inference import EvalConfig, SampleOptions
from .data.conversations import Conversation
from .errors import UserError, extra
from .evaluation.likelihood import DEFAULT_DRAWS, measure, require_bounds, with_values
from .flow.causal import continuation_sums
from .flow.losses import Scored, cross_entropy
from .flow.sequences import TokenSequence
from .parts.needs import require
from .sampling.choice import samples_causally
from .sampling.conditions import typed_values
from .sampling.generate import Sampling
from .sampling.prompts import Prompt
from .system.cache import digest
from .system.console import progress
from .system.ranks import Ranks
from .tokens.store import Store

TemplateLM: Any = extra("lm-eval", "lm_eval.api.model").TemplateLM
register_model = extra("lm-eval", "lm_eval.api.registry").register_model
generation = extra("lm-eval", "lm_eval.models.utils")
windows = extra("lm-eval", "lm_eval.utils")
log = logging.getLogger(__name__)
GENERATED_TOKENS = 256  # the harness's usual default
DECIDED_BY_THE_TASK = ("prompt", "length", "num_samples", "max_new_tokens", "stop")
# Options of `generate` that we lack, each with the value at which it does nothing.
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0, "num_return_sequences": 1}
Pair = tuple[list[int], list[int]]  # the ids of a context and of its continuation


@register_model("jumpflow")
class JumpflowLM(TemplateLM):
    """With `chat`, a context is a user's turn. Further keyword arguments are keys of `jumpflow sample`."""

    def __init__(
        self,
        work_dir: str,
        weights: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        draws: int = DEFAULT_DRAWS,
        batch_size: int | str = 16,
        max_batch_size: int | None = None,
        seed: int = 0,
        label: str | None = None,
        trust_code: bool = False,
        block_size: int | None = None,
        row_length: int | None = None,
        chat: bool = False,
        **sampling: Any,
    ) -> None:
        super().__init__()
        if idle := [key for key in DECIDED_BY_THE_TASK if key in sampling]:
            raise UserError(f"The task decides {', '.join(idle)}.")
        # The harness's command passes cuda:0 unless told otherwise, on any machine.
        device = None if device == "cuda:0" else device
        checkpoint = load_checkpoint(work_dir, block_size=block_size, row_length=row_length)
        self.model = model = checkpoint.ready(weights, device, dtype or "float32", trust_code=trust_code)
        require("The harness", ["text"], model.blueprint, model.network)
        self.sequences_at_once = int(batch_size) if str(batch_size).isdecimal() else max_batch_size or 16
        check(EvalConfig, {"draws": draws, "seed": seed, "batch_size": self.sequences_at_once})
        self.draws, self.seed, self.label = draws, seed, None if label is None else str(label)

        options = build(SampleOptions, sampling)
        self.wraps_contexts = bool(chat or options.system is not None or options.template_options)
        self.is_templated = self.wraps_contexts
        self.format = model.prompt_format(replace(options, chat=self.wraps_contexts))
        self.conditions, applied = typed_values(model, options), ("system", "template_", "conditions")
        self.sampling = {key: value for key, value in sampling.items() if not key.startswith(applied)}
        is_causal = samples_causally(options, model) or (model.blueprint.is_exact and model.config.flow.ar_weight)
        self.is_exact = bool(model.blueprint.context and is_causal)
        self.first_tokens = model.layout.head(None) if self.is_exact else []
        if self.is_exact:  # the ids have their BOS, until a long context loses it
            model.layout = replace(model.layout, starts_texts=False, starts_chats=False)
        self.max_length, self.has_cropped = model.layout.widest.width, False

    # What the harness asks of a model that tokenizes as transformers does.

    @property
    def eot_token_id(self) -> int | None:
        return self.model.tokenizer.eos

    @property
    def prefix_token_id(self) -> int | None:
        return self.model.tokenizer.bos

    @property
    def tokenizer_name(self) -> str:
        """The harness caches its requests under it."""
        return digest(self.model.tokenizer.spec, self.format.settings)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        backend = self.model.tokenizer.as_transformers  # type: ignore[attr-defined]
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(backend.id_to_token(self.prefix_token_id))
        return list(backend.encode(string, add_special_tokens=add_special_tokens).ids)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UserError("A model has one chat template here. Give --apply_chat_template without a name.")
        return self.format.chat.wrapper.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The harness calls this under --apply_chat_template. Its contexts are then in the template already."""
        self.wraps_contexts, self.is_templated = False, True
        return self._in_template(Conversation(chat_history), add_generation_prompt)

    def _in_template(self, conversation: Conversation, opens_a_turn: bool = True) -> str:
        options = {"add_generation_prompt": opens_a_turn, "continue_final_message": not opens_a_turn}
        return self.format.chat.text(self.format.completed(conversation), **options)

    @property
    def _tokenizes_as_hf(self) -> bool:
        """A model of our own has its own way, and so has one that was trained with a separator."""
        return self.is_templated or (bool(self.model.blueprint.context) and self.format.style != "separator")

    # The three kinds of request.

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """The flag says whether sampling at temperature 0 gives the continuation."""
        texts = [tuple(request.args) for request in requests]
        if self.wraps_contexts:  # the space that parts a choice from its question has no place in a reply
            texts = [(self._in_template(Conversation.of(context)), text.removeprefix(" ")) for context, text in texts]
        if self._tokenizes_as_hf:
            results = iter(super().loglikelihood([SimpleNamespace(args=each) for each in texts if each[1]], True))
            return [next(results) if text else (0.0, True) for _, text in texts]
        # Tokenizers attach a space to the word after it, so spaces that end a context go to its continuation.
        moved = [(context.rstrip(" "), context[len(context.rstrip(" ")) :] + text) for context, text in texts]
        pairs = [([*self.first_tokens, *given], list(ids)) for given, ids in self.format.pairs(moved)]
        return self._loglikelihood_tokens([(None, *pair) for pair in pairs])

    def _loglikelihood_tokens(self, requests: Sequence[Any], **unused: Any) -> list[tuple[float, bool]]:
        pairs = [(given, ids) for _, given, ids in requests]
        if self.is_exact:
            return self._exact(pairs)
        return [(-nats, flag) for nats, flag in zip(self._bounds(pairs), self._are_greedy(pairs), strict=True)]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """A flow scores a long text in consecutive sequences, none of which sees another."""
        texts = [request.args[0] for request in requests]
        if not self.is_exact:
            return [-nats for nats in self._bounds([([], self.model.tokenizer.encode(text)) for text in texts])]
        owners, pairs, totals = [], [], [0.0] * len(texts)
        for number, text in enumerate(texts):
            for pair in windows.get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, 1
            ):
                owners.append(number)
                pairs.append(windows.make_disjoint_window(pair))
        for number, (log_likelihood, _) in zip(owners, self._exact(pairs), strict=True):
            totals[number] += log_likelihood
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups, answers = defaultdict(list), [""] * len(requests)
        for number, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(number)
        with progress("Sampling", len(requests), "requests") as bar:
            for stated, numbers in groups.items():
                until, options = self._options(json.loads(stated))
                contexts = {n: self._context(requests[n].args[0], options["max_new_tokens"]) for n in numbers}
                numbers.sort(key=lambda number: -len(contexts[number]))  # so that a batch has little padding
                seeds = [self.seed * len(requests) + number for number in numbers]
                sampling = self._sampling([contexts[number] for number in numbers], options, seeds)
                for number, sample in zip(numbers, sampling, strict=True):
                    answers[number] = generation.postprocess_generated_text(self._text(sample.generated), until, None)
                    bar.advance()
        return answers

    def _options(self, stated: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """A task's stop strings, and its other options as keys of `jumpflow sample`."""
        asked = dict(generation.normalize_gen_kwargs(stated, GENERATED_TOKENS))
        until, temperature = list(filter(None, asked.pop("until"))), asked.pop("temperature", 1.0)
        options = {"max_new_tokens": asked.pop("max_gen_toks"), "temperature": temperature * asked.pop("do_sample")}
        options |= {key: value for key in ("top_k", "top_p") if (value := asked.pop(key, None)) and value > 0}
        if lacking := [key for key, value in asked.items() if value not in (None, NEUTRAL.get(key))]:
            raise UserError(f"The task samples with {lacking[0]}={asked[lacking[0]]}, which jumpflow does not have.")
        # A space that starts an answer may be lost in decoding, and must then not have stopped it.
        early = [stop for stop in until if not stop.startswith(" ") and "\\n" not in stop]
        return until, options | {"stop": early if early and "regex" not in self.sampling else None} | self.sampling

    def _context(self, text: str, count: int) -> list[int]:
        """A context that does not fit beside so many tokens loses its start."""
        text = self._in_template(Conversation.of(text)) if self.wraps_contexts else text
        ids = self.tok_encode(text) if self._tokenizes_as_hf else self.first_tokens + self.format.prompt(text)
        if self.is_exact and count < self.max_length:
            return self._cropped(ids, self.max_length - count)
        return self._cropped(ids, self._kept_beside(ids, count))

    def _kept_beside(self, ids: list[int], count: int) -> int:
        return len(self.model.layout.widest.cropped_prompt(np.array(ids), count))

    def _cropped(self, ids: list[int], keep: int) -> list[int]:
        if len(ids) > keep and not self.has_cropped:
            self.has_cropped = True
            log.warning(f"Contexts that do not fit into {self.max_length:,} tokens lose their start.")
        return ids[max(0, len(ids) - keep) :]

    def _text(self, ids: list[int]) -> str:
        """Decode tokens as the `hf` model does: on their own, and without special tokens."""
        special = getattr(self.model.tokenizer, "special_names", {})
        return self.model.tokenizer.decode(token for token in ids if token not in special)

    def _sampling(self, contexts: list[list[int]], options: dict[str, Any], seeds: Sequence[int] = ()) -> Sampling:
        keys = {"num_samples": 1, "batch_size": self.sequences_at_once, "stop_at_eos": bool(self.model.layout.eos)}
        checked = build(SampleOptions, keys | options | {"chat": self.is_templated})
        prompts = [Prompt(label=self.label, ids=tuple(ids), conditions=self.conditions) for ids in contexts]
        return Sampling(self.model, checked, prompts, seeds=seeds)

    # The two ways to score.

    def _exact(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Score by the causal side. The last token is only predicted, so a sequence may exceed the context by one."""
        fitting = []
        for given, ids in pairs:
            if len(ids) > self.max_length:
                raise UserError(f"A continuation has {len(ids):,} tokens, and the model's context {self.max_length:,}.")
            fitting.append((self._cropped(given, self.max_length + 1 - len(ids)) or [self.prefix_token_id or 0], ids))
        waiting = [number for number, (_, ids) in enumerate(fitting) if ids]
        waiting.sort(key=lambda number: (-len(fitting[number][0]), fitting[number][0]))  # equal contexts meet
        model, results = self.model, [(0.0, True)] * len(fitting)
        with model.running(), progress("Scoring", len(waiting), "requests") as bar:
            while waiting:
                longest = max(sum(map(len, fitting[number])) for number in waiting[: self.sequences_at_once])
                count = model.sequences_at_once(self.sequences_at_once, longest)
                batch, waiting = waiting[:count], waiting[count:]
                own = [fitting[number] for number in batch]
                sums = continuation_sums(model.network, model.path, own, [cross_entropy, _is_not_greedy])
                for number, (nats, misses) in zip(batch, sums.T.tolist(), strict=True):
                    results[number] = (-nats, not misses)
                bar.advance(len(batch))
        return results

    def _bounds(self, pairs: Sequence[Pair]) -> list[float]:
        """The bound on each continuation, in nats, as `Run.score` gives it for the start of a text."""
        require_bounds(self.model)
        if not pairs:
            return []
        layout, labels = self.model.layout, [self.label] * len(pairs)
        contexts = [self._cropped(given, self._kept_beside(given, len(ids))) for given, ids in pairs]
        store = Store.in_memory([ids + layout.eos for _, ids in pairs], contexts, labels, chat=self.is_templated)
        store = with_values(store, [self.conditions] * len(pairs), self.model, range(len(pairs)))
        sequences = ScoredSequences.by_document(store, layout, ends=False)
        likelihood = measure(
            self.model, sequences, self.draws, self.seed, self.sequences_at_once, Ranks(), each_alone=True
        )
        return [score.nats for score in likelihood.scores()]

    def _are_greedy(self, pairs: Sequence[Pair]) -> list[bool]:
        """The continuations of one length are sampled together."""
        by_length, greedy = defaultdict(list), set()
        for number, (_, ids) in enumerate(pairs):
            by_length[len(ids)].append(number)
        for length, numbers in by_length.items():
            found = self._greedy_among([pairs[number] for number in numbers]) if length else range(len(numbers))
            greedy |= {numbers[each] for each in found}
        return [number in greedy for number in range(len(pairs))]

    def _greedy_among(self, pairs: Sequence[Pair]) -> list[int]:
        """With masks a revealed token is final, so sampling stops at the first that differs: mostly after one call."""
        masks, length = self.model.path.masks, len(pairs[0][1])
        options = {"temperature": 0, "steps": length, "sampler": "confidence" if masks else "flow"}
        contexts = [self._cropped(given, self._kept_beside(given, length)) for given, _ in pairs]
        sampling = self._sampling(contexts, options | {"max_new_tokens": length}, [0] * len(pairs))

        def abandon_if_wrong(numbers: Sequence[int], sequences: Sequence[TokenSequence]) -> None:
            for number, sequence in zip(numbers, sequences, strict=True):
                drawn = zip(sequence.tokens[sequence.free].tolist(), pairs[number][1], strict=False)
                if any(token not in (wanted, self.model.layout.blank) for token, wanted in drawn):
                    sampling.abandoned.add(number)

        if masks:
            sampling.watchers.append(abandon_if_wrong)
        samples = list(sampling)
        finished = [number for number in range(len(pairs)) if number not in sampling.abandoned]
        return [number for number, each in zip(finished, samples, strict=True) if each.generated == pairs[number][1]]


def _is_not_greedy(scored: Scored) -> Tensor:
    return (scored.log_u.argmax(-1) != scored.x).to(scored.log_u.dtype)


if __name__ == "__main__":
    extra("lm-eval", "lm_eval.__main__").cli_evaluate()
