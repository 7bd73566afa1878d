# @package data
train: pubmed
valid: pubmed
tokenizer: openai-community/gpt2
corpora:
  pubmed:
    path: ccdv/pubmed-summarization  # a third party's copy
    config: section
    text_column: article
    clean: papers
