# @package _global_
# Gentle settings for weights that are already trained. ??? marks what you must give.
init_from: ???
data:
  train: ???
training:
  eval_freq: 100
  snapshot: 100
  patience: 3
optim:
  optimizer: adamw
  lr: 1.0e-4
  beta1: 0.9
  beta2: 0.95
  decay_share: 1.0
