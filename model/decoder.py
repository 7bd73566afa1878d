"""A Hugging Face causal language model, as a denoiser for the mask source.

transformers' own classes compute it, but for the attention, which is ours: that is all that makes them causal.
"""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jumpflow.errors import UserError, extra
from jumpflow.flow import Process, Sequences
from jumpflow.flow.network import BlockDenoiser, hidden_states
from jumpflow.flow.view import View, clean_view
from jumpflow.system.kernels import Linear, WideningLinear, full_precision

from .backbone import Backbone
from .lora import add_adapter, linear_layers
from .mixing import Mixer, mixer_for, picked

transformers = extra("pretrained", "transformers")
NEVER = -1e30  # the logit of a token that is never drawn


def _attend(
    layer: Any, queries: Tensor, keys: Tensor, values: Tensor, _: Any, scaling: float, mixer: Mixer, **unused: Any
) -> tuple[Tensor, None]:
    if scaling != queries.shape[3] ** -0.5:
        queries = queries * (scaling * queries.shape[3] ** 0.5)
    mixed = mixer.layer(layer.layer_idx).attend(queries.to(values.dtype), keys.to(values.dtype), values)
    return mixed.transpose(1, 2), None


transformers.AttentionInterface.register("jumpflow", _attend)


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
    ) -> None:
        super().__init__()
        config = _checked_config(pretrained, length, dropout)
        self.shifts, self.causal, self.frozen_causal = config.shifts, causal, frozen_causal
        self.mask_token, self.context = config.mask_token_id, config.max_position_embeddings
        self.vocab_size, is_published = config.vocab_size, self.mask_token is not None
        if frozen_causal and (is_published or not causal or not lora_rank):
            raise UserError("model.options.frozen_causal needs a causal model, flow.ar_weight and model.lora_rank.")

        self.body = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="jumpflow", trust_remote_code=False
        )
        base = self.body.base_model
        if hasattr(base, "rotary_emb"):
            with torch.device("cpu"):  # its table is no weight, so no checkpoint would fill it in
                base.rotary_emb = type(base.rotary_emb)(config)
        blocks = next(module for module in base.children() if isinstance(module, nn.ModuleList))
        # These are parts of `body` already, and must not be registered a second time.
        vars(self).update(embedding=self.body.get_input_embeddings(), blocks=blocks)
        for layer in linear_layers(blocks).values():
            if type(layer) is nn.Linear:
                layer.__class__ = WideningLinear if is_published else Linear
        if is_published:
            self._ready_as_published()
        else:
            self.mask = nn.Parameter(torch.zeros(config.hidden_size))
            self.rate_factors = {"mask": 10}
        self.at_masks: Tensor | None = None
        if lora_rank:
            add_adapter(self.body, blocks, lora_rank, partial(getattr, self, "at_masks") if frozen_causal else None)

    def _ready_as_published(self) -> None:
        """They are large, so their weights stay in the 16 bits that they are stored in, whatever type computes."""
        self.keeps_narrow_weights = True
        self.head.__class__ = WideningLinear
        del self.head.bias
        bias = torch.zeros(self.vocab_size, device="cpu")
        bias[self.mask_token] = NEVER
        self.head.register_buffer("bias", bias, persistent=False)

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        return self.body.lm_head

    def run(self, view: View) -> Tensor:
        is_mask, mixer = view.tokens == self.vocab_size, mixer_for(view)
        h = self.embedding(view.tokens.masked_fill(is_mask, self.mask_token or 0))
        if self.mask_token is None:
            h = torch.where(is_mask[..., None], self.mask, h)
        if self.body.config.model_type != "gpt2":  # on a CPU, its LayerNorm takes only the type of its own weights
            h = full_precision(h)
        if self.frozen_causal:
            self.at_masks = is_mask[..., None].to(h.dtype) if is_mask.any() else None
        positions = mixer.positions.clamp_max(self.context - 1)[None]  # only drafts and padding lie beyond
        unread = is_mask.new_ones(1, 1, 1, 1)  # transformers builds no mask if it is given one
        output = self.body.base_model(
            inputs_embeds=h, position_ids=positions, attention_mask=unread, use_cache=False, mixer=mixer
        )
        return picked(output.last_hidden_state, view.at)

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
