# @package _global_
# What the published runs have in common: the small DiT, trained by AdamW for a million steps.
model:
  architecture: dit
  length: 1024
  hidden_size: 768
  n_blocks: 12
  n_heads: 12
  cond_dim: 128
  dropout: 0.1
training:
  batch_size: 512
  micro_batch_size: 32
  snapshot: 2000
  eval_freq: 20000
  eval_tokens: 1000000
optim:
  optimizer: adamw
  n_iters: 1000000
  lr: 3.0e-4
  warmup: 2500
  beta1: 0.9
  beta2: 0.95
logging:
  log_freq: 100
