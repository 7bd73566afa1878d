# @package _global_
# Reinforcement learning from a trained mask-source run, under its data's prompts. ??? marks what you must give.
init_from: ???
rl:
  reward: ???
training:
  batch_size: 8  # groups, of flow.options.group_size samples each
  ema_decay: 0.0  # the average is what draws the samples
  eval_freq: 0  # the model moves away from the data, so the bound would pick the start as the best
  snapshot: 200
optim:
  optimizer: adamw
  n_iters: 500
