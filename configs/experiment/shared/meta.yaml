# @package _global_
# The FineWeb-Edu runs of Meta's flow_matching text example.
defaults:
  - papers
  - _self_
data:
  train: fineweb-edu
  valid: wikitext103
  tokenizer: openai-community/gpt2
model:
  time_conditioning: true
  predicts_posterior: true
optim:
  weight_decay: 0.03
  decay: cosine
  decay_share: 1.0
  eta_min_ratio: 0.1
