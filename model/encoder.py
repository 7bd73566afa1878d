"""A Hugging Face masked language model, as a denoiser for the mask source."""

import json
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from jumpflow.errors import UserError, extra
from jumpflow.flow import Process, Sequences
from jumpflow.flow.view import View

from .backbone import Backbone
from .lora import add_adapter
from .mixing import picked

transformers = extra("pretrained", "transformers")

ESM_BOS = 0


class Encoder(Backbone):
    """The model's last linear layer becomes the head, untied from the embedding; all before it is the first half."""

    def __init__(self, masked_lm: Any, vocab_size: int) -> None:
        super().__init__()
        decoder = masked_lm.get_output_embeddings()
        self.mask_token = masked_lm.config.mask_token_id
        self.head = nn.Linear(decoder.in_features, vocab_size)
        bias = torch.zeros(vocab_size) if decoder.bias is None else decoder.bias
        for name, module in list(masked_lm.named_modules()):
            own_bias = getattr(module, "bias", None)
            if module is decoder:
                masked_lm.set_submodule(name, nn.Identity())
            elif isinstance(module, nn.Linear | nn.LayerNorm):
                continue
            elif name and isinstance(own_bias, Tensor) and len(own_bias) == decoder.out_features:
                # Some models keep a second handle on the decoder's bias. ESM keeps the only one, and adds it itself.
                bias = own_bias if decoder.bias is None else bias
                del module.bias
                module.bias = 0
        self.head.load_state_dict({"weight": decoder.weight[:vocab_size], "bias": bias[:vocab_size]})
        self.body = masked_lm
        stacks = [module for module in masked_lm.modules() if isinstance(module, nn.ModuleList)]
        # These two are parts of `body` already, and must not be registered a second time.
        vars(self).update(embedding=masked_lm.get_input_embeddings(), blocks=max(stacks, key=len))

    @classmethod
    @torch.no_grad()
    def checked(cls, masked_lm: Any, vocab_size: int) -> "Encoder":
        """An encoder that is seen to give the model's own logits. Not every model ends in its output embedding."""
        tokens = torch.arange(4)[None]
        expected = masked_lm.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits[0, :, :vocab_size]
        with suppress(AttributeError, RuntimeError):
            network = cls(masked_lm, vocab_size)
            logits = network.head(network.encode(tokens, torch.zeros(1), tokens[0], tokens >= 0, None))
            if torch.allclose(logits, expected, atol=1e-3):
                return network
        raise ValueError("its logits do not come from one last linear layer")

    def run(self, view: View) -> Tensor:
        tokens = view.tokens.masked_fill(view.tokens == self.head.out_features, self.mask_token)
        seen = torch.ones_like(tokens) if view.present is None else view.present.long()
        if getattr(self.body.config, "token_dropout", False):
            # ESM divides by the share of tokens that are no masks. So a sequence of nothing else gets its BOS back.
            is_blank = ((tokens == self.mask_token) | (seen == 0)).all(1)
            tokens[:, 0].masked_fill_(is_blank, ESM_BOS)
        return picked(self.body(input_ids=tokens, attention_mask=seen).logits, view.at)  # its output layer is gone

    def clean_states(self, x_1: Sequences, process: Process) -> Tensor:
        """transformers' `last_hidden_state`. The states of `run` have been through a part of the head."""
        device = self.head.weight.device
        seen = torch.ones_like(x_1.tokens) if x_1.present is None else x_1.present.long()
        output = self.body.base_model(input_ids=x_1.tokens.to(device), attention_mask=seen.to(device))
        return output.last_hidden_state.flatten(0, 1)


def from_config(
    pretrained: str | None, vocab_size: int, length: int, dropout: float, lora_rank: int | None = None
) -> Encoder:
    """An encoder with random weights. `pretrained` is its config as JSON, with `mask_token_id` and `longest_row`."""
    if pretrained is None:
        raise UserError("model.architecture=encoder comes from a pretrained model. Set init_from=hf://owner/name.")
    if dropout:
        raise UserError("model.dropout has no effect on a pretrained encoder, which keeps its own.")
    config = transformers.AutoConfig.for_model(**json.loads(pretrained))
    if length > config.longest_row:
        raise UserError(f"This pretrained encoder takes a model.length of at most {config.longest_row}.")
    config._attn_implementation = None  # it may name a kernel on the hub, which is code too
    masked_lm = transformers.AutoModelForMaskedLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    network = Encoder(masked_lm, vocab_size)
    if lora_rank:
        network.head.requires_grad_(False)
        add_adapter(network.body, network.blocks, lora_rank)
    return network
