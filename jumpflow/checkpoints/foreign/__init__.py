"""Other projects' checkpoints, read as ours. Each kind has a file, and a published one a line in `READERS`."""

from ...errors import UserError, extra
from ...system.stock import quiet_transformers
from ..format import Checkpoint
from . import causal_lm, diffusion_lms, gpt2_dit, masked_lm
from .published import Published

__all__ = ["Published", "read"]
READERS = {  # by the model_type of config.json
    "mdlm": gpt2_dit.read_mdlm,
    "llada": diffusion_lms.read_llada,
    "Dream": diffusion_lms.read_dream,
    "sdar": diffusion_lms.read_sdar,
    "a2d-qwen3": diffusion_lms.read_a2d,
    **dict.fromkeys(causal_lm.FAMILIES, causal_lm.read),
}


def read(published: Published) -> Checkpoint:
    quiet_transformers()
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    kind = str(published.config.get("model_type"))
    if kind not in READERS and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise UserError(
            f"{published.name} has the model_type {kind}, and is no jumpflow export, MDLM or masked language model. "
            f"Of causal models, these open: {', '.join(causal_lm.FAMILIES.values())}; and LLaDA, Dream, SDAR and A2D."
        )
    reader = READERS.get(kind, masked_lm.read)
    if published.has_adapter:
        if reader not in (causal_lm.read, masked_lm.read):
            raise UserError(
                f"{published.name} has a peft adapter beside its weights, which jumpflow cannot apply to a {kind} "
                "model. Merge it into them, or move it away."
            )
        extra("lora", "peft")  # without it, transformers would pass over the adapter
    return reader(published)
