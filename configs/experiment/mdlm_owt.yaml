# @package _global_
# MDLM on OpenWebText: sequences of BOS + 1,022 tokens + EOS, no time input, and a constant learning rate.
defaults:
  - shared/papers
  - _self_
data:
  train: openwebtext
  tokenizer: openai-community/gpt2
  rows: wrapped
flow:
  loss_function: elbo
optim:
  beta2: 0.999
  decay_share: 0.0
