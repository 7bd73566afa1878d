"""The keys of a training run. The defaults are a tiny model, for a few minutes on a laptop."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ..errors import UserError
from . import parts
from .criterion import BOUND, Criterion
from .data import DataConfig
from .fields import MOST_SEED, UNLIMITED, Binds, key, settle

DEFAULT_JUDGE = "openai-community/gpt2-large"
# Tokens that share a step are drawn independently, and in a block they are close together. An idle step costs no call.
STEPS_PER_TOKEN_IN_BLOCKS = 8
TRUST_CODE = "Run the Python code that is stored with the model. Read it first."


@dataclass(frozen=True)
class ModelConfig:
    BINDS: ClassVar = Binds.WEIGHTS

    architecture: str = key(
        "transformer",
        "Ours, ours for records, the DiT of published checkpoints, or a pretrained model (set by init_from).",
        parts=parts.NETWORKS,
    )
    length: int = key(
        128,
        "Tokens in a sequence. Unless it is set, a pretrained decoder takes what its longest document needs.",
        at_least=2,
        at_most=2**20,
        binds=Binds.MODEL,
    )
    hidden_size: int = key(128, "The width.", at_least=2, at_most=2**16)
    n_blocks: int = key(2, "The depth.", at_least=1, at_most=1024)
    n_heads: int = key(4, "Attention heads.", at_least=1, at_most=4096)
    cond_dim: int = key(128, "The width of the time embedding.", at_least=1, at_most=2**16)
    dropout: float = key(0.0, "Dropout on each block's two outputs.", at_least=0, below=1, binds=Binds.MODEL)
    time_conditioning: bool | None = key(None, "Give the network the time (default: unless the source is mask).")
    predicts_posterior: bool = key(False, "The logits are the posterior's own, as in Meta's example: no copy term.")
    compile: bool | None = key(None, "Use torch.compile in training (default: on CUDA).", binds=Binds.NOTHING)
    activation_checkpointing: bool = key(
        False, "Recompute each block in the backward pass, to save memory.", binds=Binds.NOTHING
    )
    options: dict[str, Any] = key(
        {}, "Further arguments for a network of your own: model.options.NAME=VALUE.", binds=Binds.MODEL
    )
    lora_rank: int | None = key(
        None,
        "Freeze a pretrained model, and train an adapter of this rank.",
        at_least=1,
        at_most=4096,
        binds=Binds.MODEL,
    )

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.n_heads) and self.architecture in ("transformer", "relational", "dit"):
            raise UserError(f"model.hidden_size={self.hidden_size} must be a multiple of twice model.n_heads.")

    def compiles_on(self, device_type: str) -> bool:
        """The default stays open in a stored config, since a resume may be on another device."""
        return device_type == "cuda" if self.compile is None else self.compile


@dataclass(frozen=True)
class FlowConfig:
    BINDS: ClassVar = Binds.MODEL

    source_distribution: str = key(
        "mask", "The noise that a mixture starts from.", parts=parts.SOURCES, binds=Binds.WEIGHTS
    )
    loss_function: str = key("cross_entropy", "The training loss.", parts=parts.OBJECTIVES)
    scheduler_type: str = key("polynomial", "The schedule κ(t).", parts=parts.SCHEDULES)
    exponent: float = key(1.0, "n in the polynomial schedule tⁿ.", above=0, at_most=1000)
    sampling_steps: int | None = key(
        None, "The default for steps, in sampling.", at_least=1, at_most=10**7, binds=Binds.RESULT
    )
    block_size: int | None = key(
        None, "Model a sequence left to right, in blocks of this many tokens.", at_least=1, at_most=2**20
    )
    distillation_rounds: int = key(
        0, "Distil init_from, halving its steps so often, to sampling_steps.", at_least=0, at_most=30, binds=Binds.RUN
    )
    path: str = key("mixture", "The probability path.", parts=parts.PATHS, binds=Binds.WEIGHTS)
    uniform_share: float = key(0.2, "The hybrid source's share of random tokens, half-way.", above=0, below=1)
    metric: str = key(
        "index", "The metric path's distance: index, or a .npy file with each token's embedding.", binds=Binds.WEIGHTS
    )
    options: dict[str, Any] = key(
        {}, "Further arguments for a loss, schedule, source or path of your own: flow.options.NAME=VALUE."
    )
    ar_weight: float = key(
        0.0, "With blocks, also train the model to be autoregressive, at this weight.", at_least=0, at_most=1000
    )

    def default_steps(self, length: int, block_size: int | None = None) -> int:
        """The default number of sampling steps, for a sequence or for a block."""
        return self.sampling_steps or STEPS_PER_TOKEN_IN_BLOCKS * (self.block_size or block_size or 0) or length


@dataclass(frozen=True)
class TrainingConfig:
    BINDS: ClassVar = Binds.RESULT

    batch_size: int = key(16, "Sequences in a step, over all ranks.", at_least=1, at_most=2**20, binds=Binds.RUN)
    micro_batch_size: int | None = key(
        None,
        "Sequences on a device at once (default: its whole share).",
        at_least=1,
        at_most=UNLIMITED,
        binds=Binds.NOTHING,
    )
    seed: int = key(
        0, "Fixes the initial weights, the data order and the noise.", at_least=0, at_most=MOST_SEED, binds=Binds.RUN
    )
    ema_decay: float = key(0.9999, "The limit that the EMA's decay warms up to.", at_least=0, below=1)
    snapshot: int = key(600, "Steps between checkpoints.", at_least=1, at_most=UNLIMITED, binds=Binds.NOTHING)
    keep_checkpoints: int = key(
        3, "How many numbered checkpoints to keep, beside the best.", at_least=1, at_most=UNLIMITED, binds=Binds.NOTHING
    )
    eval_freq: int = key(600, "Steps between validations. 0 turns validation off.", at_least=0, at_most=UNLIMITED)
    eval_tokens: int | None = key(
        16384, "Validate on about this many tokens of each set (null: all).", at_least=1, at_most=UNLIMITED
    )
    eval_draws: int = key(4, "Network passes over each validation sequence.", at_least=2, at_most=10**5)
    num_samples: int = key(2, "Samples to write at each validation.", at_least=0, at_most=10**6)
    perplexity_freq: int = key(
        0, "Steps between measures of generative perplexity. 0 turns them off.", at_least=0, at_most=UNLIMITED
    )
    perplexity_samples: int = key(16, "Samples for each of those measures.", at_least=1, at_most=10**6)
    judge: str = key(DEFAULT_JUDGE, "The causal language model that scores those samples.")
    patience: int | None = key(
        None, "Stop after this many validations with no new best.", at_least=1, at_most=UNLIMITED
    )
    stop_at: int | None = key(
        None,
        "Save and stop at this step, leaving the schedule as it is.",
        at_least=1,
        at_most=UNLIMITED,
        binds=Binds.COMMAND,
    )
    device: str | None = key(None, "cpu, cuda or mps (default: the best that is there).", binds=Binds.NOTHING)
    precision: Literal["bfloat16", "float32"] | None = key(None, "Default: bfloat16 where it is the faster.")
    strategy: Literal["ddp", "fsdp"] = key(
        "ddp", "Replicate the model over the ranks, or shard it.", binds=Binds.NOTHING
    )
    metrics: str | list[str] | None = key(None, "A task metric for each validation, or a [list].", parts=parts.METRICS)
    metric_samples: int = key(
        128, "Samples for those metrics, and at most one for each prompt.", at_least=1, at_most=10**6
    )
    sampling: dict[str, Any] = key({}, "How samples are drawn in training: training.sampling.KEY=VALUE, as in sample.")
    best: str = key(
        BOUND, "The logged metric that picks the best checkpoint. max: or min: before it sets the direction."
    )

    def __post_init__(self) -> None:
        if self.patience and not self.eval_freq:
            raise UserError("training.patience counts validations, so training.eval_freq cannot be 0.")
        if not self.eval_freq and (self.metrics or not self.criterion.name.startswith((BOUND, "samples/"))):
            raise UserError("training.metrics and training.best need validations, so training.eval_freq cannot be 0.")

    @property
    def criterion(self) -> Criterion:
        return Criterion.of(self.best, self.metrics)


@dataclass(frozen=True)
class RlConfig:
    BINDS: ClassVar = Binds.RESULT

    reward: str | None = key(None, "The function that reinforcement learning raises.", parts=parts.METRICS)


@dataclass(frozen=True)
class OptimConfig:
    BINDS: ClassVar = Binds.RESULT

    optimizer: Literal["muon", "adamw"] = key(
        "muon", "Muon on the blocks' matrices and AdamW on the rest, or AdamW.", binds=Binds.RUN
    )
    n_iters: int = key(1800, "Steps to train for.", at_least=1, at_most=UNLIMITED)
    lr: float | None = key(
        None, "AdamW's learning rate (default: 0.008 beside Muon, 0.001 alone; less from a width of 768).", above=0
    )
    muon_lr: float = key(0.025, "Muon's learning rate.", above=0)
    muon_momentum: float = key(0.85, "Muon's momentum.", at_least=0, below=1)
    embedding_lr: float | None = key(None, "The embedding's (default: 0.05 beside Muon, else optim.lr).", above=0)
    warmup: int | None = key(
        None, "Steps of linear warm-up (default: a 20th of n_iters, at most 200).", at_least=0, at_most=UNLIMITED
    )
    decay: Literal["linear", "cosine"] = key("linear", "The shape of the learning rates' decay.")
    decay_share: float = key(0.6, "The last share of the steps that the decay takes up.", at_least=0, at_most=1)
    eta_min_ratio: float = key(0.0, "The final learning rate, as a share of the peak.", at_least=0, at_most=1)
    weight_decay: float = key(0.0, "Decoupled weight decay.", at_least=0)
    beta1: float = key(0.8, "AdamW's β₁.", at_least=0, below=1)
    beta2: float = key(0.99, "AdamW's β₂.", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's ε.", above=0)
    grad_clip: float = key(1.0, "The largest gradient norm. 0 turns clipping off.", at_least=0)

    def __post_init__(self) -> None:
        """Fill in the defaults that follow from other keys, so that a stored config is complete."""
        settle(self, "lr", 0.008 if self.optimizer == "muon" else 0.001)
        settle(self, "embedding_lr", 0.05 if self.optimizer == "muon" else self.lr)
        settle(self, "warmup", min(200, self.n_iters // 20))

    def rates(self) -> dict[str, float]:
        """The peak learning rate of each group of parameters."""
        assert self.lr and self.embedding_lr
        return {"matrices": self.muon_lr, "embedding": self.embedding_lr, "rest": self.lr}


@dataclass(frozen=True)
class LoggingConfig:
    BINDS: ClassVar = Binds.NOTHING

    log_freq: int = key(10, "Steps between lines of metrics.jsonl.", at_least=1, at_most=UNLIMITED)
    enable_wandb: bool = key(False, "Also log to Weights & Biases.")
    entity: str | None = key(None, "The wandb entity.")
    project: str = key("jumpflow", "The wandb project.")
    group: str | None = key(None, "The wandb group.")


@dataclass(frozen=True)
class TrainConfig:
    work_dir: str | None = key(
        None, "The run's folder (default: a new one under runs/). An existing run resumes.", binds=Binds.NOTHING
    )
    init_from: str | None = key(None, "Start at step 0 from this checkpoint's weights, architecture and tokenizer.")
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    trust_code: bool = key(False, TRUST_CODE, binds=Binds.COMMAND)
    added: dict[str, Any] = key({}, "Keys of your own, from +NAME=VALUE. They are only stored.", binds=Binds.RESULT)
    rl: RlConfig = field(default_factory=RlConfig)

    GROUPS: ClassVar = ("model", "corpus", "experiment")
    REPLACED: ClassVar = {  # the keys of Meta's flow_matching text example that have no namesake
        "hydra_dir": "use work_dir",
        "compute": "give torchrun --nproc_per_node and --nnodes",
        "eval.batch_size": "validation uses training.micro_batch_size",
        "eval.sample_batch_size": "use training.perplexity_samples",
        "eval.perplexity": "use training.perplexity_freq",
        "eval.perplexity_batch_size": "use training.perplexity_samples",
        "optim.fused": "AdamW is always fused",
        "optim.log_lr_every": "use logging.log_freq",
        "logging.log_lr_every": "use logging.log_freq",
        "logging.log_file_name": "the log is train.log in work_dir",
    }

    def __post_init__(self) -> None:
        if self.data.rows == "wrapped" and self.model.length < 3:
            raise UserError("data.rows=wrapped needs a model.length of at least 3.")
        if self.flow.block_size:
            self._check_blocks(self.flow.block_size)
        elif self.flow.ar_weight:
            raise UserError("flow.ar_weight trains the clean half of a block model's pass. Set flow.block_size too.")

    def _check_blocks(self, size: int) -> None:
        if self.data.has_records:
            raise UserError("flow.block_size draws from left to right, and a record has no such order. Leave it out.")
        if self.model.length % size:
            raise UserError(f"model.length={self.model.length} must be a multiple of flow.block_size={size}.")
        if self.data.span_rate and size < self.model.length:
            raise UserError("data.span_rate trains infilling, and with flow.block_size no gap sees a later block.")
