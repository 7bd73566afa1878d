"""The models and the features of docs/choosing.md, each under its name there, at a tiny size."""

from support import ROOT, SMALL

EXAMPLES = ROOT / "examples"
FROM_SCRATCH = [*SMALL, "data.tokenizer=bytes"]
PRETRAINED = ["model.length=16", "training.batch_size=8", "training.device=cpu", "training.precision=float32"]
REWARD = f"{ROOT}/tests/own_parts.py:vowels"
BOTH = ["flow.block_size=4", "flow.ar_weight=1"]
MODELS = {
    "mask": FROM_SCRATCH,
    "uniform": [*FROM_SCRATCH, "flow.source_distribution=uniform"],
    "hybrid": [*FROM_SCRATCH, "flow.source_distribution=hybrid"],
    "function": [*FROM_SCRATCH, "flow.path=metric", "flow.options.scale=3", "flow.sampling_steps=4"],
    "edit": [*FROM_SCRATCH, "flow.path=edit"],
    "blocks": [*FROM_SCRATCH, "flow.block_size=4"],
    "both": [*FROM_SCRATCH, *BOTH],
    "encoder": [*PRETRAINED, "init_from={lms}/encoder"],
    "decoder": [*PRETRAINED, "init_from={lms}/decoder"],
    "own": [*FROM_SCRATCH, f"model.architecture={EXAMPLES}/network.py:Dilated"],
}
FROM_A_RUN = ["init_from={run}", "trust_code=true"]
TRAINING = {
    "a loss of your own": [f"flow.loss_function={EXAMPLES}/reweighted_loss.py:reweighted"],
    "`elbo` as the loss": ["flow.loss_function=elbo"],
    "`generalized_kl` as the loss": ["flow.loss_function=generalized_kl"],
    "prompts and responses": ["data.prompt_column=start"],
    "labels": ["data.label_column=kind"],
    "`flow.block_size`": ["flow.block_size=4"],
    "`flow.ar_weight`": BOTH,
    "`model.lora_rank`": ["model.lora_rank=2"],
    "distillation": [*FROM_A_RUN, "flow.distillation_rounds=1", "flow.sampling_steps=2"],
    "reinforcement learning": [*FROM_A_RUN, f"rl.reward={REWARD}", "flow.options.group_size=2"],
    "drafting": [
        "experiment=draft",
        "init_from={origin}",
        "model.length=64",
        "flow.options.reply_length=4",
        "data.max_documents=4",
    ],
}
PROMPT, PATTERN, BANNED = "the", "[a-m]{2,5}", "a"
SAMPLING = {
    "a gap before text": {"prompt": f"{PROMPT}<mask:5>og"},
    "`guidance`": {"guidance": 2.0},
    "`ancestral`": {"sampler": "ancestral"},
    "`spread`": {"sampler": "spread"},
    "`random_order`": {"sampler": "random_order"},
    "`confidence`": {"sampler": "confidence"},
    "`margin`": {"sampler": "margin"},
    "`entropy_bounded`": {"sampler": "entropy_bounded"},
    "`threshold`": {"sampler": "threshold"},
    "`autoregressive`": {"sampler": "autoregressive"},
    "`speculative`": {"sampler": "speculative"},
    "`eta`": {"eta": 1.0},
    "`corrections`": {"corrections": 2},
    "`approximate_cache`": {"approximate_cache": 4},
    "`ban`": {"ban": [BANNED]},
    "`regex`": {"regex": PATTERN},
    "`regex` with `particles`": {"regex": PATTERN, "particles": 2},
    "`reward`": {"reward": REWARD, "particles": 2},
}
