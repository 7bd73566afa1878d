# @package _global_
# Teach a trained mask-source run to sample in few steps, on its own data. ??? marks what you must give.
init_from: ???
flow:
  sampling_steps: 8
  distillation_rounds: 2
training:
  eval_freq: 0  # the student gives up some likelihood, so the bound would pick the teacher as the best
optim:
  optimizer: adamw
  lr: 3.0e-4
  n_iters: 400
  decay_share: 0.0
