"""The keys of the commands that use a trained model."""

from dataclasses import dataclass
from typing import Any, Literal

from ..errors import UserError
from .data import Reading
from .fields import MOST_SEED, UNLIMITED, key, listed
from .parts import METRICS, SCHEDULES
from .train import DEFAULT_JUDGE, TRUST_CODE

Weights = Literal["ema", "raw"]
DType = Literal["float32", "bfloat16", "float16"]
GRID_KEYS = ("steps", "scheduler_type", "exponent")  # they make the `kappas` of a sampler that takes a grid
SAMPLER_KEYS = (*GRID_KEYS, "eta", "gamma", "greedy_last", "threshold")  # only some samplers can use them
MEASURES = ("elbo", "generative", "mauve")  # what `metrics` takes beside task metrics


@dataclass(frozen=True)
class Loading:
    work_dir: str | None = key(None, "A run's folder, a checkpoint file, an export, an https URL or hf://owner/name.")
    weights: Weights | None = key(None, "Which weights to load (default: ema, where there are both).")
    device: str | None = key(None, "cpu, cuda or mps (default: the best that is there).")
    dtype: DType | None = key(None, "The weights' type (default: float32, but bfloat16 to sample on a GPU).")
    compile: bool = key(False, "Use torch.compile on the network. It pays in long jobs only.")
    cache_dir: str | None = key(None, "Where downloads and tokens are cached.")
    trust_code: bool = key(False, TRUST_CODE)
    block_size: int | None = key(
        None, "That of a published SDAR or A2D model, if it is not the usual one.", at_least=1, at_most=1024
    )
    row_length: int | None = key(
        None,
        "The most tokens that a pretrained decoder sees at once (default: its context).",
        at_least=2,
        at_most=2**20,
    )

    def path(self) -> str:
        if not self.work_dir:
            raise UserError("Say which model to use: work_dir=PATH.")
        return self.work_dir


@dataclass(frozen=True)
class SampleOptions:
    num_samples: int = key(4, "Samples to draw, for each prompt.", at_least=1, at_most=10**9)
    length: int | None = key(
        None, "Tokens in a sample, prompt included (default: one sequence's worth).", at_least=1, at_most=10**7
    )
    stop_at_eos: bool | None = key(
        None, "End a sample at its first EOS or other stop token (default: unless it is running text)."
    )
    seed: int = key(
        0, "Fixes the random draws, whatever the batch size or the number of ranks.", at_least=0, at_most=MOST_SEED
    )
    batch_size: int | None = key(
        None, "Sequences on a device at once (default: 16, and more of short records).", at_least=1, at_most=2**22
    )
    prompt: str | None = key(
        None, "Text to continue, or to fill in where it has <mask:N>, a gap of N tokens, or <mask:?>."
    )
    label: str | None = key(None, "The class to sample, for a model trained with labels.")
    guidance: float = key(
        1.0,
        "The weight w of classifier-free guidance on the prompt, label and conditions. 1 is none.",
        at_least=-1000,
        at_most=1000,
    )
    sampler: str | None = key(
        None,
        "flow, ancestral, spread, random_order, confidence, margin, entropy_bounded, threshold, coarse_to_fine, "
        "autoregressive, speculative, or FILE.py:NAME (default: speculative if the model is causal, random_order for "
        "records, and else flow).",
    )
    steps: int | None = key(
        None, "Steps for a sequence or a block (default: the length, or 8 × the block's).", at_least=1, at_most=10**7
    )
    scheduler_type: str | None = key(None, "The schedule of those steps (default: the training one).", parts=SCHEDULES)
    exponent: float | None = key(None, "n in the polynomial schedule tⁿ.", above=0, at_most=1000)
    eta: float | None = key(None, "The strength η of flow's corrector (default: 0).", at_least=0)
    gamma: float | None = key(None, "The budget γ of entropy_bounded, in nats (default: 0.1).", at_least=0)
    greedy_last: bool | None = key(None, "Take the most probable tokens in the last step.")
    options: dict[str, Any] = key({}, "Further arguments for a sampler of your own: options.NAME=VALUE.")
    temperature: float = key(1.0, "Divides the posterior's logits. 0 takes the most probable token.", at_least=0)
    top_k: int | None = key(None, "Draw from the k most probable tokens only.", at_least=1, at_most=UNLIMITED)
    top_p: float = key(1.0, "Draw from the fewest tokens that hold this much mass.", above=0, at_most=1)
    corrections: int = key(0, "Let the model revise up to this many tokens of a sample.", at_least=0, at_most=10**7)
    approximate_cache: int | None = key(
        None,
        "Draw a full-sequence model in blocks of this size: faster, but another distribution.",
        at_least=1,
        at_most=2**20,
    )
    cuda_graph: bool = key(False, "Replay the network's calls as CUDA graphs.")
    threshold: float | None = key(
        None, "How probable a draw must be for sampler=threshold to keep it (default: 0.9).", at_least=0, at_most=1
    )
    chat: bool | None = key(
        None, "Take the prompt as a user's turn, in the model's chat template (default: as data.prompt_format was)."
    )
    ban: list[int | str] | None = key(
        None, "Tokens never to draw, by text or id, beside the reserved ones. [] allows those too.", may_be_empty=True
    )
    regex: str | None = key(None, "A regular expression that every response matches in full.")
    reward: str | None = key(None, "FILE.py:NAME of a function r: samples tend to p(x)·exp(reward_weight·r(x)).")
    reward_weight: float | None = key(None, "That weight (default: 1).", at_least=-(10**9), at_most=10**9)
    particles: int | None = key(
        None, "Sequences that compete for each sample (default: 8 with a reward, and else 1).", at_least=1, at_most=4096
    )
    resamplings: int | None = key(
        None, "How often particles are weighed on the way (default: 4).", at_least=0, at_most=10**6
    )
    max_new_tokens: int | None = key(
        None, "The most tokens to draw after each prompt, in place of length.", at_least=1, at_most=10**7
    )
    stop: str | list[str] | None = key(None, "A text that ends the response and is left out of it, or a [list].")
    system: str | None = key(None, "A system message, in place of the chat template's own. It implies chat=true.")
    template_options: dict[str, Any] = key(
        {}, "Variables of the chat template, as in template_options.enable_thinking=false. They imply chat=true."
    )
    given: dict[str, str] | str = key(
        {}, "A partial record to complete: given.COLUMN=VALUE for a table, a scaffold's SMILES, or else JSON."
    )
    conditions: dict[str, str | float | list[float]] = key(
        {}, "conditions.COLUMN=VALUE: a number, a JSON list, a .npy file, or a text for an encoder."
    )
    predictor: str | None = key(None, "FILE.py:NAME of a function of x_t and t that gives log p(condition | x_t).")
    predictor_weight: float | None = key(None, "Its exponent w (default: 1).", at_least=-1000, at_most=1000)


@dataclass(frozen=True)
class SampleConfig(SampleOptions, Loading):
    prompt_file: str | None = key(
        None, "Prompts: a text file's lines, or a table's prompt, label and conditions. Or partial records."
    )
    prompt_column: str | None = key(None, "That table's column of prompts (default: prompt).")
    label_column: str | None = key(None, "Its column of labels (default: label).")
    encoding: str | None = key(None, "The encoding of prompt_file (default: UTF-8).")
    unquoted: bool | None = key(None, "Quotes in that table are plain text, and enclose no cells.")
    output: str | None = key(
        None, "A file for the samples: FASTA, .smi, or a structure's format by its name, and else JSON Lines."
    )
    live: bool = key(False, "Watch the text emerge in the terminal.")
    replay: str | None = key(None, "An .html file that gets a replay of the first samples.")

    def __post_init__(self) -> None:
        if self.prompt is not None and self.prompt_file:
            raise UserError("Give prompt or prompt_file, not both.")
        idle = [name for name in ("prompt_column", "label_column", "encoding", "unquoted") if getattr(self, name)]
        if idle and not self.prompt_file:
            raise UserError(f"{idle[0]} says how prompt_file is read, and there is none.")


@dataclass(frozen=True)
class ChatConfig(SampleOptions, Loading):
    length: int | None = key(
        None, "As max_new_tokens, whose default here is 256, or half the model's context.", at_least=1, at_most=10**7
    )

    def __post_init__(self) -> None:
        for name in ("prompt", "label", "num_samples", "batch_size", "stop_at_eos"):
            if getattr(self, name) != getattr(SampleOptions, name):
                raise UserError(f"{name} has no place in a conversation. Use jumpflow sample, with chat=true.")


@dataclass(frozen=True)
class Judging(SampleOptions, Reading, Loading):
    num_samples: int = key(64, "Samples to draw and judge.", at_least=1, at_most=10**6)
    data: str | list[str] | None = key(None, "The data to use, or a [list] (default: the run's validation data).")
    allow_unknown: bool = key(False, "As data.allow_unknown, for a run that was trained without it.")
    judge: str = key(DEFAULT_JUDGE, "The causal language model that scores samples: a hub name or a folder.")
    judge_batch_size: int = key(4, "Texts that the judge reads at once.", at_least=1, at_most=2**22)


@dataclass(frozen=True)
class EvalConfig(Judging):
    score_frame: bool | None = key(None, "As data.score_frame (default: as in training).")
    num_samples: int = key(
        64,
        "Samples to judge. Unless it is given, a task metric takes every prompt once, or up to 2,048 records.",
        at_least=1,
        at_most=10**6,
    )
    metrics: str | list[str] = key(
        "elbo",
        "What to measure, or a [list]: the bounds, sample quality, MAUVE, or a task metric.",
        parts=dict.fromkeys(MEASURES, "") | METRICS,
    )
    draws: int | None = key(None, "Network passes over each sequence (default: 16).", at_least=2, at_most=10**5)
    target_stderr: float | None = key(None, "Instead, add passes until the error is this many nats per token.", above=0)
    output: str | None = key(None, "A .json file for the results (default: a new one under the run's evals/).")
    scores: str | None = key(None, "A .jsonl file that gets each document's own bound, or each sample's scores.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws and self.target_stderr:
            raise UserError("Give draws or target_stderr, not both.")

    @property
    def wanted(self) -> set[str]:
        return set(listed(self.metrics))

    @property
    def task_metrics(self) -> list[str]:
        return [name for name in dict.fromkeys(listed(self.metrics)) if name not in MEASURES]


@dataclass(frozen=True)
class FrontierConfig(Judging):
    work_dir: str | list[str] | None = key(None, "The model, or a [list] of them. They can also be given bare.")  # type: ignore[assignment]
    sampler: str | list[str] = key("flow", "The samplers to compare.")  # type: ignore[assignment]
    steps: int | list[int] = key([8, 32, 128], "The numbers of steps to try.", at_least=1, at_most=10**7)  # type: ignore[assignment]
    temperature: float | list[float] = key([0.7, 0.85, 1.0], "The temperatures.", at_least=0)  # type: ignore[assignment]
    output: str = key("frontier.png", "The plot, as .png, .svg or .pdf. The results go to NAME.points.json.")


@dataclass(frozen=True)
class ExportConfig:
    work_dir: str | None = key(None, "The run or checkpoint to export.")
    output: str | None = key(None, "The new folder to write.")
    weights: Weights | None = key(None, "Which weights to export (default: ema, where there are both).")
    dtype: DType = key("float32", "The type to store them in.")
