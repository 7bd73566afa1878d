# @package _global_
# Teach a frozen causal model to draft its own next tokens, for sampler=speculative. ??? marks what you must give.
init_from: ???
data:
  train: ???  # prompts: a line each, a column of texts, or conversations
  split_by: line
  rows: document
  condition_dropout: 0.0
model:
  length: 1024
  lora_rank: 16
  options:
    frozen_causal: true
    lora_layers: mlp_output  # an adapter on all the layers would add two fifths to the time of a pass
flow:
  loss_function: drafting
  block_size: 2  # a pass has the square of this many positions, and on a CPU four cost little more than one
  ar_weight: 1.0
training:
  batch_size: 4
  eval_freq: 0  # the bound is that of the flow, which a drafter is not trained for
  snapshot: 100
optim:
  optimizer: adamw
  lr: 2.0e-3
  n_iters: 360
