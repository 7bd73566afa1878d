# @package data
train: agnews
valid: agnews
tokenizer: openai-community/gpt2
corpora:
  agnews:
    path: fancyzhx/ag_news
    valid_split: test
