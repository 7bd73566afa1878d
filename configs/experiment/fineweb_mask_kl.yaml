# @package _global_
defaults:
  - shared/meta
  - _self_
flow:
  source_distribution: mask
  loss_function: generalized_kl
