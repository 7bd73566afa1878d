# @package _global_
defaults:
  - shared/meta
  - _self_
flow:
  source_distribution: uniform
  loss_function: cross_entropy
