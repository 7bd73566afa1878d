# @package _global_
# MDLM on One Billion Words: a sentence a sequence, and not wrapped.
defaults:
  - shared/papers
  - _self_
data:
  train: lm1b
  valid: lm1b
  tokenizer: google-bert/bert-base-uncased
  allow_unknown: true
  rows: document
model:
  length: 128
flow:
  loss_function: elbo
training:
  micro_batch_size: 128
optim:
  beta2: 0.999
  decay_share: 0.0
