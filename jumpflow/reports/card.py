"""An export's model card. It holds only results that were measured on the exported weights."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..checkpoints.exports import ADAPTER_FOLDER
from ..checkpoints.format import Checkpoint
from ..checkpoints.records import read_lines, read_metrics, read_results, run_folder
from ..checkpoints.stock_export import is_merged
from ..config.fields import as_flat, listed
from ..config.inference import ExportConfig
from ..config.parts import is_users
from ..config.train import FlowConfig, TrainConfig
from ..data.corpora import HUB_ID
from ..parts.code import FOLDER
from ..parts.selection import FOR_INFERENCE, users_parts
from .results import as_markdown, bound_name, formatted, markdown_text, result_tables

CARD = """---
library_name: {library}
pipeline_tag: {task}
tags: [discrete-flow-matching, discrete-diffusion]
{base_model}---

# {name}

A discrete flow model. Load it from its folder, or as `hf://owner/name`:

```python
import jumpflow

run = jumpflow.load("path/to/this/folder"{consent})
print(run.sample(num_samples=1{condition})[0].text)
```

{facts}
{transformers}
## Results

{results}
"""
WITH_TRANSFORMERS = """
## With transformers

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
```

{computes} They do not compute the flow: its samplers, its gaps and its bounds need jumpflow.{more}
"""
PROMPT_FORMATS = {
    "plain": "It was tuned on prompts that their responses follow directly, without a chat template.",
    "separator": "It was tuned with the EOS token after each prompt, so add that to yours.",
    "chat": "It was tuned on prompts in its chat template.",
}


def model_card(checkpoint: Checkpoint, export: ExportConfig) -> str:
    config, (which, state) = checkpoint.blueprint.config, checkpoint.weights(export.weights)
    model, flow = config.model, config.flow
    sizes = "" if is_users(model.architecture) else f", {model.n_blocks} × {model.hidden_size}"
    facts = [
        ["network", f"{Path(model.architecture).name}{sizes}, length {model.length}"],
        ["parameters", f"{sum(tensor.numel() for tensor in state.values()):,}"],
        ["weights", f"{which}, step {checkpoint.step:,}, {export.dtype}"],
        ["source", Path(flow.source_distribution).name]
        if flow.path == FlowConfig.path
        else ["path", Path(flow.path).name],
        ["loss", Path(flow.loss_function).name],
        ["structure", Path(config.data.structure).name]
        if config.data.has_records
        else ["tokenizer", f"{Path(config.data.tokenizer).name}, {checkpoint.blueprint.tokenizer.vocab_size:,} tokens"],
    ]
    base = config.data.tokenizer if checkpoint.blueprint.pretrained else ""  # a pretrained model brings its own
    is_on_the_hub = HUB_ID.fullmatch(base)
    if base:
        facts.insert(0, ["base model", base if is_on_the_hub else Path(base).name])
    if flow.block_size:
        facts.append(["block size", str(flow.block_size)])
    if flow.distillation_rounds:
        facts.append(["distilled", f"to {flow.sampling_steps} steps, in {flow.distillation_rounds} rounds"])
    if checkpoint.data:
        facts.append(["training data", ", ".join(Path(name).name for name in listed(config.data.train))])
    if checkpoint.blueprint.labels:
        facts.append(["labels", ", ".join(checkpoint.blueprint.labels)])
    for each in checkpoint.blueprint.conditions:
        source = config.data.conditions[each.name]
        encoder = source if source.startswith("hf://") else Path(source).name
        through = "" if source == each.kind else f", through {encoder}" + f" at {each.revision}" * bool(each.revision)
        facts.append([f"condition {each.name}", f"{each.kind}, of width {each.width:,}{through}"])
    code = checkpoint.blueprint.code
    if files := [f"{FOLDER}/{key}/{name}" for key, own in code.items() for name in own.files]:
        facts.append(["code, to read before trusting it", ", ".join(files)])
    results = _results(run_folder(export.work_dir or ""), checkpoint, which)
    is_stock = checkpoint.blueprint.is_causal_lm
    return CARD.format(
        task="other" if config.data.has_records else "text-generation",
        library="transformers" if is_stock and flow.ar_weight else "jumpflow",
        base_model=f"base_model: {base}\n" if is_on_the_hub else "",
        transformers=_with_transformers(checkpoint.blueprint.config) if is_stock else "",
        consent=", trust_code=True" if users_parts(as_flat(config), FOR_INFERENCE) else "",
        name=markdown_text(Path(export.output or "").resolve().name),
        condition=', prompt="..."' if config.data.paired or config.data.prompt_format else "",
        facts=as_markdown((["", ""], facts)),
        results="\n\n".join(results) or "None were measured.",
    )


def _with_transformers(config: TrainConfig) -> str:
    """What the stock classes make of a converted causal model."""
    merges, more = is_merged(asdict(config.model)), []
    if not merges:
        computes = "transformers and the servers that read its format compute the base model, which is unchanged."
    elif config.flow.ar_weight and not (config.rl.reward and config.flow.block_size != 1):
        computes = "transformers and the servers that read its format compute the model's causal side."
    else:
        computes = (
            "transformers and the servers that read its format run these weights from left to right. "
            "**This run did not train them for that, so expect poor text.**"
        )
    if config.data.prompt_format:
        more.append(PROMPT_FORMATS[config.data.prompt_format])
    if config.model.lora_rank and merges:
        more.append(
            f"The adapter is merged into the weights. `{ADAPTER_FOLDER}/` has it alone, for peft and the base model."
        )
    elif config.model.lora_rank:
        more.append(
            f"The adapter in `{ADAPTER_FOLDER}/` only drafts, and is not merged: peft would apply it at every token."
        )
    return WITH_TRANSFORMERS.format(computes=computes, more="".join(f"\n\n{sentence}" for sentence in more))


def _results(folder: Path | None, checkpoint: Checkpoint, weights: str) -> list[str]:
    if folder is None:
        return []
    own_hash = checkpoint.weights_hash(weights)
    last_start = max((start["time"] for start in read_lines(folder / "environment.jsonl", "time")), default="")

    def is_of_these_weights(result: dict[str, Any]) -> bool:
        model = result["model"]
        if "weights_hash" in model:
            return model["weights_hash"] == own_hash
        # A result from before there were hashes counts if no training has started since.
        is_at_step = (model["step"], model["weights"]) == (checkpoint.step, weights)
        return is_at_step and result["environment"]["time"] >= last_start

    results = filter(is_of_these_weights, read_results(folder))
    parts = [as_markdown(table) for result in results for table in result_tables(result)]

    metrics, criterion = read_metrics(folder), checkpoint.blueprint.config.training.criterion
    validations = {line["step"]: line for line in metrics if "valid/nats_per_token" in line}
    its_best = (checkpoint.training or {}).get("history", {}).get("best")
    wrote_this_log = its_best is not None and its_best in map(criterion.cost, metrics)
    if wrote_this_log and weights == "ema" and (line := validations.get(checkpoint.step)):
        name = bound_name(checkpoint.blueprint.config.flow.path, [line])
        bound = formatted(line["valid/nats_per_token"], 3, line["valid/stderr"])
        parts.append(f"In training, on a sample of the validation data, the {name} was {bound} nats per token.")
    return parts
