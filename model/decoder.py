"""A Hugging Face causal language model, as a denoiser for the mask source.

transformers' own classes compute it, but for the attention, which is ours: that is all that makes them causal.
"""

import json
from functools import partial
from typing import Any

import torch
from einops import repeat
from torch import Tensor, nn

from jumpflow.errors import UserError, extra
from jumpflow.system.products import Linear, WideningLinear

from .attention import attention
from .causal import CausalCache, CausalPass
from .decoder_caches import DecoderCache, DecoderWindow
from .lora import add_adapter, linear_layers
from .network import Network
from .passes import Kept, Pass, sees_by_blocks
from .scopes import picked

transformers = extra("pretrained", "transformers")
NEVER = -1e30  # the logit of a token that is never drawn


def _attend(
    layer: Any, queries: Tensor, keys: Tensor, values: Tensor, _: Any, scaling: float, inputs: Pass, **unused: Any
) -> tuple[Tensor, None]:
    """Queries that share their keys attend as one head. Axes are moved without einops, as in `Scope`."""
    rows, heads, length, size = queries.shape
    keys = inputs.with_kept((layer.layer_idx, "keys"), keys.to(values.dtype).transpose(1, 2)).transpose(1, 2)
    values = inputs.with_kept((layer.layer_idx, "values"), values.transpose(1, 2)).transpose(1, 2)
    group, visible = heads // keys.shape[1], inputs.visible
    if visible is not None and visible.shape[2] > 1:
        visible = visible.repeat(1, 1, group, 1)
    if scaling != size**-0.5:
        queries = queries * (scaling * size**0.5)
    mixed = attention(queries.to(values.dtype).reshape(rows, -1, group * length, size), keys, values, visible)
    return mixed.reshape(rows, heads, length, size).transpose(1, 2), None


transformers.AttentionInterface.register("jumpflow", _attend)


class Decoder(Network):
    """`pretrained` is the model's own config as JSON, with these further entries:

    shifts          the output at a position predicts the next, as in pretraining. The first also predicts itself.
    starts_texts    the tokenizer puts a BOS before every text, and so every row has one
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
        self.mask_token, self.longest_row = config.mask_token_id, config.max_position_embeddings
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

    def run(self, inputs: Pass) -> Tensor:
        """The output at every input, [B, T, D]."""
        is_mask = inputs.tokens == self.vocab_size
        h = self.embedding(inputs.tokens.masked_fill(is_mask, self.mask_token or 0))
        if self.mask_token is None:
            h = torch.where(is_mask[..., None], self.mask, h)
        if self.body.config.model_type != "gpt2":  # on a CPU, its LayerNorm takes only the type of its own weights
            h = h.to(torch.promote_types(h.dtype, torch.float32))
        if self.frozen_causal:
            self.at_masks = is_mask[..., None].to(h.dtype) if is_mask.any() else None
        positions = inputs.positions.clamp_max(self.longest_row - 1)  # only drafts and padding lie beyond
        unread = is_mask.new_ones(1, 1, 1, 1)  # transformers builds no mask if it is given one
        output = self.body.base_model(
            inputs_embeds=h, position_ids=positions, attention_mask=unread, use_cache=False, inputs=inputs
        )
        return output.last_hidden_state

    def predictors(self, at: Tensor, length: int) -> Tensor:
        """Which outputs of whole rows predict the positions `at`."""
        return at - (at % length > 0).long() if self.shifts else at

    def encode(self, tokens: Tensor, t: Tensor, at: Tensor, free: Tensor, present: Tensor | None) -> Tensor:
        length = tokens.shape[1]
        visible = None if present is None else present[:, None, None]
        outputs = self.run(Pass(tokens, torch.arange(length, device=tokens.device)[None], visible))
        return picked(outputs, self.predictors(at, length))

    def own_states(self, block_size: int | None, tokens: Tensor, present: Tensor) -> Tensor:
        """The output at each clean token, [B, L, D]. With the shift, those of `encode` are the token's before it."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        visible = self.sees(block_size or len(positions), tokens, positions, positions < 0, present)
        return self.run(Pass(tokens, positions[None], visible))

    def sees(self, size: int, tokens: Tensor, positions: Tensor, is_noisy: Tensor, present: Tensor | None) -> Tensor:
        """[B, 1, T, T], for an input of clean and noisy blocks.

        With the shift, a mask that ends a block predicts nothing in it. It is hidden, so that drafts need not have it.
        """
        is_seen = torch.ones_like(tokens, dtype=torch.bool) if present is None else present
        if self.shifts:
            is_seen = is_seen & ~(is_noisy & (positions % size == size - 1) & (tokens == self.vocab_size))
        itself = torch.eye(len(positions), dtype=torch.bool, device=tokens.device)
        by_blocks = sees_by_blocks(size, positions, is_noisy, self.causal, slice(None), slice(None))
        return (by_blocks & is_seen[:, None, None]) | itself

    def encode_blocks(
        self,
        block_size: int,
        clean: Tensor,
        tokens: Tensor,
        t: Tensor,
        at: Tensor,
        free: Tensor,
        present: Tensor | None,
    ) -> Tensor:
        return self.encode_both(block_size, clean, tokens, t, at, free, present, at[:0])

    def encode_both(
        self,
        block_size: int,
        clean: Tensor,
        tokens: Tensor,
        t: Tensor,
        at: Tensor,
        free: Tensor,
        present: Tensor | None,
        clean_at: Tensor,
    ) -> Tensor:
        """With the shift, a block's first token is predicted by the clean one before it."""
        length, both = tokens.shape[1], torch.cat([clean, tokens], dim=1)
        index = torch.arange(2 * length, device=tokens.device)
        present = None if present is None else repeat(present, "b l -> b (2 l)")
        visible = self.sees(block_size, both, index % length, index >= length, present)
        outputs = self.run(Pass(both, (index % length)[None], visible))

        predictors = self.predictors(at, length)
        in_noisy_half = predictors % length // block_size == at % length // block_size
        predictors = predictors + (at // length + in_noisy_half) * length
        return picked(outputs, torch.cat([predictors, clean_at + clean_at // length * length]))

    def cache(self, block_size: int, rows: int, length: int) -> DecoderCache:
        return DecoderCache(self, block_size, Kept(rows, length))

    def approximate_cache(self, window: range) -> DecoderWindow:
        return DecoderWindow(self, window)

    def causal_cache(self, block_size: int, rows: int, length: int) -> CausalCache:
        return CausalCache(self, self.vocab_size, block_size, Kept(rows, length), self.head.weight.device)

    def run_causally(self, inputs: CausalPass, at: Tensor) -> Tensor:
        return picked(self.run(inputs), at)


def _checked_config(pretrained: str | None, length: int, dropout: float) -> Any:
    if pretrained is None:
        raise UserError("model.architecture=decoder comes from a pretrained model. Set init_from=hf://owner/name.")
    if dropout:
        raise UserError("model.dropout has no effect on a pretrained decoder, which runs without any.")
    config = transformers.AutoConfig.for_model(**json.loads(pretrained))
    if length > config.max_position_embeddings:
        raise UserError(f"This pretrained model takes a model.length of at most {config.max_position_embeddings}.")
    return config
