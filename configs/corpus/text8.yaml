# @package data
train: text8
valid: text8
tokenizer: char
corpora:
  text8:
    path: afmck/text8  # a third party's copy
