"""An adapter for lm-evaluation-harness. This module is the harness's own command, with the model `jumpflow` added:

python -m jumpflow.harness --model jumpflow --model_args work_dir=runs/mine --tasks lambada_openai
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from .checkpoints.loading import load_checkpoint
from .config.fields import build
from .config.inference import SampleOptions
from .data.conversations import Message
from .errors import UserError, extra
from .evaluation.likelihood import DEFAULT_DRAWS
from .rows.layout import Row
from .run import Run, Score
from .sampling.generate import Sampling
from .sampling.prompts import Prompt

LM: Any = extra("lm-eval", "lm_eval.api.model").LM
register_model = extra("lm-eval", "lm_eval.api.registry").register_model
normalize_gen_kwargs = extra("lm-eval", "lm_eval.models.utils").normalize_gen_kwargs
log = logging.getLogger(__name__)
GENERATED_TOKENS = 256  # the harness's usual default


class _Differs(Exception):
    pass


@register_model("jumpflow")
class JumpflowLM(LM):
    """A log-likelihood is minus the path's bound. With `chat`, a context is a user's turn.

    Further keyword arguments are keys of `jumpflow sample`.
    """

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
        # The harness's command passes cuda:0 unless told otherwise, on any machine.
        device = None if device == "cuda:0" else device
        checkpoint = load_checkpoint(work_dir, block_size=block_size, row_length=row_length)
        self.model = checkpoint.ready(weights, device, dtype or "float32", trust_code=trust_code)
        self.run, self.chat = Run(self.model), self.model.chat if chat else None
        self.has_cropped = False
        self.draws, self.sampling, self.label = draws, sampling, None if label is None else str(label)
        self.common: dict[str, Any] = {
            "seed": seed,
            "batch_size": int(batch_size) if str(batch_size).isdecimal() else 16,
        }
        if idle := {"prompt", "length", "num_samples"} & set(sampling):
            raise UserError(f"The task decides {', '.join(sorted(idle))}.")
        build(SampleOptions, sampling)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """The flag says whether sampling at temperature 0 gives the continuation."""
        # Tokenizers attach a space to the word after it, so spaces that end a context go to its continuation.
        contexts = [request.args[0].rstrip(" ") for request in requests]
        texts = ["".join(request.args)[len(context) :] for request, context in zip(requests, contexts, strict=True)]
        scores = self._score(texts, contexts)
        return [(-score.nats, self._is_greedy(c, text)) for score, c, text in zip(scores, contexts, texts, strict=True)]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """A long text is scored in consecutive rows, none of which sees another."""
        texts = [request.args[0] for request in requests]
        return [-score.nats for score in self._score(texts, None)]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        answers: list[str] = []
        for context, stated in (request.args for request in requests):
            asked = normalize_gen_kwargs(stated, GENERATED_TOKENS)
            temperature = asked.get("temperature", 1.0) if asked["do_sample"] else 0.0
            options = (
                {"temperature": temperature}
                | {key: asked[key] for key in ("top_k", "top_p") if asked.get(key)}
                | self.sampling
            )
            options["seed"] = self.common["seed"] * len(requests) + len(answers)
            tokens = next(iter(self._sampling(context, asked["max_gen_toks"], options))).generated
            eos = self.run.tokenizer.eos
            answer = self.run.tokenizer.decode(
                tokens[: tokens.index(eos)] if eos is not None and eos in tokens else tokens
            )
            for stop in filter(None, asked["until"]):
                answer = answer.partition(stop)[0]
            answers.append(answer)
        return answers

    def _score(self, texts: list[str], prompts: list[str] | None) -> list[Score]:
        labels = None if self.label is None else [self.label] * len(texts)
        if prompts:
            longest = max(range(len(texts)), key=lambda i: len(prompts[i]) + len(texts[i]))
            self._given(prompts[longest], len(self.run.tokenizer.encode(texts[longest])))
        options: dict[str, Any] = {
            "whole": False,
            "draws": self.draws,
            "chat": bool(self.chat and prompts),
        } | self.common
        return self.run.score(texts, prompts=prompts, labels=labels, **options)

    def _is_greedy(self, context: str, text: str) -> bool:
        """With masks a revealed token is final, so sampling stops at the first that differs: mostly after one call."""
        ids, masks = self.run.tokenizer.encode(text), self.run.path.masks
        if not ids:
            return True
        options = {"temperature": 0, "steps": len(ids), "sampler": "confidence" if masks else "flow"}
        sampling = self._sampling(context, len(ids), options)

        def stop_if_wrong(numbers: Sequence[int], rows: Sequence[Row]) -> None:
            drawn = rows[0].tokens[rows[0].free].tolist()
            if any(token not in (wanted, self.model.layout.blank) for token, wanted in zip(drawn, ids, strict=False)):
                raise _Differs

        if masks:
            sampling.watchers.append(stop_if_wrong)
        try:
            return ids == next(iter(sampling)).generated
        except _Differs:
            return False

    def _given(self, context: str, count: int) -> tuple[int, ...]:
        """A context that does not fit beside so many tokens loses its start."""
        layout = self.model.layout
        ids = self.run.tokenizer.encode(context) + (layout.eos if self.run.config.data.paired else [])
        if self.chat:
            ids = self.chat.prompt([Message("user", context)])
        given = tuple(layout.cropped_prompt(np.array(ids, int), count).tolist())
        if len(given) < len(ids) and not self.has_cropped:
            self.has_cropped = True
            log.warning(f"Contexts that do not fit a row of {layout.width:,} tokens lose their start.")
        return given

    def _sampling(self, context: str, count: int, options: dict[str, Any]) -> Sampling:
        layout, given = self.model.layout, self._given(context, count)
        length = min(len(given) + count, layout.width) if layout.rows == "document" else len(given) + count
        checked = build(SampleOptions, options | {"num_samples": 1, "length": length, "chat": bool(self.chat)})
        return Sampling(self.model, checked, [Prompt(label=self.label, ids=given)])


if __name__ == "__main__":
    extra("lm-eval", "lm_eval.__main__").cli_evaluate()
