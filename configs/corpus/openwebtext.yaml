# @package data
train: openwebtext
valid: null
tokenizer: openai-community/gpt2
corpora:
  openwebtext:
    path: Skylion007/openwebtext
    holdout: 100000
