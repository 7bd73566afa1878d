"""A Hugging Face causal language model, as a denoiser for the mask source."""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jumpflow.errors import UserError, extra
from jumpflow.flow import Process, Sequences
from jumpflow.flow.network import BlockDenoiser, hidden_states
from jumpflow.flow.view import View, clean_view
from jumpflow.system.kernels import Linear, full_precision, linear

from .backbone import Backbone
from .decoder_layers import gpt2_layer, llama_layer, rms_norm
from .lora import add_adapter, linear_layers
from .mixing import Mixer, mixer_for, picked

transformers = extra("pretrained", "transformers")
NEVER = -1e30  # the logit of a token that is never drawn
ADAPTED = {"all": ("",), "mlp_output": (".mlp.down_proj", ".mlp.c_proj")}  # the ends of those layers' names


class Conv1D(nn.Module):
    """GPT-2's linear layer, which keeps its weights as [in, out], with our product."""

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


class Decoder(Backbone, BlockDenoiser):
    """`pretrained` is the model's own config as JSON, with these further entries:

    shifts          the output at a position predicts the next, as in pretraining. The first also predicts itself.
    starts_texts    the tokenizer puts a BOS before every text, and so every sequence has one
    starts_chats    so does the chat template
    mask_token_id   of a published diffusion model. Without one, the mask gets an embedding of its own.

    With `frozen_causal`, only that embedding and the adapter train, and the adapter acts at masks alone. So clean
    tokens get exactly the outputs of the pretrained model.
    """

    _only_weights = True

    def __init__(
        self,
        pretrained: str | None,
        length: int,
        dropout: float,
        causal: bool = False,
        lora_rank: int | None = None,
        frozen_causal: bool = False,
        lora_layers: str = "all",
    ) -> None:
        super().__init__()
        config = _checked_config(pretrained, length, dropout)
        self.shifts, self.causal, self.frozen_causal = config.shifts, causal, frozen_causal
        self.mask_token, self.context = config.mask_token_id, config.max_position_embeddings
        self.vocab_size, is_published = config.vocab_size, self.mask_token is not None
        if frozen_causal and (is_published or not causal or not lora_rank):
            raise UserError("model.options.frozen_causal needs a causal model, flow.ar_weight and model.lora_rank.")
        if lora_layers not in list(ADAPTED) or (lora_layers != "all" and not lora_rank):
            raise UserError(f"model.options.lora_layers is {' or '.join(ADAPTED)}, and needs model.lora_rank.")

        self.body = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
        base = self.body.base_model
        if hasattr(base, "rotary_emb"):
            with torch.device("cpu"):  # its table is no weight, so no checkpoint would fill it in
                base.rotary_emb = type(base.rotary_emb)(config)
        blocks = next(module for module in base.children() if isinstance(module, nn.ModuleList))
        # These are parts of `body` already, and must not be registered a second time.
        vars(self).update(embedding=self.body.get_input_embeddings(), blocks=blocks)
        self.is_gpt2 = config.model_type == "gpt2"
        self.keeps_narrow_weights = not self.is_gpt2  # on a CPU, its LayerNorm takes only the type of its input
        for block in blocks:
            block.forward = partial(gpt2_layer if self.is_gpt2 else llama_layer, block)
        for layer in linear_layers(self.body).values():
            layer.__class__ = Linear if isinstance(layer, nn.Linear) else Conv1D
        self.sharing = config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads)
        if is_published:
            self._never_draw_the_mask()
        else:
            self.mask = nn.Parameter(torch.zeros(config.hidden_size))
            self.rate_factors = {"mask": 10}
        self.at_masks: Tensor | None = None
        if lora_rank:
            gate = partial(getattr, self, "at_masks") if frozen_causal else None
            add_adapter(self.body, blocks, lora_rank, gate, ADAPTED[lora_layers])

    def _never_draw_the_mask(self) -> None:
        del self.head.bias
        bias = torch.zeros(self.vocab_size, device="cpu")
        bias[self.mask_token] = NEVER
        self.head.register_buffer("bias", bias, persistent=False)

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        return self.body.lm_head

    def run(self, view: View) -> Tensor:
        is_mask = view.tokens == self.vocab_size
        h = full_precision(self.embedding(view.tokens.masked_fill(is_mask, self.mask_token or 0)))
        if self.mask_token is None:
            h = torch.where(is_mask[..., None], self.mask, h)
        if self.frozen_causal:
            may_have_masks = not view.spans or any(span.groups for span in view.spans)
            self.at_masks = is_mask[..., None].to(h.dtype) if may_have_masks else None
        mixer = mixer_for(view, h, sharing=self.sharing)
        positions = mixer.positions.clamp_max(self.context - 1)[None]  # only drafts and padding lie beyond
        return (self._as_gpt2 if self.is_gpt2 else self._as_llama)(h, positions, mixer, view.at)

    def _as_llama(self, h: Tensor, positions: Tensor, mixer: Mixer, at: Tensor) -> Tensor:
        base = self.body.base_model
        rotary = torch.stack(base.rotary_emb(h, positions))[:, 0, :, None]
        rotary[1, ..., : rotary.shape[-1] // 2].neg_()  # as `rotated` takes the sines
        for number, block in enumerate(self.blocks):
            h = block(h, mixer.layer(number), rotary)
        return rms_norm(base.norm, picked(h, at))

    def _as_gpt2(self, h: Tensor, positions: Tensor, mixer: Mixer, at: Tensor) -> Tensor:
        base, config = self.body.base_model, self.body.config
        h = (h + base.wpe(positions)).to(base.wpe.weight.dtype)
        gains = h.new_full(
            (len(self.blocks),), 1 if config.scale_attn_weights else (config.n_embd / config.n_head) ** 0.5
        )
        if config.scale_attn_by_inverse_layer_idx:
            gains = gains / torch.arange(1, len(gains) + 1, device=h.device)
        for number, block in enumerate(self.blocks):
            h = block(h, mixer.layer(number), gains[number])
        return base.ln_f(picked(h, at))

    def clean_states(self, x_1: Sequences, process: Process) -> Tensor:
        """Each token's own output, and not the one before it that predicts it."""
        clean_block = 1 if self.causal else process.block_size or x_1.tokens.shape[1]
        return hidden_states(self, clean_view(x_1, torch.arange(x_1.tokens.numel()), clean_block))


def _checked_config(pretrained: str | None, length: int, dropout: float) -> Any:
    if pretrained is None:
        raise UserError("model.architecture=decoder comes from a pretrained model. Set init_from=hf://owner/name.")
    if dropout:
        raise UserError("model.dropout has no effect on a pretrained decoder, which runs without any.")
    config = transformers.AutoConfig.for_model(**json.loads(pretrained))
    if length > config.max_position_embeddings:
        raise UserError(f"This pretrained model takes a model.length of at most {config.max_position_embeddings}.")
    return config
