# @package data
train: lm1b
valid: lm1b
tokenizer: google-bert/bert-base-uncased
allow_unknown: true
corpora:
  lm1b:
    path: dvruette/lm1b  # a third party's copy
    valid_split: test
    clean: lm1b
