# @package data
train: ptb
valid: ptb
tokenizer: openai-community/gpt2
corpora:
  ptb:
    path: ptb-text-only/ptb_text_only
    revision: refs/convert/parquet
    text_column: sentence
    clean: ptb
