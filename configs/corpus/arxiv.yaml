# @package data
train: arxiv
valid: arxiv
tokenizer: openai-community/gpt2
corpora:
  arxiv:
    path: ccdv/arxiv-summarization  # a third party's copy
    config: section
    text_column: article
    clean: papers
