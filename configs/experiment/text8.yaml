# @package _global_
# text8 by characters, in sequences of 256.
defaults:
  - shared/papers
  - _self_
data:
  train: text8
  valid: text8
  tokenizer: char
model:
  length: 256
flow:
  loss_function: elbo
training:
  micro_batch_size: 128
optim:
  decay: cosine
  decay_share: 1.0
